"""Where values lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Literal

from onnxkiln import dims
from onnxkiln.base.dtypes import DType
from onnxkiln.compiler.indices import Index, IndexMap, Shift, generic_index, linear
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.graph import Value

Kind = Literal[
    "input", "state", "output", "weight", "arena", "growing", "alias", "context", "parameter", "stack"
]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of memory.

    The caller provides an `input`, an `output`, or a `state` that is both. The memory pass places an `arena`.
    A `growing` one is resized as a loop fills it, and an `alias` points at the result of the branch that ran.
    The `context` is the run's own record. A kernel sees only its `parameter`s, and a product's sums on its
    `stack`.
    """

    kind: Kind
    dtype: DType
    count: Size = 0
    constant: Value | None = field(default=None, repr=False)
    """What a `weight` holds."""

    @property
    def nbytes(self) -> Size:
        return self.count * self.dtype.itemsize

    @staticmethod
    def to_hold(value: Value) -> Buffer:
        return Buffer("arena", value.dtype, value.size)

    @staticmethod
    def weight(constant: Value) -> Buffer:
        return Buffer("weight", constant.dtype, constant.size, constant)


@cache
def placeholder(kind: Kind, dtype: DType, position: int = 0) -> Buffer:
    """The same object each time, so that kernels of one structure are equal."""
    return Buffer(kind, dtype)


@dataclass(frozen=True)
class BufferView:
    """A value's place in a buffer: the position of the element at each index."""

    buffer: Buffer
    shape: Shape
    order: tuple[int, ...]
    """The buffer holds an array of that shape with no gaps, with these axes from outermost to innermost."""
    symbols: frozenset[Symbol]
    """What must be known, and checked, before anything is written here."""
    maps: tuple[IndexMap, ...] = ()
    """The steps from an index of the value to an index of that array."""
    overwritten: bool = False
    """Whether a later node updates the buffer in place, so that no second reader may rely on it."""

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> BufferView:
        axes = range(len(shape)) if order is None else order
        return BufferView(buffer, shape, tuple(axes), dims.symbols_of(*shape))

    def address(self, index: Index) -> Size:
        return _address(self.shape, self.order, self.maps, index)

    def through(self, step: IndexMap, *sizes: Size) -> BufferView:
        """The place of a value whose element at `index` is this one's at `step(index)`."""
        return replace(self, maps=(step, *self.maps), symbols=self.symbols | dims.symbols_of(*sizes))

    def shifted(self, offsets: Sequence[Size], shape: Shape) -> BufferView:
        return self.through(Shift(tuple(offsets)), *offsets, *shape)

    def is_at(self, other: BufferView, shape: Shape) -> bool:
        index = generic_index(shape)
        return self.buffer is other.buffer and self.address(index) == other.address(index)

    def is_dense(self, shape: Shape) -> bool:
        """Whether the value lies in row-major order with no gaps."""
        index = generic_index(shape)
        return self.address(index) == self.address((0,) * len(shape)) + linear(index, shape)

    def strides(self, shape: Shape) -> Shape:
        """The first step along each axis; 0 for one of length 1."""
        units = (tuple(int(a == axis and n != 1) for a, n in enumerate(shape)) for axis in range(len(shape)))
        return tuple(self.address(unit) - self.address((0,) * len(shape)) for unit in units)

    def has_runs(self, shape: Shape) -> bool:
        """Whether `strides` hold everywhere, and the last axis has no gaps."""
        index, strides = generic_index(shape), self.strides(shape)
        steady = self.address((0,) * len(shape)) + sum(i * step for i, step in zip(index, strides))
        return self.address(index) == steady and 1 in (strides[-1], shape[-1])


@lru_cache(maxsize=1 << 14)
def _address(shape: Shape, order: tuple[int, ...], maps: tuple[IndexMap, ...], index: Index) -> Size:
    for step in maps:
        index = step(index)
    return linear([index[axis] for axis in order], [shape[axis] for axis in order])
