"""A model's own functions, expanded where they are called.

Every name that a function defines, in its subgraphs too, is replaced by one that the model does not have.
So no argument can be mistaken for a name of the function's.
"""

import graphlib
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from google.protobuf.message import DecodeError

from onnxkiln.base import limits
from onnxkiln.errors import ModelError, UnsupportedError
from onnxkiln.frontend import gradients, schemas
from onnxkiln.frontend.messages import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto
from onnxkiln.frontend.protos import (
    defined_in,
    domain_of,
    given_to,
    label_of,
    names_in,
    nodes_in,
    opsets_of,
    subgraphs,
)
from onnxkiln.ops import registry

_Key: TypeAlias = tuple[str, str, str]
_DEEPEST = 30
"""About what protobuf reads, so that functions allow no more than plain graphs do."""


def inlined(model: ModelProto) -> tuple[GraphProto, dict[str, int]]:
    """A graph with no calls, and the opsets that the model and its functions import."""
    functions: dict[_Key, FunctionProto] = {}
    for function in model.functions:
        key = domain_of(function.domain), function.name, function.overload
        if functions.setdefault(key, function) != function:
            raise ModelError(f"the function '{function.name}' has two definitions")
    called = _called(model.graph, functions)
    opsets: dict[str, int] = {}
    for function in called:
        for domain, version in opsets_of(function.opset_import).items():
            opsets[domain] = max(version, opsets.get(domain, version))
    opsets |= opsets_of(model.opset_import)
    graph = GraphProto()
    try:
        for function in called:
            _check_opsets(function, opsets, functions)
        graph.CopyFrom(model.graph)
        _Inliner(graph, functions).expand(graph, 0)
    except (DecodeError, TypeError, ValueError) as error:  # protobuf's depth, or names that are no text
        raise ModelError(f"cannot inline the model's functions: {error}") from error
    return graph, opsets


def _key(node: NodeProto) -> _Key:
    return domain_of(node.domain), node.op_type, node.overload


def _called(graph: GraphProto, functions: Mapping[_Key, FunctionProto]) -> list[FunctionProto]:
    """The functions that the graph comes to call, once it is known that they have an end."""
    bodies = {key: list(map(_key, nodes_in(function))) for key, function in functions.items()}
    try:
        order = list(graphlib.TopologicalSorter(bodies).static_order())
    except graphlib.CycleError as error:
        name = error.args[1][0][1]
        raise ModelError(f"the function '{name}' is recursive: it comes to call itself") from error
    counts = Counter(map(_key, nodes_in(graph)))
    for key in reversed(order):
        for inner in bodies.get(key, ()):
            counts[inner] += counts[key]
    if counts.total() > (most := limits.MOST_INLINED_NODES):
        raise UnsupportedError(f"the model's functions expand to more than {most:,} nodes")
    return [function for key, function in functions.items() if counts[key]]


def _check_opsets(
    function: FunctionProto, opsets: Mapping[str, int], functions: Mapping[_Key, object]
) -> None:
    """A function may import other versions than the model, if its operators are the same in both."""
    own = opsets_of(function.opset_import)
    for domain, name, _ in sorted(set(map(_key, nodes_in(function))) - functions.keys()):
        if domain in own and _meaning(domain, name, own[domain]) != _meaning(domain, name, opsets[domain]):
            raise ModelError(
                f"the function '{function.name}' uses {name} of opset {own[domain]},"
                f" which differs from that of the model's opset {opsets[domain]}"
            )


def _meaning(domain: str, name: str, opset: int) -> object:
    return schemas.version(domain, name, opset) or registry.find(domain, name, opset)


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._numbers = set(taken), Counter[str]()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name and name in self._taken:
            self._numbers[wanted] += 1
            name = f"{wanted}_{self._numbers[wanted] + 1}"
        self._taken.add(name)
        return name


class _Inliner:
    def __init__(self, graph: GraphProto, functions: Mapping[_Key, FunctionProto]) -> None:
        nodes = list(nodes_in(graph))
        graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
        # Names that are only read count too: one that nothing defines must stay undefined.
        read = [*(x for node in nodes for x in node.input), *(y.name for g in graphs for y in g.output)]
        self._values = _Names([*read, *names_in(graph)])
        self._nodes = _Names(node.name for node in nodes)
        self._functions = functions

    def expand(self, graph: GraphProto, depth: int) -> None:
        if depth > _DEEPEST:
            raise UnsupportedError(f"the model's functions nest its subgraphs more than {_DEEPEST} deep")
        waiting, done = list(reversed(graph.node)), []
        while waiting:
            node = waiting.pop()
            if (function := self._functions.get(_key(node))) is not None:
                waiting += reversed(list(self._body(node, function)))
                continue
            for inner in subgraphs(node):
                self.expand(inner, depth + 1)
            done.append(node)
        graph.ClearField("node")
        graph.node.extend(done)

    def _body(self, call: NodeProto, function: FunctionProto) -> Iterator[NodeProto]:
        _check_call(call, function)
        wanted = [(formal, actual) for formal, actual in zip(function.output, call.output) if actual]
        results = dict(wanted)
        scope = {"": ""} | dict.fromkeys(function.input, "") | dict(zip(function.input, call.input))
        for name in (name for node in function.node for name in node.output if name):
            if name in scope:
                raise ModelError(f"the function '{function.name}' defines the value '{name}' a second time")
            scope[name] = results.get(name) or self._values.fresh(name)
        body = GraphProto(node=function.node)
        schemas.fill(body.node, {a.name: a for a in (*function.attribute_proto, *call.attribute)})
        try:
            self._rename(body.node, ChainMap(scope))
            # An output may be an input, or be listed twice.
            copies = [(scope[formal], actual) for formal, actual in wanted if scope[formal] != actual]
        except KeyError as error:
            raise ModelError(
                f"the function '{function.name}' reads the value {error}, which nothing in it defines"
            ) from error
        yield from body.node
        yield from (NodeProto(op_type="Identity", input=[x], output=[y]) for x, y in copies)

    def _rename(self, nodes: Sequence[NodeProto], scope: ChainMap[str, str]) -> None:
        for node in nodes:
            node.name = self._nodes.fresh(node.name)
            node.input[:] = [scope[name] for name in node.input]
            node.output[:] = [scope[name] for name in node.output]
            if (node.domain, node.op_type) == (gradients.DOMAIN, "Gradient"):
                _rename_attributes(node, scope)
            for graph in subgraphs(node):
                self._rename_graph(graph, scope)

    def _rename_graph(self, graph: GraphProto, outer: ChainMap[str, str]) -> None:
        scope = outer.new_child({name: self._values.fresh(name) for name in defined_in(graph)})
        for named in given_to(graph) + list(graph.output):
            named.name = scope[named.name]
        graph.ClearField("value_info")
        self._rename(graph.node, scope)


def _rename_attributes(gradient: NodeProto, scope: Mapping[str, str]) -> None:
    """A Gradient node's attributes are names of values."""
    for attribute in gradient.attribute:
        attribute.strings[:] = [scope[name.decode()].encode() for name in attribute.strings]
        if attribute.s:
            attribute.s = scope[attribute.s.decode()].encode()


def _check_call(call: NodeProto, function: FunctionProto) -> None:
    label = label_of(call)
    for kind, given, most in (("in", call.input, function.input), ("out", call.output, function.output)):
        if len(given) > len(most):
            raise ModelError(f"{label} has {len(given)} {kind}puts; expected at most {len(most)}")
    known = {*function.attribute, *(attribute.name for attribute in function.attribute_proto)}
    for attribute in (*call.attribute, *function.attribute_proto):
        if attribute.type == AttributeProto.GRAPH:
            raise UnsupportedError(f"{label} passes the graph '{attribute.name}' to a function")
        if attribute.name not in known and not _refers_to(function, attribute.name):
            raise ModelError(f"{label} has the attribute '{attribute.name}', which its function does not")


def _refers_to(function: FunctionProto, name: str) -> bool:
    return any(a.ref_attr_name == name for node in nodes_in(function) for a in node.attribute)
