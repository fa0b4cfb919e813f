"""What resizing and sampling share: the filters, and reading between the elements of an axis."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from onnxkiln.dims import Size
from onnxkiln.errors import OperandError
from onnxkiln.tensor import Tensor


@dataclass(frozen=True)
class Filter:
    """The triangle, or Keys' cubic with the coefficient `a`."""

    cubic: bool = False
    a: float = -0.75

    @property
    def radius(self) -> int:
        return 2 if self.cubic else 1

    def weight(self, distance: Tensor) -> Tensor:
        return self._within_radius(tn.minimum(abs(distance), self.radius))

    def _within_radius(self, d: Tensor) -> Tensor:
        if not self.cubic:
            return 1 - d
        # In factors, so that the weights are exactly 0 at whole distances.
        return (d - 1) * tn.where(d <= 1, ((self.a + 2) * d - 1) * d - 1, self.a * (d - 2) * (d - 2))

    def taps(self, position: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The whole positions around this one, each with its weight."""
        below = tn.floor(position)

        def weight(offset: int) -> Tensor:
            distance = position - below - offset
            # At a whole position, a gradient takes the slope to its right.
            return tn.differentiated_as(
                self.weight(distance), lambda: self._within_radius(-distance if offset > 0 else distance)
            )

        return [(below + offset, weight(offset)) for offset in range(1 - self.radius, 1 + self.radius)]


def within(position: Tensor, length: Size) -> Tensor:
    return (position >= 0) & (position <= length - 1)


def clamped(position: Tensor, length: Size) -> Tensor:
    """A whole position as an index, moved to the nearest end if it lies outside."""
    fits_lanes = position.dtype == FLOAT32 and dims.lt(length, 2**31) == 1
    return tn.cast(tn.clip(tn.cast(position, INT32 if fits_lanes else INT64), 0, length - 1), INT64)


def total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(operator.add, terms)


def as_real(x: Tensor) -> Tensor:
    """`x` in a float type that can blend its values."""
    if dtypes.is_float(x.dtype):
        return tn.widen(x)
    if not dtypes.is_integer(x.dtype):
        raise OperandError(f"cannot interpolate {dtypes.NAMES[x.dtype]}; only the mode 'nearest' takes it")
    return tn.cast(x, FLOAT32 if x.dtype.itemsize == 1 else FLOAT64)


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """The way back from `as_real`. A cubic overshoots, and that must not wrap around."""
    if dtypes.is_integer(dtype):
        x = tn.clip(x, *map(float, dtypes.limits(dtype)))
    return tn.cast_lazily(x, dtype)


def filler(value: float, dtype: DType) -> Tensor:
    """What stands for an element outside a tensor of any type."""
    if dtypes.is_numeric(dtype):
        return saturated(tn.constant(value, FLOAT64), dtype)
    return tn.constant("" if dtype == dtypes.STRING else value, dtype)
