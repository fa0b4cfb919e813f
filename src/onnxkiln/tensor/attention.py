"""Softmax attention: as one primitive, or as ordinary tensor code. Heads are [batch, heads, length, size]."""

import math
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, INT64
from onnxkiln.dims import Size
from onnxkiln.ir.attention import Attend
from onnxkiln.tensor.arithmetic import exp, maximum, minimum, reduce_max, reduce_sum, sqrt, tanh, where
from onnxkiln.tensor.core import Tensor, apply, cast_lazily, scalar, widen
from onnxkiln.tensor.products import matmul
from onnxkiln.tensor.shaping import full, iota, move_axis, reshape, stack, unsqueeze
from onnxkiln.tensor.surrogates import differentiated_as, held_constant, is_differentiating
from onnxkiln.tensor.trace import assume

_WIDEST = 1024
"""The routine sums a score in one go, and keeps a few queries on its stack."""
_FEW_KEYS = 64
"""Up to here, kernels made for the exact length are faster, unless they have to mask."""


@dataclass(frozen=True)
class Band:
    """Query `i` stands at key `offset + i`. It sees `left` keys before that and `right` after; -1 is all."""

    offset: Size | Tensor = 0
    """One number, or an int64 vector with one for each item of the batch."""
    left: int = -1
    right: int = -1
    counts: Tensor | None = None
    """Given with such a vector: each item's keys that are not padding. No query stands past the last."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    band: Band,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Gives [batch, queries, heads, width], in the widened type. The caller has checked the shapes.

    `bias` is added to the scores, after `softcap`. `sinks` has a further score for each head, with no value.
    """
    are_floats = all(dtypes.widened(x.dtype) == FLOAT32 for x in (q, k, v))
    is_unmasked = band.counts is None and max(band.left, band.right) < 0
    is_small = 0 in (*q.shape, *k.shape, *v.shape) or (is_unmasked and dims.le(k.shape[2], _FEW_KEYS) == 1)
    is_plain = bias is None and are_floats and not is_differentiating()
    if not is_plain or is_small or not assume(dims.le(q.shape[3], _WIDEST)):
        return _in_tensor_code(q, k, v, band, scale, softcap, bias, sinks)
    q, width, extras = widen(q), q.shape[3], []
    if scale is None:
        q, scale = (q, 1 / math.sqrt(width)) if isinstance(width, int) else (scaled(q, None), 1.0)
    offset, shifts = (0, band.offset) if isinstance(band.offset, Tensor) else (band.offset, 0)
    if band.counts is not None:
        extras.append(stack([full(q.shape[:1], x, INT64) for x in (shifts, band.counts)], 1))
    if sinks is not None:
        extras.append(widen(sinks))
    prim = Attend(scale, softcap, offset, band.left, band.right, band.counts is not None, sinks is not None)
    return apply(prim, q, widen(k), widen(v), *extras)


def _in_tensor_code(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    band: Band,
    scale: float | None,
    softcap: float,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    scores = capped(raw_scores(q, k, scale), softcap)
    scores = banded(scores if bias is None else scores + widen(bias), band)
    return move_axis(grouped_product(weights_of(scores, sinks), v), 1, 2)


def scaled(q: Tensor, scale: float | None) -> Tensor:
    """By default, divided by the root of the heads' width."""
    return q * (1 / sqrt(scalar(q.shape[-1], q.dtype)) if scale is None else scale)


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """A product per head. Heads of `a` that share one of `b` are grouped, so `b` is not repeated."""
    (batch, heads, rows, depth), shared = a.shape, b.shape[1]
    groups = reshape(a, [batch, shared, heads // shared, rows, depth])
    product = matmul(groups, reshape(cast_lazily(b, a.dtype), [batch, shared, 1, *b.shape[2:]]))
    return reshape(product, [batch, heads, rows, b.shape[3]])


def raw_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    return grouped_product(scaled(widen(q), scale), move_axis(k, 2, 3))


def capped(scores: Tensor, softcap: float) -> Tensor:
    return softcap * tanh(scores / softcap) if softcap else scores


def banded(scores: Tensor, band: Band) -> Tensor:
    """Masking selects and does not add, so that it also hides scores that are infinite or NaN."""
    offset = unsqueeze(band.offset, 1, 2, 3) if isinstance(band.offset, Tensor) else band.offset
    key, query = iota(scores.shape[3]), unsqueeze(iota(scores.shape[2]), 1) + offset
    visible = []
    if band.counts is not None:
        last = unsqueeze(band.counts, 1, 2, 3) - 1
        query, visible = minimum(query, last), [key <= last]
    if band.left >= 0:
        visible.append(query - key <= band.left)
    if band.right >= 0:
        visible.append(key - query <= band.right)
    for condition in visible:
        scores = where(condition, scores, -math.inf)
    return scores


def weights_of(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Softmax, except that a row in which every key is masked gives zeros."""
    wide = widen(scores)
    peak = maximum(reduce_max(wide, -1, keepdims=True), dtypes.limits(wide.dtype)[0])
    if sinks is not None:
        sinks = unsqueeze(widen(sinks), 1, 2)
        peak = maximum(peak, sinks)
    peak = held_constant(peak)
    powers = exp(wide - peak)
    total = reduce_sum(powers, -1, keepdims=True)
    if sinks is not None:
        total += exp(sinks - peak)
    # Any other row has a term exp(0).
    divisor = differentiated_as(maximum(total, 1), lambda: total)
    return cast_lazily(powers / divisor, scores.dtype)
