"""The model under inspection, with the lengths that were asked for and a label of its own for each node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Port
from onnxkiln.base.feeds import checked
from onnxkiln.errors import InputError
from onnxkiln.frontend.fixing import with_lengths
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.randomness import has_random_operator
from onnxkiln.frontend.source import Source
from onnxkiln.inference.facts import Facts, infer
from onnxkiln.ort.options import thread_count
from onnxkiln.runtime.executable import Note
from onnxkiln.runtime.native import NativeEngine
from onnxkiln.runtime.profiler import median_profile, timed_natively
from onnxkiln.runtime.profiles import Profile


@dataclass(frozen=True)
class Subject:
    name: str
    running: Graph
    """What a session would compile: the declared lengths, and only the nodes that the outputs need."""
    graph: Graph
    """All the nodes, with a length or a name for every axis of an input."""
    facts: Facts
    constants: frozenset[Node]
    """The nodes whose results depend on no input."""
    inputs: list[Any] | None
    profile: Profile | None
    notes: dict[str, Note] | None
    """What the profiled run found out about nodes that are not simply native."""

    @staticmethod
    def of(source: Source, lengths: Mapping[str, int], feeds: Mapping[str, Any] | None) -> Subject:
        declared = _labelled(source.graph, Counter())
        given = {} if feeds is None else checked(feeds, declared.inputs, declared.overridable)
        graph = with_lengths(declared, lengths).fed(given)
        graph = replace(graph, inputs=tuple(_sized(port, given.get(port.name)) for port in graph.inputs))
        running = declared.pruned([port.name for port in declared.outputs], given)
        inputs = None if feeds is None else [given[port.name] for port in running.inputs]
        facts, engine = infer(graph), NativeEngine(source, thread_count(None), strict=False, timed=True)
        return Subject(
            name=source.path.name if source.path else "model",
            running=running,
            graph=graph,
            facts=facts,
            constants=frozenset(_constants(graph, ())),
            inputs=inputs,
            profile=None if inputs is None else median_profile(timed_natively(running, engine), inputs),
            notes=None if inputs is None else engine.notes,
        )

    def type_name(self, name: str) -> str | None:
        kind = self.facts.types.get(name)
        return None if kind is None else "string" if _is_string(kind) else str(kind)


def bodies(node: Node) -> dict[str, Graph]:
    return {name: value for name, value in node.attributes.items() if isinstance(value, Graph)}


def _is_string(kind: dtypes.Type) -> bool:
    return isinstance(kind, np.dtype) and kind == dtypes.STRING


def _labelled(graph: Graph, seen: Counter[str]) -> Graph:
    """Costs are reported by label, and nothing makes a model's names for its nodes differ."""

    def labelled(node: Node) -> Node:
        seen[node.label] += 1
        label = node.label if seen[node.label] == 1 else f"{node.label} #{seen[node.label]}"
        inner = {name: _labelled(body, seen) for name, body in bodies(node).items()}
        return replace(node, label=label, attributes={**node.attributes, **inner})

    return replace(graph, nodes=tuple(map(labelled, graph.nodes)))


def _sized(port: Port, feed: Any) -> Port:
    """An axis that has neither a name nor a feed is called `INPUT:AXIS`, as `dims` would call it."""
    if isinstance(feed, np.ndarray) and isinstance(port.type, np.dtype):
        if any(isinstance(n, int) and n != length for n, length in zip(port.shape or (), feed.shape)):
            raise InputError(
                f"the input '{port.name}' has the shape {list(feed.shape)}, but the dimensions given make it"
                f" {list(port.shape or ())}; leave them out, or feed that shape"
            )
        return replace(port, shape=feed.shape)
    if port.shape is None:
        return port
    return replace(
        port, shape=tuple(f"{port.name}:{i}" if n is None else n for i, n in enumerate(port.shape))
    )


def _constants(graph: Graph, outer: Collection[str]) -> set[Node]:
    known, nodes = {*outer, *graph.initializers} - {port.name for port in graph.inputs}, set()
    for node in graph.nodes:
        for body in node.subgraphs:
            nodes |= _constants(body, known)
        if known.issuperset(node.reads) and not has_random_operator(node) and not bodies(node):
            known.update(node.outputs)
            nodes.add(node)
    return nodes
