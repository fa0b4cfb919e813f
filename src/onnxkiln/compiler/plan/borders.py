"""Padding: the operand is written into the middle of the result, and these kernels fill in the rest."""

from collections.abc import Iterator, Sequence

from onnxkiln import dims
from onnxkiln.compiler.buffers import BufferView
from onnxkiln.compiler.expr import Const, Element, Expr, Store
from onnxkiln.compiler.indices import nest
from onnxkiln.compiler.kernels import Nest
from onnxkiln.compiler.plan.placement import Placement
from onnxkiln.dims import Size
from onnxkiln.ir.graph import Node, Value
from onnxkiln.ir.indexing import Pad


def filler(value: Value, placement: Placement) -> Expr:
    if value.data is not None:
        return Const.of(value.data, value.dtype)
    view = placement.locate(value)
    return Element(value.dtype, (), view.buffer, view.address(()))


def kernels(node: Node, view: BufferView, order: Sequence[int], fill: Expr | None = None) -> Iterator[Nest]:
    """One kernel for each padded axis, innermost first. Each also covers the borders made before it."""
    prim, x = node.prim, node.inputs[0]
    assert isinstance(prim, Pad)
    lengths, offsets = list(x.shape), list(prim.before)
    for axis in reversed(order):
        n, before, total = x.shape[axis], prim.before[axis], prim.shape[axis]
        if total != n:
            loops, index = nest((*lengths[:axis], total - n, *lengths[axis + 1 :]), order)
            at = [i + offset for i, offset in zip(index, offsets)]
            at[axis] = index[axis] + n * dims.ge(index[axis], before)
            target = Element(x.dtype, (), view.buffer, view.address(tuple(at)))
            at[axis] = before + _source(prim.mode, at[axis] - before, n)
            value = fill or Element(x.dtype, (), view.buffer, view.address(tuple(at)))
            yield Nest(loops, Store(x.dtype, (target, value)), (node.origin,))
        lengths[axis], offsets[axis] = total, 0


def _source(mode: str, position: Size, length: Size) -> Size:
    if mode == "wrap":
        return position % length
    if mode == "reflect":
        period = dims.maximum(2 * length - 2, 1)
        return dims.minimum(position % period, -position % period)
    return dims.clamp(position, 0, length - 1)
