"""Primitives for a stream's state, which outlives a run."""

from dataclasses import dataclass
from typing import ClassVar, Self

from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Shape
from onnxkiln.ir.control import Check
from onnxkiln.ir.graph import Fact, Prim, Value, numbers


@dataclass(frozen=True)
class Write(Prim):
    """Put the second operand into the first, an input, from `corner` on. The result is that same input.

    It must write only where no carried value lies. A run that fails then leaves the state as it was.
    """

    pure: ClassVar[bool] = False
    has_effect: ClassVar[bool] = True
    corner: Shape

    def infer(self, *inputs: Value) -> Fact:
        return inputs[0].dtype, inputs[0].shape

    def compute(self, *inputs: Array) -> Array:
        store, part = inputs
        store[tuple(slice(start, start + n) for start, n in zip(numbers(self.corner), part.shape))] = part
        return store


@dataclass(frozen=True)
class Room(Check):
    """That a `Write` fits. A failure only asks the stream for more room, so it needs no proof."""

    def as_guard(self) -> Self:  # type: ignore[override]
        return self
