"""The most memory that an export's state and workspace can need, where there is such a limit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln.compiler.program import Program
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.errors import InputError
from onnxkiln.exporting.state import ExportedStream
from onnxkiln.streams.along.lengths import SEEN, phases
from onnxkiln.streams.carries import Carry

LEAST_SPARE = 32
"""Steps. With half its length to spare, or this, a history is moved back only now and then."""


@dataclass(frozen=True)
class Bounds:
    shapes: tuple[tuple[int, ...], ...]
    """For each carry, its shape, with its store's capacity on the axis that grows."""
    ranges: Mapping[Symbol, Size]
    """For the program's symbols that the capacity limits."""

    def largest(self, size: Size) -> int | None:
        return _largest(size, self.ranges)


class _Unbounded(Exception):
    pass


def bounds_of(stream: ExportedStream, program: Program) -> Bounds | None:
    """None if the state must be on the heap. A capacity promises that it need not be."""
    try:
        limits = _Limits(stream, program)
        shapes = tuple(map(limits.shape, stream.plan.carries))
    except _Unbounded as cause:
        if stream.capacity is None:
            return None
        raise InputError(
            f"a capacity needs a state of a known size, but the size of '{cause}' depends on more than its"
            " steps; fix the other lengths with --dim"
        ) from None
    return Bounds(shapes, limits.ranges)


class _Limits:
    def __init__(self, stream: ExportedStream, program: Program) -> None:
        self._stream, plan = stream, stream.plan
        inputs = [shape for _, shape in program.inputs[len(plan.fed) :]]
        outputs = [shape for _, shape in program.outputs[len(stream.shown) :]]
        self._given = {carry.port.name: shape for carry, shape in zip(plan.carries, inputs)}
        self._next = {carry.port.name: shape for carry, shape in zip(stream.changing, outputs)}
        self._stores = {x.port.name: shape for x, shape in zip(stream.stored, inputs[len(plan.carries) :])}
        self.ranges: dict[Symbol, Size] = {}
        names = [port.name for port in plan.fed]
        for name, axis in stream.streaming.request.along:
            self._limit(program.inputs[names.index(name)][1][axis], stream.capacity)
        for carry in plan.carries:
            if carry.grows:
                self._limit(self._given[carry.port.name][1], stream.capacity)
            if carry.store and not stream.streaming.request.along:
                self._limit(self._steps(carry), stream.capacity)
            if stream.is_count(carry):
                self.ranges |= dict.fromkeys(dims.symbols_of(*self._given[carry.port.name]), SEEN.dim)

    def shape(self, carry: Carry) -> tuple[int, ...]:
        """The lengths that it finds then limit others."""
        name, first = carry.port.name, self._stream.first_shape(carry)
        shape = [n for n in first if isinstance(n, int)]
        is_free = not all(isinstance(n, int) for n in carry.port.shape or ())
        if len(shape) < len(first) or (is_free and self._stream.capacity is None):
            raise _Unbounded(name)
        if self._stream.is_count(carry):
            return tuple(shape)
        if carry.store is None:
            self._limit_all(self._given[name], shape)
            lengths = {
                symbol: n for size, n in zip(self._given[name], shape) for symbol in dims.symbols_of(size)
            }
            if [dims.substitute(size, lengths) for size in self._next.get(name, shape)] != shape:
                raise _Unbounded(name)
            return tuple(shape)
        axis = carry.store.axis
        room = self._stream.capacity if carry.grows else self._history_room(carry, shape[axis])
        if room is None:
            raise _Unbounded(name)
        if room < shape[axis]:
            raise InputError(f"the first value of '{name}' has {shape[axis]} steps; the capacity is {room}")
        shape[axis] = room
        self._limit_all(self._stores[name], [shape[i] for i in carry.store.order])
        return tuple(shape)

    def _history_room(self, carry: Carry, length: int) -> int | None:
        steps = _largest(self._steps(carry), self.ranges)
        return None if steps is None else length + max(steps, length // 2, LEAST_SPARE)

    def _steps(self, carry: Carry) -> Size:
        """How far a call moves the end of its window."""
        return dims.total(self._next[carry.port.name]) - dims.total(self._given[carry.port.name])

    def _limit(self, size: Size, most: int | None) -> None:
        if most is not None and isinstance(symbol := dims.lone_atom(size), Symbol):
            self.ranges.setdefault(symbol, Symbol(symbol.name, symbol.low, most).dim)

    def _limit_all(self, shape: Shape, lengths: list[int]) -> None:
        for size, length in zip(shape, lengths):
            self._limit(size, length)


def _largest(size: Size, ranges: Mapping[Symbol, Size]) -> int | None:
    """A count of steps has no bound, but the sizes that it decides only ripple."""
    bounded = dims.substitute(size, ranges)
    most = max(dims.bounds(dims.substitute(bounded, {SEEN: seen}))[1] for seen in phases(bounded))
    return None if math.isinf(most) else int(most)
