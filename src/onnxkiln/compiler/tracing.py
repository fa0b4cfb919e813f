"""Trace a model into a primitive graph, for inputs that meet some specs."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.items import PACKED, leaves, mapped
from onnxkiln.base.specs import Free, InputSpec, TensorSpec
from onnxkiln.dims import Size, Symbol, Undecidable, lone_atom
from onnxkiln.errors import OnnxkilnError, UnsupportedError
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.walker import Scope, Walker
from onnxkiln.ir import graph as primitive
from onnxkiln.ir.control import Host
from onnxkiln.ir.elementwise import Cast
from onnxkiln.ir.graph import Region, Value, numbers
from onnxkiln.ir.indexing import Concat, View
from onnxkiln.ir.kernels import ConvTranspose
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.packed import PackedSequence, unrolling_as_needed
from onnxkiln.tensor.trace import NeedsValue, Trace

MOST_AXES = 16


def needs_host(node: primitive.Node) -> bool:
    values = (*node.inputs, *node.outputs)
    return isinstance(node.prim, Host) or not all(dtypes.is_numeric(value.dtype) for value in values)


def _check_compilable(nodes: list[primitive.Node]) -> None:
    """Raise what the compiler would, while there is still a node to blame and a way out."""
    for node in Region(nodes=nodes).walk():
        if isinstance(node.prim, ConvTranspose):
            numbers(node.inputs[1].shape[2:])  # its phases are laid out by the numbers of taps
    if any(map(needs_host, Region(nodes=[node for node in nodes if node.regions]).walk())):
        raise UnsupportedError("it works on strings or maps inside a branch or a loop")


@dataclass
class Traced(Walker):
    """The primitive graph, or, if tracing was `Stuck`, as much as is known."""

    graph: Graph
    tracer: Trace
    caches: Set[str] = frozenset()
    """The names of the symbols that may be 0 even in an optimistic trace."""
    region: Region = field(default_factory=Region)
    nesting: list[Item] = field(default_factory=list)
    """The graph's outputs, with True for each tensor and `PACKED` for each packed sequence."""
    sources: dict[Value, int] = field(default_factory=dict)
    """Which input each parameter is part of."""
    axes: dict[Symbol, set[tuple[int, int]]] = field(default_factory=dict)
    """The inputs and axes whose length each symbol is."""
    position: int = -1
    scope: Mapping[str, Item] = field(default_factory=dict)

    def step(self, node: Node, scope: Scope) -> Sequence[Item]:
        if self.position + 1 == len(self.graph.nodes) or node is not self.graph.nodes[self.position + 1]:
            return super().step(node, scope)
        self.position, self.scope, start = self.position + 1, scope, len(self.region.nodes)
        results = super().step(node, scope)
        _check_compilable(self.region.nodes[start:])
        return results

    def parameter(self, spec: InputSpec, position: int) -> Item:
        if not isinstance(spec, TensorSpec):
            return None if spec is None else [self.parameter(part, position) for part in spec]
        if len(spec.shape) > MOST_AXES:
            raise UnsupportedError(
                f"the input '{self.graph.inputs[position].name}' has more than {MOST_AXES} axes"
            )
        shape = tuple(self._length(n, position, axis, 0 in spec.shape) for axis, n in enumerate(spec.shape))
        self.region.params.append(value := Value(spec.dtype, shape))
        self.sources[value] = position
        if isinstance(spec.contents, bytes):
            return tn.reshape(tn.constant(np.frombuffer(spec.contents, spec.dtype)), shape)
        if spec.contents is not None:
            return tn.reshape(tn.constant(spec.contents, spec.dtype), shape)
        return Tensor(value)

    def _length(self, length: int | Free, position: int, axis: int, is_empty: bool) -> Size:
        """Optimism takes axes with one name to be equal, and none to be empty. The program checks both."""
        if isinstance(length, int):
            return length
        optimistic = self.tracer.optimistic
        name = length.name if optimistic and length.name else f"input{len(self.region.params)}.{axis}"
        symbol = Symbol(name, max(length.least, int(optimistic and name not in self.caches and not is_empty)))
        self.axes.setdefault(symbol, set()).add((position, axis))
        return symbol.dim


class Stuck(Exception):
    """Tracing cannot get past a node, at least with what it was told about the inputs."""

    def __init__(self, traced: Traced, cause: OnnxkilnError) -> None:
        self.traced, self.cause = traced, cause


def trace(graph: Graph, specs: Sequence[InputSpec], *, optimistic: bool) -> Traced:
    """An optimistic trace assumes that no axis is empty, except for that of a cache, which starts so."""
    traced = _trace(graph, specs, optimistic, graph.often_empty)
    caches = _cache_lengths(traced.region) if optimistic else None
    return _trace(graph, specs, optimistic, caches | graph.often_empty) if caches else traced


def _cache_lengths(root: Region) -> set[str]:
    """The symbols for the length of an input that the model extends and hands back."""

    def moved_into(values: Sequence[Value]) -> set[Value]:
        found, pending = set(values), list(values)
        while pending:
            node = pending.pop().node
            if node is not None and isinstance(node.prim, View | Concat | Cast):
                pending += (x for x in node.inputs if x not in found)
                found.update(node.inputs)
        return found

    names, params = set(), set(root.params)
    for value in moved_into([y for region in root.all_regions() for y in region.results]):
        if value.node is not None and isinstance(value.node.prim, Concat):
            for part in value.node.inputs:
                length = lone_atom(part.shape[value.node.prim.axis])
                if isinstance(length, Symbol) and length.low == 1 and params & moved_into([part]):
                    names.add(length.name)
    return names


def _trace(graph: Graph, specs: Sequence[InputSpec], optimistic: bool, caches: Set[str]) -> Traced:
    def attempt(unrolled: frozenset[str]) -> Traced:
        return _walk(Traced(graph, Trace(optimistic=optimistic, unrolled=unrolled), caches), specs)

    try:
        return unrolling_as_needed(attempt)
    except Stuck as stuck:
        if packing := stuck.traced.tracer.packing:  # a list may tell the lengths that a node needs
            with suppress(Stuck):
                return unrolling_as_needed(lambda unrolled: attempt(unrolled | packing))
        raise


def _walk(traced: Traced, specs: Sequence[InputSpec]) -> Traced:
    with traced.tracer.region() as traced.region:
        inputs = [traced.parameter(spec, position) for position, spec in enumerate(specs)]
        try:
            results = traced.run(traced.graph, inputs)
        except (NeedsValue, Undecidable, UnsupportedError) as error:
            raise Stuck(traced, error) from error
        traced.region.results = [x.value for item in results for x in _tensors_in(item)]
    traced.nesting = mapped(lambda x: PACKED if isinstance(x, PackedSequence) else True, results)
    traced.scope = {}
    return traced


def _tensors_in(item: Item) -> list[Tensor]:
    return [item.readable().data, item.readable().table] if isinstance(item, PackedSequence) else leaves(item)
