"""Trace a graph for inputs of a given spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, DType, Port
from onnxkiln.dims import Size, Symbol, Undecidable
from onnxkiln.errors import OnnxkilnError, UnsupportedError
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.walker import Scope, Walker
from onnxkiln.ir import graph as primitive
from onnxkiln.ir.control import Host
from onnxkiln.ir.graph import Region, Value, numbers
from onnxkiln.ir.kernels import ConvTranspose
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.items import leaves, mapped
from onnxkiln.tensor.trace import NeedsValue, Trace

MOST_AXES = 16


@dataclass(frozen=True)
class Free:
    """An axis that may have any length from `least` up."""

    name: str | None
    least: int = 0


@dataclass(frozen=True)
class TensorSpec:
    """What one compilation may take for granted about a tensor."""

    dtype: DType
    shape: tuple[int | Free, ...]
    contents: bytes | tuple[str, ...] | None = None
    """Numbers are bytes, so that NaN equals itself and the two zeros differ."""

    @staticmethod
    def exactly(array: Array) -> "TensorSpec":
        return TensorSpec(
            array.dtype, array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes()
        )


InputSpec: TypeAlias = "TensorSpec | tuple[InputSpec, ...] | None"
"""A tensor, a sequence or an empty optional."""


def declared_spec(port: Port) -> TensorSpec | None:
    if port.type is not None and dtypes.is_boxed(port.type):
        return TensorSpec(dtypes.boxed(port.type), ())
    if not isinstance(port.type, np.dtype) or port.shape is None:
        return None
    return TensorSpec(port.type, tuple(n if isinstance(n, int) else Free(n) for n in port.shape))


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
    region: Region = field(default_factory=Region)
    nesting: list[Item] = field(default_factory=list)
    """The graph's outputs, with True for each tensor."""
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
        shape = tuple(self._length(n, position, axis) for axis, n in enumerate(spec.shape))
        self.region.params.append(value := Value(spec.dtype, shape))
        self.sources[value] = position
        if isinstance(spec.contents, bytes):
            return tn.reshape(tn.constant(np.frombuffer(spec.contents, spec.dtype)), shape)
        if spec.contents is not None:
            return tn.reshape(tn.constant(spec.contents, spec.dtype), shape)
        return Tensor(value)

    def _length(self, length: int | Free, position: int, axis: int) -> Size:
        """Optimism takes axes with one name to be equal, and none to be empty. The program checks both."""
        if isinstance(length, int):
            return length
        optimistic = self.tracer.optimistic
        name = length.name if optimistic and length.name else f"input{len(self.region.params)}.{axis}"
        symbol = Symbol(name, max(length.least, int(optimistic)))
        self.axes.setdefault(symbol, set()).add((position, axis))
        return symbol.dim


class Stuck(Exception):
    """Tracing cannot get past a node, at least with what it was told about the inputs."""

    def __init__(self, traced: Traced, cause: OnnxkilnError) -> None:
        self.traced, self.cause = traced, cause


def trace(graph: Graph, specs: Sequence[InputSpec], *, optimistic: bool) -> Traced:
    traced = Traced(graph, Trace(optimistic=optimistic))
    with traced.tracer.region() as traced.region:
        inputs = [traced.parameter(spec, position) for position, spec in enumerate(specs)]
        try:
            results = traced.run(graph, inputs)
        except (NeedsValue, Undecidable, UnsupportedError) as error:
            raise Stuck(traced, error) from error
        traced.region.results = [x.value for x in leaves(results)]
    traced.nesting, traced.scope = mapped(lambda x: True, results), {}
    return traced
