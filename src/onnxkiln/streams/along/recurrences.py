"""Primitives that carry a state from step to step: running sums, and loops over the axis."""

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL, FLOAT64
from onnxkiln.dims import Size
from onnxkiln.ir import constants, scalars
from onnxkiln.ir.control import Check, Guard, Loop
from onnxkiln.ir.elementwise import Cumulate
from onnxkiln.ir.graph import Node, Value
from onnxkiln.ir.indexing import Slice
from onnxkiln.streams.along.calls import BlockRun, joined, part
from onnxkiln.streams.along.lengths import Refusal, earliest, is_timed, so_far
from onnxkiln.streams.along.plan import Action, Plan, reserve_history, uniform
from onnxkiln.streams.along.signals import Frame, Place, replaced
from onnxkiln.streams.along.windows import only_signal
from onnxkiln.tensor import Tensor


def cumulate(plan: Plan, node: Node, prim: Cumulate) -> Action:
    """The total is carried in float64, as it is within a whole run."""
    x = only_signal(plan, node)
    axis, dtype = prim.axis, x.value.dtype
    wide = FLOAT64 if dtype.kind == "f" else dtype
    neutral = np.array(scalars.identity(prim.op, dtype), dtype)
    total = plan.add_state("total", replaced(x.shape, axis, 1), neutral.astype(wide))
    result = plan.add_signal(node, x.place, plan.common_frame([x]))

    def step(call: BlockRun) -> None:
        start, count = call.span(result.frame)
        block = call.read(x, start, count, neutral if result.frame.first < 0 else None)
        totals = tn.cumulate(prim.op, joined(call.states[total], tn.cast(block, wide), axis), axis)
        call.states[total] = part(totals, axis, count, 1)
        call.write(result, tn.cast(part(totals, axis, 1, count), dtype), count)

    return step


def loop(plan: Plan, node: Node, prim: Loop) -> Action:
    """A loop with an iteration for each step, which reads only that step of any signal."""
    (body,), firsts = node.regions, node.inputs[1:]
    limit = 0 if prim.limit is None else plan.long(prim.limit)
    if not is_timed(limit) or any(x in plan.signals for x in (*node.inputs, *body.results)):
        raise Refusal("it is a loop that does not go through the axis step by step")
    if not all(uniform(going) for going in (node.inputs[0], body.results[0])):
        raise Refusal("it is a loop that may stop before the end of the axis")
    if prim.fresh:
        raise Refusal("its state changes in shape from step to step")
    nodes = [inner for inner in body.nodes if not _checks_position(plan, inner, prim)]
    reads = {inner: plan.signals[inner.inputs[0]] for inner in nodes if _reads_step(plan, inner, prim)}
    for inner in (inner for inner in nodes if inner not in reads):
        if plan.operands(inner) or plan.time in inner.symbols():
            raise Refusal("an iteration reads other steps than its own, or their number", inner.origin)

    frame = Frame.up_to(earliest([*(x.frame.end for x in reads.values()), so_far(limit)]))
    for x in reads.values():
        reserve_history(x, frame)
    starts = [_constant_start(x) for x in firsts]
    states = [
        plan.add_state("state", plan.shape(x), np.zeros((), x.dtype) if start is None else start)
        for x, start in zip(firsts, starts)
    ]
    rows = [plan.add_signal(node, Place(0), frame, output=i) for i in range(len(firsts), len(node.outputs))]
    for final in plan.live.intersection(node.outputs[: len(firsts)]):
        plan.summaries[final] = Refusal("earlier steps read its last state", node.origin)
        for x in reads.values():
            plan.require_complete(x, f"the last state of {node.origin}")

    def step(call: BlockRun) -> None:
        start, count = call.span(frame)
        skipped = dims.clamp(-start, 0, count) if frame.first < 0 else 0
        trips = dims.maximum(count - skipped, 0)
        blocks = {x: call.read(x, start + skipped, trips) for x in reads.values()}

        def iteration(counter: Size, given: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
            call.sizes[prim.counter] = start + skipped + counter
            call.bind(body.params, given)
            for inner in nodes:
                if x := reads.get(inner):
                    call.values[inner.outputs[0]] = part(blocks[x], x.place.axis, counter, 1)
                else:
                    call.repeat(inner)
            results = [call.get(y) for y in body.results[1:]]
            return None, results[: len(given)], results[len(given) :]

        current = [
            tn.where(tn.scalar(call.started, BOOL), call.states[state], call.get(x))
            if known is None
            else call.states[state]
            for state, x, known in zip(states, firsts, starts)
        ]
        if trips == 0:
            finals, stacks = current, [tn.full(call.shape_of(y, 0), 0, y.value.dtype) for y in rows]
        else:
            finals, stacks = tn.loop(trips, None, current, iteration)
        call.states.update(zip(states, finals))
        call.bind(node.outputs, finals)
        for y, stack in zip(rows, stacks):
            if skipped != 0:
                stack = joined(tn.full(call.shape_of(y, skipped), 0, stack.dtype), stack, 0)
            call.write(y, stack, stack.shape[0])

    return step


def _constant_start(value: Value) -> np.ndarray | None:
    return constants.evaluate(value) if value.is_constant else uniform(value)


def _checks_position(plan: Plan, node: Node, prim: Loop) -> bool:
    """Whether it checks the counter against a signal's length, which the frames see to."""
    return isinstance(node.prim, Check | Guard) and {plan.time, prim.counter} <= node.prim.symbols


def _reads_step(plan: Plan, node: Node, prim: Loop) -> bool:
    if not isinstance(node.prim, Slice) or (x := plan.signals.get(node.inputs[0])) is None:
        return False
    axis, zeros = x.place.axis, (0,) * len(x.shape)
    return (
        x.place.is_plain
        and plan.shape(node.outputs[0]) == replaced(x.shape, axis, 1)
        and node.prim.starts == replaced(zeros, axis, prim.counter.dim)
        and set(node.prim.steps) == {1}
    )
