"""Division, extrema and conditions on sizes, simplified as far as can be proved."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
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
    lone_atom,
    product,
    symbols_of,
    terms_of,
)
from onnxkiln.dims.proofs import proves_nonnegative

_ANYTHING = (-math.inf, math.inf)


def floor_div(a: Size, b: Size) -> Size:
    return a // b if isinstance(a, int) and isinstance(b, int) and b else _divmod(a, b)[0]


def mod(a: Size, b: Size) -> Size:
    return a % b if isinstance(a, int) and isinstance(b, int) and b else _divmod(a, b)[1]


def ceil_div(a: Size, b: Size) -> Size:
    """For a positive `b`."""
    return floor_div(a + b - 1, b)


@lru_cache(maxsize=REMEMBERED)
def _divmod(a: Size, b: Size) -> tuple[Size, Size]:
    if b == 0:
        return 0, 0
    if isinstance(b, int) and b < 0:
        quotient, rest = _divmod(-a, -b)
        return quotient, -rest
    quotient, rest = _long_division(a, b)
    if rest == 0 or _within(rest, b):
        return quotient, rest
    if isinstance(b, int):
        # (g*x + y) // (g*k) is x // k when 0 <= y < g.
        for g in sorted({math.gcd(c, b) for m, c in terms_of(rest) if m} - {1}, reverse=True):
            x, y = _long_division(rest, g)
            if _within(y, g):
                return quotient + floor_div(x, b // g), g * mod(x, b // g) + y
    (low, high), (least, most) = bounds(rest), bounds(b)
    positive = least >= 0 or proves_nonnegative(b)
    remainder = Call("%", (rest, b), (0, max(most - 1, 0)) if positive else _ANYTHING).dim
    offset = dict(terms_of(rest)).get((), 0)
    inner = lone_atom(rest - offset)
    if positive and isinstance(inner, Call) and inner.function == "//":
        dividend, divisor = inner.args
        if bounds(divisor)[0] >= (offset != 0):  # (x // k + c) // b is (x + c*k) // (k*b)
            return quotient + floor_div(dividend + offset * divisor, divisor * b), remainder
    if isinstance(b, int):
        low, high = (limit // b if isinstance(limit, int) else limit for limit in (low, high))
    elif positive and proves_nonnegative(rest):
        low = 0
    else:
        low, high = _ANYTHING
    return quotient + Call("//", (rest, b), (low, high)).dim, remainder


def _within(size: Size, limit: Size) -> bool:
    return proves_nonnegative(size) and proves_nonnegative(limit - 1 - size)


def _long_division(a: Size, b: Size) -> tuple[Size, Size]:
    """A quotient and a rest with `a == quotient * b + rest`, whatever the size of the rest."""
    if isinstance(b, int):
        quotient = from_terms((m, c // b) for m, c in terms_of(a) if not m or c % b == 0)
        return quotient, a - quotient * b
    leading, scale = terms_of(b)[0]
    quotient = 0
    while step := next(
        (
            (factors, c // scale)
            for m, c in terms_of(a)
            if c % scale == 0 and (factors := _without(m, leading)) is not None
        ),
        None,
    ):
        part = from_terms([step])
        quotient, a = quotient + part, a - part * b
    return quotient, a


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@lru_cache(maxsize=REMEMBERED, typed=True)
def minimum(a: Size, b: Size) -> Size:
    if proves_nonnegative(b - a):
        return a
    return b if proves_nonnegative(a - b) else _extremum("min", min, a, b)


@lru_cache(maxsize=REMEMBERED, typed=True)
def maximum(a: Size, b: Size) -> Size:
    if proves_nonnegative(a - b):
        return a
    return b if proves_nonnegative(b - a) else _extremum("max", max, a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    """`high` wins where the limits cross."""
    return minimum(maximum(size, low), high)


def _extremum(function: str, pick: Callable[[float, float], float], a: Size, b: Size) -> Size:
    low, high = map(pick, bounds(a), bounds(b))
    return Call(function, _ordered(a, b), (low, high)).dim


def _ordered(a: Size, b: Size) -> tuple[Size, Size]:
    return (a, b) if terms_of(a) > terms_of(b) else (b, a)


def broadcast(a: Size, b: Size) -> Size:
    """The length of two axes broadcast together. It means nothing unless they can be."""
    if a in (1, b):
        return b
    if b == 1 or ne(a, 1) == 1:
        return a
    if ne(b, 1) == 1:
        return b
    for whole, part in ((a, b), (b, a)):
        if _broadcast_parts(part) <= _broadcast_parts(whole) or _is_one_with(part, whole):
            return whole
    return Call("broadcast", _ordered(a, b), _hull(a, b)).dim


def _is_one_with(size: Size, other: Size) -> bool:
    """Whether `size` is 1 wherever `other` is, as `min(n, 512)` is with `n`. Then `other` never stretches."""
    atom, symbol = lone_atom(size), lone_atom(other)
    if isinstance(atom, Call) and atom.function == "select" and atom.args[::2] == (eq(other, 0), other):
        return True
    return isinstance(symbol, Symbol) and symbol in symbols_of(size) and substitute(size, {symbol: 1}) == 1


def _broadcast_parts(size: Size) -> set[Size]:
    atom = lone_atom(size)
    if isinstance(atom, Call) and atom.function == "broadcast":
        return {part for arg in atom.args for part in _broadcast_parts(arg)}
    return {size}


def _hull(a: Size, b: Size) -> tuple[float, float]:
    return min(bounds(a)[0], bounds(b)[0]), max(bounds(a)[1], bounds(b)[1])


@lru_cache(maxsize=REMEMBERED, typed=True)
def ge(a: Size, b: Size) -> Size:
    difference = a - b
    if isinstance(difference, int):
        return int(difference >= 0)
    if proves_nonnegative(difference):
        return 1
    return 0 if proves_nonnegative(-1 - difference) else Call(">=", (difference,), (0, 1)).dim


def gt(a: Size, b: Size) -> Size:
    return ge(a - 1, b)


def le(a: Size, b: Size) -> Size:
    return ge(b, a)


def lt(a: Size, b: Size) -> Size:
    return gt(b, a)


@lru_cache(maxsize=REMEMBERED, typed=True)
def eq(a: Size, b: Size) -> Size:
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    if proves_nonnegative(difference - 1) or proves_nonnegative(-1 - difference):
        return 0
    terms = terms_of(difference)
    if dict(terms).get((), 0) % math.gcd(*(c for m, c in terms if m)):
        return 0
    return Call("==", (difference if terms[0][1] > 0 else -difference,), (0, 1)).dim


def ne(a: Size, b: Size) -> Size:
    return 1 - eq(a, b)


def all_of(*conditions: Size) -> Size:
    result: Size = 1
    for condition in conditions:
        result = minimum(result, condition)
    return result


def any_of(*conditions: Size) -> Size:
    result: Size = 0
    for condition in conditions:
        result = maximum(result, condition)
    return result


def select(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    test = lone_atom(condition)
    if isinstance(test, Call) and test.function == "==":
        (zero,) = test.args
        if _long_division(a - b, zero)[1] == 0:
            return b  # where the test holds, the two are equal
        if zero == b and _vanishes_with(a, zero):
            return b
        if isinstance(symbol := lone_atom(zero), Symbol) and substitute(a - b, {symbol: 0}) == 0:
            return b
    return Call("select", (condition, a, b), _hull(a, b)).dim


def _vanishes_with(size: Size, zero: Size) -> bool:
    """Whether `size` is 0 wherever `zero` is."""
    match terms_of(zero):
        case ((monomial, _),):
            return all(set(monomial) <= set(m) for m, _ in terms_of(size))
    return False


_BUILDERS: dict[str, Callable[..., Size]] = {
    "//": floor_div,
    "%": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    ">=": lambda a: ge(a, 0),
    "==": lambda a: eq(a, 0),
    "select": select,
}


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    relevant = frozenset((symbol, values[symbol]) for symbol in symbols_of(size) if symbol in values)
    return _substitute(size, relevant) if relevant else size


@lru_cache(maxsize=REMEMBERED)
def _substitute(size: Size, pairs: frozenset[tuple[Symbol, Size]]) -> Size:
    values = dict(pairs)
    done: dict[Atom, Size] = {}

    def replace(atom: Atom) -> Size:
        if atom.symbols.isdisjoint(values):
            return atom.dim
        if isinstance(atom, Symbol):
            return values[atom]
        if atom not in done and isinstance(atom, Call):
            args = [_rebuilt(arg, replace) for arg in atom.args]
            table = FUNCTIONS if all(isinstance(arg, int) for arg in args) else _BUILDERS
            done[atom] = table[atom.function](*args)
        return done[atom]

    return _rebuilt(size, replace)


@lru_cache(maxsize=REMEMBERED)
def recombined(size: Size) -> Size:
    """Undo a split: `n*(x // n) + x % n` becomes `x`. Flattened indices are full of these."""
    remainders = {a for m, _ in terms_of(size) for a in m if isinstance(a, Call) and a.function == "%"}
    for remainder in sorted(remainders, key=lambda atom: (atom.height, atom.key)):
        candidate = _spelt_out(size, remainder)
        if _calls(candidate) < _calls(size):
            return recombined(candidate)
    return size


def _spelt_out(size: Size, remainder: Call) -> Size:
    a, b = remainder.args
    return _rebuilt(size, lambda atom: a - b * floor_div(a, b) if atom == remainder else atom.dim)


def _calls(size: Size) -> int:
    return len({atom for monomial, _ in terms_of(size) for atom in monomial if isinstance(atom, Call)})


def _rebuilt(size: Size, replace: Callable[[Atom], Size]) -> Size:
    if not isinstance(size, Dim):
        return size
    total: defaultdict[Monomial, int] = defaultdict(int)
    for monomial, coefficient in terms_of(size):
        factors = [replace(atom) for atom in monomial]
        if all(factor is atom.dim for factor, atom in zip(factors, monomial)):
            total[monomial] += coefficient
            continue
        for changed, multiple in terms_of(product(factors)):
            total[changed] += coefficient * multiple
    return from_terms(total.items())
