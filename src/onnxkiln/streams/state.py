"""A stream's carried values. A state is never changed: a call that succeeds gives the next one."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np

from onnxkiln.base.dtypes import INT64, UINT8, Array
from onnxkiln.base.items import leaves
from onnxkiln.errors import OperandError
from onnxkiln.runtime.jit.weights import aligned_bytes
from onnxkiln.streams.carries import Carry, Store

_LEAST_SPARE = 64
"""Steps. A short history is then moved back to the start of its store only now and then."""


class State(NamedTuple):
    carries: Sequence[Carry]
    values: list[Any]
    """For each carry: its value or, if it has a store, its window."""
    buffers: list[Array]
    """For each carry that has a store. A run writes only outside the windows."""
    mirrors: list[Array]
    """For each carry that has one: the mirror, and then the rows that it lacks."""

    @classmethod
    def of(cls, carries: Sequence[Carry], values: Sequence[Any], limit: int) -> Self:
        """It shares no memory with the values."""
        own, buffers = [], []
        for carry, value in zip(carries, values):
            own.append(deepcopy(value) if carry.store is None else _window(value.shape[carry.store.axis]))
            buffers += [] if carry.store is None else [value.transpose(carry.store.order)]
        return cls(carries, own, buffers, []).copy(limit)

    def copy(self, limit: int) -> Self:
        """With its own copy of whatever a run writes to, and mirrors that lack nothing."""
        values = [x.copy() if carry.mirrored_axes else x for carry, x in zip(self.carries, self.values)]
        return self._replace(values=values).with_new_mirrors().with_room(0, limit, everywhere=True)

    def with_new_mirrors(self) -> Self:
        mirrored = (x for carry, x in zip(self.carries, self.values) if carry.mirrored_axes)
        return self._replace(
            mirrors=[y for x in mirrored for y in (x.copy(), np.zeros(min(x.size, 1), INT64))]
        )

    def advanced(self, results: Sequence[Any]) -> Self:
        """From what a run gives for each carry that is not constant."""
        values, mirrors = list(self.values), list[Array]()
        changing = (i for i, carry in enumerate(self.carries) if not carry.is_constant)
        for i, result in zip(changing, results):
            if self.carries[i].mirrored_axes:
                values[i] = self.mirrors[len(mirrors)]
                mirrors += [self.values[i], result]
            else:
                values[i] = result
        return type(self)(self.carries, values, self.buffers, mirrors)

    def stored(self) -> list[tuple[int, Store, Array]]:
        """For each store: its carry's position, and its buffer."""
        stores = ((i, carry.store) for i, carry in enumerate(self.carries) if carry.store is not None)
        return [(i, store, buffer) for (i, store), buffer in zip(stores, self.buffers)]

    def copies(self, wanted: Sequence[int]) -> list[Any]:
        held = {i: _held(store, buffer, self.values[i]) for i, store, buffer in self.stored() if i in wanted}
        return [
            held[i].transpose(np.argsort(store.order)).copy()
            if (store := self.carries[i].store)
            else deepcopy(self.values[i])
            for i in wanted
        ]

    def with_room(self, steps: int, limit: int, *, everywhere: bool = False) -> Self:
        """For so many more steps in each store. One that lacks it is moved, with as much again to spare."""
        stored, needed = self.stored(), dict[str, int]()
        for i, store, buffer in stored:
            if everywhere or sum(self.values[i].shape) + steps > buffer.shape[store.position]:
                needed[store.capacity] = 1
        for i, store, _ in stored:
            if store.capacity in needed:
                needed[store.capacity] = max(needed[store.capacity], self.values[i].shape[1] + steps)
        shapes = self._shapes({name: max(2 * n, n + _LEAST_SPARE) for name, n in needed.items()})
        if self._bytes(shapes) > limit:
            shapes = self._shapes(needed)
        self.check_size(limit, shapes)
        values, buffers = list(self.values), list(self.buffers)
        for at, ((i, store, buffer), shape) in enumerate(zip(stored, shapes)):
            if store.capacity in needed:
                values[i] = _window(self.values[i].shape[1])
                buffers[at] = (
                    aligned_bytes(math.prod(shape) * buffer.itemsize).view(buffer.dtype).reshape(shape)
                )
                _held(store, buffers[at], values[i])[...] = _held(store, buffer, self.values[i])
        return self._replace(values=values, buffers=buffers)

    def check_size(self, limit: int, shapes: Sequence[Sequence[int]] | None = None) -> None:
        if (nbytes := self._bytes(shapes or [buffer.shape for buffer in self.buffers])) > limit:
            raise OperandError(
                f"the stream's state is too large: it needs {nbytes} bytes, and the memory_limit is {limit}"
            )

    def _shapes(self, capacities: Mapping[str, int]) -> list[list[int]]:
        return [
            [
                capacities.get(store.capacity, n) if i == store.position else n
                for i, n in enumerate(buffer.shape)
            ]
            for _, store, buffer in self.stored()
        ]

    def _bytes(self, shapes: Sequence[Sequence[int]]) -> int:
        stores = sum(math.prod(shape) * buffer.itemsize for shape, buffer in zip(shapes, self.buffers))
        return stores + sum(x.nbytes for x in leaves([*self.values, *self.mirrors]))


def _window(length: int) -> Array:
    return np.empty((0, length, 0), UINT8)


def _held(store: Store, buffer: Array, window: Array) -> Array:
    start, length, _ = window.shape
    return buffer[(*[slice(None)] * store.position, slice(start, start + length))]
