"""Between a node and a Python call, whose keywords are the node's attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxkiln.base import dtypes
from onnxkiln.errors import InputError
from onnxkiln.frontend import gradients
from onnxkiln.frontend.graph import Node
from onnxkiln.frontend.reader import _Reader
from onnxkiln.frontend.types import proto_of

_Attribute = onnx.AttributeProto


def keywords(node: Node) -> Mapping[str, Any]:
    """The attributes as the model has them, and not as an operator has prepared them."""
    if node.operator is None or node.operator.prepare is dict or node.schema is None:
        return node.attributes
    return {a.name: _Reader({}, node.schema.files)._attribute(a) for a in node.schema._node.attribute}


def node_for(
    op_type: str, domain: str, opset: int, inputs: Sequence[str], attributes: Mapping[str, Any], outputs: int
) -> Node:
    """A node that has passed the same checks as a model's. Functions stand for graphs."""
    proto = onnx.helper.make_node(op_type, inputs, [f"output {i}" for i in range(outputs)], domain=domain)
    known = onnx.defs.has(op_type, opset, domain)
    declared: Any = onnx.defs.get_schema(op_type, opset, domain).attributes if known else {}
    for name, value in attributes.items():
        if (domain, op_type, name) == (gradients.DOMAIN, "Gradient", "body"):  # which its schema lacks
            continue
        try:
            proto.attribute.append(
                _attribute(name, value, int(declared[name].type) if name in declared else None)
            )
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(f"the attribute '{name}' cannot be {value!r:.100}: {error}") from error
    node = _Reader({domain: opset}, None).node(proto)
    functions = {name: value for name, value in attributes.items() if callable(value)}
    return replace(node, attributes={**node.attributes, **functions})


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    if callable(value):
        value = onnx.GraphProto()
    elif isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    elif kind == _Attribute.TYPE_PROTO:
        value = proto_of(dtypes.parse(value))
    elif kind == _Attribute.FLOAT:
        value = float(value)
    elif kind is None and value == []:
        kind = _Attribute.INTS
    return onnx.helper.make_attribute(name, value, attr_type=kind)
