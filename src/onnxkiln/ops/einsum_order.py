"""The order in which to multiply the terms of an Einsum, two at a time."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import TypeAlias

_Lengths: TypeAlias = Mapping[str, int]
"""Of a term's axes, by their labels."""
_Pair: TypeAlias = tuple[int, int]

_PATHS_KEPT = 200
"""Enough for every order of five terms."""
_MOST_SEARCHED = 10
"""With more terms than this, only the cheapest next product is followed."""
_COST_OF_ELEMENT = 8
"""Storing an element of a product and reading it again, in multiplications."""


def contraction_order(terms: Sequence[_Lengths], output: Collection[str]) -> list[_Pair]:
    """The positions of the two terms of each product. It replaces the first, and the second leaves.

    This is a beam search for the least total cost.
    """
    paths: list[tuple[int, list[_Pair], Sequence[_Lengths]]] = [(0, [], terms)]
    for _ in terms[1:]:
        longer = [
            (spent + cost, [*pairs, pair], after)
            for spent, pairs, left in paths
            for cost, pair, after in _products(left, output)
        ]
        longer.sort(key=lambda path: path[0])
        # Many orders lead to the same terms, and only the cheapest of them can win.
        distinct = {_signature(path[2]): path for path in reversed(longer)}
        paths = sorted(distinct.values(), key=lambda path: path[:2])
        del paths[_PATHS_KEPT if len(terms) <= _MOST_SEARCHED else 1 :]
    return paths[0][1]


def _signature(terms: Sequence[_Lengths]) -> tuple[object, ...]:
    return tuple(sorted(tuple(sorted(term.items())) for term in terms))


def _products(
    terms: Sequence[_Lengths], output: Collection[str]
) -> Iterator[tuple[int, _Pair, Sequence[_Lengths]]]:
    """Each product that could come next: its cost, its terms' positions, and the terms after it."""
    for i, j in combinations(range(len(terms)), 2):
        a, b = terms[i], terms[j]
        rest = [*terms[:i], *terms[i + 1 : j], *terms[j + 1 :]]
        needed = set(output).union(*rest)
        # A label that only one term has, and nothing needs, is summed away before the product.
        labels = (label for label in {*a, *b} if label in needed or (label in a and label in b))
        lengths = {label: max(a.get(label, 1), b.get(label, 1)) for label in labels}
        product = {label: n for label, n in lengths.items() if label in needed}
        cost = math.prod(lengths.values()) + _COST_OF_ELEMENT * math.prod(product.values())
        yield cost, (i, j), [*rest[:i], product, *rest[i:]]
