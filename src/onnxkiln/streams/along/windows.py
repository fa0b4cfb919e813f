"""Primitives that read steps at a fixed distance: windows, padding, crops and delays."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Size
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node
from onnxkiln.ir.indexing import Concat, Pad, Slice, Windows
from onnxkiln.ir.kernels import Conv, ConvTranspose
from onnxkiln.streams.along.calls import BlockRun
from onnxkiln.streams.along.lengths import (
    Refusal,
    after,
    earliest,
    is_timed,
    require_fixed,
    so_far,
    upper_bound,
)
from onnxkiln.streams.along.plan import Action, Plan, reserve_history, uniform
from onnxkiln.streams.along.signals import Frame, Signal, replaced
from onnxkiln.streams.along.stepwise import ACROSS
from onnxkiln.tensor import Tensor


def only_signal(plan: Plan, node: Node) -> Signal:
    """The first operand, which must be the only one with the axis, and have the axis to itself."""
    x, *others = plan.operands(node)
    if others or x.value in node.inputs[1:]:
        raise Refusal(ACROSS)
    if not x.place.is_plain:
        raise Refusal("it moves along an axis in which the steps are mixed with another axis")
    return x


def _add_result(plan: Plan, node: Node, x: Signal, available: Size) -> Signal:
    """No block goes past what the whole run would give if the signal ended there."""
    length = plan.shape(node.outputs[0])[x.place.axis]
    end = earliest([available, so_far(length)]) if is_timed(length) else available
    return plan.add_signal(node, x.place, Frame.up_to(end))


def _others(plan: Plan, call: BlockRun, sizes: dims.Shape, axis: int, size: Size) -> dims.Shape:
    """A primitive's sizes for a call, with this one on the time axis."""
    return replaced(call.shape(tuple(map(plan.long, replaced(sizes, axis, 0)))), axis, size)


def _require_fixed_elsewhere(plan: Plan, sizes: dims.Shape, axis: int) -> None:
    if is_timed(*map(plan.long, replaced(sizes, axis, 0))):
        raise Refusal("it depends on the length of the whole axis")


def _geometry(node: Node, prim: Conv | Windows | Fourier, axis: int) -> tuple[Size, Size]:
    """The stride and the span on an axis of the operand."""
    if isinstance(prim, Fourier):
        if axis != 1:
            raise Refusal(ACROSS)
        return prim.step, prim.length
    axis -= len(node.inputs[0].shape)  # from the end, as are the taps, strides and dilations
    if -axis > len(prim.strides):
        raise Refusal(ACROSS)
    taps = node.inputs[1].shape if isinstance(prim, Conv) else prim.shape
    return prim.strides[axis], (taps[axis] - 1) * prim.dilations[axis] + 1


def window(plan: Plan, node: Node, prim: Conv | Windows | Fourier) -> Action:
    x = only_signal(plan, node)
    stride, span = (require_fixed(size, "its window") for size in _geometry(node, prim, x.place.axis))
    result = _add_result(plan, node, x, (x.frame.end - span) // stride + 1)
    reserve_history(x, result.frame, lambda start: start * stride)

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        block = call.read(x, start * stride, dims.maximum((count - 1) * stride + span, 0))
        inputs = [block, *map(call.get, node.inputs[1:])]
        call.write(result, call.compute(prim, inputs, shape=call.shape_of(result, count)), count)

    return step


def transposed(plan: Plan, node: Node, prim: ConvTranspose) -> Action:
    """A position is final once every step that adds to it has come."""
    x = only_signal(plan, node)
    if (axis := x.place.axis - 2) < 0:
        raise Refusal(ACROSS)
    _require_fixed_elsewhere(plan, prim.crops, axis)
    stride, crop = (
        prim.strides[axis],
        require_fixed(plan.long(prim.crops[axis]), "what it crops at the start"),
    )
    span = (require_fixed(node.inputs[1].shape[2 + axis], "the length of its window") - 1) * prim.dilations[
        axis
    ] + 1

    def lowest(start: Size) -> Size:
        return (start + crop - max(span - stride, 0)) // stride

    result = _add_result(plan, node, x, x.frame.end * stride - crop)
    reserve_history(x, result.frame, lowest)
    blank = tn.constant(0, x.value.dtype).numpy() if x.frame.first < 0 or x.padding != 0 else None

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        low = lowest(start)
        block = call.read(x, low, dims.maximum(dims.ceil_div(start + count + crop, stride) - low, 0), blank)
        crops = _others(plan, call, prim.crops, axis, start + crop - low * stride)
        inputs = [block, call.get(node.inputs[1])]
        call.write(result, call.compute(prim, inputs, shape=call.shape_of(result, count), crops=crops), count)

    return step


def crop(plan: Plan, node: Node, prim: Slice) -> Action:
    x = only_signal(plan, node)
    axis = x.place.axis
    _require_fixed_elsewhere(plan, prim.starts, axis)
    _require_fixed_elsewhere(plan, prim.steps, axis)
    stride, first = require_fixed(plan.long(prim.steps[axis]), "its step"), plan.long(prim.starts[axis])
    if stride < 0:
        raise Refusal("it goes through the axis backwards")
    if not is_timed(plan.long(prim.shape[axis])):
        return _last_steps(plan, node, prim, x, first)
    skipped = require_fixed(first, "where it starts")
    result = _add_result(plan, node, x, dims.ceil_div(x.frame.end - skipped, stride))
    reserve_history(x, result.frame, lambda start: start * stride + skipped)

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        block = call.read(x, start * stride + skipped, dims.maximum((count - 1) * stride + 1, 0))
        shape, starts = call.shape_of(result, count), _others(plan, call, prim.starts, axis, 0)
        if shape != block.shape or any(n != 0 for n in starts) or any(n != 1 for n in prim.steps):
            block = call.compute(prim, [block], shape=shape, starts=starts)
        call.write(result, block, count)

    return step


def _last_steps(plan: Plan, node: Node, prim: Slice, x: Signal, first: Size) -> Action:
    """A fixed number of steps, counted from the end, is a value so far."""
    if not is_timed(first):
        raise Refusal("it takes a fixed part of the axis")
    axis, lowest = x.place.axis, so_far(first)
    length = require_fixed(plan.long(prim.shape[axis]), "its length")
    if prim.steps[axis] != 1:
        raise Refusal("which steps it takes depends on where the signal ends")
    if upper_bound(lowest + length - x.frame.end) > 0:
        plan.require_complete(x, node.origin)
        raise Refusal("the steps that it takes are known only for some lengths")
    x.history = max(x.history, upper_bound(x.frame.end - lowest))
    plan.summaries[node.outputs[0]] = Refusal(
        "it takes the last steps, and earlier ones read them", node.origin
    )

    def step(call: BlockRun) -> None:
        shape = call.shape(plan.shape(node.outputs[0]))
        block = call.read(x, after(lowest, call.seen + call.steps), length)
        starts = _others(plan, call, prim.starts, axis, 0)
        call.values[node.outputs[0]] = call.compute(prim, [block], shape=shape, starts=starts)

    return step


def pad(plan: Plan, node: Node, prim: Pad) -> Action:
    """Padding at the end is never computed, so whatever needs it is late."""
    x = only_signal(plan, node)
    axis = x.place.axis
    _require_fixed_elsewhere(plan, prim.before, axis)
    width = require_fixed(plan.long(prim.before[axis]), "its padding at the start")
    if width and prim.mode != "constant":
        why = "repeats a step before that has come" if prim.mode == "edge" else "looks ahead"
        raise Refusal(f"padding in {prim.mode} mode {why}")
    fill = uniform(node.inputs[1]) if width else None
    if width and fill is None:
        raise Refusal("the value that it pads with is not a constant")
    result, frame = _delayed(plan, node, x, width, fill)

    def step(call: BlockRun) -> None:
        start, count = call.span(frame)
        block, shape = (
            call.read(x, start, count, fill if frame.first < 0 else None),
            call.shape_of(result, count),
        )
        if shape != block.shape:
            before = _others(plan, call, prim.before, axis, 0)
            block = call.compute(prim, [block, *map(call.get, node.inputs[1:])], shape=shape, before=before)
        call.write(result, block, count)

    return step


def _delayed(plan: Plan, node: Node, x: Signal, width: int, fill: Array | None) -> tuple[Signal, Frame]:
    """The result that has `width` elements of padding before `x`, and the frame to read `x` in."""
    frame = plan.common_frame([x])
    return plan.add_signal(node, x.place, frame.shifted(width), fill), frame


def concat(plan: Plan, node: Node, prim: Concat) -> Action:
    """One signal, with anything of a fixed length before it. What is after it is as padding at the end."""
    x, *others = [plan.signals[value] for value in node.inputs if value in plan.signals]
    if others or not x.place.is_plain:
        raise Refusal("it puts one signal after the end of another")
    axis, heads = prim.axis, node.inputs[: node.inputs.index(x.value)]
    width = sum(
        require_fixed(plan.long(head.shape[axis]), "the length of what it puts first") for head in heads
    )
    fill = uniform(heads[0]) if len(heads) == 1 else None
    if fill is not None or not width:
        result, frame = _delayed(plan, node, x, width, fill)

        def padded(call: BlockRun) -> None:
            start, count = call.span(frame)
            call.write(result, call.read(x, start, count, fill if frame.first < 0 else None), count)

        return padded

    result = plan.add_signal(node, x.place, Frame.up_to(x.frame.end + width))
    reserve_history(x, result.frame, lambda start: start - width)

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        positions = tn.iota(count) + start
        head: Tensor = tn.concat([call.get(value) for value in heads], axis)
        early = tn.gather(head, [tn.clip(positions, 0, width - 1)], axis)
        is_early = tn.along(positions < width, axis, head.rank)
        call.write(result, tn.where(is_early, early, call.read(x, start - width, count)), count)

    return step
