"""Comparisons, truth values and bits."""

import math

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL
from onnxkiln.ops.broadcasting import binary_op
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor

binary_op("Equal")(tn.equal)
binary_op("Less")(Tensor.__lt__)
binary_op("Greater")(Tensor.__gt__)
op("LessOrEqual", since=12)(Tensor.__le__)
op("GreaterOrEqual", since=12)(Tensor.__ge__)
op("IsNaN", since=9)(tn.is_nan)
op("Where", since=9)(tn.where)

binary_op("And")(Tensor.__and__)
binary_op("Or")(Tensor.__or__)
binary_op("Xor")(Tensor.__xor__)
op("Not")(Tensor.__invert__)

op("BitwiseAnd", since=18)(Tensor.__and__)
op("BitwiseOr", since=18)(Tensor.__or__)
op("BitwiseXor", since=18)(Tensor.__xor__)
op("BitwiseNot", since=18)(Tensor.__invert__)


@op("BitShift", since=11)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    choice("direction", direction, "LEFT", "RIGHT")
    return x << y if direction == "LEFT" else x >> y


@op("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return tn.is_inf(x)
    if detect_negative or detect_positive:
        return tn.equal(x, math.inf if detect_positive else -math.inf)
    return tn.full(x.shape, False, BOOL)
