"""A model as plain data, with every node resolved against its schema."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxkiln.base.dtypes import Array, Port

if TYPE_CHECKING:
    from onnxkiln.frontend.schemas import Schema
    from onnxkiln.ir.constants import Stored
    from onnxkiln.ops.registry import Operator


@dataclass(frozen=True, eq=False)
class Node:
    label: str
    """How messages name it: `node 'conv1' (Conv)`."""
    inputs: tuple[str, ...]
    """An omitted input or output has the empty name."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    operator: Operator | None
    """None if the schema's function body stands in for it."""
    schema: Schema | None = field(repr=False)
    name: str = ""
    op_type: str = ""
    domain: str = ""

    @property
    def subgraphs(self) -> Iterator[Graph]:
        return (value for value in self.attributes.values() if isinstance(value, Graph))

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and what its subgraphs take from the scopes around them."""
        captured = [name for graph in self.subgraphs for name in graph.captures] if self.attributes else ()
        return tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Port, ...]
    """Those that have no initializer."""
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    initializers: Mapping[str, Array | Stored]
    """Large ones may still be in their file, as may a Constant node's value. `np.asarray` reads them."""
    overridable: tuple[Port, ...] = ()
    """Inputs that have an initializer as their default."""
    opsets: Mapping[str, int] = field(default_factory=dict)
    often_empty: frozenset[str] = frozenset()
    """The names of the inputs' axes that no compilation should assume to be longer than 0."""

    @cached_property
    def names(self) -> frozenset[str]:
        """The values that this graph defines, without those of its subgraphs."""
        results = (name for node in self.nodes for name in node.outputs if name)
        return frozenset([*(port.name for port in self.inputs), *self.initializers, *results])

    def initializer_arrays(self) -> dict[str, Array]:
        return {name: np.asarray(constant) for name, constant in self.initializers.items()}

    def all_nodes(self) -> Iterator[Node]:
        """Those of subgraphs too."""
        for node in self.nodes:
            yield node
            for inner in node.subgraphs:
                yield from inner.all_nodes()

    @property
    def is_seeded(self) -> bool:
        """Whether it has a random operator with a seed, whose numbers depend on the run's."""
        return any("seed" in node.attributes and not node.domain for node in self.all_nodes())

    @cached_property
    def captures(self) -> tuple[str, ...]:
        used = [*(name for node in self.nodes for name in node.reads), *(port.name for port in self.outputs)]
        return tuple(name for name in dict.fromkeys(used) if name not in self.names)

    @cached_property
    def last_uses(self) -> list[list[str]]:
        """For each node, the values that nothing needs after it."""
        seen = {"", *(port.name for port in self.outputs), *self.captures}
        result = []
        for node in reversed(self.nodes):
            result.append([name for name in (*node.reads, *node.outputs) if name not in seen])
            seen.update(result[-1])
        return result[::-1]

    def fed(self, names: Collection[str]) -> Graph:
        """With these initializers, if the model lets them be overridden, turned into inputs."""
        inputs = (*self.inputs, *(port for port in self.overridable if port.name in names))
        return replace(
            self, inputs=inputs, initializers={n: x for n, x in self.initializers.items() if n not in names}
        )

    def pruned(self, outputs: Sequence[str], fed: Collection[str] = ()) -> Graph:
        """What it takes to compute these values, with the initializers in `fed` turned into inputs."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads)
                nodes.append(node)
        graph = self.fed(fed)
        return replace(
            graph,
            outputs=tuple(Port(name, None, None) for name in outputs),
            nodes=tuple(reversed(nodes)),
            initializers={n: array for n, array in graph.initializers.items() if n in needed},
        )
