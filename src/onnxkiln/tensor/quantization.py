"""Conversions between floats and the integer codes that stand for them. The compiler has rules for both."""

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, INT32
from onnxkiln.ir.elementwise import Map
from onnxkiln.tensor.arithmetic import minimum, rint, where
from onnxkiln.tensor.core import Tensor, aligned, apply, broadcast_shapes, cast, widen
from onnxkiln.tensor.surrogates import as_codes_of

_CODES = tuple(map(np.dtype, (np.int8, np.uint8, np.int16, np.uint16)))


def quantize(steps: Tensor, zero: Tensor) -> Tensor:
    """`rint(steps) + zero`, saturated to the type of `zero`. NaN gives the lowest code."""
    if steps.dtype == FLOAT32 and zero.dtype in _CODES:
        return _mapped("quantize", steps, zero)
    lowest, highest = dtypes.limits(zero.dtype)
    codes = rint(steps) + cast(zero, steps.dtype)
    return as_codes_of(cast(minimum(where(codes > lowest, codes, lowest), highest), zero.dtype), steps)


def dequantize(codes: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    """`(codes - zero) * scale`, in the type of `scale`. The difference is exact."""
    codes, zero = widen(codes), widen(zero)
    if scale.dtype == FLOAT32 and codes.dtype == zero.dtype and codes.dtype in (*_CODES, INT32):
        return _mapped("dequantize", codes, zero, scale)
    exact = INT32 if dtypes.is_integer(codes.dtype) and dtypes.is_integer(zero.dtype) else scale.dtype
    return cast(cast(codes, exact) - cast(zero, exact), scale.dtype) * scale


def _mapped(op: str, *operands: Tensor) -> Tensor:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return apply(Map(op, shape), *(aligned(x, shape) for x in operands))
