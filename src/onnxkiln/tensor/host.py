"""Work that stays in Python, with its types and shapes declared so that tracing can go on past it."""

from collections.abc import Callable, Sequence
from itertools import repeat

import numpy as np

from onnxkiln.base.dtypes import BOXED, INT64, Array, DType, box
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.control import Host, Lookup
from onnxkiln.tensor import trace
from onnxkiln.tensor.core import Tensor, constant


def on_host(
    function: Callable[..., object], inputs: Sequence[Tensor], *results: tuple[DType, Sequence[Size | None]]
) -> list[Tensor]:
    """Call a function of NumPy arrays. It returns one array, or a tuple with one for each result.

    A result is declared by its type and shape, with None for a length that depends on data.
    For the type `BOXED` the function returns the Python object itself.
    """

    def call(*arrays: Array) -> tuple[Array, ...]:
        returned = function(*arrays)
        items = returned if isinstance(returned, tuple) else (returned,)
        return tuple(
            box(item) if dtype == BOXED else np.asarray(item, dtype)
            for item, (dtype, _) in zip(items, results, strict=True)
        )

    tracer = trace.current()
    if tracer is None:
        return [constant(array) for array in call(*(x.numpy() for x in inputs))]
    fresh: list[Symbol] = []

    def length(size: Size | None) -> Size:
        if size is None:
            fresh.append(tracer.fresh())
        return fresh[-1].dim if size is None else size

    facts = [(dtype, tuple(map(length, shape))) for dtype, shape in results]
    node = tracer.record(Host(tuple(fresh), call), [x.value for x in inputs], facts)
    return [Tensor(value) for value in node.outputs]


def look_up(x: Tensor, keys: Sequence[str]) -> Tensor:
    """Where each string last occurs among the keys, or `len(keys)` if it does not."""
    table = dict(zip(keys, range(len(keys))))

    def positions(strings: Array) -> tuple[Array]:
        found = map(table.get, strings.ravel().tolist(), repeat(len(keys)))
        return (np.fromiter(found, INT64, strings.size).reshape(strings.shape),)

    if (tracer := trace.current()) is None:
        return constant(*positions(x.numpy()))
    return Tensor(tracer.record(Lookup((), positions, tuple(keys)), [x.value], [(INT64, x.shape)]).outputs[0])
