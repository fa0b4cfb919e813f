"""Scales and zero points that serve a whole tensor or its columns, checked under their inputs' names."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import DType
from onnxkiln.dims import Size
from onnxkiln.ops.quantization import dequantize_linear, quantize_linear
from onnxkiln.tensor import Tensor


def one_number(name: str, parameter: Tensor) -> Tensor:
    tn.require(dims.eq(parameter.size, 1), name + " has shape {}; expected one number", parameter.shape)
    return tn.reshape(parameter, [])


def one_or_each(name: str, parameter: Tensor, columns: Size) -> Tensor:
    """A scalar, or a vector that broadcasts over the columns."""
    if parameter.size == 1:
        return tn.reshape(parameter, [])
    fits = parameter.rank == 1 and dims.any_of(dims.eq(parameter.size, 1), dims.eq(parameter.size, columns))
    tn.require(fits, name + " has shape {}; expected one number or [{}]", parameter.shape, columns)
    return parameter


def dequantize_tensor(name: str, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    zero = None if zero is None else one_number(f"{name}_zero_point", zero)
    return dequantize_linear(x, tn.widen(one_number(f"{name}_scale", scale)), zero)


def quantize_tensor(name: str, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """An omitted zero point is the 0 of `dtype`."""
    zero = tn.scalar(0, dtype) if zero is None else one_number(f"{name}_zero_point", zero)
    return quantize_linear(x, tn.widen(one_number(f"{name}_scale", scale)), zero)
