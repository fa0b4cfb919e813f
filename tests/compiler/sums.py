"""The bounds of results that combine many elements, in an order that is the engine's choice."""

import math
from dataclasses import replace

import numpy as np
from compiler.bounds import Bounds

from onnxkiln.ir.kernels import ConvTranspose, MatMul

LONGEST_PLAIN_SUM = 1024
"""An engine may add this many terms one after another. A longer sum gets no more tolerance."""


def of_terms(add_up, operands, slack):
    """`add_up` gives sums of its operands' elements."""
    if not operands[0].is_float:
        return _of_integers(add_up, operands, _reached(add_up, [x.inexact for x in operands]))
    sizes, radii = zip(*map(_size_and_radius, operands))
    count = add_up(*(np.ones(x.shape) for x in operands))
    total = Bounds.exactly(np.asarray(add_up(*(x.middle for x in operands))), operands[0].dtype)
    inherited = add_up(*radii) if any(each.any() for each in radii) else 0
    result = _rounded(total, add_up(*sizes), inherited, count, min(map(_grain, operands)), slack)
    return result.unknown_at(_reached(add_up, [x.unknown for x in operands]))


def of_products(prim, a, b, slack):
    def touched(first, second):
        """The results that have a term whose factors are in both masks."""
        if not (np.any(first) and np.any(second)):
            return False
        masks = np.broadcast_to(first, a.shape), np.broadcast_to(second, b.shape)
        return prim.compute(*(mask.astype(float) for mask in masks)) > 0

    if not a.is_float:
        return _of_integers(prim.compute, [a, b], touched(a.inexact, True) | touched(True, b.inexact))
    (size_a, radius_a), (size_b, radius_b) = map(_size_and_radius, (a, b))
    pairs = [(radius_a, size_b), (size_a, radius_b)]
    inherited = sum(prim.compute(*pair) for pair in pairs if all(each.any() for each in pair))
    total = Bounds.exactly(np.asarray(prim.compute(a.middle, b.middle)), a.dtype)
    sizes = prim.compute(size_a, size_b)
    result = _rounded(total, sizes, inherited, _depth(prim, b.shape), _grain(a) * _grain(b), slack)
    signless_a, signless_b = (x.inexact & (x.low <= 0) & (x.high >= 0) for x in (a, b))
    infinite = touched(np.isinf(a.low), signless_b) | touched(signless_a, np.isinf(b.low))
    return result.unknown_at(touched(a.unknown, True) | touched(True, b.unknown) | infinite)


def of_factors(multiply, operands, slack):
    """`multiply` gives products of its operands' elements."""

    def reached(masks):
        return multiply(*(np.where(mask, 0.0, 1.0) for mask in masks)) == 0

    if not operands[0].is_float:
        return _of_integers(multiply, operands, reached(x.inexact for x in operands))
    info, sizes = np.finfo(operands[0].dtype), [_size_and_radius(x)[0] for x in operands]
    product = Bounds.exactly(np.asarray(multiply(*(x.middle for x in operands))), operands[0].dtype)
    error = multiply(*(size * (1 + 2 * float(info.eps) + slack) for size in sizes)) - abs(product.low)
    largest_part = multiply(*(np.maximum(size, 1) for size in sizes))  # which may overflow, in some order
    result = product.widened(error + largest_part * float(info.smallest_normal))
    return result.unknown_at((largest_part > info.max / 2) | reached(~np.isfinite(x.low) for x in operands))


def of_spectra(prim, operands, slack):
    """Any bin of a frame may be off by a share of the sum of the frame's magnitudes."""

    def frame_sums(*arrays):
        x, *window = (each.astype(float) for each in arrays)
        return replace(prim, inverse=False).compute(x.sum(-1, keepdims=True), *window)[:, :, :1, :1]

    dtype, (sizes, radii) = operands[0].dtype, zip(*map(_size_and_radius, operands))
    info, total = np.finfo(dtype), frame_sums(*sizes)
    inherited = sum(frame_sums(*sizes[:i], radius, *sizes[i + 1 :]) for i, radius in enumerate(radii))
    share = 4 * float(info.eps) * prim.length.bit_length() + slack
    error = (share * total + abs(inherited)) / (prim.length if prim.inverse else 1)
    middle = Bounds.exactly(prim.compute(*(x.middle for x in operands)), dtype)
    unknown = np.isnan(frame_sums(*(np.where(x.unknown, np.nan, 0) for x in operands)))
    result = middle.widened(error + float(info.smallest_normal))
    return result.unknown_at(np.broadcast_to(unknown | (total > info.max / 4), result.shape))


def of_determinants(prim, x, slack):
    """A determinant is linear in each row, and at most the product of the rows' lengths."""
    size, radius = _size_and_radius(x)
    lengths, share = np.linalg.norm(size, axis=2), 4 * x.shape[1] ** 2 * np.finfo(float).eps + slack
    moved = lengths * (1 + share) + np.linalg.norm(radius, axis=2)
    error = moved.prod(1) - lengths.prod(1) + np.finfo(float).smallest_normal
    result = Bounds.exactly(prim.compute(x.middle)).widened(error)
    return result.unknown_at(~np.isfinite(x.low).all((1, 2)))


def of_attention(prim, q, k, v, extras, slack):
    """Scores that are each off by `e` change a weight by a factor of `exp(2 * e)` at most."""
    info, group = np.finfo(q.dtype), q.shape[1] // k.shape[1]
    (q_size, q_radius), (k_size, k_radius), (v_size, v_radius) = map(_size_and_radius, (q, k, v))

    def largest_score(a, b):
        scores = abs(prim.scale) * a @ b.repeat(group, 1).swapaxes(2, 3)
        return scores.max(-1, keepdims=True, initial=0).swapaxes(1, 2)

    def mixed(values):
        return prim.compute(q.middle, k.middle, values, *extras)

    off = (float(info.eps) * (4 + math.sqrt(q.shape[3])) + slack) * largest_score(q_size, k_size)
    off += largest_score(q_size, k_radius) + largest_score(q_radius, k_size)
    share = np.expm1(2 * off) + float(info.eps) * (20 + min(k.shape[2], LONGEST_PLAIN_SUM) / 2) + slack
    error = (
        share * mixed(v_size) + mixed(v_radius) + float(info.smallest_normal) * (1 + v_size.max(initial=0))
    )
    result = Bounds.exactly(mixed(v.middle), q.dtype).widened(np.nan_to_num(error, nan=np.inf))
    return result.unknown_at(np.full(result.shape, any(x.unknown.any() for x in (q, k, v))))


def _rounded(total, sizes, inherited, count, grain, slack):
    """`sizes` is the sum of the terms' magnitudes, and each term is a multiple of `grain`.

    Rounding errors mostly fall both ways, and grow with the root of the count. Equal terms all round the
    same way, which adds an error in proportion to the count and to the total.
    """
    info, count = np.finfo(total.dtype), np.minimum(count, LONGEST_PLAIN_SUM)
    error = float(info.eps) * ((2 + np.sqrt(count)) * sizes + count / 4 * abs(total.low))
    error = error + (sizes > 0) * float(info.smallest_normal)
    exact = sizes <= grain * 2.0 ** (info.nmant + 1)  # every partial sum is a number of the type
    result = total.widened(np.where(exact, 0, error) + inherited + slack * sizes)
    return result.unknown_at(sizes > info.max / 2)


def _size_and_radius(x):
    """Each element's largest magnitude, and half its width. Both are 0 where it is not finite."""
    finite = np.isfinite(x.low)
    if x.low is x.high:
        return np.where(finite, abs(x.low), 0), np.zeros(x.shape)
    return np.where(finite, np.maximum(-x.low, x.high), 0), np.where(finite, x.high / 2 - x.low / 2, 0)


def _grain(x):
    """1 if all are exactly whole numbers, 1/16 if sixteenths, as in a blur's filter, and otherwise 0."""
    if x.inexact.any():
        return 0
    return next(
        (grain for grain in (1, 1 / 16) if not (np.rint(y := x.low / grain) - y).any(where=y - y == 0)), 0
    )


def _depth(prim, shape):
    """The most terms in a sum, from the second operand's shape."""
    if isinstance(prim, MatMul):
        return shape[-2]
    channels = shape[0] // prim.groups if isinstance(prim, ConvTranspose) else shape[1]
    return channels * math.prod(shape[2:])


def _reached(add_up, masks):
    return any(mask.any() for mask in masks) and add_up(*(mask.astype(float) for mask in masks)) > 0


def _of_integers(compute, operands, unknown):
    result = np.asarray(compute(*(x.low for x in operands)), operands[0].dtype)
    return Bounds.exactly(result).unknown_at(unknown)
