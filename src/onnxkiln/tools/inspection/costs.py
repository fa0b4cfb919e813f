"""Arithmetic, time and live memory for every node, those of subgraphs too."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnxkiln.dims import Size
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.inference.facts import Facts
from onnxkiln.inference.flops import flops_by_node, total
from onnxkiln.ir import graph as primitive
from onnxkiln.runtime.profiles import Profile
from onnxkiln.runtime.stepping import steps
from onnxkiln.tools.inspection.subject import Subject

_FIRST_AXIS, _OTHER_AXIS = 1, 128


def flops(subject: Subject) -> dict[str, Size | None]:
    """A node that holds subgraphs includes them. One inside a loop is counted for one iteration."""
    facts, main = subject.facts, {node.label for node in subject.graph.nodes}
    traced = [node for _, nodes in facts.primitives for node in nodes or ()]
    inner = [(node.origin, [node]) for node in _outermost(traced, "") if node.origin not in main]
    counts = flops_by_node(replace(facts, primitives=[*facts.primitives, *inner]))
    untraced = {label for label, nodes in facts.primitives if nodes is None}
    whole = {node.origin for node in primitive.Region(nodes=traced).walk() if node.regions}
    for holder in subject.graph.nodes:
        for node in reversed([node for body in holder.subgraphs for node in body.all_nodes()]):
            shaped = all(facts.shapes.get(name) is not None for name in node.outputs if name)
            counts.setdefault(node.label, 0 if shaped and holder.label not in untraced else None)
            if node.label not in whole:  # a decided branch or an unrolled loop leaves only its contents
                parts = (n for body in node.subgraphs for n in body.nodes if _was_traced(n, facts))
                counts[node.label] = total(counts[part.label] for part in (node, *parts))
    return counts


def _was_traced(node: Node, facts: Facts) -> bool:
    return any(name in facts.shapes for name in node.outputs)


def _outermost(nodes: Sequence[primitive.Node], owner: str) -> Iterator[primitive.Node]:
    """A primitive's count covers its regions, so what they hold for the same node must not count again."""
    for node in nodes:
        if node.origin != owner:
            yield node
        for region in node.regions:
            yield from _outermost(region.nodes, node.origin)


def seconds(profile: Profile, counts: Mapping[str, Size | None]) -> dict[str, float]:
    """A fused kernel's time is shared among its nodes by their FLOPs, or equally if those cannot tell."""
    shares: defaultdict[str, float] = defaultdict(float)
    for timing in profile.timings:
        weights = [count for label in timing.nodes if isinstance(count := counts.get(label), int)]
        if len(weights) < len(timing.nodes) or not any(weights):
            weights = [1] * len(timing.nodes)
        for label, weight in zip(timing.nodes, weights):
            shares[label] += timing.seconds * weight / sum(weights)
    return dict(shares)


def assumed_lengths(graph: Graph) -> dict[str, int]:
    """For the dimensions that are still open. A first axis is most often a batch."""
    lengths: dict[str, int] = {}
    for port in graph.inputs:
        for axis, name in enumerate(port.shape or ()):
            if isinstance(name, str):
                lengths.setdefault(name, _OTHER_AXIS if axis else _FIRST_AXIS)
    return lengths


def evaluated(size: Size | None, lengths: Mapping[str, int]) -> int | None:
    """None for a negative result too: the assumed lengths need not suit the model."""
    value = size if size is None or isinstance(size, int) else size.evaluate(lengths)
    return None if value is None or value < 0 else value


@dataclass
class Liveness:
    """The bytes alive after each node if every value were stored, without weights and constants."""

    subject: Subject
    lengths: Mapping[str, int]
    after: dict[str, int] = field(default_factory=dict)
    uncounted: set[str] = field(default_factory=set)

    def follow(self, graph: Graph, outside: int = 0) -> None:
        alive = {port.name: self._bytes(port.name) for port in graph.inputs}
        for node, finished in zip(graph.nodes, graph.last_uses):
            for body in node.subgraphs:
                self.follow(body, outside + sum(alive.values()))
            if node not in self.subject.constants:
                alive.update((name, self._bytes(name)) for name in node.outputs if name)
            for name in finished:
                alive.pop(name, None)
            self.after[node.label] = outside + sum(alive.values())

    def _bytes(self, name: str) -> int:
        size = evaluated(self.subject.facts.bytes_of(name), self.lengths)
        if size is None and (size := self._measured.get(name)) is None:
            self.uncounted.add(name)
        return size or 0

    @cached_property
    def _measured(self) -> dict[str, int]:
        """The most that each value takes in a run, for those whose size depends on data."""
        sizes: dict[str, int] = {}
        for step in () if self.subject.inputs is None else steps(self.subject.running, self.subject.inputs):
            for name, value in (step.inputs | step.outputs).items():
                parts = value if isinstance(value, list) else [value]
                if all(isinstance(part, np.ndarray) and not part.dtype.hasobject for part in parts):
                    sizes[name] = max(sizes.get(name, 0), sum(part.nbytes for part in parts))
        return sizes
