"""Changes to a serialised model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend.external import ModelFiles
from onnxkiln.frontend.protos import opsets_of
from onnxkiln.frontend.reader import external_tensors, parse
from onnxkiln.frontend.source import Source
from onnxkiln.frontend.tensors import array_of
from onnxkiln.frontend.types import element_type, proto_of

_LARGEST_MESSAGE = 2**31 - 1


def edited(data: bytes, constants: Mapping[str, Array], shown: Iterable[str]) -> bytes:
    """Constants replace the nodes that give those values. Those in `shown` become outputs too."""
    model = parse(data, "the model")
    graph = model.graph
    for node in graph.node:
        for name in constants.keys() & node.output:
            value = onnx.numpy_helper.from_array(constants[name])
            node.CopyFrom(onnx.helper.make_node("Constant", [], [name], value=value))
    inner = {name for node in graph.node for name in node.output} - {value.name for value in graph.output}
    if hidden := constants.keys() - {name for node in graph.node for name in node.output}:
        raise UnsupportedError(f"the value '{min(hidden)}' lies inside a function, where it cannot be fixed")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in shown if name in inner)
    return bytes(model.SerializeToString())


def self_contained(source: Source) -> onnx.ModelProto:
    """A copy of the model with its external data inside it."""
    model = parse(source.data, "the model")
    files = ModelFiles(source.path, attached=source.attached or {}, folder=source.data_folder)
    tensors = external_tensors(model)
    sizes = (math.prod(t.dims) * element_type(t.data_type).itemsize for t in tensors)
    if model.ByteSize() + sum(sizes) > _LARGEST_MESSAGE:
        raise UnsupportedError("the model and its weights do not fit in one file, which holds 2 GiB at most")
    for tensor in tensors:
        tensor.CopyFrom(onnx.numpy_helper.from_array(array_of(tensor, files), tensor.name))
    return model


def declared(port: Port) -> onnx.ValueInfoProto:
    """A tensor's entry for a graph's inputs or outputs."""
    code = proto_of(port.type).tensor_type.elem_type
    return onnx.helper.make_tensor_value_info(port.name, code, port.shape)


def add_node(
    model: onnx.ModelProto,
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    domain: str = "",
    *,
    opset: int,
    **attributes: Any,
) -> None:
    """The domain is imported at `opset`, unless the model imports it already."""
    if not model.opset_import:  # it is older than opsets are
        model.opset_import.add(version=1)
    if domain not in opsets_of(model.opset_import):
        model.opset_import.add(domain=domain, version=opset)
    model.graph.node.append(onnx.helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))
