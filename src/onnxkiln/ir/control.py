"""Primitives for control flow, for sizes as data, and for work that only Python can do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import ClassVar

import numpy as np

from onnxkiln.base.dtypes import BOXED, Array, DType, box
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.graph import Fact, Node, Prim, Region, Value, numbers


@dataclass(frozen=True)
class FromSizes(Prim):
    """A small tensor whose elements, in row-major order, are sizes."""

    dtype: DType
    shape: Shape
    elements: Shape

    def infer(self, *inputs: Value) -> Fact:
        return self.dtype, self.shape

    def compute(self, *inputs: Array) -> Array:
        return np.array(numbers(self.elements)).astype(self.dtype).reshape(numbers(self.shape))


@dataclass(frozen=True)
class Defining(Prim):
    fresh: tuple[Symbol, ...]

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.fresh


@dataclass(frozen=True)
class Read(Defining):
    """Give each fresh symbol the value of an element of an int64 vector."""


@dataclass(frozen=True)
class Check(Prim):
    """Stop the run unless the condition holds. The details fill the `{}`s of the message."""

    condition: Size
    message: str
    details: Shape

    def as_guard(self) -> "Guard":
        """For a check that runs ahead of a guard. Its sizes may rest on that, so failing proves nothing."""
        return Guard(self.condition)


def filled(message: str, details: Sequence[Size]) -> str:
    first, *pieces = message.split("{}", len(details))
    return first + "".join(f"{detail}{piece}" for detail, piece in zip(details, pieces))


@dataclass(frozen=True)
class Guard(Prim):
    """An assumption that makes the code simpler. Where it fails, a trace without assumptions runs."""

    condition: Size


def assumes(node: Node) -> bool:
    """Whether the node is a guard, or has one inside."""
    return any(isinstance(inner.prim, Guard) for inner in Region(nodes=[node]).walk())


@dataclass(frozen=True)
class If(Defining):
    """Run the first region if the operand is true, and otherwise the second.

    A fresh symbol in an output's shape takes that length from the region that ran.
    """


@dataclass(frozen=True)
class Loop(Defining):
    """Run a region while a condition holds, at most `limit` times.

    The operands are the first condition and the first states. The region takes the states, and
    gives the next condition, the next states, and values that are stacked over the iterations.
    The outputs are the last states and the stacks. A fresh symbol in a shape takes its length from
    the latest value. `counter` is the current iteration, and `trips` the number of finished ones.

    The stacks at the positions `ragged` get no new axis. Their values are joined along the first, on
    which they may differ, and a fresh symbol takes the sum of those lengths.
    """

    counter: Symbol
    limit: Size | None
    trips: Symbol
    ragged: tuple[int, ...] = ()

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.counter, self.trips, *self.fresh)


@dataclass(frozen=True)
class Host(Defining):
    """A Python function of arrays. A fresh symbol in an output's shape takes the length it finds there."""

    pure: ClassVar[bool] = False

    function: Callable[..., tuple[Array, ...]]


@dataclass(frozen=True)
class Lookup(Host):
    """A function that finds where each string last occurs among the keys, or else gives `len(keys)`."""

    keys: tuple[str, ...]


@dataclass(frozen=True)
class Dictionaries(Prim):
    """A list with a dictionary for each row of a float matrix, whose columns have these keys."""

    pure: ClassVar[bool] = False

    keys: tuple[int | str, ...]
    columns: tuple[int, ...]
    """Where each key's column was in the model, before they were sorted."""

    def infer(self, *inputs: Value) -> Fact:
        return BOXED, ()

    def compute(self, *inputs: Array) -> Array:
        (scores,) = inputs
        # Copying a dictionary and filling it in is faster than building each one anew.
        rows = list(map(dict.copy, repeat(dict.fromkeys(self.keys), len(scores))))
        for key, column in zip(self.keys, scores.T.tolist()):
            for row, score in zip(rows, column):
                row[key] = score
        return box(rows)
