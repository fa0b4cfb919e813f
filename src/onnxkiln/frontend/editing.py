"""Changes to a serialised model, for another runtime to run."""

from collections.abc import Iterable, Mapping

import onnx

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend.reader import parse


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
