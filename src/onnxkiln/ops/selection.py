"""Operators that pick elements by their values."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT64, STRING
from onnxkiln.errors import OperandError
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor


@op("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    if dtypes.is_numeric(x.dtype):
        found = tn.nonzero(x)
    else:
        found = tn.nonzero(~tn.equal(x, tn.constant("" if x.dtype == STRING else 0, x.dtype)))
    if x.rank == 0:
        return tn.full([0, found.size], 0, INT64)
    coordinates: list[Tensor] = []
    for length in x.shape[:0:-1]:
        coordinates.insert(0, tn.fmod(found, length))
        found = found / length
    return tn.stack([found, *coordinates], 0)


@op("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1:
        raise OperandError(f"expected a vector as the condition, found shape {list(condition.shape)}")
    return tn.gather(tn.flatten(x) if axis is None else x, [tn.nonzero(condition)], axis or 0)


@op("TopK")
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    choice("sorted", sorted, 0, 1)  # 0 allows any order, and so this one
    count, length = k.as_size(), x.shape[tn.normal_axis(axis, x.rank)]
    fits = dims.all_of(dims.ge(count, 0), dims.le(count, length))
    tn.require(fits, "k is {}, but the axis has length {}", count, length)
    return tn.top(x, axis, dims.maximum(count, 0), descending=bool(largest))


@op("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    choice("sorted", sorted, 0, 1)
    x, axis = (tn.flatten(x), 0) if axis is None else (x, axis)
    slices = tn.move_axis(x, axis, 0)
    rows = tn.reshape(slices, [slices.shape[0], dims.product(slices.shape[1:])])
    order = _lexical_order(rows)
    starts = _starts_of_runs(rows, order)
    firsts = tn.pick(order, tn.nonzero(starts))
    groups = tn.cumulate("add", tn.cast(starts, INT64), 0) - 1
    if not sorted:
        appearance = tn.argsort(firsts, 0)
        firsts, groups = tn.pick(firsts, appearance), tn.pick(tn.argsort(appearance, 0), groups)
    inverse = tn.scatter(tn.full(order.shape, 0, INT64), [order], groups)
    counts = tn.scatter(tn.full(firsts.shape, 0, INT64), [groups], tn.scalar(1, INT64), "add")
    return tn.gather(x, [firsts], axis), firsts, inverse, counts


def _lexical_order(rows: Tensor) -> Tensor:
    """A stable sort by each column in turn, from the last to the first."""
    if rows.shape[1] == 1:
        return tn.argsort(tn.flatten(rows), 0)

    def step(column: dims.Size, states: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        keys = tn.gather(tn.at(tn.flip(rows, 1), 1, column), states)
        return None, [tn.gather(states[0], [tn.argsort(keys, 0)])], []

    order: Tensor = tn.loop(rows.shape[1], None, [tn.iota(rows.shape[0])], step)[0][0]
    return order


def _starts_of_runs(rows: Tensor, order: Tensor) -> Tensor:
    """Whether each row, in this order, differs from the one before it. All NaNs count as one value."""
    positions = tn.iota(rows.shape[0])
    row, before = tn.pick(rows, order), tn.pick(rows, tn.pick(order, tn.maximum(positions - 1, 0)))
    same = tn.equal(row, before)
    if dtypes.is_float(rows.dtype):
        same |= tn.is_nan(row) & tn.is_nan(before)
    return tn.equal(positions, 0) | ~tn.reduce_min(same, 1)
