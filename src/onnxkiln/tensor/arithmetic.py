"""Elementwise functions and reductions."""

import math
from collections.abc import Callable, Sequence

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, INT64, UINT64, DType
from onnxkiln.errors import OperandError
from onnxkiln.ir import scalars
from onnxkiln.ir.elementwise import Cumulate, Reduce
from onnxkiln.ir.ordering import Argsort
from onnxkiln.tensor.core import Operand, Tensor, apply, cast, cast_lazily, elementwise, widen
from onnxkiln.tensor.shaping import along, full, iota, normal_axes, normal_axis, reshape, squeeze
from onnxkiln.tensor.surrogates import differentiated_as
from onnxkiln.tensor.trace import assume, require

Axes = int | Sequence[int] | None

_LANES = 8
"""Of a typical vector."""
_LONGEST_EXACT = 2**24
"""float32 holds every integer up to here."""


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: elementwise(op, x)


def _binary(op: str) -> Callable[[Operand, Operand], Tensor]:
    return lambda a, b: elementwise(op, a, b)


floor, ceil, rint, sqrt = map(_unary, ("floor", "ceil", "rint", "sqrt"))
exp, expm1, log, log1p, erf, sigmoid = map(_unary, ("exp", "expm1", "log", "log1p", "erf", "sigmoid"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
minimum, maximum, power, fmod, equal = map(_binary, ("min", "max", "pow", "fmod", "eq"))


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """At least one of `a` and `b` is a tensor, which gives the type."""
    return elementwise("where", condition, a, b)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return at_most(at_least(x, low), high)


def at_least(x: Tensor, bound: Operand) -> Tensor:
    """`maximum`, except that at a tie the whole gradient goes to `x`."""
    return differentiated_as(maximum(x, bound), lambda: where(x < bound, bound, x))


def at_most(x: Tensor, bound: Operand) -> Tensor:
    return differentiated_as(minimum(x, bound), lambda: where(x > bound, bound, x))


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)


def is_inf(x: Tensor) -> Tensor:
    return equal(abs(widen(x)), math.inf)


def _reduce(op: str, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    chosen = range(x.rank) if axes is None else normal_axes([axes] if isinstance(axes, int) else axes, x.rank)
    wide = _combinable(op, x)
    kept = [size for axis, size in enumerate(x.shape) if axis not in chosen]
    if any(x.shape[axis] == 0 for axis in chosen):
        wide = full(kept, scalars.identity(op, x.dtype), wide.dtype)
    elif any(x.shape[axis] != 1 for axis in chosen):
        wide = apply(Reduce(op, tuple(sorted(chosen))), wide)
    ones = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    return reshape(cast_lazily(wide, x.dtype), ones if keepdims else kept)


def _combinable(op: str, x: Tensor) -> Tensor:
    if dtypes.widened(x.dtype).kind not in scalars.SCALARS[op].kinds:
        raise OperandError(f"'{op}' is not defined for {dtypes.NAMES[x.dtype]}")
    return widen(x)


def reduce_sum(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Like the other reductions: over all axes for None, and over none for an empty list."""
    return _reduce("add", x, axes, keepdims)


def reduce_prod(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("mul", x, axes, keepdims)


def reduce_max(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    """On booleans, whether any is true."""
    return _reduce("max", x, axes, keepdims)


def reduce_min(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    """On booleans, whether all are true."""
    return _reduce("min", x, axes, keepdims)


def reduce_mean(x: Tensor, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    chosen = range(x.rank) if axes is None else normal_axes([axes] if isinstance(axes, int) else axes, x.rank)
    count = dims.product(x.shape[axis] for axis in chosen)
    if x.dtype in (INT64, UINT64):
        return _long_mean(x, chosen, count, keepdims)
    wide = widen(x) if dtypes.is_float(x.dtype) else cast(x, INT64)
    return cast_lazily(reduce_sum(wide, chosen, keepdims=keepdims) / count, x.dtype)


def _long_mean(x: Tensor, axes: Axes, count: dims.Size, keepdims: bool) -> Tensor:
    """No wider type can hold the sum, so the terms are divided first. It rounds toward zero."""
    quotients, rests = (reduce_sum(part, axes, keepdims=keepdims) for part in (x / count, fmod(x, count)))
    rest = rests % count
    below = quotients + (rests - rest) / count
    return where((below < 0) & (rest > 0), below + 1, below)


def argmax(x: Tensor, axis: int, *, keepdims: bool = False, last: bool = False) -> Tensor:
    """The position of the first (or last) largest element. NaN beats every number."""
    return _position_of("max", x, axis, keepdims, last)


def argmin(x: Tensor, axis: int, *, keepdims: bool = False, last: bool = False) -> Tensor:
    return _position_of("min", x, axis, keepdims, last)


def _position_of(op: str, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    axis, x = normal_axis(axis, x.rank), _combinable(op, x)
    length, columns = x.shape[axis], dims.product(x.shape[axis + 1 :])
    require(dims.gt(length, 0), "axis {} is empty, so it has no extreme element", axis)
    is_float, is_short = dtypes.is_float(x.dtype), dims.lt(length, _LANES) == 1
    if is_float and not (last or is_short) and columns in range(2, _LANES):
        # Neither the axis nor the columns fill a vector. Selection takes several lines at once.
        first = apply(Argsort(True, axis, 1), x if op == "max" else -x)
        return first if keepdims else squeeze(first, axis)
    best = _reduce(op, x, axis, keepdims=True)
    found = equal(x, best) | is_nan(x) if is_float else equal(x, best)
    positions = along(cast(iota(length), position_type(x, axis)), axis, x.rank)
    candidates = where(found, positions, 0 if last else length - 1)
    return cast(_reduce("max" if last else "min", candidates, axis, keepdims), INT64)


def position_type(x: Tensor, axis: int) -> DType:
    """The type to search for a position in. Vectors carry positions as floats, where those are exact."""
    axis = normal_axis(axis, x.rank)
    is_short_row = dims.lt(x.shape[axis], _LANES) == 1 and dims.product(x.shape[axis + 1 :]) == 1
    if dtypes.is_float(x.dtype) and not is_short_row and assume(dims.le(x.shape[axis], _LONGEST_EXACT)):
        return dtypes.widened(x.dtype)
    return INT64


def cumulate(op: str, x: Tensor, axis: int) -> Tensor:
    """The running `add`, `mul`, `min` or `max` along an axis, each element included."""
    return cast_lazily(apply(Cumulate(op, normal_axis(axis, x.rank)), _combinable(op, x)), x.dtype)


def require_all(condition: Tensor, message: str) -> None:
    """Fail, now or when the model runs, unless every element is true."""
    require(reduce_min(cast(condition, BOOL)).as_size(), message)
