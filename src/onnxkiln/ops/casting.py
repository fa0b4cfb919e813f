"""Conversions between element types."""

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, STRING, UINT8, UINT32, UINT64, Array, DType
from onnxkiln.errors import OperandError
from onnxkiln.ops.registry import choice, op, type_choice
from onnxkiln.tensor import Tensor

_E8M0 = "float8e8m0"
_FRACTION_BITS = 52
_CARRIES = {"up": (1 << _FRACTION_BITS) - 1, "nearest": 1 << (_FRACTION_BITS - 1), "down": 0}
"""What to add to a float64's bits, so that dropping the fraction rounds this way."""
_SPECIAL_TEXTS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


@op("Cast")
def cast(x: Tensor, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, type_choice("to", to), saturate=saturate, round_mode=round_mode)


@op("CastLike", since=15)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate=saturate, round_mode=round_mode)


def convert(x: Tensor, dtype: DType, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`tn.cast`, with ONNX's rules for strings and for the types of 8 bits or fewer.

    Infinities saturate in every opset, as in other runtimes. The tables before opset 24 had NaN for fnuz.
    """
    choice("round_mode", round_mode, *_CARRIES)
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return tn.on_host(_printed, [tn.widen(x)], (STRING, x.shape))[0]
    if x.dtype == STRING:
        parse, parsed = (_integers, INT64) if dtypes.is_integer(dtype) else (_reals, FLOAT64)
        (x,) = tn.on_host(parse, [x], (parsed, x.shape))
    if dtypes.NAMES.get(dtype) == _E8M0:
        return _power_of_two(x, saturate, round_mode)
    if dtypes.widened(dtype) == FLOAT32 and dtype not in (FLOAT32, FLOAT16):
        x = _rounded_to_odd(x) if x.dtype == FLOAT64 else tn.cast(x, FLOAT32)
        if saturate and dtype.itemsize == 1:
            x = tn.clip(x, *dtypes.limits(dtype))
    elif dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and dtypes.is_narrow(dtype):
        # ONNX's pages on the 4-bit and 2-bit integers say to round, though onnx.reference truncates.
        # Out of range is undefined. ONNX's examples give 0 for these types, from ml_dtypes 0.7 on.
        whole, (lowest, highest) = tn.rint(tn.widen(x)), dtypes.limits(dtype)
        x = tn.as_codes_of(tn.where((whole >= lowest) & (whole <= highest), whole, 0), x)
    return tn.cast(x, dtype)


def _rounded_to_odd(x: Tensor) -> Tensor:
    """A float32 that rounds to any narrower float as the float64 would. The nearest one may be a tie."""
    nearest = tn.cast(x, FLOAT32)
    back = tn.cast(nearest, FLOAT64)
    truncated = tn.bitcast(nearest, UINT32) - tn.cast(abs(back) > abs(x), UINT32)
    return tn.bitcast(truncated | tn.cast(~tn.equal(back, x), UINT32), FLOAT32)


def _power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    """float8e8m0 is a bare exponent with bias 127, and 255 for NaN. In float64 all its values are normal."""
    magnitude = abs(tn.cast(x, FLOAT64))
    inside = tn.clip(magnitude, 2.0**-127, 2.0**127)
    exponent = (tn.bitcast(inside, UINT64) + _CARRIES[round_mode]) >> _FRACTION_BITS
    valid = tn.equal(inside, inside if saturate else magnitude)
    return tn.bitcast(tn.where(valid, tn.cast(exponent - (1023 - 127), UINT8), 255), dtypes.BY_NAME[_E8M0])


def _printed(numbers: Array) -> Array:
    if numbers.dtype.kind == "f":
        texts = [np.format_float_positional(number, trim="-") for number in numbers.flat]
    else:
        texts = [str(int(number)) for number in numbers.flat]
    return np.array([_SPECIAL_TEXTS.get(text, text) for text in texts], STRING).reshape(numbers.shape)


def _reals(texts: Array) -> Array:
    return np.array([_real(text) for text in texts.flat], FLOAT64).reshape(texts.shape)


def _integers(texts: Array) -> Array:
    """The low 64 bits of each, so that int64 and uint64 both come out exact."""
    bits = [_integer(text) % 2**64 for text in texts.flat]
    return np.array(bits, UINT64).view(INT64).reshape(texts.shape)


def _real(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise OperandError(f"the string {text!r} is not a number") from None


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        if np.isfinite(number := _real(text)):
            return int(number)
        raise OperandError(f"the string {text!r} is not a finite number") from None


@op("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = type_choice("to", to)
    if dtype == STRING or dtypes.bits(dtype) != dtypes.bits(x.dtype):
        raise OperandError(f"cannot read the bits of {dtypes.NAMES[x.dtype]} as {dtypes.NAMES[dtype]}")
    return tn.bitcast(x, dtype)
