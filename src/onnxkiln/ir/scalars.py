"""The scalar operations of `Map` and `Reduce`, with the results that both engines give.

Integers wrap around. Integer division and remainder by zero give 0. A shift by the width of
the type or more shifts every bit out. `min` and `max` pass NaN on.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, DType


@dataclass(frozen=True)
class Scalar:
    compute: Callable[..., Array]
    kinds: str
    """NumPy's letters for the types it takes: bool, int, unsigned, float, complex, Object."""
    predicate: bool = False


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind != "i":
        return np.asarray(np.power(a, b))
    # A negative power truncates to 0, unless the base is 1 or -1.
    result = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, result)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


_NUDGE = ContextVar("nudge", default=0.0)


@contextmanager
def nudged_rounding(steps: float) -> Iterator[None]:
    """`quantize` adds this before it rounds, which shows how much a result depends on codes near a tie."""
    token = _NUDGE.set(steps)
    try:
        yield
    finally:
        _NUDGE.reset(token)


def _quantize(steps: Array, zero: Array) -> Array:
    lowest, highest = dtypes.limits(zero.dtype)
    codes = np.rint(steps + nudge if (nudge := _NUDGE.get()) else steps) + zero.astype(steps.dtype)
    return np.asarray(np.minimum(np.fmax(codes, lowest), highest), zero.dtype)


def _dequantize(codes: Array, zero: Array, scale: Array) -> Array:
    exact = dtypes.INT32 if codes.dtype == dtypes.INT32 else scale.dtype
    return np.asarray(np.subtract(codes, zero, dtype=exact).astype(scale.dtype, copy=False) * scale)


_REAL: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "rint", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "erf": _erf,
    "sigmoid": _sigmoid,
}

SCALARS: dict[str, Scalar] = {
    **{name: Scalar(function, "f") for name, function in _REAL.items()},
    "neg": Scalar(np.negative, "iuf"),
    "abs": Scalar(np.abs, "iuf"),
    "add": Scalar(np.add, "iuf"),
    "sub": Scalar(np.subtract, "iuf"),
    "mul": Scalar(np.multiply, "iuf"),
    "div": Scalar(_divide, "iuf"),
    "mod": Scalar(np.mod, "iuf"),
    "fmod": Scalar(np.fmod, "iuf"),
    "pow": Scalar(_power, "iuf"),
    "min": Scalar(np.minimum, "biuf"),
    "max": Scalar(np.maximum, "biuf"),
    "not": Scalar(np.invert, "biu"),
    "and": Scalar(np.bitwise_and, "biu"),
    "or": Scalar(np.bitwise_or, "biu"),
    "xor": Scalar(np.bitwise_xor, "biu"),
    "shl": Scalar(np.left_shift, "iu"),
    "shr": Scalar(np.right_shift, "iu"),
    "eq": Scalar(np.equal, "biufcO", predicate=True),
    "lt": Scalar(np.less, "biuf", predicate=True),
    "le": Scalar(np.less_equal, "biuf", predicate=True),
    "where": Scalar(np.where, "biufcOV"),
    # Their operands differ in type: see `tensor.quantization`.
    "quantize": Scalar(_quantize, ""),
    "dequantize": Scalar(_dequantize, ""),
}

COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


LONGEST_PLAIN_SUM = 512
"""A sum of floats goes in blocks of this many terms, so that its error does not grow with its length."""


def is_long_sum(dtype: DType, terms: float) -> bool:
    """Whether one running total of this type would drift. Up to two blocks, it is as good as they are."""
    return dtype.kind == "f" and terms > 2 * LONGEST_PLAIN_SUM


def sum_type(dtype: DType, terms: float) -> DType:
    """The type for a running total that cannot be taken in blocks."""
    return dtypes.FLOAT64 if is_long_sum(dtype, terms) else dtype


def identity(combiner: str, dtype: DType) -> float:
    """What reducing no elements gives."""
    lowest, highest = (-math.inf, math.inf) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    return {"add": 0, "mul": 1, "min": highest, "max": lowest}[combiner]


def _exponents(x: Array) -> Array:
    """The codes of the nearest powers of two, ties upward. Releases of ml_dtypes disagree on these."""
    fraction, exponent = np.frexp(x.astype(dtypes.FLOAT64))
    codes = np.clip(exponent + 126 + (fraction >= 0.75), 0, 255)
    return np.where((x > 0) & np.isfinite(x), codes, 255).astype(dtypes.UINT8)


def convert(x: Array, dtype: DType) -> Array:
    """A cast. From float to integer, NaN gives 0, and the rest saturates at 32 or 64 bits and then wraps."""
    if dtypes.NAMES.get(dtype) == "float8e8m0":
        return _exponents(x).view(dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    wide = dtype if dtype.itemsize >= 4 else dtypes.INT32
    lowest, highest = dtypes.limits(wide)
    above, below = x >= float(highest + 1), x <= float(lowest)
    result = np.where(above | below | np.isnan(x), 0, x).astype(wide)
    return np.where(above, wide.type(highest), np.where(below, wide.type(lowest), result)).astype(dtype)
