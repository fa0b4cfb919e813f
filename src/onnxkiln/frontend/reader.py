"""From a serialised model to a `Graph`, refusing what is malformed or unknown."""

import graphlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from onnxkiln.base.dtypes import Array, Port, Type
from onnxkiln.errors import ModelError, OnnxkilnError, UnsupportedError
from onnxkiln.frontend import gradients, schema_table, schemas
from onnxkiln.frontend.external import ModelFiles
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.messages import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
)
from onnxkiln.frontend.protos import (
    defined_in,
    domain_of,
    escape_foreign_text,
    has_foreign_text,
    label_of,
    nodes_in,
    opsets_of,
)
from onnxkiln.frontend.randomness import seeded
from onnxkiln.frontend.schemas import Schema
from onnxkiln.frontend.tensors import array_of, constant_of, dense_array_of
from onnxkiln.frontend.types import port_of, type_of
from onnxkiln.ir.constants import Stored
from onnxkiln.ops import registry
from onnxkiln.ort.options import Override

_Attribute = AttributeProto
_FIELDS = {
    _Attribute.FLOAT: "f",
    _Attribute.INT: "i",
    _Attribute.STRING: "s",
    _Attribute.TENSOR: "t",
    _Attribute.GRAPH: "g",
    _Attribute.FLOATS: "floats",
    _Attribute.INTS: "ints",
    _Attribute.STRINGS: "strings",
}
_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def parse(data: bytes, name: str) -> ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if data[4:8] == b"ORTM":
        raise ModelError(
            f"{name} is in onnxruntime's own .ort format, not in ONNX's;"
            " open the .onnx file that it was converted from"
        )
    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(
                f"{name} nests its subgraphs deeper than protobuf reads, which is about 30"
            ) from error
        raise ModelError(f"{name} is not an ONNX model, or is cut short: {error}") from error
    if not model.HasField("graph") or not model.ir_version:
        raise ModelError(f"{name} is not an ONNX model: it has no graph")
    if has_foreign_text(data):
        escape_foreign_text(model)
    return model


def metadata(model: ModelProto) -> dict[str, Any]:
    """Under onnxruntime's names."""
    return {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }


def override_lengths(model: ModelProto, overrides: Sequence[Override]) -> None:
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            labels = {"dim_param": dim.dim_param, "denotation": dim.denotation.lower()}
            lengths = [n for kind, label, n in overrides if labels[kind] == label]
            if lengths and not (dim.HasField("dim_value") and dim.dim_value >= 0):
                dim.dim_value = lengths[-1]


def external_files(model: ModelProto) -> list[str]:
    """The files, relative to the model's folder, that hold its external data."""
    entries = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def external_tensors(model: ModelProto) -> list[TensorProto]:
    tensors = [*_tensors(model.graph), *(t for function in model.functions for t in _tensors(function))]
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


def _tensors(owner: GraphProto | FunctionProto) -> Iterator[TensorProto]:
    sparse = list(getattr(owner, "sparse_initializer", ()))
    yield from getattr(owner, "initializer", ())
    defaults = getattr(owner, "attribute_proto", ())
    for attribute in (*defaults, *(attribute for node in owner.node for attribute in node.attribute)):
        yield from (attribute.t, *attribute.tensors)
        sparse.append(attribute.sparse_tensor)
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def read(model: ModelProto, files: ModelFiles | None, seed: int | None = None) -> Graph:
    """With a `seed`, each random node that has no seed gets one that follows from it."""
    proto, opsets = model.graph, opsets_of(model.opset_import)
    if model.functions:
        from onnxkiln.frontend import functions

        proto, opsets = functions.inlined(model)
    schemas.check_opset(opsets.get("", 0))
    operators: dict[tuple[str, str], NodeProto] = {}
    for node in nodes_in(proto):
        operators.setdefault((domain_of(node.domain), node.op_type), node)
    if not model.opset_import:  # it is older than opsets are
        opsets = {"": 1} | opsets
    opsets = {domain: _newest_opset(domain) for domain, _ in [("", ""), *operators]} | opsets
    _check_supported(operators.values(), opsets)
    graph = _Reader(opsets, files, seeds=None if seed is None else Random(seed)).graph(proto)
    for name in graph.captures:
        reader = next((node.label for node in graph.nodes if name in node.reads), "the graph's output list")
        raise ModelError(f"{reader} reads the value '{name}', which nothing defines")
    return graph


def _newest_opset(domain: str) -> int:
    """What onnxruntime takes for a domain that the model does not import."""
    return min(registry.REVIEWED_OPSETS.get(domain, 1), schema_table.newest_opsets().get(domain, 1))


def _definition(
    node: NodeProto, opsets: Mapping[str, int], files: ModelFiles | None = None
) -> tuple[registry.Operator | None, Schema | None] | None:
    """None if the operator is not supported."""
    domain = domain_of(node.domain)
    operator = registry.find(domain, node.op_type, opsets[domain])
    if operator is not None and operator.custom:
        return operator, None
    schema = Schema.of(node, domain, opsets, files)
    if schema is None:
        return None if operator is None or domain in registry.REVIEWED_OPSETS else (operator, None)
    return (operator, schema) if operator is not None or schema.has_body else None


def _check_supported(nodes: Iterable[NodeProto], opsets: Mapping[str, int]) -> None:
    if missing := [node for node in nodes if _definition(node, opsets) is None]:
        error = _unsupported(missing, opsets)
        error.node = label_of(missing[0])
        raise error


def _unsupported(nodes: Sequence[NodeProto], opsets: Mapping[str, int]) -> UnsupportedError:
    first, *others = ((node.op_type, domain_of(node.domain)) for node in nodes)
    name, domain = first
    message = (
        f"the operator {name} of the domain '{domain or 'ai.onnx'}' is not supported"
        f" at opset {opsets[domain]}"
    )
    if others:
        listed = (f"{name} ('{domain or 'ai.onnx'}', opset {opsets[domain]})" for name, domain in others)
        message += f"; nor are these, which the model also uses: {', '.join(listed)}"
    if any(node.domain in _LAYOUT_DOMAINS or node.op_type == "NhwcFusedConv" for node in nodes):
        message += (
            ". onnxruntime saved this file at ORT_ENABLE_ALL, in the layout of one machine;"
            " use the original model, or save it at ORT_ENABLE_EXTENDED"
        )
    return UnsupportedError(message)


def function_body(node: Node, types: Sequence[Type | None], ranks: Sequence[int | None]) -> Graph:
    assert node.schema is not None
    function = node.schema.body(types, ranks)
    reader = _Reader(
        {**node.schema.opsets, **opsets_of(function.opset_import)}, node.schema.files, node.label
    )
    wanted = zip(function.output, node.outputs)
    return Graph(
        tuple(Port(name, None, None) for name in function.input),
        tuple(Port(name if used else "", None, None) for name, used in wanted),
        tuple(reader.node(inner) for inner in function.node),
        {},
    )


@dataclass(frozen=True)
class _Reader:
    opsets: Mapping[str, int]
    files: ModelFiles | None
    label: str = ""
    """In a schema's function body, every node goes by the name of the user's node."""
    scopes: tuple[GraphProto, ...] = ()
    """The graphs around this one."""
    seeds: Random | None = None

    def graph(self, proto: GraphProto) -> Graph:
        initializers = {tensor.name: constant_of(tensor, self.files) for tensor in proto.initializer}
        initializers |= {t.values.name: dense_array_of(t, self.files) for t in proto.sparse_initializer}
        ports = [port_of(value) for value in proto.input]
        for name, count in Counter(port.name for port in ports).items():
            if count > 1:
                raise ModelError(f"the input '{name}' is declared {count} times")
        given = {*initializers, *(port.name for port in ports)}
        if "" in given:  # it would stand in for every omitted input
            raise ModelError(f"an input or initializer of the graph '{proto.name}' has no name")
        inner = replace(self, scopes=(*self.scopes, proto))
        fixed = {name: initializers[name] for name in initializers.keys() - {port.name for port in ports}}
        nodes = _without_repeated_constants([inner.node(node) for node in proto.node], fixed)
        ordered = _in_order(list(map(gradients.after_its_function, nodes)), given, self.scopes)
        return Graph(
            tuple(port for port in ports if port.name not in initializers),
            tuple(map(port_of, proto.output)),
            gradients.with_bodies(ordered, given),
            initializers,
            tuple(port for port in ports if port.name in initializers),
            self.opsets,
        )

    def node(self, proto: NodeProto) -> Node:
        label = self.label or label_of(proto)
        try:
            node = self._resolved(proto, label)
        except OnnxkilnError as error:
            error.node = error.node or label
            raise
        return node if self.seeds is None else seeded(node, self.seeds)

    def _resolved(self, proto: NodeProto, label: str) -> Node:
        domain = domain_of(proto.domain)
        if (definition := _definition(proto, self.opsets, self.files)) is None:
            raise _unsupported([proto], self.opsets)
        operator, schema = definition
        given = proto.attribute[:]
        _check_attributes(given)
        if schema is not None:
            schema.check_node(given)
        # consumed_inputs was a hint about memory reuse, with no effect on results.
        value_of = self._attribute if operator is None or operator.prepare is dict else self._bulk_attribute
        if (domain, proto.op_type) == ("", "Constant"):
            value_of = self._constant_attribute
        attributes = {a.name: value_of(a) for a in given if a.name != "consumed_inputs"}
        if operator is not None:
            attributes = dict(operator.checked(attributes))
        outputs = proto.output[:]
        while outputs and not outputs[-1] and schema is not None and not schema.is_variadic:
            outputs.pop()
        return Node(
            label,
            tuple(proto.input[:]),
            tuple(outputs),
            attributes,
            operator,
            schema,
            proto.name,
            proto.op_type,
            domain,
        )

    def _constant_attribute(self, proto: AttributeProto) -> Any:
        return constant_of(proto.t, self.files) if proto.type == _Attribute.TENSOR else self._attribute(proto)

    def _bulk_attribute(self, proto: AttributeProto) -> Any:
        """Lists of numbers go straight to NumPy: as Python objects, millions of them would take seconds."""
        if proto.type == _Attribute.INTS:
            return np.asarray(proto.ints, np.int64)
        if proto.type == _Attribute.FLOATS:
            return np.asarray(proto.floats, np.float32)
        return self._attribute(proto)

    def _attribute(self, proto: AttributeProto) -> Any:
        try:
            match proto.type:
                case _Attribute.INT | _Attribute.FLOAT:
                    return getattr(proto, _FIELDS[proto.type])
                case _Attribute.INTS | _Attribute.FLOATS:
                    return getattr(proto, _FIELDS[proto.type])[:]
                case _Attribute.STRING:
                    return proto.s.decode()
                case _Attribute.STRINGS:
                    return list(map(cache(bytes.decode), proto.strings))  # equal texts share one object
                case _Attribute.TENSOR:
                    return array_of(proto.t, self.files)
                case _Attribute.SPARSE_TENSOR:
                    return dense_array_of(proto.sparse_tensor, self.files)
                case _Attribute.GRAPH:
                    return self.graph(proto.g)
                case _Attribute.TYPE_PROTO:
                    return type_of(proto.tp)
        except ValueError as error:
            raise ModelError(f"cannot read the attribute '{proto.name}': {error}") from error
        kind = _Attribute.AttributeType.Name(proto.type)
        raise UnsupportedError(f"the attribute '{proto.name}' has the unsupported type {kind}")


def _check_attributes(attributes: Sequence[AttributeProto]) -> None:
    """Protobuf reads a missing field as 0 or as empty, which would pass for the value."""
    seen = set()
    for attribute in attributes:
        if (name := attribute.name) in seen:
            raise ModelError(f"it has the attribute '{name}' twice")
        seen.add(name)
        if attribute.ref_attr_name:
            raise ModelError(f"the attribute '{name}' refers to one of a function, but is not in a function")
        filled = {field.name for field, _ in attribute.ListFields()}.intersection(_FIELDS.values())
        if filled and attribute.type in _FIELDS and _FIELDS[attribute.type] not in filled:
            kind = _Attribute.AttributeType.Name(attribute.type)
            raise ModelError(
                f"the attribute '{name}' is {kind}, but its value is in the field '{min(filled)}'"
            )


def _without_repeated_constants(nodes: list[Node], initializers: Mapping[str, Array | Stored]) -> list[Node]:
    """Some exporters write a Constant again for each use. With another value, it is left to be refused."""
    counts = Counter([*initializers, *(name for node in nodes for name in node.outputs)])
    if counts.total() == len(counts):
        return nodes
    values, kept = dict(initializers), []
    for node in nodes:
        is_constant = (node.domain, node.op_type, len(node.outputs)) == ("", "Constant", 1)
        if is_constant and node.operator and len(node.attributes) == 1 and counts[node.outputs[0]] > 1:
            (name,), (value,) = node.outputs, node.operator([], node.attributes, 1)
            if name in values and _contents(np.asarray(values[name])) == _contents(value.numpy()):
                continue
            values[name] = value.numpy()
        kept.append(node)
    return kept


def _contents(array: Array) -> object:
    return array.dtype, array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()


def _in_order(nodes: list[Node], given: set[str], scopes: Sequence[GraphProto]) -> tuple[Node, ...]:
    """Each node after those it reads from. ONNX asks for that order, but not every exporter keeps it."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise ModelError(f"{node.label} defines the value '{name}' a second time")
            producers[name] = position
    needs = {i: [producers[name] for name in node.reads if name in producers] for i, node in enumerate(nodes)}
    if all(source < position for position, sources in needs.items() for source in sources):
        return tuple(nodes)
    outer = {name for scope in scopes for name in defined_in(scope)}
    for position, node in enumerate(nodes):
        for name in node.reads:
            if producers.get(name, -1) >= position and name in outer:
                raise ModelError(
                    f"{node.label} reads '{name}', which an outer graph and a later node both define"
                )
    try:
        return tuple(nodes[position] for position in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"the graph has a cycle through {nodes[error.args[1][0]].label}") from error
