"""Scalar expressions of loop variables: what a kernel computes at one index."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import DType
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.indices import Local
from onnxkiln.dims import Size, Symbol

COSTLY = {
    *("exp", "expm1", "log", "log1p", "pow", "erf", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
"""The transcendental functions, each of which takes a dozen operations or more."""


@dataclass(frozen=True)
class VectorLoop:
    """The schedule of a loop that runs on vectors."""

    dtype: DType
    """The type that sets the number of lanes."""
    interleave: int
    """How many vectors go through the body together."""


@dataclass(frozen=True, eq=False)
class Expr:
    """Expressions are compared by structure, so that equal ones are computed once."""

    dtype: DType
    args: tuple[Expr, ...]

    @property
    def _details(self) -> tuple[object, ...]:
        return ()

    @cached_property
    def _hash(self) -> int:
        return hash((type(self), self.dtype, self.args, self._details))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, type(self))
            and self._hash == other._hash
            and (self.dtype, self._details, self.args) == (other.dtype, other._details, other.args)
        )

    @property
    def sizes(self) -> tuple[Size, ...]:
        return ()

    @property
    def binds(self) -> tuple[Local, ...]:
        return ()

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The free ones."""
        inner = dims.symbols_of(*self.sizes).union(*(arg.symbols for arg in self.args))
        return inner.difference(self.binds)

    def with_sizes(self, change: Callable[[Size], Size]) -> Self:
        return self

    def walk(self, *, into_reductions: bool = True) -> Iterator[Expr]:
        """Each distinct subexpression, parents first."""
        seen, pending = {self}, [self]
        while pending:
            yield (expr := pending.pop())
            args = expr.args if into_reductions or not isinstance(expr, Reduction) else ()
            fresh = [arg for arg in dict.fromkeys(args) if arg not in seen]
            seen.update(fresh)
            pending += fresh


@dataclass(frozen=True, eq=False)
class Const(Expr):
    bits: bytes

    @staticmethod
    def of(value: Any, dtype: DType) -> Const:
        return Const(dtype, (), np.asarray(value, dtype).tobytes())

    @property
    def _details(self) -> tuple[object, ...]:
        return (self.bits,)


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """A size or an index, as an int64."""

    size: Size

    @property
    def _details(self) -> tuple[object, ...]:
        return (self.size,)

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)

    def with_sizes(self, change: Callable[[Size], Size]) -> Self:
        return replace(self, size=change(self.size))


@dataclass(frozen=True, eq=False)
class Element(Expr):
    """An element in memory. Its address may use `looked_up` variables, which take the values of `args`."""

    buffer: Buffer
    address: Size
    looked_up: tuple[Local, ...] = ()

    @property
    def _details(self) -> tuple[object, ...]:
        return self.buffer, self.address, self.looked_up

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.address,)

    @property
    def binds(self) -> tuple[Local, ...]:
        return self.looked_up

    def with_sizes(self, change: Callable[[Size], Size]) -> Self:
        return replace(self, address=change(self.address))


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A scalar operation, `cast`, `bitcast` or `fma`."""

    op: str

    @property
    def _details(self) -> tuple[object, ...]:
        return (self.op,)


@dataclass(frozen=True, eq=False)
class Reduction(Expr):
    """The one argument, combined over all values of some loop variables."""

    op: str
    loops: tuple[Local, ...]
    vector: VectorLoop | None = None
    """From scheduling: how its innermost loop is vectorised, unless it is inside a vector loop already."""
    in_blocks: bool = False
    """From scheduling: whether it is a sum so long that it is set aside after each block of terms."""

    @property
    def _details(self) -> tuple[object, ...]:
        return self.op, self.loops, self.vector, self.in_blocks

    @property
    def binds(self) -> tuple[Local, ...]:
        return self.loops


@dataclass(frozen=True, eq=False)
class Together(Expr):
    """Several stores at one point, which share what they have in common."""


@dataclass(frozen=True, eq=False)
class Store(Expr):
    """Write the second argument to the first, an `Element`, and stand for the value written."""

    combiner: str | None = None
    """If set, what is there already is combined with it."""

    @property
    def _details(self) -> tuple[object, ...]:
        return (self.combiner,)

    @property
    def target(self) -> Element:
        assert isinstance(self.args[0], Element)
        return self.args[0]


def is_high_latency(expr: Expr) -> bool:
    """Whether this is a long run of operations that each wait for the last."""
    return isinstance(expr, Reduction) or (isinstance(expr, Apply) and expr.op in COSTLY)


def transform(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Change each distinct subexpression, after its arguments."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            args = tuple(map(visit, expr.args))
            is_same = all(new is old for new, old in zip(args, expr.args))
            done[expr] = change(expr if is_same else replace(expr, args=args))
        return done[expr]

    return visit(root)


def swap(root: Expr, swaps: Mapping[Expr, Expr]) -> Expr:
    """Replace some subexpressions, looking no further into those."""
    done = dict(swaps)

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = replace(expr, args=tuple(map(visit, expr.args)))
        return done[expr]

    return visit(root)


def substitute(root: Expr, values: Mapping[Symbol, Size]) -> Expr:
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr.symbols.isdisjoint(values):
            return expr
        if expr not in done:
            changed = expr.with_sizes(lambda size: dims.recombined(dims.substitute(size, values)))
            done[expr] = replace(changed, args=tuple(map(visit, expr.args)))
        return done[expr]

    return visit(root)
