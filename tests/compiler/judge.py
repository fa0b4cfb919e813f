"""Run a graph on bounds, so that each element of each output has a tolerance of its own.

The operators are the product's. Each primitive that they apply gets its bounds from `rounding`.
"""

from dataclasses import dataclass, field, replace
from unittest.mock import patch

import numpy as np
from compiler import rounding
from compiler.bounds import Bounds, Undecided

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes, limits
from onnxkiln.frontend.walker import Walker
from onnxkiln.ir.elementwise import Cast
from onnxkiln.ir.graph import Value
from onnxkiln.ir.indexing import View
from onnxkiln.tensor import trace

PEER_SLACK = 2e-6
"""onnxruntime's functions have absolute errors, and some of its attributes have only 24 bits in float64."""

_apply, _contents = trace.apply, trace.contents


def output_bounds(graph, inputs, slack=0):
    """The inputs are arrays or bounds. Raises `Undecided`, or the error that the engines would."""
    judge = _Judge(slack)
    with patch.multiple(trace, apply=judge.apply, contents=_decided_contents), np.errstate(all="ignore"):
        tensors = [_tensor(x) if isinstance(x, Bounds) else tn.constant(x) for x in inputs]
        return [_stored(y) for y in judge.run(graph, tensors)]


def assert_within(who, results, bounds):
    for position, (found, allowed) in enumerate(zip(results, bounds, strict=True)):
        what = f"output {position} of {who}"
        assert (found.dtype, found.shape) == (allowed.dtype, allowed.shape), (
            f"{what} is {found.dtype}{found.shape}, not {allowed.dtype}{allowed.shape}"
        )
        if len(wrong := np.argwhere(~allowed.holds(found))):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{what}, {found.dtype}{found.shape}, has {len(wrong)} wrong elements:"
                f" {found[at].item()} at {at} is not between {allowed.low[at]} and {allowed.high[at]}"
            )


@dataclass(eq=False, slots=True)
class _Bounded(Value):
    bounds: Bounds = field(kw_only=True)


def _tensor(bounds):
    return tn.Tensor(_Bounded(bounds.dtype, bounds.shape, bounds.array, bounds=bounds))


def _bounds(value):
    return value.bounds if isinstance(value, _Bounded) else Bounds.exactly(value.data)


def _stored(x):
    """The bounds in the tensor's own type, to which a 16-bit float is not rounded yet."""
    return rounding.converted(_bounds(x.held), x.dtype) if dtypes.is_half(x.dtype) else _bounds(x.held)


def _rounded_or_not(x):
    """onnxruntime rounds a 16-bit float after some nodes, and not after others."""
    if not (isinstance(x, tn.Tensor) and dtypes.is_half(x.dtype)):
        return x
    return _tensor(Bounds.around(x.dtype, [*_bounds(x.held).ends, *_stored(x).ends]))


def _decided_contents(value):
    """Operators read integers and booleans for shapes and branches, and floats only for shortcuts."""
    if isinstance(value, _Bounded) and not value.bounds.is_float and value.bounds.inexact.any():
        raise Undecided
    return _contents(value)


@dataclass
class _Judge(Walker):
    slack: float
    casting: bool = False
    """Whether the current node names a precision. Elsewhere, 16-bit floats keep that of float32."""

    def step(self, node, scope):
        if trace.current() is not None:
            return super().step(node, scope)
        results = self._results(node, scope)
        return list(map(_rounded_or_not, results)) if self.slack else results

    def _results(self, node, scope):
        self.casting = node.op_type in ("Cast", "CastLike", "QuantizeLinear")
        if node.op_type == "LogSoftmax" and dtypes.is_float(scope[node.inputs[0]].dtype):
            return [_log_softmax(scope[node.inputs[0]], node.attributes.get("axis", -1))]
        if node.op_type in ("ArgMax", "ArgMin", "Hardmax"):
            (x,), axis = node.inputs, node.attributes.get("axis", -1 if node.op_type == "Hardmax" else 0)
            scope = {x: _with_clear_winner(scope[x], axis, largest=node.op_type != "ArgMin")}
        return super().step(node, scope)

    def apply(self, prim, *inputs):
        if trace.current() is not None:  # a loop that never runs is traced for its shapes
            return _apply(prim, *inputs)
        dtype, shape = prim.infer(*inputs)
        if not isinstance(prim, View):
            limits.check_memory(int(np.prod(shape, dtype=object)) * dtype.itemsize)
        operands = list(map(_bounds, inputs))
        if isinstance(prim, Cast) and dtypes.is_half(dtype) and (self.slack or not self.casting):
            return _tensor(replace(rounding.converted(*operands, dtypes.FLOAT32), dtype=dtype)).held
        return _tensor(rounding.result_bounds(prim, operands, dtype, self.slack)).held


def _log_softmax(x, axis):
    """The product's definition asks which elements equal the largest, which bounds cannot tell."""
    shifted = tn.widen(x) - tn.reduce_max(tn.widen(x), axis, keepdims=True)
    return tn.cast_lazily(shifted - tn.log(tn.reduce_sum(tn.exp(shifted), axis, keepdims=True)), x.dtype)


def _with_clear_winner(x, axis, largest):
    """A row is exact if rounding cannot change which of its elements wins, and otherwise unknown."""
    axis = tn.normal_axis(axis, x.rank)
    rows = _bounds(x.held).moved(lambda ends: np.moveaxis(ends, axis, -1))
    contested = rounding.ranked(rows, largest)[1][..., :1]
    settled = Bounds.exactly(rows.middle, rows.dtype).unknown_at(contested)
    return tn.Tensor(_tensor(settled.moved(lambda ends: np.moveaxis(ends, -1, axis))).held, x.dtype)
