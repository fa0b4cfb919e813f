"""The findings as plain data, from which the text and the page are made."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

import numpy as np

from onnxkiln import dims
from onnxkiln.dims import Size
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.inference.sizes import sizes
from onnxkiln.ir.constants import Stored
from onnxkiln.tools.inspection import costs
from onnxkiln.tools.inspection.narrowness import narrowness
from onnxkiln.tools.inspection.placement import Engine, Place, places
from onnxkiln.tools.inspection.subject import Subject, bodies

Figure: TypeAlias = int | str | None
"""A number, a formula, or unknown."""

_MOST_ITEMS = 8


class ValueReport(TypedDict):
    name: str
    type: str | None
    shape: list[int | str] | None
    bytes: Figure


class NodeReport(TypedDict):
    label: str
    name: str
    op_type: str
    domain: str
    attributes: dict[str, str]
    inputs: list[str]
    outputs: list[ValueReport]
    constant: bool
    engine: Engine
    in_integers: bool
    note: str | None
    flops: Figure
    scratch_bytes: Figure
    live_bytes: int
    seconds: float | None
    subgraphs: dict[str, GraphReport]


class GraphReport(TypedDict):
    inputs: list[ValueReport]
    outputs: list[ValueReport]
    weights: list[ValueReport]
    nodes: list[NodeReport]


class Assumed(TypedDict):
    """What needs a number for every dimension."""

    dims: dict[str, int]
    peak_bytes: int | None
    flops: int | None
    uncounted_values: int


class Report(GraphReport):
    name: str
    opsets: dict[str, int]
    weight_bytes: int
    compiled_weight_bytes: int | None
    peak_bytes: Figure
    flops: Figure
    seconds: float | None
    assumed: Assumed


def report(subject: Subject) -> Report:
    graph, profile = subject.graph, subject.profile
    planned, counts = sizes(graph, None), costs.flops(subject)
    liveness = costs.Liveness(subject, lengths := costs.assumed_lengths(graph))
    liveness.follow(graph)
    seconds = {} if profile is None else costs.seconds(profile, counts)
    narrow = narrowness(subject)
    where = places(subject), narrow.integer_nodes
    reporter = _Reporter(subject, *where, counts, planned.scratch_bytes, liveness.after, seconds)
    return {
        "name": subject.name,
        "opsets": {domain or "ai.onnx": version for domain, version in graph.opsets.items()},
        "weight_bytes": planned.weight_bytes,
        "compiled_weight_bytes": narrow.weight_bytes,
        "peak_bytes": _figure(planned.peak_bytes),
        "flops": _figure(planned.flops),
        "seconds": None if profile is None else profile.seconds,
        "assumed": {
            "dims": lengths,
            "peak_bytes": costs.evaluated(planned.peak_bytes, lengths),
            "flops": costs.evaluated(planned.flops, lengths),
            "uncounted_values": len(liveness.uncounted),
        },
        **reporter.graph(graph),
    }


@dataclass(frozen=True)
class _Reporter:
    subject: Subject
    places: Mapping[str, Place]
    integer_nodes: frozenset[str]
    flops: Mapping[str, Size | None]
    scratch: Mapping[str, Size | None]
    live: Mapping[str, int]
    seconds: Mapping[str, float]

    def graph(self, graph: Graph) -> GraphReport:
        return {
            "inputs": [described(self.subject, port.name) for port in graph.inputs],
            "outputs": [described(self.subject, port.name) for port in graph.outputs],
            "weights": [described(self.subject, name) for name in graph.initializers],
            "nodes": [self.node(node) for node in graph.nodes],
        }

    def node(self, node: Node) -> NodeReport:
        place, inner = self.places[node.label], bodies(node)
        return {
            "label": node.label,
            "name": node.name,
            "op_type": node.op_type,
            "domain": node.domain or "ai.onnx",
            "attributes": {name: _brief(x) for name, x in node.attributes.items() if name not in inner},
            "inputs": [name for name in node.inputs if name],
            "outputs": [described(self.subject, name) for name in node.outputs if name],
            "constant": node in self.subject.constants,
            "engine": place.engine,
            "in_integers": node.label in self.integer_nodes,
            "note": place.note,
            "flops": _figure(self.flops[node.label]),
            "scratch_bytes": _figure(self.scratch[node.label]),
            "live_bytes": self.live[node.label],
            "seconds": self.seconds.get(node.label),
            "subgraphs": {name: self.graph(body) for name, body in inner.items()},
        }


def described(subject: Subject, name: str) -> ValueReport:
    shape = subject.facts.shapes.get(name)
    return {
        "name": name,
        "type": subject.type_name(name),
        "shape": None if shape is None else [n if isinstance(n, int) else str(n) for n in shape],
        "bytes": _figure(subject.facts.bytes_of(name)),
    }


def _figure(size: Size | None) -> Figure:
    if size is None or isinstance(size, int):
        return size
    return None if any(symbol.opaque for symbol in dims.symbols_of(size)) else str(size)


def _brief(attribute: Any) -> str:
    if isinstance(attribute, np.ndarray | Stored):
        if isinstance(attribute, Stored) or attribute.size > _MOST_ITEMS:
            return f"{attribute.dtype} {list(attribute.shape)}"
        attribute = attribute.tolist()
    if isinstance(attribute, float):
        return f"{attribute:.7g}"
    if isinstance(attribute, list) and len(attribute) <= _MOST_ITEMS:
        return f"[{', '.join(map(_brief, attribute))}]"
    return reprlib.repr(attribute) if isinstance(attribute, int | str | list) else type(attribute).__name__
