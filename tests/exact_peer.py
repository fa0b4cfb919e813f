"""onnxruntime as an oracle for quantised models, steered around the places where it is inaccurate."""

import copy

import numpy as np
from onnx import TensorProto, numpy_helper
from support import by_onnxruntime, node

_BYTE_OPERANDS = {
    "ConvInteger": [(0, 2), (1, 3)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(0, 2), (1, 3)],
    "MatMulIntegerToFloat": [(0, 4), (1, 5)],
    "QAttention": [(0, 6), (1, 7)],
    "QGemm": [(0, 2), (3, 5), (None, 8)],
    "QLinearConv": [(0, 2), (3, 5), (None, 7)],
    "QLinearMatMul": [(0, 2), (3, 5), (None, 7)],
}
"""The positions of each operand of an integer product and of its zero point. None is the output."""


def _shifted(source, target, offset, dtype):
    return [
        node("Cast", source, f"{target}.wide", to=TensorProto.INT32),
        node("Constant", "", f"{target}.offset", value=numpy_helper.from_array(np.int32(offset))),
        node("Add", f"{target}.wide {target}.offset", f"{target}.shifted"),
        node("Cast", f"{target}.shifted", target, to=dtype),
    ]


def _in_unsigned_bytes(product, signed):
    """Without VNNI, its sums of products with signed bytes saturate."""
    before, after = [], []
    for operand, zero in _BYTE_OPERANDS[product.op_type]:
        if zero >= len(product.input) or product.input[zero] not in signed:
            continue
        for position in [zero] if operand is None else [operand, zero]:
            name = f"{product.output[0]}.{position}"
            before += _shifted(product.input[position], name, 128, TensorProto.UINT8)
            product.input[position] = name
        if operand is None:
            after = _shifted(f"{name}.result", product.output[0], -128, TensorProto.INT8)
            product.output[0] = f"{name}.result"
    return [*before, product, *after]


def _in_floats(softmax):
    """Its QLinearSoftmax rounds the reciprocal of the output's scale down to a whole number."""
    (y,), axis = softmax.output, next((a.i for a in softmax.attribute if a.name == "axis"), -1)
    return [
        node("DequantizeLinear", " ".join(softmax.input[:3]), f"{y}.x"),
        node("Softmax", f"{y}.x", f"{y}.y", axis=axis),
        node("QuantizeLinear", " ".join([f"{y}.y", *softmax.input[3:]]), y),
    ]


def by_exact_onnxruntime(proto, feeds):
    proto, nodes = copy.deepcopy(proto), []
    signed = {t.name for t in proto.graph.initializer if t.data_type == TensorProto.INT8}
    for each in map(copy.deepcopy, proto.graph.node):
        if each.op_type in _BYTE_OPERANDS:
            nodes += _in_unsigned_bytes(each, signed)
        else:
            nodes += _in_floats(each) if each.op_type == "QLinearSoftmax" else [each]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return by_onnxruntime(proto, feeds)
