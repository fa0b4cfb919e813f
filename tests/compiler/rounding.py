"""The bounds of each primitive's result, from those of its operands: interval arithmetic in float64.

`slack` is a further error in each rounded result, both absolute and relative. The engines get none.
"""

import itertools
import math
from dataclasses import replace
from functools import reduce

import numpy as np
from compiler import sums
from compiler.bounds import Bounds, Undecided

from onnxkiln.base import dtypes
from onnxkiln.ir import scalars
from onnxkiln.ir.attention import Attend
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.elementwise import Bitcast, Cast, Cumulate, Map, Reduce
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.indexing import Concat, Gather, Pad, Scatter, View
from onnxkiln.ir.kernels import Product
from onnxkiln.ir.ordering import Argsort
from onnxkiln.ir.overlap import OverlapAdd

_UNROUNDED = ("neg", "abs", "min", "max", "floor", "ceil", "rint", "fmod")
_CORRECTLY_ROUNDED = ("add", "sub", "mul", "div", "sqrt", "mod")
_FUNCTION_ERROR = 8
"""In epsilons, for exp, tanh and the like."""


def result_bounds(prim, operands, dtype, slack):
    match prim:
        case View() | Concat() | Pad():
            return _monotonic(prim.compute, operands, dtype)
        case Gather() | Scatter():
            count = 1 if isinstance(prim, Gather) else 2
            data, indices = operands[:count], _decided(operands[count:])
            combiner = getattr(prim, "combiner", None)
            return _combined(combiner, lambda *parts: prim.compute(*parts, *indices), data, dtype, slack)
        case Reduce() | Cumulate():
            return _combined(prim.op, prim.compute, operands, dtype, slack)
        case OverlapAdd():
            return sums.of_terms(replace(prim, dtype=operands[0].low.dtype).compute, operands, slack)
        case Fourier():
            return sums.of_spectra(prim, operands, slack)
        case Determinant():
            return sums.of_determinants(prim, *operands, slack)
        case Attend():
            return sums.of_attention(prim, *operands[:3], _decided(operands[3:]), slack)
        case Product():
            return sums.of_products(prim, *operands, slack)
        case Map("where"):
            return _chosen(*operands)
        case Map("eq") if operands[0] is not operands[1]:
            return _equal(*operands)
        case Map(op) if operands[0].is_float:
            return _rounded(op, _of_floats(op, operands, dtype), slack)
        case Map(op):
            return _of_integers(op, operands, dtype)
        case Cast():
            return converted(*operands, dtype)
        case Bitcast():
            return Bounds.exactly(prim.compute(operands[0].array)).unknown_at(operands[0].inexact)
        case Argsort(descending, axis, count):
            lines = _monotonic(lambda x: np.moveaxis(x, axis, -1), operands, operands[0].dtype)
            order, contested = (np.moveaxis(x[..., :count], -1, axis) for x in ranked(lines, descending))
            return Bounds.exactly(order).unknown_at(contested)
    return Bounds.exactly(np.asarray(prim.compute(*_decided(operands)), dtype))


def _decided(operands):
    if any(x.inexact.any() for x in operands):
        raise Undecided
    return [x.array for x in operands]


def _any(masks):
    return reduce(np.logical_or, masks)


def _monotonic(compute, operands, dtype):
    low = np.asarray(compute(*(x.low for x in operands)))
    if all(x.low is x.high for x in operands):
        return Bounds(dtype, low, low)
    return Bounds(dtype, low, np.asarray(compute(*(x.high for x in operands))))


def _combined(combiner, compute, operands, dtype, slack):
    if combiner == "add":
        return sums.of_terms(compute, operands, slack)
    if combiner == "mul":
        return sums.of_factors(compute, operands, slack)
    result = _monotonic(compute, operands, dtype)
    if combiner is None or not any(x.unknown.any() for x in operands):
        return result
    return result.unknown_at(np.isnan(compute(*(np.where(x.unknown, np.nan, 0) for x in operands))))


def _chosen(condition, a, b):
    surely, maybe = (
        _monotonic(lambda *pair, truth=truth: np.where(truth, *pair), [a, b], a.dtype)
        for truth in (condition.low, condition.high)
    )
    return Bounds.around(a.dtype, [*surely.ends, *maybe.ends]) if condition.inexact.any() else surely


def _equal(a, b):
    surely = a.is_point & b.is_point & (a.low == b.low)
    return Bounds.around(dtypes.BOOL, [surely, (a.low <= b.high) & (b.low <= a.high)])


def _spans_zero(x):
    return (x.low <= 0) & (x.high >= 0)


def _at_corners(function, operands, dtype, turns_at_zero=False):
    """For a function that is monotonic in each operand, or on each side of the first one's zero."""
    points = {id(x): x.ends for x in operands}  # an operand given twice has one value at a time
    if turns_at_zero and len((first := operands[0]).ends) > 1:
        points[id(first)] = [*first.ends, np.clip(0, first.low, first.high)]
    corners = (dict(zip(points, corner)) for corner in itertools.product(*points.values()))
    return Bounds.around(dtype, [function(*(corner[id(x)] for x in operands)) for corner in corners])


def _of_floats(op, operands, dtype):
    function, first, last = scalars.SCALARS[op].compute, operands[0], operands[-1]
    turns = op in ("abs", "cosh", "pow") or (op == "mul" and first is last)
    result = _at_corners(function, operands, dtype, turns)
    unknown = [x.unknown for x in operands]
    match op:
        case "sin" | "cos":
            result = result.widened((first.high - first.low) ** 2 / 8)  # how far it can bend from its chord
        case "tan":
            unknown.append(np.floor(first.low / math.pi + 0.5) < np.floor(first.high / math.pi + 0.5))
        case "div":
            unknown.append(_spans_zero(last))  # either sign of a zero is right
        case "pow":
            unknown += [_spans_zero(first) & (last.low < 0), (first.low < 0) & last.inexact]
        case "mod" | "fmod":
            wraps = _at_corners(lambda a, b: np.floor(a / b), operands, dtype).inexact | _spans_zero(last)
            unknown.append(wraps & (first.inexact | last.inexact))
    return result.unknown_at(_any(unknown))


def _rounded(op, y, slack):
    if not y.is_float or op in _UNROUNDED:
        return y
    info, size = np.finfo(y.dtype), np.maximum(abs(y.low), abs(y.high))
    error = size * float(info.eps) + (size > 0) * float(info.smallest_normal)
    if op in _CORRECTLY_ROUNDED:
        error = np.where(y.is_point & (y.low.astype(np.float32) == y.low), 0, error)
    else:
        error = error * _FUNCTION_ERROR
    return y.widened(error + slack * (1 + size))


def _of_integers(op, operands, dtype):
    function = scalars.SCALARS[op].compute
    if dtype == dtypes.BOOL or op in ("min", "max"):
        return _at_corners(function, operands, dtype)
    if op in ("div", "mod", "fmod"):
        _decided(operands[1:])  # a divisor of zero is an error
    result = Bounds.exactly(np.asarray(function(*(x.low for x in operands)), dtype))
    return result.unknown_at(_any(x.inexact for x in operands))


def converted(x, dtype):
    if dtype == dtypes.BOOL:
        zero = _equal(x, Bounds.exactly(np.zeros((), x.dtype)))
        return Bounds.around(dtype, [~each for each in zero.ends])
    ends = [scalars.convert(each.astype(dtypes.widened(x.dtype)), dtype) for each in x.ends]
    result = Bounds.around(dtype, ends).unknown_at(x.unknown)
    if result.is_float:
        return result
    lowest, highest = dtypes.limits(dtype)
    wraps = (x.low.astype(float) <= lowest - 1) | (x.high.astype(float) >= highest + 1)
    return result.unknown_at(wraps & x.inexact)


def ranked(x, descending):
    """The order of the last axis, and the places in it that another element may take."""
    order = Argsort(descending, len(x.shape) - 1, x.shape[-1]).compute(x.middle)
    if not x.inexact.any():
        return order, np.zeros(x.shape, bool)
    # Exact elements may tie, since the order is stable. The others must keep clear.
    low, high = (
        np.where(x.inexact, np.nextafter(ends, way), np.where(np.isnan(ends), np.inf, ends))
        for ends, way in [(x.low.astype(float), -np.inf), (x.high.astype(float), np.inf)]
    )
    low, high = (
        np.take_along_axis(ends, order, -1) for ends in ([-high, -low] if descending else [low, high])
    )
    contested = np.zeros(x.shape, bool)
    contested[..., 1:] |= np.maximum.accumulate(high, -1)[..., :-1] > low[..., 1:]
    contested[..., :-1] |= np.minimum.accumulate(low[..., ::-1], -1)[..., -2::-1] < high[..., :-1]
    return order, contested | x.unknown.any(-1, keepdims=True)
