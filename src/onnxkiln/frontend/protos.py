"""Small helpers for ONNX's messages."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from onnxkiln.errors import ModelError
from onnxkiln.frontend.messages import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    ValueInfoProto,
)


def has_foreign_text(model: bytes) -> bool:
    """Whether any text in a valid model is not UTF-8. Parsing again is far quicker than looking at each."""
    try:
        _strict_model_class().FromString(model)
    except (DecodeError, UnicodeDecodeError):
        return True
    return False


@cache
def _strict_model_class() -> type[Message]:
    """`ModelProto` in the syntax proto3, whose parser checks text."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name))


def escape_foreign_text(message: Message) -> None:
    """Protobuf gives text that is not UTF-8 as bytes. Escaped, names that differed still do."""

    def text(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="backslashreplace")

    for name, is_text in _fields_with_text(message.DESCRIPTOR):
        value = getattr(message, name)
        if isinstance(value, bytes):
            setattr(message, name, text(value))
        elif isinstance(value, Message):
            if message.HasField(name):
                escape_foreign_text(value)
        elif not is_text:
            for each in value:
                escape_foreign_text(each)
        elif not isinstance(value, str) and bytes in map(type, value):
            value[:] = map(text, value)


@cache
def _fields_with_text(kind: Any) -> list[tuple[str, bool]]:
    """Each with whether it is text itself. `ListFields` would copy every tensor's data."""
    return [
        (f.name, f.type == f.TYPE_STRING) for f in kind.fields if f.type in (f.TYPE_STRING, f.TYPE_MESSAGE)
    ]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Of several versions of one domain, the last counts, as in onnxruntime."""
    opsets = {domain_of(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        if abs(version) >= 2**31:
            raise ModelError(f"the domain '{domain or 'ai.onnx'}' cannot have the opset {version}")
    return opsets


def label_of(node: NodeProto) -> str:
    name = f"'{node.name}'" if node.name else f"for '{next(filter(None, node.output), '')}'"
    return f"node {name} ({node.op_type})"


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute[:] if attribute.HasField("g"))


def nodes_in(owner: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Those of subgraphs too."""
    for node in owner.node[:]:
        yield node
        for graph in subgraphs(node) if node.attribute else ():
            yield from nodes_in(graph)


def given_to(graph: GraphProto) -> list[ValueInfoProto | TensorProto]:
    """What holds the name of each input and initializer."""
    return [*graph.input, *graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]


def defined_in(graph: GraphProto) -> list[str]:
    """Each name once, without those of subgraphs."""
    results = (name for node in graph.node for name in node.output)
    return list(dict.fromkeys([*(value.name for value in given_to(graph)), *results]))


def names_in(graph: GraphProto) -> set[str]:
    """Those of all its values, in subgraphs too."""
    graphs = [graph, *(inner for node in nodes_in(graph) for inner in subgraphs(node))]
    return {name for each in graphs for name in defined_in(each)}
