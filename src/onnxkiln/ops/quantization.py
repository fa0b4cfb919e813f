"""Linear quantization, and the products that work on its integers."""

from collections.abc import Callable
from typing import Any

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.casting import convert
from onnxkiln.ops.convolution import conv
from onnxkiln.ops.registry import op, type_choice
from onnxkiln.tensor import Tensor

_FLOATS = ("float", "float16", "bfloat16", "double")
_QUANTIZED = (
    *(f"{sign}int{bits}" for bits in (2, 4, 8, 16) for sign in ("", "u")),
    *(name for name in dtypes.BY_NAME if name.startswith(("float4", "float6", "float8e4", "float8e5"))),
)

_Formula = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A function of values, their scales and their zero points, all laid out to broadcast together."""


def _quantized(steps: Tensor, zero: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    """Round, shift and saturate. Integers round before the shift: an odd one would move the ties."""
    if dtypes.is_integer(dtype):
        return tn.quantize(steps, tn.scalar(0, dtype) if zero is None else zero)
    shifted = steps if zero is None else steps + tn.cast(zero, steps.dtype)
    return tn.as_codes_of(convert(shifted, dtype, saturate=saturate), steps)


def _centered(x: Tensor, zero: Tensor | None) -> Tensor:
    """The exact distance from the zero point: int32 for integers, and float32 for the small floats."""
    dtype = INT32 if dtypes.is_integer(x.dtype) else FLOAT32
    return tn.cast(x, dtype) if zero is None else tn.cast(x, dtype) - tn.cast(zero, dtype)


def _single(parameter: Tensor) -> Tensor:
    tn.require(dims.eq(parameter.size, 1), "expected one scale or zero point, found {}", parameter.shape)
    return tn.reshape(parameter, [])


def _per_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """One number for all of `x`, or one for each position along an axis."""
    if parameter.size == 1 or (x.rank <= 1 and axis == 1):
        return _single(parameter)
    length = x.shape[tn.normal_axis(axis, x.rank)]
    fits = parameter.rank == 1 and _one_or(parameter.size, length)
    message = "a scale or zero point of shape {} does not fit axis {} of shape {}"
    tn.require(fits, message, parameter.shape, axis, x.shape)
    return tn.along(parameter, axis, x.rank)


def _one_or(length: Size, other: Size) -> Size:
    return dims.any_of(dims.eq(length, 1), dims.eq(length, other))


def _applied(
    formula: _Formula, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> Tensor:
    """Apply a formula per tensor, per axis or per block, as the scale's shape and `block_size` say."""
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}; expected a positive number, or 0 for no blocks")
    if zero is not None:
        # Exporters mix scalars with vectors of one element.
        pairs = map(dims.eq, scale.shape, zero.shape) if scale.rank == zero.rank else [dims.eq(scale.size, 1)]
        same = dims.all_of(dims.eq(scale.size, zero.size), *pairs)
        tn.require(same, "the scale has shape {}, but the zero point has shape {}", scale.shape, zero.shape)
        zero = tn.reshape(zero, scale.shape)
    if block_size and (scale.size != 1 or scale.rank == x.rank > 1):
        return _blockwise(formula, x, scale, zero, tn.normal_axis(axis, x.rank), block_size)
    return formula(x, _per_axis(scale, x, axis), None if zero is None else _per_axis(zero, x, axis))


def _blockwise(
    formula: _Formula, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> Tensor:
    """Blocks get an axis of their own, so that their scales broadcast and are never repeated in memory."""
    length = x.shape[axis]
    count = dims.ceil_div(length, block_size)

    def shape(*middle: Size) -> list[Size]:
        return [*x.shape[:axis], *middle, *x.shape[axis + 1 :]]

    fits = scale.rank == x.rank and dims.all_of(*map(dims.eq, scale.shape, shape(count)))
    tn.require(
        fits, "for blocks of {}, the scale needs shape {}, not {}", block_size, shape(count), scale.shape
    )
    width = length if count == 1 else block_size
    padded = tn.pad(x, [(0, count * width - length if i == axis else 0) for i in range(axis, x.rank)])
    blocks = formula(
        tn.reshape(padded, shape(count, width)),
        tn.reshape(scale, shape(count, 1)),
        None if zero is None else tn.reshape(zero, shape(count, 1)),
    )
    return tn.narrow(tn.reshape(blocks, shape(count * width)), axis, 0, length)


@op("QuantizeLinear", since=10)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    implied = UINT8 if zero is None else zero.dtype
    dtype = type_choice("output_dtype", output_dtype, *_QUANTIZED) if output_dtype else implied
    if zero is not None and dtype != zero.dtype:
        raise OperandError(
            f"output_dtype is {dtypes.NAMES[dtype]}, but the zero point is {dtypes.NAMES[zero.dtype]}"
        )
    division = type_choice("precision", precision, *_FLOATS) if precision else _precision_of(x, scale)

    def formula(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        quotients = tn.cast(tn.widen(values) / tn.widen(scales), division)
        return _quantized(tn.widen(quotients), zeros, dtype, saturate)

    return _applied(formula, tn.cast(x, division), tn.cast(scale, division), zero, axis, block_size)


def _precision_of(x: Tensor, scale: Tensor) -> DType:
    """The scale's type, unless it cannot hold a quotient that is yet to be rounded.

    Two halves are divided in float32, as they are by any other node, and by onnxruntime.
    """
    if dtypes.NAMES[scale.dtype] in _FLOATS:
        return dtypes.widened(x.dtype) if x.dtype == scale.dtype else scale.dtype
    return FLOAT64 if scale.dtype == INT32 else FLOAT32


@op("DequantizeLinear", since=10)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = type_choice("output_dtype", output_dtype, *_FLOATS) if output_dtype else scale.dtype
    if dtypes.NAMES[dtype] not in _FLOATS:
        raise ModelError(f"a scale of type {dtypes.NAMES[dtype]} needs the attribute 'output_dtype'")
    wide = dtypes.widened(dtype)

    def formula(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        return tn.dequantize(values, tn.scalar(0, values.dtype) if zeros is None else zeros, scales)

    return tn.cast_lazily(_applied(formula, tn.widen(x), tn.cast(scale, wide), zero, axis, block_size), dtype)


@op("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = tn.minimum(tn.reduce_min(x), 0), tn.maximum(tn.reduce_max(x), 0)
    scale = tn.where(tn.equal(low, high), 1, (high - low) / 255)
    zero = _quantized(-low / scale, None, UINT8)
    return _quantized(x / scale, zero, UINT8), tn.cast(scale, FLOAT32), zero


def _per_line(parameter: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """One number for a whole operand of a product, or one for each row (axis -2) or column (axis -1)."""
    if parameter.size == 1 or matrix.rank < 2:
        return _single(parameter)
    if parameter.rank == 1:
        return _per_axis(parameter, matrix, axis)
    lines = list(matrix.shape)
    lines[-1 if axis == -2 else -2] = 1
    fits = parameter.rank <= matrix.rank and dims.all_of(*map(_one_or, parameter.shape[::-1], lines[::-1]))
    tn.require(fits, "a scale or zero point of shape {} does not broadcast to {}", parameter.shape, lines)
    return parameter


@op("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return tn.matmul(
        _centered(a, None if a_zero is None else _per_line(a_zero, a, -2)),
        _centered(b, None if b_zero is None else _per_line(b_zero, b, -1)),
    )


@op("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    """Centering comes first, so that the padding stands for the zero point. Only QLinearConv has a bias."""
    x = _centered(x, None if x_zero is None else _single(x_zero))
    w = _centered(w, None if w_zero is None else _per_axis(w_zero, w, 0))
    return conv(x, w, bias, **window)


def _requantized(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    factor = scale / tn.cast(_single(y_scale), scale.dtype)
    return _quantized(tn.cast(sums, factor.dtype) * factor, _single(y_zero), y_zero.dtype)


@op("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    left, right = _centered(a, _per_line(a_zero, a, -2)), _centered(b, _per_line(b_zero, b, -1))
    if left.dtype != right.dtype:
        left, right = tn.cast(left, FLOAT32), tn.cast(right, FLOAT32)
    scale = tn.widen(_per_line(a_scale, a, -2)) * tn.widen(_per_line(b_scale, b, -1))
    if scale.rank and 1 in (a.rank, b.rank):  # the product has no axis for a vector operand
        scale = tn.squeeze(scale, -2 if a.rank == 1 else -1)
    return _requantized(tn.matmul(left, right), scale, y_scale, y_zero)


@op("QLinearConv", since=10)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, bias, **window)
    return _requantized(sums, _single(x_scale) * _per_axis(w_scale, sums, 1), y_scale, y_zero)
