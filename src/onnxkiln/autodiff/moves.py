"""Rules for the primitives that move elements: each cotangent goes back to where its element came from."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL
from onnxkiln.dims import Shape, Size
from onnxkiln.ir.indexing import Broadcast, Concat, Gather, Pad, Slice, Transpose
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply


def summed_to(g: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast of the axes that are known to have length 1."""
    lengths = (1,) * (g.rank - len(shape)) + shape
    return tn.reduce_sum(g, [axis for axis, n in enumerate(lengths) if n == 1], keepdims=True)


def spread(g: Tensor, indices: Sequence[Tensor], axis: int, lengths: Shape) -> Tensor:
    """Undo `gather(x, indices, axis)`, where the indexed axes of `x` have these lengths."""
    rank = indices[0].rank
    before, after = g.shape[:axis], g.shape[axis + rank :]
    updates = _exchanged(g, axis, rank)
    total = tn.scatter(tn.full([*lengths, *before, *after], 0, g.dtype), indices, updates, "add")
    return _exchanged(total, len(lengths), axis)


def _exchanged(x: Tensor, first: int, second: int) -> Tensor:
    """With its first axes and the `second` that follow them in each other's place."""
    return tn.transpose(x, [*range(first, first + second), *range(first), *range(first + second, x.rank)])


def padded_on(x: Tensor, axis: int, before: Size, after: Size, fill: float = 0) -> Tensor:
    return tn.pad(x, [(before, after)] + [(0, 0)] * (x.rank - 1 - axis), fill=fill)


def of_transpose(prim: Transpose, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    return tn.transpose(g, [prim.order.index(axis) for axis in range(g.rank)])


def of_broadcast(prim: Broadcast, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    (x,) = xs
    g = summed_to(g, x.shape)
    for axis in prim.unsure:
        if (n := x.shape[axis]) != g.shape[axis]:
            g = spread(g, [tn.minimum(tn.iota(g.shape[axis]), n - 1)], axis, (n,))
    return g


def cut_axes(prim: Slice, shape: Shape) -> list[int]:
    """The axes on which a slice of a tensor of this shape is not the whole."""
    spans = zip(prim.starts, prim.steps, prim.shape, shape)
    return [axis for axis, (start, step, count, n) in enumerate(spans) if (start, step, count) != (0, 1, n)]


def places(prim: Slice, axis: int) -> Tensor:
    return tn.iota(prim.shape[axis]) * prim.steps[axis] + prim.starts[axis]


def of_slice(prim: Slice, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    (x,) = xs
    for axis in cut_axes(prim, x.shape):
        start, step, count, n = prim.starts[axis], prim.steps[axis], prim.shape[axis], x.shape[axis]
        if step == 1:
            g = padded_on(g, axis, start, n - start - count)
        elif step == -1:
            g = padded_on(tn.flip(g, axis), axis, start + 1 - count, n - start - 1)
        else:
            g = spread(g, [places(prim, axis)], axis, (n,))
    return g


def of_pad(prim: Pad, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    x = xs[0]
    if position == 1:
        is_fill = apply(prim, tn.full(x.shape, False, BOOL), tn.constant(True))
        return tn.reduce_sum(tn.where(is_fill, g, 0))
    if prim.mode == "constant":
        return apply(Slice(x.shape, prim.before, (1,) * x.rank), g)
    for axis, (n, before, total) in enumerate(zip(x.shape, prim.before, prim.shape)):
        if n != total:
            room = dims.maximum(n, 1)  # an empty axis may be padded if the result is empty too
            sources = apply(Pad((total + room - n,), (before,), prim.mode), tn.iota(room))
            g = tn.narrow(spread(g, [tn.narrow(sources, 0, 0, total)], axis, (room,)), axis, 0, n)
    return g


def of_concat(prim: Concat, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    start = sum(x.shape[prim.axis] for x in xs[:position])
    return tn.narrow(g, prim.axis, start, xs[position].shape[prim.axis])


def of_gather(prim: Gather, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    x, *indices = xs
    return spread(g, indices, prim.axis, x.shape[prim.axis : prim.axis + len(indices)])
