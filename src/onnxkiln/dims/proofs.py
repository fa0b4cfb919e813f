"""Prove that a size is never negative. A failed proof says nothing."""

import math
import zlib
from contextlib import suppress
from functools import lru_cache

from onnxkiln.dims.polynomial import (
    FUNCTIONS,
    REMEMBERED,
    Atom,
    Call,
    Dim,
    Monomial,
    Size,
    Symbol,
    bounds,
    from_terms,
    terms_of,
)

_DEPTH = 7
_MOST_TERMS = 24
_SAMPLES = (1, 13, 211, 4099)
"""The rough size of the symbols at each point where a claim is tried."""


def proves_nonnegative(size: Size) -> bool:
    return _prove(size, _DEPTH)


@lru_cache(maxsize=REMEMBERED)
def _prove(size: Size, depth: int) -> bool:
    """Replace one atom after another by the bound that makes `size` smallest."""
    low, high = bounds(size)
    if low >= 0:
        return True
    if high < 0 or depth == 0 or not isinstance(size, Dim) or len(terms_of(size)) > _MOST_TERMS:
        return False
    with suppress(OverflowError):  # an integer beyond all floats has met a NaN
        if any(value < 0 for value in _samples(size)):
            return False  # a counterexample, which spares a search that would fail
    # An atom's bounds speak of lower atoms, so the tallest goes first.
    atom = max((atom for monomial, _ in terms_of(size) for atom in monomial), key=lambda atom: atom.height)
    factor, rest = _factored(size, atom)
    depth -= 1
    if _prove(factor, depth):
        rising = True
    elif _prove(-factor, depth):
        rising = False
    else:
        return False

    def holds_at(bound: Size | None) -> bool:
        return bound is not None and _prove(factor * bound + rest, depth)

    if isinstance(atom, Symbol):
        return holds_at(atom.low if rising else atom.high)
    assert isinstance(atom, Call)
    match atom.function, atom.args:
        case "min" | "max" as function, args:
            return (any if rising == (function == "max") else all)(map(holds_at, args))
        case "select" | "broadcast", (*_, a, b):
            return holds_at(a) and holds_at(b)
        case "%", (_, divisor) if not rising and _prove(divisor - 1, depth) and holds_at(divisor - 1):
            return True
        case "//", (dividend, divisor) if _prove(divisor - 1, depth):
            # Multiply through by the divisor, and allow for the remainder.
            extreme = dividend - divisor + 1 if rising else dividend
            if _prove(factor * extreme + (rest + 1) * divisor - 1, depth):
                return True
    bound = atom.interval[0 if rising else 1]
    return isinstance(bound, int) and holds_at(bound)


def _factored(size: Size, atom: Atom) -> tuple[Size, Size]:
    """`factor` and `rest` such that `size` is `factor * atom + rest`."""
    terms = terms_of(size)
    factor = ((m[: m.index(atom)] + m[m.index(atom) + 1 :], c) for m, c in terms if atom in m)
    return from_terms(factor), from_terms((m, c) for m, c in terms if atom not in m)


def _samples(size: Size) -> list[float]:
    """Its values at a few points. NaN stands for one at which some symbol has no value within its bounds."""
    values: list[float] = [0] * len(_SAMPLES)
    for monomial, coefficient in terms_of(size):
        values = [total + coefficient * term for total, term in zip(values, _monomial_samples(monomial))]
    return values


@lru_cache(maxsize=REMEMBERED)
def _monomial_samples(monomial: Monomial) -> tuple[float, ...]:
    if len(monomial) != 1:
        factors = [_monomial_samples((atom,)) for atom in monomial]
        return tuple(math.prod(each[point] for each in factors) for point in range(len(_SAMPLES)))
    (atom,) = monomial
    if isinstance(atom, Call):
        points = zip(*map(_samples, atom.args))
        function = FUNCTIONS[atom.function]
        return tuple(function(*args) if all(x == x for x in args) else math.nan for args in points)
    assert isinstance(atom, Symbol)
    low, spread = atom.low or 0, zlib.crc32(atom.name.encode(errors="replace"))
    highs = [math.inf] * len(_SAMPLES) if atom.high is None else _samples(atom.high)
    return tuple(
        min(low + spread % rough, high) if high >= low else math.nan for rough, high in zip(_SAMPLES, highs)
    )
