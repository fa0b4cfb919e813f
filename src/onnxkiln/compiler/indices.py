"""Index arithmetic: loop variables, and what each view does to an index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from onnxkiln import dims
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.graph import Node, Prim
from onnxkiln.ir.indexing import Broadcast, Reshape, Slice, Transpose, Windows

Index = tuple[Size, ...]

_TYPICAL_LENGTH = 48


class Local(Symbol):
    """A variable inside a kernel that counts from 0 up to `extent`. Its name is its name in C."""

    def __init__(self, name: str, extent: Size, level: int = -1) -> None:
        super().__init__(name, 0, extent - 1, opaque=True)
        self.extent, self.level = extent, level


@lru_cache(maxsize=1 << 12)
def loop_variable(level: int, extent: Size) -> Local:
    """Named by its depth, so that two loops of one length at one depth share their expressions."""
    return Local(f"i{level}", extent, level)


def nest(shape: Shape, order: Sequence[int], level: int = 0) -> tuple[tuple[Local, ...], Index]:
    """Loops over the axes in `order`, outermost first, and the index that they visit."""
    axes = [axis for axis in order if shape[axis] != 1]
    loops = {axis: loop_variable(depth, shape[axis]) for depth, axis in enumerate(axes, level)}
    return tuple(loops.values()), tuple(loops[a].dim if a in loops else 0 for a in range(len(shape)))


def generic_index(shape: Shape) -> Index:
    return nest(shape, range(len(shape)))[1]


@lru_cache(maxsize=1 << 14)
def typical(size: Size) -> int:
    """A guess at a size, for choices that affect speed alone."""
    return dims.evaluate(size, lambda symbol: int(min(_TYPICAL_LENGTH, symbol.interval[1])))


def linear(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The position of an index in row-major order."""
    position: Size = 0
    for i, length in zip(index, shape):
        position = position * length + i
    return dims.recombined(position)


def unravel(position: Size, shape: Sequence[Size]) -> Index:
    index: list[Size] = []
    for axis in reversed(range(len(shape))):
        outermost = all(length == 1 for length in shape[:axis])
        index.append(0 if shape[axis] == 1 else position if outermost else dims.mod(position, shape[axis]))
        position = dims.floor_div(position, shape[axis])
    return tuple(reversed(index))


@lru_cache(maxsize=1 << 14)
def stride(address: Size, variable: Symbol) -> Size | None:
    """How far an address moves with each step of a variable; None unless that is the same everywhere."""
    step = dims.substitute(address, {variable: 1}) - (base := dims.substitute(address, {variable: 0}))
    steady = not any(isinstance(symbol, Local) for symbol in dims.symbols_of(step))
    return step if steady and base + step * variable.dim == address else None


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The element of an operand of this shape that takes part at an index of the result."""
    return tuple(0 if length == 1 else i for i, length in zip(index[len(index) - len(shape) :], shape))


@dataclass(frozen=True)
class SourceIndex:
    """From an index of a view to the element of its operand that appears there."""

    view: Prim
    source: Shape

    @staticmethod
    def of(node: Node) -> "SourceIndex":
        return SourceIndex(node.prim, node.inputs[0].shape)

    def __call__(self, index: Index) -> Index:
        return _source_index(self.view, self.source, index)


@dataclass(frozen=True)
class ResultIndex:
    """The inverse of `SourceIndex`, for a view that is a bijection."""

    view: Prim
    source: Shape

    @staticmethod
    def of(node: Node) -> "ResultIndex":
        return ResultIndex(node.prim, node.inputs[0].shape)

    def __call__(self, index: Index) -> Index:
        if isinstance(self.view, Transpose):
            return tuple(index[axis] for axis in self.view.order)
        assert isinstance(self.view, Reshape)
        return _reshaped(index, self.source, self.view.shape)


@dataclass(frozen=True)
class Shift:
    offsets: Shape

    def __call__(self, index: Index) -> Index:
        return tuple(i + offset for i, offset in zip(index, self.offsets))


IndexMap: TypeAlias = SourceIndex | ResultIndex | Shift


def _source_index(view: Prim, source: Shape, index: Index) -> Index:
    match view:
        case Reshape(shape):
            return _reshaped(index, shape, source)
        case Transpose(_, order):
            return tuple(index[order.index(axis)] for axis in range(len(order)))
        case Broadcast(_, unsure):
            inner = enumerate(zip(broadcast_index(index, source), source))
            return tuple(i * dims.ne(length, 1) if axis in unsure else i for axis, (i, length) in inner)
        case Slice(_, starts, steps):
            return tuple(start + i * step for i, start, step in zip(index, starts, steps))
        case Windows(_, strides, dilations):
            outer, rank = len(source) - len(strides), len(strides)
            spots = zip(index[outer:], strides, index[outer + rank :], dilations)
            return (*index[:outer], *(i * step + tap * gap for i, step, tap, gap in spots))
    raise AssertionError(view)


def is_bijection(node: Node) -> bool:
    return isinstance(node.prim, Reshape | Transpose)


@lru_cache(maxsize=1 << 14)
def _reshaped(index: Index, old: Shape, new: Shape) -> Index:
    runs = matching_runs(old, new)
    return tuple(i for a, b in runs for i in unravel(linear(index[a], old[a]), new[b]))


def matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut both shapes where their leading products agree, so that untouched axes keep their indices."""
    cuts = {dims.product(new[:end]): end for end in range(1, len(new))}
    a = b = 0
    for end in range(1, len(old)):
        if (match := cuts.get(dims.product(old[:end]), 0)) > b:
            yield slice(a, end), slice(b, match)
            a, b = end, match
    yield slice(a, None), slice(b, None)
