"""Walk a graph, calling each node's operator. Under a trace the same walk records primitives."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxkiln import tensor as tn
from onnxkiln.base import stopping
from onnxkiln.base.dtypes import Port, SequenceType, Type
from onnxkiln.base.items import mapped
from onnxkiln.errors import OnnxkilnError, OperandError
from onnxkiln.frontend import gradients, reader
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.tensor import Item, Tensor, trace
from onnxkiln.tensor.packed import PackedSequence

Scope: TypeAlias = MutableMapping[str, Item]


class Walker:
    def run(self, graph: Graph, inputs: Sequence[Item], outer: Scope | None = None) -> list[Item]:
        local: dict[str, Item] = {"": None}
        local.update((name, tn.constant(array)) for name, array in graph.initializers.items())
        local.update(zip((port.name for port in graph.inputs), inputs))
        scope = local if outer is None else ChainMap(local, outer)
        self.enter(graph, local)
        stopping.check()  # a loop's body may have no node
        tracer = trace.current() or trace.Trace()
        outer_origin = tracer.origin
        try:
            for node, finished in zip(graph.nodes, graph.last_uses):
                stopping.check()
                tracer.origin = node.label
                local.update(zip(node.outputs, self._blamed_step(node, scope)))
                local[""] = None  # an omitted output has this name too
                for name in finished:
                    del local[name]
        finally:
            tracer.origin = outer_origin
        return [scope[port.name] for port in graph.outputs]

    def _blamed_step(self, node: Node, scope: Scope) -> Sequence[Item]:
        try:
            return self.step(node, scope)
        except OnnxkilnError as error:
            error.node = error.node or node.label
            raise
        except (MemoryError, ZeroDivisionError) as error:  # only lengths are divided as Python's numbers
            too_large = f"its result does not fit in memory: {error}"
            is_memory = isinstance(error, MemoryError)
            failure = OperandError(too_large if is_memory else "it divides by a length of 0")
            failure.node = node.label
            raise failure from error

    def run_on(self, graph: Graph, arrays: Sequence[Item]) -> list[Item]:
        return self.run(graph, mapped(tn.constant, list(arrays)))

    def enter(self, graph: Graph, values: Scope) -> None:
        """A graph starts, with these inputs and initializers."""

    def step(self, node: Node, scope: Scope) -> Sequence[Item]:
        inputs = [scope[name] for name in node.inputs]
        types = [type_of(item) for item in inputs]
        if node.schema is not None:
            node.schema.check_types(types)
        if node.operator is None:
            body = reader.function_body(node, types, [getattr(item, "rank", None) for item in inputs])
            return Walker().run(body, inputs + [None] * (len(body.inputs) - len(inputs)))
        walker = Walker() if gradients.is_gradient(node) else self  # its body repeats nodes that were seen
        attributes = {
            name: _Body(walker, value, scope) if isinstance(value, Graph) else value
            for name, value in node.attributes.items()
        }
        return node.operator(inputs, attributes, len(node.outputs))


@dataclass(frozen=True)
class _Body:
    walker: Walker
    graph: Graph
    scope: Scope

    @property
    def input_count(self) -> int:
        return len(self.graph.inputs)

    @property
    def output_count(self) -> int:
        return len(self.graph.outputs)

    @property
    def inputs(self) -> Sequence[Port]:
        return self.graph.inputs

    @property
    def outputs(self) -> Sequence[Port]:
        return self.graph.outputs

    def __call__(self, *inputs: Item) -> list[Item]:
        return self.walker.run(self.graph, inputs, self.scope)


def type_of(item: Item) -> Type | None:
    if isinstance(item, PackedSequence) and item.dtype is not None:
        return SequenceType(item.dtype)
    if isinstance(item, list) and item and (element := type_of(item[0])) is not None:
        return SequenceType(element)
    return item.dtype if isinstance(item, Tensor) else None
