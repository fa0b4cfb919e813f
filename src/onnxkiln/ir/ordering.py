"""Primitives that go through elements in the order of their values."""

from dataclasses import dataclass

import numpy as np

from onnxkiln.base.dtypes import INT64, Array
from onnxkiln.dims import Size
from onnxkiln.ir.graph import Fact, Prim, Value

_LENGTH_WORTH_SELECTING = 4
"""In multiples of the count. A shorter axis is sorted whole."""


@dataclass(frozen=True)
class Argsort(Prim):
    """The first `count` positions in the stable order of an axis. NaN counts as the largest value."""

    descending: bool
    axis: int
    count: Size

    def infer(self, *inputs: Value) -> Fact:
        shape = inputs[0].shape
        return INT64, (*shape[: self.axis], self.count, *shape[self.axis + 1 :])

    def compute(self, *inputs: Array) -> Array:
        lines = np.moveaxis(inputs[0], self.axis, -1)
        return np.moveaxis(_smallest(_sort_keys(lines, self.descending), int(self.count)), -1, self.axis)


def _sort_keys(x: Array, descending: bool) -> Array:
    """Values without NaN, whose ascending order is the one wanted."""
    if x.dtype.hasobject:
        x = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    elif x.dtype.kind == "f":
        whole = np.dtype(f"i{x.dtype.itemsize}")
        keys = np.abs(x, order="C").view(whole)
        keys *= 1 - 2 * (x < 0).view(np.int8)
        keys[np.isnan(x)] = np.iinfo(whole).max
        x = keys
    return ~x if descending else x


def _smallest(keys: Array, count: int) -> Array:
    """The positions of the smallest keys on the last axis, in stable order."""
    if count == 0 or keys.size == 0:
        return np.empty((*keys.shape[:-1], count), INT64)
    if count == 1:
        return np.asarray(keys.argmin(-1, keepdims=True))
    if keys.shape[-1] < _LENGTH_WORTH_SELECTING * count:
        if keys.itemsize > 2 and int(keys.max()) - int(least := keys.min()) < 2**16:
            keys = (keys - least).astype(np.uint16)  # which NumPy sorts by radix
        return np.argsort(keys, kind="stable")[..., :count]
    worst = np.partition(keys, count - 1)[..., count - 1 : count].copy()
    chosen = keys <= worst
    if np.count_nonzero(chosen) > count * worst.size:  # of those that tie for the last place, the first win
        tied = keys == worst
        places = count - np.count_nonzero(keys < worst, -1, keepdims=True)
        chosen &= ~tied | (tied.cumsum(-1) <= places)
    positions = (np.flatnonzero(chosen) % keys.shape[-1]).reshape(*keys.shape[:-1], count)
    order = np.argsort(np.take_along_axis(keys, positions, -1), kind="stable")
    return np.take_along_axis(positions, order, -1)


@dataclass(frozen=True)
class Suppress(Prim):
    """For each image and class, the boxes that overlap no better one that was kept, then -1 up to `limit`.

    The operands have one type. They are boxes [images, count, 4], scores [images, classes, count], the most
    intersection over union that is tolerated and, if there is one, a number that a score must exceed.
    A box is two opposite corners or, if `centred`, its centre and its sides. A NaN score never counts.
    """

    limit: Size
    centred: bool

    def infer(self, *inputs: Value) -> Fact:
        return INT64, (*inputs[1].shape[:2], self.limit)

    def compute(self, *inputs: Array) -> Array:
        boxes, scores, tolerated, *least = inputs
        table = np.full((*scores.shape[:2], int(self.limit)), -1, INT64)
        for image, label in np.ndindex(*scores.shape[:2]) if table.size else ():
            score = scores[image, label]
            entrants = np.flatnonzero(score > least[0] if least else ~np.isnan(score))
            order = entrants[np.argsort(-score[entrants], kind="stable")]
            a, b = np.split(np.ascontiguousarray(boxes[image, order].T), 2)
            low, high = (a - b / 2, a + b / 2) if self.centred else (np.minimum(a, b), np.maximum(a, b))
            kept = _survivors(low, high, int(self.limit), tolerated)
            table[image, label, : len(kept)] = order[kept]
        return table


def _area(low: Array, high: Array) -> Array:
    sides = np.maximum(high - low, 0)
    return np.asarray(sides[0] * sides[1])


def _survivors(low: Array, high: Array, limit: int, tolerated: Array) -> list[int]:
    """Keep the first box that is left and drop those that overlap it. The corners are [2, boxes]."""
    areas = _area(low, high)
    left = np.ones(len(areas), bool)
    kept: list[int] = []
    best = 0
    while len(kept) < limit and left[best:].any():
        best += int(left[best:].argmax())
        kept.append(best)
        box, rest = slice(best, best + 1), slice(best + 1, None)
        shared = _area(np.maximum(low[:, rest], low[:, box]), np.minimum(high[:, rest], high[:, box]))
        # Between boxes without area the ratio is NaN, which exceeds no threshold.
        left[rest] &= ~(shared / (areas[rest] + areas[box] - shared) > tolerated)
        best += 1
    return kept
