"""Values that may be more or less than one tensor."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Item: TypeAlias = Any
"""A tensor, a list of them (a sequence), or None (an empty optional). Arrays nest in the same way."""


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
