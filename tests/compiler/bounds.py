"""For each element of a tensor, the lowest and the highest value that a correct engine may give."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from onnxkiln.base import dtypes


class Undecided(Exception):
    """Rounding may change a shape, an index or a branch, so no result can be called wrong."""


@dataclass(frozen=True)
class Bounds:
    """The ends are float64 for any float type, and otherwise of the type itself.

    A float element is a finite interval, or exactly NaN or an infinity, or else unknown. An unknown one has
    the ends -inf and inf, and may be NaN too. `low is high` is a quick way to say that all are exact.
    """

    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def exactly(cls, array, dtype=None):
        ends = array.astype(float, copy=False) if dtypes.is_float(array.dtype) else array
        return cls(dtype or array.dtype, ends, ends)

    @classmethod
    def around(cls, dtype, candidates):
        """The narrowest bounds that hold all these arrays."""
        first, *others = ends = [cls.exactly(np.asarray(each)).low for each in candidates]
        if not others:
            return cls(dtype, first, first)
        bounds = cls(dtype, np.asarray(reduce(np.minimum, ends)), np.asarray(reduce(np.maximum, ends)))
        if not bounds.is_float or np.isfinite(bounds.high - bounds.low).all():
            return bounds
        all_nan = reduce(np.logical_and, map(np.isnan, ends))
        return bounds.unknown_at(~(np.isfinite(bounds.high - bounds.low) | bounds.is_point | all_nan))

    @property
    def shape(self):
        return self.low.shape

    @property
    def is_float(self):
        return dtypes.is_float(self.dtype)

    @property
    def ends(self):
        return [self.low] if self.low is self.high else [self.low, self.high]

    @property
    def is_point(self):
        return self.low == self.high

    @cached_property
    def inexact(self):
        return np.zeros(self.shape, bool) if self.low is self.high else self.low < self.high

    @cached_property
    def unknown(self):
        return self.inexact & np.isinf(self.low) if self.is_float else np.zeros(self.shape, bool)

    @cached_property
    def middle(self):
        """One of the allowed values."""
        if self.low is self.high or not self.is_float:
            return self.low
        return np.where(self.unknown, 0, self.low / 2 + self.high / 2)

    @cached_property
    def array(self):
        """The middle, in the tensor's own type."""
        with np.errstate(all="ignore"):
            return self.middle.astype(self.dtype)

    def moved(self, function):
        """For a function that only rearranges elements."""
        ends = [np.asarray(function(each)) for each in self.ends]
        return Bounds(self.dtype, ends[0], ends[-1])

    def unknown_at(self, mask):
        if not np.any(mask):
            return self
        limits = (-np.inf, np.inf) if self.is_float else dtypes.limits(self.dtype)
        low, high = np.array(limits, self.low.dtype)
        return Bounds(self.dtype, np.where(mask, low, self.low), np.where(mask, high, self.high))

    def widened(self, error):
        """NaN and the infinities stay exact. What may overflow is unknown."""
        error = np.where(np.isfinite(self.low), error, 0)
        wide = Bounds(self.dtype, np.asarray(self.low - error), np.asarray(self.high + error))
        largest = np.finfo(dtypes.widened(self.dtype)).max
        fits = (wide.low >= -largest) & (wide.high <= largest)
        return wide.unknown_at(np.isfinite(self.low) & ~fits)

    def holds(self, array):
        found = Bounds.exactly(array).low
        inside = (self.low <= found) & (found <= self.high)
        return inside | self.unknown | (np.isnan(found) & np.isnan(self.low)) if self.is_float else inside
