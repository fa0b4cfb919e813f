"""Go through a whole model's primitives, and find for each the rule that runs it on blocks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import BOOL
from onnxkiln.dims import Symbol
from onnxkiln.ir.control import Check, FromSizes, Guard, Loop, Read
from onnxkiln.ir.elementwise import Cast, Cumulate, Reduce
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Concat, Pad, Reshape, Slice, Windows
from onnxkiln.ir.kernels import Conv, ConvTranspose
from onnxkiln.streams.along import recurrences, stepwise, windows
from onnxkiln.streams.along.calls import BlockRun
from onnxkiln.streams.along.lengths import LONG, SEEN, Refusal, is_timed, sample_length
from onnxkiln.streams.along.plan import Action, Plan
from onnxkiln.streams.along.signals import Frame, Place, Signal


def plan_blocks(region: Region, time: Symbol, axes: Mapping[Value, int]) -> Plan:
    """`axes` has the parameters that are signals."""
    nodes, live = _live_nodes(region)
    plan = Plan(time, live)
    for value, axis in axes.items():
        plan.signals[value] = Signal(value, plan.shape(value), Place(axis), Frame(SEEN.dim, 0), "")
    rules = _Rules(plan)
    for node in nodes:
        try:
            if action := rules.action_for(node):
                plan.actions.append((node.origin, action))
        except Refusal as refusal:
            refusal.node = refusal.node or node.origin
            raise
    for value in region.results:
        if value in rules.verdicts:
            raise rules.verdicts[value]
    return plan


def _live_nodes(region: Region) -> tuple[list[Node], set[Value]]:
    """Arithmetic on shapes leaves nodes that nothing reads."""
    live, symbols, nodes = set(region.results), set[Symbol](), []
    for node in reversed(region.nodes):
        is_read = not live.isdisjoint(node.outputs) or not symbols.isdisjoint(node.prim.defines)
        if is_read or isinstance(node.prim, Check | Guard):
            nodes.append(node)
            live.update(node.operands())
            symbols.update(node.symbols())
    return nodes[::-1], live


class _Rules:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.verdicts: dict[Value | Symbol, Refusal] = {}
        """Conditions on a whole signal, such as "no index is negative". Only a Check may read one."""

    def action_for(self, node: Node) -> Action | None:
        plan, prim = self._plan, node.prim
        for inner in Region(nodes=[node]).walk():
            if not inner.prim.pure:
                raise Refusal("it draws random numbers, or works on strings or maps", inner.origin)
            if isinstance(inner.prim, Loop) and inner.prim.ragged:
                raise Refusal("it is a loop that builds a sequence", inner.origin)
        if step := self._verdict(node):
            return step
        if isinstance(prim, Check | Guard):
            return self._condition(node, prim)
        summary = next((plan.summaries[x] for x in node.operands() if x in plan.summaries), None)
        is_signal = any(is_timed(*plan.shape(y)) for y in node.outputs)
        if not is_signal and not plan.operands(node) and not _is_loop_over(plan, node):
            return self._without_axis(node, summary)
        if summary is not None:
            raise summary
        if isinstance(prim, Loop):
            return recurrences.loop(plan, node, prim)
        if node.regions:
            raise Refusal("it is a branch that holds the axis")
        if not plan.operands(node):
            return stepwise.source(plan, node)
        if isinstance(prim, Reshape):
            return stepwise.reshape(plan, node)
        if not prim.defines and (step := stepwise.stepwise(plan, node)):
            return step
        return self._across_steps(node)

    def _across_steps(self, node: Node) -> Action:
        plan = self._plan
        match prim := node.prim:
            case Conv() | Windows() | Fourier():
                return windows.window(plan, node, prim)
            case ConvTranspose():
                return windows.transposed(plan, node, prim)
            case Slice():
                return windows.crop(plan, node, prim)
            case Pad():
                return windows.pad(plan, node, prim)
            case Concat():
                return windows.concat(plan, node, prim)
            case Cumulate():
                return recurrences.cumulate(plan, node, prim)
        raise Refusal(stepwise.ACROSS)

    def _without_axis(self, node: Node, summary: Refusal | None) -> Action:
        plan = self._plan
        is_length = isinstance(node.prim, FromSizes)
        if summary is None and plan.time in node.symbols():
            if not is_length:
                raise Refusal("it fits only signals of a limited length")
            summary = Refusal("the length of the whole axis is used as a number", node.origin)
        if summary is not None:
            if node.prim.defines:
                raise summary
            plan.summaries.update(dict.fromkeys(node.outputs, summary))
        if summary is None or is_length:
            return partial(BlockRun.repeat, node=node)
        # The last steps have the shape that they have in a long signal, which is all that the checks cover.
        length = {plan.time: sample_length(plan.conditions) or 0}
        return lambda call: replace(call, sizes=call.sizes | length).repeat(node)

    def _condition(self, node: Node, prim: Check | Guard) -> Action | None:
        """A condition on the length is one on the whole signal. No block has to meet it."""
        plan, condition = self._plan, self._plan.long(prim.condition)
        others = dims.symbols_of(condition) - {LONG}
        on_length = dims.substitute(condition, {LONG: SEEN.dim, **dict.fromkeys(others, 1)})
        if plan.time in dims.symbols_of(prim.condition) and on_length != 1:
            if not others or sample_length([*plan.conditions, on_length]) is not None:
                plan.conditions.append(on_length)
            if sample_length(plan.conditions) is None:
                raise Refusal("it fits only signals of a limited length")
        if condition == 1 or (not others and is_timed(condition)):
            return None
        length = {plan.time: sample_length(plan.conditions) or 0}
        check = Node(prim.with_sizes(lambda size: dims.substitute(size, length)), (), (), node.origin)
        return partial(BlockRun.repeat, node=check)

    def _verdict(self, node: Node) -> Action | None:
        """For the nodes from a condition on every element to the check of it."""
        plan, prim = self._plan, node.prim
        x = plan.signals.get(node.inputs[0]) if node.inputs else None
        if (
            x
            and isinstance(prim, Reduce)
            and (prim.op, x.value.dtype, node.outputs[0].size) == ("min", BOOL, 1)
        ):
            self.verdicts[node.outputs[0]] = Refusal(stepwise.ACROSS, node.origin)
            frame = plan.common_frame([x])

            def step(call: BlockRun) -> None:
                block = call.read(x, *call.span(frame), np.array(True) if frame.first < 0 else None)
                call.values[node.outputs[0]] = call.compute(prim, [block])

            return step
        used: list[Value | Symbol] = [*node.operands(), *node.symbols()] if self.verdicts else []
        refusal = next((self.verdicts[item] for item in used if item in self.verdicts), None)
        if refusal is None:
            return None
        is_check = isinstance(prim, Check) and dims.lone_atom(prim.condition) in self.verdicts
        if not is_check and not (isinstance(prim, Reshape | Cast | Read) and node.inputs[0] in self.verdicts):
            raise refusal
        self.verdicts.update(dict.fromkeys((*node.outputs, *prim.defines), refusal))
        return partial(BlockRun.repeat, node=node)


def _is_loop_over(plan: Plan, node: Node) -> bool:
    prim = node.prim
    return isinstance(prim, Loop) and prim.limit is not None and is_timed(plan.long(prim.limit))
