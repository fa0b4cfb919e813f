"""The forward pass, which keeps every value, and the walk back over it.

A branch or an iteration is computed again on the way back, so a loop keeps only its states.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.autodiff import rules
from onnxkiln.autodiff.activity import Activity
from onnxkiln.autodiff.histories import History, recorded_loop
from onnxkiln.autodiff.lookups import lookups_in
from onnxkiln.base import dtypes, stopping
from onnxkiln.dims import Size
from onnxkiln.ir.control import If, Loop
from onnxkiln.ir.graph import Node, Prim, Region, Value
from onnxkiln.ir.scalars import sum_type
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.replay import Replay
from onnxkiln.tensor.surrogates import Surrogate, is_differentiating

Cotangents: TypeAlias = dict[Value, Tensor]
"""A value that has no entry has a cotangent of zero."""
Shares: TypeAlias = list[tuple[Value, Tensor]]


@dataclass
class Tape(Replay):
    activity: Activity
    _histories: dict[Node, History] = field(default_factory=dict)

    def compute(self, prim: Prim, operands: Sequence[Tensor], **sized: object) -> Tensor:
        if isinstance(prim, Surrogate) and not is_differentiating():  # no outer gradient needs it
            return operands[0]
        return super().compute(prim, operands, **sized)

    def loop(self, prim: Loop, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        if self.activity.active.isdisjoint(node.outputs):
            return super().loop(prim, node, operands)
        results, self._histories[node] = recorded_loop(self, prim, node, operands)
        return results

    def cotangent(self, found: Cotangents, value: Value) -> Tensor:
        x = self.get(value)
        return found[value] if value in found else tn.full(x.shape, 0, dtypes.widened(x.dtype))

    def pull_back(
        self, region: Region, seeds: Sequence[Tensor | None], skipped: Collection[Node] = ()
    ) -> Cotangents:
        """From the cotangents of a region's results to those of what it reads, and of skipped nodes."""
        found: Cotangents = {}
        self._add(found, ((y, g) for y, g in zip(region.results, seeds) if g is not None))
        for node in reversed(region.nodes):
            if node in skipped or found.keys().isdisjoint(node.outputs):
                continue
            stopping.check()
            gs = [found.pop(y, None) for y in node.outputs]
            if isinstance(node.prim, If):
                self._add(found, self._of_if(node, gs))
            elif isinstance(node.prim, Loop):
                self._add(found, self._of_loop(node, gs))
            elif gs[0] is not None:
                self._add(found, self._of_primitive(node, gs[0]))
        return found

    def _add(self, found: Cotangents, shares: Iterable[tuple[Value, Tensor]]) -> None:
        for value, g in shares:
            if value in self.activity.active and (x := self.get(value)).size != 0:
                g = tn.reshape(tn.cast(g, dtypes.widened(x.dtype)), x.shape)
                found[value] = found[value] + g if value in found else g

    def _of_primitive(self, node: Node, g: Tensor) -> Shares:
        prim, y, xs = (
            node.prim.with_sizes(self.size),
            self.get(node.outputs[0]),
            [*map(self.get, node.inputs)],
        )
        return [
            (node.inputs[i], rules.pull_back(prim, i, g, y, xs))
            for i in rules.followed(node)
            if node.inputs[i] in self.activity.active and xs[i].size != 0
        ]

    def _captured(self, region: Region, skipped: Collection[Node] = ()) -> list[Value]:
        """The active values that a region reads from outside."""
        read = [
            *region.results,
            *(x for node in region.nodes if node not in skipped for x in node.operands()),
        ]
        own = region.defined()
        return [x for x in dict.fromkeys(read) if x in self.activity.active and x not in own]

    def _of_if(self, node: Node, gs: Sequence[Tensor | None]) -> Shares:
        captured = list(dict.fromkeys(x for branch in node.regions for x in self._captured(branch)))

        def of_branch(branch: Region) -> list[Tensor]:
            self.run(branch)
            return list(map(partial(self.cotangent, self.pull_back(branch, gs)), captured))

        branches = (partial(of_branch, branch) for branch in node.regions)
        return list(zip(captured, tn.cond(self.get(node.inputs[0]), *branches)))

    def _of_loop(self, node: Node, gs: Sequence[Tensor | None]) -> Shares:
        """A loop in reverse, which carries the states' cotangents and the sums for what the body captures."""
        (body,), history = node.regions, self._histories[node]
        states, trips = len(body.params), history.trips
        if trips == 0:
            return [(x, g) for x, g in zip(node.inputs[1:], gs[:states]) if g is not None]
        moving = [i for i, param in enumerate(body.params) if param in self.activity.active]
        lookups = lookups_in(node, self.activity.active)
        skipped = {lookup.node for lookup in lookups}
        captured = self._captured(body, skipped)

        def step(counter: Size, carried: list[Item]) -> tuple[None, list[Item], list[Tensor]]:
            trip, sums = trips - 1 - counter, carried[len(moving) :]
            self.iteration(node, trip, history.states_at(trip))
            of_states = dict(zip(moving, carried))
            of_rows = [None if g is None else tn.at(g, 0, trip) for g in gs[states:]]
            found = self.pull_back(body, [None, *map(of_states.get, range(states)), *of_rows], skipped)
            following = [self.cotangent(found, body.params[i]) for i in moving]
            following += [s + tn.cast(found[x], s.dtype) if x in found else s for x, s in zip(captured, sums)]
            rows = [
                row for each in lookups for row in each.rows(self, self.cotangent(found, *each.node.outputs))
            ]
            return None, following, rows

        known = {y: g for y, g in zip(node.outputs, gs) if g is not None}
        first = [self.cotangent(known, node.outputs[i]) for i in moving]
        for x in map(self.get, captured):
            first.append(tn.full(x.shape, 0, sum_type(dtypes.widened(x.dtype), dims.bounds(trips)[1])))
        finals, stacks = tn.loop(trips, None, first, step)
        remaining = iter(stacks)
        return [
            *zip([*(node.inputs[1 + i] for i in moving), *captured], finals),
            *((lookup.table, lookup.total(self, remaining)) for lookup in lookups),
        ]
