"""Values that may be more or less than one tensor."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, TypeAlias

Item: TypeAlias = Any
"""A tensor, a list of them (a sequence), or None (an empty optional). Arrays nest in the same way."""

PACKED = "packed"
"""In the nesting of a program's outputs, a sequence that comes as two arrays. See `unpacked`."""


def mapped(function: Callable[[Any], Any], item: Item) -> Item:
    if isinstance(item, list):
        return [mapped(function, part) for part in item]
    return None if item is None else function(item)


def leaves(item: Item) -> list[Any]:
    if isinstance(item, list):
        return [leaf for part in item for leaf in leaves(part)]
    return [] if item is None else [item]


def shaped_like(items: list[Item], flat: Iterable[Any]) -> list[Item]:
    """The inverse of `leaves`."""
    remaining = iter(flat)
    return [mapped(lambda _: next(remaining), item) for item in items]


def assembled(nesting: list[Item], arrays: Iterable[Any]) -> list[Item]:
    """A program's outputs, from the arrays that it gives."""
    remaining: Iterator[Any] = iter(arrays)
    return [
        unpacked(next(remaining), next(remaining)) if item == PACKED else shaped_like([item], remaining)[0]
        for item in nesting
    ]


def unpacked(data: Any, table: Any) -> list[Any]:
    """The arrays that lie end to end in a vector. The table has a row for each: its shape, then its size."""
    rows = table.tolist()
    starts = accumulate((row[-1] for row in rows), initial=0)
    return [data[start : start + size].reshape(shape).copy() for (*shape, size), start in zip(rows, starts)]
