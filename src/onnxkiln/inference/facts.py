"""Shapes and types without running: one trace of the graph, with unknowns where it cannot go."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOXED, Port, Type
from onnxkiln.dims import Shape, Size, Symbol, Undecidable
from onnxkiln.errors import InputError, OnnxkilnError, UnsupportedError
from onnxkiln.frontend.gradients import is_gradient
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.walker import Scope, Walker, type_of
from onnxkiln.inference import InputShapes
from onnxkiln.inference.unknowns import Unknown, outcome, stand_in
from onnxkiln.ir import graph as primitive
from onnxkiln.ir.graph import Region, Value
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.packed import PackedSequence, unrolling_as_needed
from onnxkiln.tensor.trace import NeedsValue, Trace


class _UnknownResult(OnnxkilnError):
    """A subgraph gave an unknown, so its node does too."""


@dataclass
class Facts(Walker):
    tracer: Trace = field(default_factory=Trace)
    shapes: dict[str, Shape | None] = field(default_factory=dict)
    types: dict[str, Type | None] = field(default_factory=dict)
    values: list[Value] = field(default_factory=list)
    """The traced tensors that have a name in the model."""
    primitives: list[tuple[str, list[primitive.Node] | None]] = field(default_factory=list)
    """For each node of the main graph, its label and what it was traced to, if it could be."""
    region: Region = field(default_factory=Region)
    refusals: list[UnsupportedError] = field(default_factory=list)
    """Why nodes could not be traced."""

    def bytes_of(self, name: str) -> Size | None:
        shape, kind = self.shapes.get(name), self.types.get(name)
        if shape is None or not isinstance(kind, np.dtype) or kind.hasobject:
            return None
        return dims.product(shape) * kind.itemsize

    def run(self, graph: Graph, inputs: Sequence[Item], outer: Scope | None = None) -> list[Item]:
        results = super().run(graph, inputs, outer)
        if outer is not None and any(isinstance(item, Unknown) for item in results):
            raise _UnknownResult
        return results

    def enter(self, graph: Graph, values: Scope) -> None:
        declared = {port.name: port.type for port in graph.inputs}
        for name, item in values.items():
            self._note(name, item, declared.get(name))

    def step(self, node: Node, scope: Scope) -> Sequence[Item]:
        results: Sequence[Item] | None = None
        start = len(self.region.nodes)
        needed = node.reads if is_gradient(node) else node.inputs
        if not any(isinstance(scope[name], Unknown) for name in needed):
            try:
                results = super().step(node, scope)
            except UnsupportedError as error:
                self.refusals.append(error)
            except (NeedsValue, Undecidable, _UnknownResult):
                results = None
        if results is None and node.schema is not None:
            inputs = [scope[name] for name in node.inputs]
            if (item := outcome(node.schema.name, inputs, node.attributes, self.tracer)) is not None:
                results = [item]
        if not isinstance(scope, ChainMap):
            self.primitives.append((node.label, None if results is None else self.region.nodes[start:]))
        if results is None and is_gradient(node):
            results = [_like(scope[name]) for name in node.inputs[: len(node.outputs)]]
        if results is None:
            self._explore(node, scope)
        types: Sequence[Type | None] = [_type_of(item) for item in results or [None] * len(node.outputs)]
        plain = all(_is_plain(kind) for kind in (*types, *(self.types[name] for name in node.reads)))
        if not plain and node.schema is not None:
            ruled = node.schema.output_types({name: self.types[name] for name in node.reads})
            types = [ours if theirs is None else theirs for ours, theirs in zip(types, ruled)]
        results = results or [Unknown(kind) for kind in types]
        for name, item, kind in zip(node.outputs, results, types):
            self._note(name, item, kind)
        return results

    def _explore(self, node: Node, scope: Scope) -> None:
        """Learn what holds inside a node's subgraphs whatever their inputs are."""
        for graph in node.subgraphs:
            given = {name: self.types[name] for name in node.reads}
            ruled = node.schema.subgraph_input_types(given) if node.schema and graph.inputs else {}
            inputs = [Unknown(ruled.get(p.name) if p.type is None else p.type) for p in graph.inputs]
            with self.tracer.region():
                try:
                    Walker.run(self, graph, inputs, scope)
                except OnnxkilnError:
                    continue  # a subgraph that cannot work may never run

    def _note(self, name: str, item: Item, kind: Type | None) -> None:
        if not name:
            return
        if isinstance(item, PackedSequence) and item.pack is not None:
            self.values.append(item.pack.data.held)
        self.values += [x.held for x in (item if isinstance(item, list) else [item]) if isinstance(x, Tensor)]
        shape = item.shape if isinstance(item, Tensor) and item.dtype != BOXED else None
        kind = _type_of(item) if kind is None else kind
        if name in self.shapes:  # a body seen again, or two branches that use one name
            shape = self._joined(shape, self.shapes[name])
            earlier = self.types[name]
            kind = kind if earlier is None else earlier if kind is None or str(kind) == str(earlier) else None
        self.shapes[name], self.types[name] = shape, kind

    def _joined(self, a: Shape | None, b: Shape | None) -> Shape | None:
        if a is None or b is None or len(a) != len(b):
            return None
        return tuple(x if x == y else self.tracer.fresh().dim for x, y in zip(a, b))


def _type_of(item: Item) -> Type | None:
    return item.type if isinstance(item, Unknown) else type_of(item)


def _is_plain(kind: Type | None) -> bool:
    return isinstance(kind, np.dtype) and kind != BOXED


def _like(x: Item) -> Item:
    return Tensor(Value(x.held.dtype, x.shape), x.dtype) if isinstance(x, Tensor) else x


def infer(graph: Graph, overrides: InputShapes | None = None) -> Facts:
    def attempt(unrolled: frozenset[str]) -> Facts:
        facts = Facts(Trace(unrolled=unrolled))
        with facts.tracer.region() as facts.region:
            inputs = [_placeholder(port, facts.tracer) for port in with_overrides(graph.inputs, overrides)]
            facts.run(graph, inputs)
        return facts

    return unrolling_as_needed(attempt)


def with_overrides(ports: Sequence[Port], overrides: InputShapes | None) -> list[Port]:
    declared = {port.name: port for port in ports}
    for name, given in (overrides or {}).items():
        if name not in declared:
            raise InputError(f"the model has no input '{name}'; its inputs are {list(declared)}")
        lengths = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
        if lengths is None or not all(map(_is_length, lengths)):
            raise InputError(
                f"the shape for the input '{name}' is {given!r}; expected integers, names or None"
            )
        shape = tuple(n if n is None or isinstance(n, str) else int(n) for n in lengths)
        if any(isinstance(n, int) and n < 0 for n in shape):
            raise InputError(f"the shape {list(shape)} for the input '{name}' has a negative length")
        declared[name] = Port(name, declared[name].type, shape)
    return list(declared.values())


def _is_length(given: object) -> bool:
    return given is None or isinstance(given, str | int | np.integer)


def _placeholder(port: Port, tracer: Trace) -> Item:
    if port.type is not None and dtypes.is_boxed(port.type):
        return Tensor(Value(dtypes.boxed(port.type), ()))
    if port.shape is None:
        return Unknown(port.type, port.element_shape)
    outline = tuple(Symbol(n).dim if isinstance(n, str) else n for n in port.shape)
    return stand_in(port.type, outline, tracer)
