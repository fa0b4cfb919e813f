"""Softmax attention in which each query sees one run of keys."""

from dataclasses import dataclass

import numpy as np

from onnxkiln.base.dtypes import FLOAT64, Array
from onnxkiln.dims import Size
from onnxkiln.ir.graph import Fact, Prim, Value

_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Attend(Prim):
    """Queries, keys and values, each [batch, heads, length, width], give [batch, queries, heads, width].

    Neighbouring heads of queries share a head of keys and values. Query `i` stands at key `offset + i`, and
    sees `left` keys before that and `right` after it, or all of them for -1. Other keys and values have no
    effect on it, even if they are NaN. A query that sees nothing gives zeros.
    """

    scale: float
    softcap: float
    """If not 0, a score `s` becomes `softcap * tanh(s / softcap)`."""
    offset: Size
    left: int
    right: int
    has_spans: bool = False
    """Whether an int64 [batch, 2] follows: what each item adds to `offset`, and how many keys it has.

    No query then stands past the last of those keys.
    """
    has_sinks: bool = False
    """Whether the last operand has, for each head, the score of a further key whose value is 0."""

    def infer(self, *inputs: Value) -> Fact:
        q, _, v, *_ = inputs
        return q.dtype, (q.shape[0], q.shape[2], q.shape[1], v.shape[3])

    def compute(self, *inputs: Array) -> Array:
        q, k, v, *rest = inputs
        (batch, heads, queries, width), (_, shared, keys, _) = q.shape, k.shape
        y = np.zeros((batch, queries, heads, v.shape[3]), q.dtype)
        if y.size == 0:
            return y
        groups = q.reshape(batch, shared, heads // shared, queries, width) * self.scale
        spans = rest[0] if self.has_spans else np.array([[0, keys]])
        sinks = rest[-1].reshape(shared, -1, 1, 1) if self.has_sinks else np.array(-np.inf, q.dtype)
        offsets, counts = spans.T.reshape(2, -1, 1, 1, 1, 1)
        # A weight of 0 does not hide a NaN, so then each query takes its own values.
        are_finite = np.isfinite(v).all()
        step = max(_SCORES_AT_ONCE // max(batch * heads * keys, 1), 1) if are_finite else 1
        for first in range(0, queries, step):
            part = groups[:, :, :, first : first + step]
            places = offsets + int(self.offset) + first + np.arange(part.shape[3])[:, None]
            places = np.minimum(places, counts - 1) if self.has_spans else places
            seen = self._seen(np.arange(keys) - places) & (np.arange(keys) < counts)
            weights = self._weights(part @ k[:, :, None].swapaxes(3, 4), seen, sinks)
            values = v[:, :, None] if are_finite else np.where(seen.swapaxes(3, 4), v[:, :, None], 0)
            mixed = _long_product(weights, values).reshape(batch, heads, -1, v.shape[3])
            y[:, first : first + step] = mixed.swapaxes(1, 2)
        return y

    def _seen(self, distances: Array) -> Array:
        return ((distances >= -self.left) | (self.left < 0)) & ((distances <= self.right) | (self.right < 0))

    def _weights(self, scores: Array, seen: Array, sinks: Array) -> Array:
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        scores = np.where(seen, scores, -np.inf)
        peak = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min), sinks)
        powers = np.exp(scores - peak)
        weights: Array = powers / np.maximum(powers.sum(-1, keepdims=True) + np.exp(sinks - peak), 1)
        return weights


def _long_product(a: Array, b: Array) -> Array:
    """In blocks, so that the error does not grow with the depth."""
    total = np.zeros((*a.shape[:-1], b.shape[-1]), FLOAT64)
    for start in range(0, a.shape[-1], 1024):
        total += a[..., start : start + 1024] @ b[..., start : start + 1024, :]
    return total
