"""Copy a graph, with some nodes replaced on the way. No pass changes the graph that it was given."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Reshape
from onnxkiln.tensor import Tensor, trace

Replacer: TypeAlias = Callable[[Node], Tensor | None]
"""Computes a node's one result in another way, with the tensor API. None keeps the node."""


def rebuild(
    root: Region, replace: Replacer = lambda node: None, operands: Mapping[Value, Value] | None = None
) -> Region:
    """The nodes that a replacement adds are offered to `replace` in their turn. Dead nodes are dropped.

    `operands` says what to read in place of values from outside the region.
    """
    result = _Rebuilder(replace, trace.Trace.extending(root), dict(operands or {})).region(root)
    _remove_dead_nodes(result, set())
    return result


class _Rebuilder:
    def __init__(self, replace: Replacer, tracer: trace.Trace, copies: dict[Value, Value]) -> None:
        self._replace, self._tracer, self._copies = replace, tracer, copies

    def region(self, old: Region) -> Region:
        with self._tracer.region() as new:
            new.params, new.batch = list(old.params), old.batch
            for node in old.nodes:
                self._add(node, new)
        new.results = list(self._copies_of(old.results))
        return new

    def _copies_of(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self._copies.get(value, value) for value in values)

    def _add(self, old: Node, region: Region) -> None:
        node = Node(
            old.prim, self._copies_of(old.inputs), (), old.origin, tuple(map(self.region, old.regions))
        )
        node.outputs = tuple(Value(y.dtype, y.shape, node=node) for y in old.outputs)
        self._tracer.origin, start = old.origin, len(region.nodes)
        replacement = self._replace(node)
        results = node.outputs if replacement is None else (_as_result_of(node, replacement),)
        # Even a replacer that gives up may have recorded nodes, which a later one could be handed again.
        added, region.nodes[start:] = region.nodes[start:], []
        for each in added:
            self._add(each, region)
        if replacement is None:
            region.nodes.append(node)
        self._copies.update(zip(old.outputs, self._copies_of(results)))


def _as_result_of(node: Node, replacement: Tensor) -> Value:
    """Equal lengths may be written in different ways, and the node's readers expect its own."""
    (result,), value = node.outputs, replacement.value
    assert value.dtype == result.dtype, f"a replacement for {node.origin} changes its type"
    return value if value.shape == result.shape else trace.apply(Reshape(result.shape), value)


def _remove_dead_nodes(region: Region, live: set[Value]) -> None:
    live.update(region.results)
    kept = []
    for node in reversed(region.nodes):
        has_effect = node.prim.has_effect or node.prim.defines or node.regions or not node.outputs
        if has_effect or not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.inputs)
            for inner in node.regions:
                _remove_dead_nodes(inner, live)
    region.nodes = kept[::-1]
