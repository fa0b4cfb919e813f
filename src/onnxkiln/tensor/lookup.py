"""Reading and writing at positions that are data."""

from collections.abc import Sequence

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from onnxkiln.dims import Shape, Size
from onnxkiln.errors import OperandError
from onnxkiln.ir.control import Check
from onnxkiln.ir.elementwise import Cast, Iota, Map
from onnxkiln.ir.graph import Value
from onnxkiln.ir.indexing import Bound, Broadcast, Gather, Reshape, Scatter, View
from onnxkiln.ir.kernels import NonZero
from onnxkiln.ir.ordering import Argsort, Suppress
from onnxkiln.ir.scalars import sum_type
from onnxkiln.tensor import symbolic, trace
from onnxkiln.tensor.core import (
    Tensor,
    aligned,
    apply,
    broadcast_shapes,
    cast,
    cast_lazily,
    constant,
    same_dtype,
    widen,
)
from onnxkiln.tensor.shaping import along, broadcast_to, iota, narrow, normal_axis, reshape
from onnxkiln.tensor.trace import require


def _position(index: Size, length: Size) -> Size:
    require(dims.all_of(dims.ge(index, -length), dims.lt(index, length)), Bound.MESSAGE, index, length)
    return dims.select(dims.lt(index, 0), index + length, index)


def at(x: Tensor, axis: int, index: Size) -> Tensor:
    """`x[index]` on one axis, which disappears. A negative index counts from the end."""
    axis = normal_axis(axis, x.rank)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    if x.shape[axis] == 0 and isinstance(index, dims.Dim) and (tracer := trace.current()) is not None:
        # A loop over an empty axis is traced for its shapes and never runs, so fail only when reached.
        tracer.record(Check(0, Bound.MESSAGE, (index, 0)), ())
        return broadcast_to(constant(np.zeros((), x.dtype)), shape)
    return reshape(narrow(x, axis, _position(index, x.shape[axis]), 1), shape)


def _bounded(index: Tensor, length: Size) -> Tensor:
    if not dtypes.is_integer(index.dtype):
        raise OperandError(f"indices must be integers, not {dtypes.NAMES[index.dtype]}")
    node = index.value.node
    if node is not None and isinstance(node.prim, Broadcast) and trace.assume(dims.gt(index.size, 0)):
        return apply(node.prim, _bounded(Tensor(node.inputs[0]), length))  # check each index once
    if node is not None and isinstance(node.prim, NonZero) and dims.le(node.inputs[0].size, length) == 1:
        return index
    if _is_from_table_in_range(index.value, length) or _is_clamped(index.value, length):
        return cast(index, INT64)
    index = cast(index, INT64)
    if (known := index.known) is not None and known.size and known.min() >= 0:
        _position(int(known.max()), length)
        return index
    return apply(Bound(length), index)


def _is_clamped(index: Value, length: Size) -> bool:
    """Whether it is `min(max(x, low), high)` for two numbers in range, and at most widened since."""
    if index.node is not None and isinstance(index.node.prim, Cast) and index.node.inputs[0].dtype == INT32:
        index = index.node.inputs[0] if index.dtype == INT64 else index
    for op in ("min", "max"):
        if index.node is None or not isinstance(index.node.prim, Map) or index.node.prim.op != op:
            return False
        index, limit = index.node.inputs
        if limit.data is None or limit.size != 1 or limit.data.item() < 0:
            return False
        if dims.lt(int(limit.data.item()), length) != 1:
            return False
    return True


def _is_from_table_in_range(index: Value, length: Size) -> bool:
    """Any part of a constant, such as the first few of a table of positions, is in range if all of it is."""
    source = index
    while source.node is not None and isinstance(source.node.prim, View):
        (source,) = source.node.inputs
    table = None if source is index else trace.contents(source)
    return (
        table is not None and table.size > 0 and table.min() >= 0 and dims.lt(int(table.max()), length) == 1
    )


def _prepared(x: Tensor, indices: Sequence[Tensor], axis: int) -> tuple[list[Tensor], Shape]:
    if axis + len(indices) > x.rank:
        raise OperandError(f"{axis + len(indices)} indices are too many for a tensor of rank {x.rank}")
    shape = broadcast_shapes(*(index.shape for index in indices))
    prepared = []
    for index, length in zip(indices, x.shape[axis:]):
        if _counts_up(index):
            require(dims.le(index.size, length), Bound.MESSAGE, index.size - 1, length)
        else:
            index = _bounded(index, length)
        prepared.append(aligned(reshape(index, (1,) * (len(shape) - index.rank) + index.shape), shape))
    return prepared, shape


def _counts_up(index: Tensor) -> bool:
    """Whether this is `iota`, perhaps reshaped."""
    node = index.value.node
    if node is not None and isinstance(node.prim, Reshape):
        node = node.inputs[0].node
    return node is not None and isinstance(node.prim, Iota)


def gather(x: Tensor, indices: Sequence[Tensor], axis: int = 0) -> Tensor:
    """NumPy's `x[:, ..., :, i, j, ...]`, with the first index at `axis`.

    The indices broadcast together. Negative ones count from the end, and one out of range is an error.
    """
    axis = normal_axis(axis, x.rank)
    if len(indices) == 1 and indices[0].size == 1 and symbolic.elements_of(indices[0].value) is not None:
        shape = x.shape[:axis] + indices[0].shape + x.shape[axis + 1 :]
        return reshape(at(x, axis, indices[0].as_size()), shape)
    prepared, shape = _prepared(x, indices, axis)
    return apply(Gather(x.shape[:axis] + shape + x.shape[axis + len(indices) :], axis), x, *prepared)


def pick(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, unchecked: the caller has kept the int64 indices in range."""
    return apply(Gather(index.shape + table.shape[1:], 0), table, index)


def element_indices(index: Tensor, axis: int) -> list[Tensor]:
    """Indices for every axis: `index` on this one, and each element's own position on the others."""
    axis = normal_axis(axis, index.rank)
    return [index if i == axis else along(iota(n), i, index.rank) for i, n in enumerate(index.shape)]


def take_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if index.rank != x.rank:
        raise OperandError(f"the indices have rank {index.rank}, but the data has rank {x.rank}")
    return gather(x, element_indices(index, axis))


def scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, combiner: str | None = None) -> Tensor:
    """A copy of `x` after `x[i, j, ...] = updates`, or after combining by `add`, `mul`, `min` or `max`.

    Updates apply in row-major order. The indices are as for `gather`.
    """
    dtype = same_dtype(x, updates)
    prepared, shape = _prepared(x, indices, 0)
    updates = broadcast_to(updates, shape + x.shape[len(indices) :])
    if updates.size == 0:
        return x
    if combiner is not None:
        x, updates = widen(x), widen(updates)
        if combiner == "add":  # every update may fall on one element
            total = sum_type(x.dtype, dims.bounds(dims.product(shape))[1])
            x, updates = cast(x, total), cast(updates, total)
        if dtype == BOOL:
            combiner = {"add": "max", "mul": "min"}.get(combiner, combiner)
    return cast_lazily(apply(Scatter(x.shape, combiner), x, updates, *prepared), dtype)


def argsort(x: Tensor, axis: int, *, descending: bool = False) -> Tensor:
    """Equal elements keep their order. NaN counts as the largest value."""
    axis = normal_axis(axis, x.rank)
    return apply(Argsort(descending, axis, x.shape[axis]), widen(x))


def top(x: Tensor, axis: int, count: Size, *, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `count` elements in the order of `argsort`, and their positions. The axis has that many."""
    positions = apply(Argsort(descending, normal_axis(axis, x.rank), count), widen(x))
    return apply(Gather(positions.shape, 0), x, *element_indices(positions, axis)), positions


def suppress(
    boxes: Tensor, scores: Tensor, limit: Size, tolerated: Tensor, least: Tensor | None, *, centred: bool
) -> Tensor:
    """Non-maximum suppression, as `Suppress` describes it."""
    operands = [boxes, scores, tolerated, *([] if least is None else [least])]
    dtype = FLOAT64 if FLOAT64 in (boxes.dtype, scores.dtype) else FLOAT32
    return apply(Suppress(limit, centred), *(cast(x, dtype) for x in operands))


def nonzero(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are true, as a vector whose length depends on data."""
    mask = reshape(cast(mask, BOOL), [mask.size])
    tracer = trace.current()
    if mask.held.is_constant or tracer is None:
        return constant(np.flatnonzero(mask.numpy()), INT64)
    key = (NonZero, mask.value)
    if (node := tracer.recall(key)) is None:
        prim = NonZero(tracer.fresh(high=mask.size))
        node = tracer.record(prim, [mask.value], [prim.infer(mask.value)], key=key)
    return Tensor(node.outputs[0])
