"""Arithmetic, element by element."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, INT64, DType
from onnxkiln.ops.broadcasting import binary_op
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.arithmetic import at_least, at_most

binary_op("Add")(Tensor.__add__)
binary_op("Sub")(Tensor.__sub__)
binary_op("Mul")(Tensor.__mul__)

op("Neg")(Tensor.__neg__)
op("Abs")(Tensor.__abs__)
op("Floor")(tn.floor)
op("Ceil")(tn.ceil)
op("Round", since=11)(tn.rint)
op("Sqrt")(tn.sqrt)
op("Exp")(tn.exp)
op("Expm1", since=29)(tn.expm1)
op("Log")(tn.log)
op("Log1p", since=29)(tn.log1p)
op("Sin", since=7)(tn.sin)
op("Cos", since=7)(tn.cos)
op("Tan", since=7)(tn.tan)
op("Asin", since=7)(tn.asin)
op("Acos", since=7)(tn.acos)
op("Atan", since=7)(tn.atan)
op("Sinh", since=9)(tn.sinh)
op("Cosh", since=9)(tn.cosh)
op("Asinh", since=9)(tn.asinh)
op("Acosh", since=9)(tn.acosh)
op("Atanh", since=9)(tn.atanh)


def real(x: Tensor) -> Tensor:
    """`x` in a type that has fractions: float64 for integers."""
    return tn.widen(x) if dtypes.is_float(x.dtype) else tn.cast(x, FLOAT64)


@op("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    return tn.cast_lazily(tn.erf(real(x)), x.dtype)


@op("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@op("Sign", since=9, widen=True)
def sign(x: Tensor) -> Tensor:
    if dtypes.is_float(x.dtype):
        return tn.where(x > 0, 1, tn.where(x < 0, -1, abs(x)))
    return tn.minimum(x, 1) if x.dtype.kind == "u" else tn.clip(x, -1, 1)


def _divisor(x: Tensor) -> Tensor:
    if dtypes.is_integer(x.dtype):
        tn.require_all(x, "it divides an integer by zero")
    return x


@binary_op("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / _divisor(b)


@op("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    choice("fmod", fmod, 0, 1)
    return tn.fmod(a, _divisor(b)) if fmod else a % _divisor(b)


def _half_power(x: Tensor) -> Tensor:
    """It differs from the square root at -inf and at -0."""
    return tn.differentiated_as(tn.where(tn.is_inf(x), math.inf, abs(tn.sqrt(x))), lambda: tn.sqrt(x))


_WHOLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
_REAL_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    **_WHOLE_POWERS,
    -1: reciprocal,
    0.5: _half_power,
}


@binary_op("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    base, exponent = tn.widen(x), tn.widen(y)
    shortcuts = _REAL_POWERS if dtypes.is_float(x.dtype) else _WHOLE_POWERS
    if y.size == 1 and exponent.known is not None and (shortcut := shortcuts.get(exponent.known.item())):
        result = tn.reshape(shortcut(base), tn.broadcast_shapes(x.shape, y.shape))
    else:
        common = _holding_both(base.dtype, exponent.dtype)
        result = tn.power(tn.cast(base, common), tn.cast(exponent, common))
    return tn.cast_lazily(result, x.dtype)


def _holding_both(a: DType, b: DType) -> DType:
    if a == b:
        return a
    return INT64 if dtypes.is_integer(a) and dtypes.is_integer(b) else FLOAT64


@op("Min")
def min_(*inputs: Tensor) -> Tensor:
    return reduce(tn.minimum, inputs)


@op("Max")
def max_(*inputs: Tensor) -> Tensor:
    return reduce(tn.maximum, inputs)


@op("Sum", widen=True)
def sum_(*inputs: Tensor) -> Tensor:
    return reduce(operator.add, inputs)


@op("Mean", widen=True)
def mean(*inputs: Tensor) -> Tensor:
    return sum_(*inputs) / len(inputs)


_LARGEST_FLOAT = dtypes.limits(FLOAT32)[1]


@op("Clip")
def clip_1(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return clip(x, *(None if bound is None else tn.cast(bound, x.dtype) for bound in (min, max)))


@op("Clip", since=6)
def clip_6(x: Tensor, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Tensor:
    return tn.clip(x, min, max)


@op("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A missing bound is the type's finite limit, so infinities are clipped even then."""
    for bound, limit, keep in zip((low, high), dtypes.limits(x.dtype), (at_least, at_most)):
        if bound is not None:
            x = keep(x, tn.reshape(bound, []))
        elif dtypes.is_float(x.dtype):
            x = keep(x, limit)
    return x
