"""The gathers and the scatters."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT64, INT64, UINT64
from onnxkiln.dims import Shape
from onnxkiln.errors import OperandError
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor


@op("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return tn.gather(data, [indices], axis)


@op("GatherElements", since=11)
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return tn.take_along(data, indices, axis)


@op("GatherND", since=11)
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < min(data.rank, indices.rank):
        raise OperandError(f"batch_dims is {batch_dims}, but the ranks are {data.rank} and {indices.rank}")
    _require_shape("the batch axes of the indices", indices.shape[:batch_dims], data.shape[:batch_dims])
    depth = 1 if data.rank == batch_dims + 1 else int(indices.shape[-1])
    tn.require(depth > 0, "the last axis of the indices is empty")
    coordinates = _coordinates(indices, depth)
    return tn.gather(data, [*_positions(indices.shape[:batch_dims], indices.rank - 1), *coordinates])


@op("Scatter", since=9)
@op("ScatterElements", since=11)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if indices.rank != data.rank:
        raise OperandError(f"the indices have rank {indices.rank}, but the data has rank {data.rank}")
    _require_shape("the updates", updates.shape, indices.shape)
    return _scatter(data, tn.element_indices(indices, axis), updates, reduction)


@op("ScatterND", since=11)
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = data.rank + indices.rank - 1 - updates.rank
    if indices.rank == 0 or not 0 <= depth <= data.rank:
        raise OperandError(f"the ranks {data.rank}, {indices.rank} and {updates.rank} do not fit together")
    coordinates = _coordinates(indices, depth)
    _require_shape("the updates", updates.shape, indices.shape[:-1] + data.shape[depth:])
    if coordinates:
        return _scatter(data, coordinates, updates, reduction)
    # An empty tuple addresses the whole tensor.
    whole = tn.full(indices.shape[:-1], 0, INT64)
    return tn.squeeze(_scatter(tn.unsqueeze(data, 0), [whole], updates, reduction), 0)


@op("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    choice("mode", mode, "linear", "circular")
    axis = tn.normal_axis(axis, cache.rank)
    if axis == 0:
        raise OperandError("the sequence axis cannot be the batch axis")
    prefix, room = cache.shape[:axis], cache.shape[axis]
    length = update.shape[axis] if update.rank == cache.rank else room
    _require_shape("the update", update.shape, (*prefix, length, *cache.shape[axis + 1 :]))
    tn.require(dims.le(length, room), "an update of length {} does not fit a cache of {}", length, room)
    *leading, slots = _positions((*prefix, length), axis + 1)
    if write_indices is not None:
        _require_shape("the write indices", write_indices.shape, prefix[:1])
        tn.require_all(write_indices >= 0, "a write index is negative")
        slots = slots + tn.along(write_indices, 0, axis + 1)
        if mode == "circular":
            slots = slots % room
    return tn.scatter(cache, [*leading, slots], update)


def _require_shape(what: str, found: Shape, expected: Shape) -> None:
    same = len(found) == len(expected) and dims.all_of(*map(dims.eq, found, expected))
    tn.require(same, f"expected shape {{}} for {what}, found {{}}", expected, found)


def _positions(lengths: Shape, rank: int) -> list[Tensor]:
    """Indices that run over the leading axes."""
    return [tn.along(tn.iota(length), axis, rank) for axis, length in enumerate(lengths)]


def _coordinates(tuples: Tensor, depth: int) -> list[Tensor]:
    _require_shape("the indices", tuples.shape, (*tuples.shape[:-1], depth))
    return [tn.at(tuples, -1, i) for i in range(depth)]


def _scatter(data: Tensor, indices: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    choice("reduction", reduction, "none", "add", "mul", "max", "min", "mean")
    if reduction == "none":
        return tn.scatter(data, indices, updates)
    kinds = {"add": "biufc", "mul": "biufc", "mean": "iuf"}.get(reduction, "biuf")
    if dtypes.widened(data.dtype).kind not in kinds:
        raise OperandError(f"the reduction '{reduction}' is not defined for {dtypes.NAMES[data.dtype]}")
    if reduction == "mean":
        return tn.cast_lazily(_scatter_mean(data, indices, updates), data.dtype)
    return tn.scatter(data, indices, updates, reduction)


def _scatter_mean(data: Tensor, indices: Sequence[Tensor], updates: Tensor) -> Tensor:
    """A mean always fits its type, but a sum may not: so the terms are divided before they are added."""
    wide = FLOAT64 if dtypes.is_float(data.dtype) else UINT64 if data.dtype == UINT64 else INT64
    data, updates = tn.cast(data, wide), tn.cast(updates, wide)
    counts = tn.scatter(tn.full(data.shape, 1, wide), indices, tn.scalar(1, wide), "add")
    peers = tn.gather(counts, indices)
    quotients = tn.scatter(data / counts, indices, updates / peers, "add")
    if wide == FLOAT64:
        return quotients
    rests = tn.scatter(tn.fmod(data, counts), indices, tn.fmod(updates, peers), "add")
    return quotients + (rests - rests % counts) / counts
