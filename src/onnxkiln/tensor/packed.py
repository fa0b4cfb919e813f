"""Sequences whose length only a run knows. Their elements lie end to end in one vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT64, DType
from onnxkiln.base.items import Item
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.tensor.arithmetic import argmax, cumulate, equal, reduce_sum, where
from onnxkiln.tensor.core import Tensor, constant, from_sizes, scalar
from onnxkiln.tensor.lookup import at, gather, scatter
from onnxkiln.tensor.shaping import (
    concat,
    flatten,
    full,
    iota,
    move_axis,
    narrow,
    normal_axis,
    reshape,
    unsqueeze,
)
from onnxkiln.tensor.trace import require

_Result = TypeVar("_Result")

Outline: TypeAlias = tuple[Size | None, ...]
"""A shape, with None for a length that is unknown or that differs from element to element."""


def common_outline(*outlines: Outline) -> Outline:
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*outlines))


def outline_without(outline: Outline, symbols: Set[Symbol]) -> Outline:
    return tuple(n if n is not None and symbols.isdisjoint(dims.symbols_of(n)) else None for n in outline)


@dataclass(frozen=True, eq=False)
class Pack:
    """Any number of tensors of one type and one rank."""

    data: Tensor
    """The tensors, flattened and joined."""
    table: Tensor
    """A row for each tensor: its shape, and then its size."""
    outline: Outline
    ends: Tensor
    """Where each tensor ends in `data`. Computed with the pack, so that no later loop repeats the sum."""

    @staticmethod
    def of(data: Tensor, table: Tensor, outline: Outline) -> Pack:
        return Pack(data, table, outline, cumulate("add", at(table, 1, -1), 0))

    @property
    def count(self) -> Size:
        return self.table.shape[0]

    @property
    def form(self) -> tuple[DType, int]:
        return self.data.dtype, len(self.outline)

    def element(self, place: Size) -> Tensor:
        """The place counts from the front, and is in range."""
        shape = tuple(
            _as_length(at(at(self.table, 0, place), 0, axis)) if length is None else length
            for axis, length in enumerate(self.outline)
        )
        size = dims.product(shape)
        start = at(self.ends, 0, place).as_size() - size if None in self.outline else place * size
        return reshape(narrow(self.data, 0, start, size), shape)

    def stack(self, axis: int) -> Tensor:
        """As `stack`, for a pack that is not empty."""
        axis = normal_axis(axis, len(self.outline) + 1)
        every = full([self.count], True, dtypes.BOOL)
        shape = [self._agreed_length(i, every, named=i + (i >= axis)) for i in range(len(self.outline))]
        return move_axis(reshape(self.data, [self.count, *shape]), 0, axis)

    def concat(self, axis: int) -> Tensor:
        """As `concat` with `ignore_empty`, for a pack that is not empty."""
        axis = normal_axis(axis, len(self.outline))
        lengths = at(self.table, 1, axis)
        others = [self._agreed_length(i, lengths > 0, named=i) for i in range(len(self.outline)) if i != axis]
        before, after = others[:axis], others[axis:]
        if (length := self.outline[axis]) is not None:
            stacked = reshape(self.data, [self.count, *before, length, *after])
            return reshape(move_axis(stacked, 0, axis), [*before, self.count * length, *after])
        width = dims.product(others)
        total = self.data.size // width if dims.gt(width, 0) == 1 else _as_length(reduce_sum(lengths))
        joined, outer = self.data, dims.product(before)
        if outer != 1:
            rows = reshape(joined, [outer * total, dims.product(after)])
            joined = gather(rows, [_interleaving(lengths, total, outer)])
        return reshape(joined, [*before, total, *after])

    def _agreed_length(self, axis: int, counted: Tensor, *, named: int) -> Size:
        """The length that the counted elements share on an axis. If none counts, that of the first."""
        if (known := self.outline[axis]) is not None:
            return known
        lengths = at(self.table, 1, axis)
        first = gather(lengths, [argmax(counted, 0)])
        lengths = where(counted, lengths, first)
        other = gather(lengths, [argmax(~equal(lengths, first), 0)]).as_size()
        length = _as_length(first)  # read last, so that no check that uses it can run before this one
        message = f"the lengths of axis {named} must agree, but they are {{}}"
        require(dims.eq(length, other), message, [length, other])
        return length


def _as_length(x: Tensor) -> Size:
    return dims.maximum(x.as_size(), 0)


def _interleaving(lengths: Tensor, total: Size, outer: Size) -> Tensor:
    """For matrices of `outer` rows that lie end to end: where each entry is when they stand side by side."""
    ends = cumulate("add", lengths, 0)
    boundaries = scatter(full([total + 1], 0, INT64), [ends], constant(1, INT64), "add")
    owners = cumulate("add", narrow(boundaries, 0, 0, total), 0)
    starts, widths = gather(ends - lengths, [owners]), gather(lengths, [owners])
    return starts * (outer - 1) + iota(total) + unsqueeze(iota(outer), 1) * widths


@dataclass(frozen=True, eq=False)
class Prefix:
    """In a loop's body, the elements that a state had when the iteration began. They cannot be read."""

    length: Tensor
    dtype: DType | None


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """The elements of the prefix, and then those of the pack. It has at least one of the two."""

    prefix: Prefix | None
    pack: Pack | None
    loops: frozenset[str]
    """The nodes that would have to be unrolled for it to be a list."""

    @property
    def dtype(self) -> DType | None:
        return self.pack.data.dtype if self.pack else self.prefix.dtype if self.prefix else None

    def length(self) -> Tensor:
        count = scalar(self.pack.count if self.pack else 0, INT64)
        return (
            count if self.prefix is None else self.prefix.length + count if self.pack else self.prefix.length
        )

    def readable(self) -> Pack:
        if self.prefix is not None or self.pack is None:
            raise NeedsList(self)
        return self.pack

    def extended(self, more: Sequence[Tensor | Pack]) -> PackedSequence:
        parts = [*([self.pack] if self.pack else []), *(self._as_pack(part) for part in more)]
        if len({part.form for part in parts}) > 1 or any(self.dtype not in (None, p.form[0]) for p in parts):
            raise NeedsList(self)
        if len(parts) <= 1:
            return replace(self, pack=parts[0] if parts else None)
        data, table = concat([part.data for part in parts], 0), concat([part.table for part in parts], 0)
        return replace(self, pack=Pack.of(data, table, common_outline(*(part.outline for part in parts))))

    def _as_pack(self, part: Tensor | Pack) -> Pack:
        if isinstance(part, Pack):
            return part
        if not isinstance(part, Tensor) or not dtypes.is_numeric(part.dtype):
            raise NeedsList(self)
        row: Shape = (*part.shape, part.size)
        return Pack(flatten(part), unsqueeze(from_sizes(row), 0), part.shape, from_sizes([part.size]))


def as_packed(sequence: Item, loops: frozenset[str]) -> PackedSequence:
    """A list or a packed sequence, on behalf of these loops too."""
    if isinstance(sequence, PackedSequence):
        return replace(sequence, loops=sequence.loops | loops)
    return PackedSequence(None, None, loops).extended(sequence)


class NeedsList(Exception):
    """A packed sequence is put to a use that only a list of its elements allows."""

    def __init__(self, sequence: PackedSequence) -> None:
        self.sequence = sequence


def unrolling_as_needed(attempt: Callable[[frozenset[str]], _Result]) -> _Result:
    """Trace again until it works, each time with more loops that must keep their sequences as lists."""
    unrolled: frozenset[str] = frozenset()
    while True:
        try:
            return attempt(unrolled)
        except NeedsList as error:
            assert not error.sequence.loops <= unrolled
            unrolled |= error.sequence.loops
