"""Reverse-mode differentiation, as a table of rules over the primitives.

A function is recorded, replayed on its real arguments, and then walked backwards. The replay and the rules
are tensor code, so the NumPy engine computes a gradient and the compiler traces it, like any operator.
Under a trace, the replayed primitives merge with the equal ones that the model has recorded already.
"""

from collections.abc import Callable, Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.autodiff.activity import Activity
from onnxkiln.autodiff.tape import Tape
from onnxkiln.base import dtypes
from onnxkiln.errors import UnsupportedError
from onnxkiln.ir.graph import Region, Value
from onnxkiln.tensor import Tensor, surrogates, trace
from onnxkiln.tensor.core import carried
from onnxkiln.tensor.packed import unrolling_as_needed

Function = Callable[[list[Tensor]], Tensor]


def gradients(function: Function, xs: Sequence[Tensor]) -> list[Tensor]:
    """Of the sum of the function's result, with respect to each argument. All are floats."""
    arguments = [Tensor(carried(x)) for x in xs]
    region = _recorded(function, xs)
    tape = Tape(Activity.of(region))
    tape.bind(region.params, arguments)
    (y,) = tape.run(region)
    found = tape.pull_back(region, [tn.full(y.shape, 1, dtypes.widened(y.dtype))])
    return [tn.cast_lazily(tape.cotangent(found, param), x.dtype) for param, x in zip(region.params, xs)]


def _recorded(function: Function, xs: Sequence[Tensor]) -> Region:
    params = [Value(carried(x).dtype, x.shape) for x in xs]

    def record(tracer: trace.Trace) -> Region:
        with tracer.region() as region, surrogates.differentiating():
            region.params = params
            region.results = [carried(function([Tensor(param, x.dtype) for param, x in zip(params, xs)]))]
        return region

    if (tracer := trace.current()) is not None:
        return record(tracer)
    try:
        return unrolling_as_needed(lambda unrolled: record(trace.Trace(unrolled=unrolled)))
    except (trace.NeedsValue, dims.Undecidable) as cause:
        error = UnsupportedError("it cannot be differentiated, because its form depends on the variables")
        error.node = getattr(cause, "node", None)
        raise error from cause
