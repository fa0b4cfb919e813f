"""Values that have the time axis, and the part of each that one call computes.

Every position is one in the whole run's value. A call's block may start below 0, where a window is not
full yet. Such elements mean nothing, and are dropped at the outputs. That gives each history a fixed length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Shape, Size
from onnxkiln.ir.graph import Value
from onnxkiln.streams.along.lengths import after

Element = TypeVar("Element")


class Place(NamedTuple):
    """The axis holds [outer, time, inner], flattened."""

    axis: int
    outer: Size = 1
    inner: Size = 1

    @property
    def is_plain(self) -> bool:
        return self.outer == 1 and self.inner == 1

    @property
    def time(self) -> int:
        """The time axis of the `unfolded` shape."""
        return self.axis + (self.outer != 1)

    def folded(self, shape: Shape, steps: Size) -> Shape:
        return replaced(shape, self.axis, self.outer * steps * self.inner)

    def unfolded(self, shape: Shape, steps: Size) -> Shape:
        outer, inner = ([] if n == 1 else [n] for n in (self.outer, self.inner))
        return (*shape[: self.axis], *outer, steps, *inner, *shape[self.axis + 1 :])


class Frame(NamedTuple):
    """Which positions the calls compute. Each goes on from where the one before stopped."""

    end: Size
    """Where a call stops, in terms of `SEEN`."""
    first: int
    """Where the first call starts."""

    @staticmethod
    def up_to(end: Size) -> "Frame":
        return Frame(end, min(int(after(end, 0)), 0))

    def shifted(self, steps: int) -> "Frame":
        return Frame(self.end + steps, self.first + steps)


@dataclass(eq=False)
class Signal:
    value: Value
    shape: Shape
    """For a long signal."""
    place: Place
    frame: Frame
    origin: str
    sources: Sequence["Signal"] = field(default=(), repr=False)
    fill: Array | None = None
    """What stands before the frame's first position: padding, which only a history ever holds."""
    history: int = 0
    """How many positions before a call's own are kept for its readers."""

    @property
    def padding(self) -> Array:
        return np.zeros((), self.value.dtype) if self.fill is None else self.fill


@dataclass(frozen=True, eq=False)
class Carried:
    """A value that one call hands to the next."""

    kind: str
    shape: Shape
    initial: Array
    """It broadcasts to the shape."""


def replaced(items: Sequence[Element], position: int, item: Element) -> tuple[Element, ...]:
    return (*items[:position], item, *items[position + 1 :])
