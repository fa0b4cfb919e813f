"""Where values live."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from onnxkiln import dims
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.compiler.indices import Index, generic_index, linear
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.graph import Value

Kind = Literal["input", "output", "weight", "arena", "growing", "alias", "local", "context"]


@dataclass(eq=False)
class Buffer:
    """A run of memory.

    The caller provides an `input` or `output`, and the planner places an `arena`. A `growing` one is
    resized as a loop fills it, an `alias` points at the result of the branch that ran, and a `local`
    is on a kernel's stack. The `context` is the run's own record, for a kernel that calls others.
    """

    kind: Kind
    dtype: DType
    count: Size = 0
    data: Array | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> Size:
        return self.count * self.dtype.itemsize

    @staticmethod
    def fresh(value: Value) -> Buffer:
        return Buffer("arena", value.dtype, value.size)

    @staticmethod
    def weight(data: Array) -> Buffer:
        return Buffer("weight", data.dtype, data.size, data)


@dataclass(frozen=True)
class BufferView:
    """A value's place in a buffer: the position of the element at each index."""

    buffer: Buffer
    address: Callable[[Index], Size]
    symbols: frozenset[Symbol]
    """What must be known, and checked, before anything is written here."""
    overwritten: bool = False
    """Whether a later node updates the buffer in place, so that no second reader may rely on it."""

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> BufferView:
        axes = range(len(shape)) if order is None else order
        lengths = [shape[axis] for axis in axes]
        return BufferView(
            buffer, lambda index: linear([index[a] for a in axes], lengths), dims.symbols_of(*shape)
        )

    def through(self, change: Callable[[Index], Index], *sizes: Size) -> BufferView:
        """The home of a value whose element at `index` is this one's at `change(index)`."""
        symbols = self.symbols | dims.symbols_of(*sizes)
        return replace(self, address=lambda index: self.address(change(index)), symbols=symbols)

    def shifted(self, offsets: Sequence[Size], shape: Shape) -> BufferView:
        return self.through(lambda index: tuple(i + d for i, d in zip(index, offsets)), *offsets, *shape)

    def is_dense(self, shape: Shape) -> bool:
        """Whether the value lies in row-major order with no gaps."""
        index = generic_index(shape)
        return self.address(index) == self.address((0,) * len(shape)) + linear(index, shape)
