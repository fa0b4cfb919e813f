"""Primitives that work on each step alone, and reshapes."""

import math

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.dims import Size
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.elementwise import Bitcast, Cast, Cumulate, Iota, Map, Reduce
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node
from onnxkiln.ir.indexing import Bound, Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose, Windows
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul
from onnxkiln.ir.ordering import Argsort
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.trees import Trees
from onnxkiln.streams.along.calls import BlockRun, reshaped
from onnxkiln.streams.along.lengths import Refusal, is_timed, so_far
from onnxkiln.streams.along.plan import Action, Plan, reserve_history
from onnxkiln.streams.along.signals import Frame, Place, Signal, replaced

ACROSS = "it works across the whole axis"


def moved_axis(plan: Plan, node: Node, position: int, axis: int) -> int | None:
    """Where an operand's axis is in the result, if the primitive treats each of its positions alone."""
    old, new = plan.shape(node.inputs[position]), plan.shape(node.outputs[0])
    aligned = axis + len(new) - len(old)
    match node.prim:
        case Map() | Cast() | Bitcast() | Broadcast() | Bound():
            return aligned
        case MatMul() if axis != len(old) - 1 - position:
            return aligned
        case Conv() | ConvTranspose() | Trees() | Fourier() | Determinant() | OverlapAdd():
            return axis if position == axis == 0 else None
        case Transpose(_, order):
            return order.index(axis)
        case Reduce(_, axes) if axis not in axes:
            return axis - sum(gone < axis for gone in axes)
        case Cumulate(_, along) | Argsort(_, along) | Concat(_, along) if axis != along:
            return axis
        case Slice(_, starts, steps) if (starts[axis], steps[axis], new[axis]) == (0, 1, old[axis]):
            return axis
        case Pad() if new[axis] == old[axis]:
            return axis
        case Windows(_, strides) if axis < len(old) - len(strides):
            return axis
        case Gather(_, first) if position > 0:
            return first + axis
        case Gather(_, first) if not first <= axis < first + len(node.inputs) - 1:
            return axis if axis < first else aligned
        case Gather(_, first) if index := _own_positions(plan, node):
            return first + index.place.axis
    return None


def _own_positions(plan: Plan, node: Node) -> Signal | None:
    """The index of a Gather on its data's time axis, if that only says for each step where it is."""
    if not isinstance(node.prim, Gather) or (x := plan.signals.get(node.inputs[0])) is None:
        return None
    if not 0 <= x.place.axis - node.prim.axis < len(node.inputs) - 1:
        return None
    value = node.inputs[1 + x.place.axis - node.prim.axis]
    index, maker = plan.signals.get(value), value.node
    if maker is not None and isinstance(maker.prim, Reshape):
        maker = maker.inputs[0].node
    if index is None or maker is None or not isinstance(maker.prim, Iota) or not x.place.is_plain:
        return None
    return index if plan.long(maker.prim.length) == index.shape[index.place.axis] else None


def stepwise(plan: Plan, node: Node) -> Action | None:
    """None if the primitive reads other steps than the one that it computes."""
    places = set()
    for position, value in enumerate(node.inputs):
        if signal := plan.signals.get(value):
            if (axis := moved_axis(plan, node, position, signal.place.axis)) is None:
                return None
            places.add(signal.place._replace(axis=axis))
    if len(places) > 1:
        raise Refusal("it relates every step to every other")
    prim, operands = node.prim, plan.operands(node)
    require_untimed(plan, node, "shape")
    if isinstance(prim, Transpose | Slice):  # padding may wait for a window to read it
        result = plan.add_signal(node, places.pop(), operands[0].frame, operands[0].fill)
    else:
        result = plan.add_signal(node, places.pop(), plan.common_frame(operands))
    blank = np.zeros((), np.int64) if isinstance(prim, Bound) and result.frame.first < 0 else None
    index = _own_positions(plan, node)

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        blocks = {x.value: call.read(x, start, count, blank) for x in operands}
        if index is not None:
            blocks[index.value] -= start
        inputs = [blocks[x] if x in blocks else call.get(x) for x in node.inputs]
        sized = {"shape": call.shape_of(result, count)} if hasattr(prim, "shape") else {}
        call.write(result, call.compute(prim, inputs, **sized), count)

    return step


def require_untimed(plan: Plan, node: Node, *but: str) -> None:
    """Only these fields of the primitive may depend on the signal's length."""
    for name, item in vars(node.prim).items():
        sizes = [n for n in (item if isinstance(item, tuple) else [item]) if isinstance(n, dims.Dim)]
        if name not in but and is_timed(*map(plan.long, sizes)):
            raise Refusal("it depends on the length of the whole axis")


def source(plan: Plan, node: Node) -> Action:
    """A signal that is made from no other: the steps' numbers, or one value for all steps."""
    shape = plan.shape(node.outputs[0])
    if not isinstance(node.prim, Iota | Broadcast):
        raise Refusal("it depends on the length of the whole axis")
    axis = next(axis for axis, length in enumerate(shape) if is_timed(length))
    result = plan.add_signal(node, Place(axis), Frame.up_to(so_far(shape[axis])))

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        if isinstance(node.prim, Iota):
            block = tn.iota(count) + start
        else:
            block = call.compute(node.prim, [call.get(node.inputs[0])], shape=call.shape_of(result, count))
        call.write(result, block, count)

    return step


def reshape(plan: Plan, node: Node) -> Action:
    """Each `down` steps of the operand become `up` steps of the result."""
    (x,), new = plan.operands(node), plan.shape(node.outputs[0])
    axis = next((axis for axis, length in enumerate(new) if is_timed(length)), None)
    if axis is None or is_timed(*replaced(new, axis, 0)):
        raise Refusal("its shape fits only some lengths of the axis")
    old_before = dims.product(x.shape[: x.place.axis]) * x.place.outer
    old_after = dims.product(x.shape[x.place.axis + 1 :]) * x.place.inner
    new_before, new_after = dims.product(new[:axis]), dims.product(new[axis + 1 :])
    if 0 in (old_before, old_after) or old_before % new_before != 0:
        raise Refusal("it cuts the axis into parts whose lengths depend on the whole")
    up, down, inner = _ratio(old_after, new_after)
    place = Place(axis, old_before // new_before, inner)
    if up == down:
        result = plan.add_signal(node, place, x.frame, x.fill)
    else:
        result = plan.add_signal(node, place, Frame.up_to(x.frame.end // down * up))
        reserve_history(x, result.frame, lambda start: start // up * down)

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        groups = count // up
        block = call.read(x, start // up * down, groups * down)
        call.write(result, reshaped(block, call.shape_of(result, groups * up)), groups * up)

    return step


def _ratio(old: Size, new: Size) -> tuple[int, int, Size]:
    """`old / new` as `up / down * rest`, where only the rest has symbols."""
    a, b = (math.gcd(*(coefficient for _, coefficient in dims.terms_of(size))) for size in (old, new))
    if (old // a) % (new // b) != 0:
        raise Refusal("it groups the steps by a number that is not fixed")
    return a // math.gcd(a, b), b // math.gcd(a, b), (old // a) // (new // b)
