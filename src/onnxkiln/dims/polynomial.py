"""`Dim`: an integer polynomial over atoms, kept in one canonical form."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import TypeAlias

from onnxkiln import dims  # the operators of `Dim` simplify through functions that build `Dim`s in turn
from onnxkiln.errors import OnnxkilnError

Interval: TypeAlias = tuple[float, float]
_LONGEST_KEY = 160
_LONGEST_TEXT = 2000
REMEMBERED = 1 << 15
"""The results that each costly function keeps. A model repeats its layers, and so its arithmetic."""


class Undecidable(OnnxkilnError):
    """Python asked for a number or a truth value, and the answer depends on symbols."""

    def __init__(self, size: Dim) -> None:
        named = not any(symbol.opaque for symbol in size._symbols)
        super().__init__(f"{size if named else 'a length that it needs'} is not known before the model runs")
        self.size = size


class Atom:
    """What a polynomial cannot look into. Atoms with one key are one atom."""

    key: str
    interval: Interval
    symbols: frozenset[Symbol]
    height: int
    """More than the height of any atom in its arguments or bounds."""

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @cached_property
    def dim(self) -> Dim:
        return Dim((((self,), 1),))


class Symbol(Atom):
    """An integer from `low` to `high`. An `opaque` one has no name that users could give a value to."""

    def __init__(self, name: str, low: int | None = 0, high: Size | None = None, opaque: bool = False):
        self.name, self.low, self.high, self.opaque = name, low, high, opaque
        self.key = _shortened(f"{'?' * opaque}{name!r}[{low},{None if high is None else _key(high)}]")
        self.interval = (-math.inf if low is None else low, math.inf if high is None else bounds(high)[1])
        self.symbols = frozenset([self])
        self.height = 0 if high is None else _height(high)

    def __reduce__(self) -> tuple[type[Symbol], tuple[object, ...]]:
        return Symbol, (self.name, self.low, self.high, self.opaque)

    def __str__(self) -> str:
        return self.name


class Call(Atom):
    """One of `FUNCTIONS` on sizes, which no rule could simplify."""

    def __init__(self, function: str, args: tuple[Size, ...], interval: Interval) -> None:
        self.function, self.args, self.interval = function, args, interval
        self.key = _shortened(f"~{function}({','.join(map(_key, args))})")
        self.symbols = symbols_of(*args)
        self.height = _height(*args)

    @cached_property
    def _text(self) -> str:
        if self.function in ("//", "%"):
            text = f"({_operand(self.args[0])} {self.function} {_operand(self.args[1])})"
        elif self.function in (">=", "=="):
            (difference,) = self.args
            right = _from_terms({m: -c for m, c in terms_of(difference) if c < 0})
            text = f"({_closed(difference + right)} {self.function} {_closed(right)})"
        elif self.function == "select":
            condition, a, b = self.args
            text = f"({_closed(a)} if {_closed(condition)} else {_closed(b)})"
        else:
            text = f"{self.function}({', '.join(map(str, self.args))})"
        # Shared subexpressions make the full text exponentially long.
        return text if len(text) < _LONGEST_TEXT else f"{self.function}(...)"

    def __reduce__(self) -> tuple[type[Call], tuple[object, ...]]:
        return Call, (self.function, self.args, self.interval)

    def __str__(self) -> str:
        return self._text


# Whoever divides checks the divisor, so the result for zero only has to exist.
FUNCTIONS: dict[str, Callable[..., int]] = {
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
    ">=": lambda a: int(a >= 0),
    "==": lambda a: int(a == 0),
    "select": lambda condition, a, b: a if condition else b,
}

Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Dim:
    """A size that depends on symbols, such as `2*height - 1`.

    `==` asks whether two dims are the same expression. `<`, `bool` and `int` give an answer only
    when it holds for all values of the symbols, and raise otherwise.
    """

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._hash = hash(terms)
        self._known_symbols: frozenset[Symbol] | None = None
        self._known_interval: Interval | None = None

    def evaluate(self, sizes: Mapping[str, int]) -> int | None:
        """The value for these named sizes, or None if it depends on data or on a name not given."""
        if any(symbol.opaque or symbol.name not in sizes for symbol in self._symbols):
            return None
        return evaluate(self, lambda symbol: operator.index(sizes[symbol.name]))

    @property
    def _symbols(self) -> frozenset[Symbol]:
        if self._known_symbols is None:
            self._known_symbols = frozenset().union(*[atom.symbols for m, _ in self._terms for atom in m])
        return self._known_symbols

    @property
    def _interval(self) -> Interval:
        if self._known_interval is None:
            low: float = 0
            high: float = 0
            for monomial, coefficient in self._terms:
                least, most = _monomial_bounds(monomial)
                low += coefficient * (least if coefficient > 0 else most)
                high += coefficient * (most if coefficient > 0 else least)
            self._known_interval = low, high
        return self._known_interval

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, (int, Dim)) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, (int, Dim)) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Dim) else NotImplemented

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return dims.floor_div(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return dims.floor_div(other, self)

    def __mod__(self, other: Size) -> Size:
        return dims.mod(self, other)

    def __rmod__(self, other: int) -> Size:
        return dims.mod(other, self)

    def __ge__(self, other: Size) -> bool:
        return _decided(dims.ge(self, other))

    def __gt__(self, other: Size) -> bool:
        return _decided(dims.gt(self, other))

    def __le__(self, other: Size) -> bool:
        return _decided(dims.le(self, other))

    def __lt__(self, other: Size) -> bool:
        return _decided(dims.lt(self, other))

    def __bool__(self) -> bool:
        return _decided(dims.ne(self, 0))

    def __int__(self) -> int:
        raise Undecidable(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Dim) and self._hash == other._hash and self._terms == other._terms
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Dim], tuple[Terms]]:
        return Dim, (self._terms,)  # the hash of a string differs from process to process

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self._terms, key=lambda term: term[1] < 0):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            text += (" - " if coefficient < 0 else " + ") + "*".join([*factors, *map(str, monomial)])
        if isinstance(atom := lone_atom(self), Call) and str(atom).startswith("("):
            return text[4:-1]
        return text[3:] if text[1] == "+" else "-" + text[3:]


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


@lru_cache(maxsize=REMEMBERED)
def _add(a: Dim, b: Size) -> Size:
    return total((a, b)) if b != 0 else a


@lru_cache(maxsize=REMEMBERED)
def _multiply(a: Dim, b: Size) -> Size:
    if isinstance(b, int):
        return 0 if b == 0 else a if b == 1 else Dim(tuple((m, c * b) for m, c in a._terms))
    coefficients: dict[Monomial, int] = {}
    for left, x in a._terms:
        for right, y in b._terms:
            monomial = tuple(sorted(left + right))
            coefficients[monomial] = coefficients.get(monomial, 0) + x * y
    return _from_terms(coefficients)


@lru_cache(maxsize=REMEMBERED)
def _monomial_bounds(monomial: Monomial) -> Interval:
    interval: Interval = (1, 1)
    for atom in monomial:
        corners = [a * b if a and b else 0 for a in interval for b in atom.interval]
        interval = (min(corners), max(corners))
    return interval


def terms_of(size: Size) -> Terms:
    """The monomials and their coefficients, highest degree first."""
    if isinstance(size, Dim):
        return size._terms
    return (((), size),) if size else ()


def lone_atom(size: Size) -> Atom | None:
    match terms_of(size):
        case (((atom,), 1),):
            return atom
    return None


def symbols_of(*sizes: Size) -> frozenset[Symbol]:
    found = [size._symbols for size in sizes if isinstance(size, Dim)]
    return found[0] if len(found) == 1 else frozenset().union(*found)


def bounds(size: Size) -> Interval:
    return size._interval if isinstance(size, Dim) else (size, size)


def total(sizes: Iterable[Size]) -> Size:
    """`sum`, in a time that grows no faster than the number of terms."""
    coefficients: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, coefficient in terms_of(size):
            coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    return _from_terms(coefficients)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def evaluate(size: Size, value_of: Callable[[Symbol], int]) -> int:
    return size if isinstance(size, int) else evaluator(value_of)(size)


def evaluator(value_of: Callable[[Symbol], int]) -> Callable[[Size], int]:
    """`evaluate` for many sizes, which computes what they share once."""
    known: dict[Atom, int] = {}

    def atom_value(atom: Atom) -> int:
        if atom not in known:
            if isinstance(atom, Call):
                known[atom] = FUNCTIONS[atom.function](*map(size_value, atom.args))
            elif isinstance(atom, Symbol):
                known[atom] = value_of(atom)
        return known[atom]

    def size_value(part: Size) -> int:
        return sum(math.prod(map(atom_value, m), start=c) for m, c in terms_of(part))

    return size_value


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of terms whose monomials are all different."""
    return _from_terms(dict(terms))


def _from_terms(coefficients: dict[Monomial, int]) -> Size:
    terms = [term for term in coefficients.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: (-len(term[0]), term[0]))
    elif not terms or not terms[0][0]:
        return coefficients.get((), 0)
    return Dim(tuple(terms))


def _decided(condition: Size) -> bool:
    if isinstance(condition, Dim):
        raise Undecidable(condition)
    return bool(condition)


def _height(*sizes: Size) -> int:
    return 1 + max((atom.height for size in sizes for m, _ in terms_of(size) for atom in m), default=0)


def _key(size: Size) -> str:
    return "+".join(f"{c}*{'*'.join(atom.key for atom in m)}" for m, c in terms_of(size))


def _shortened(key: str) -> str:
    if len(key) <= _LONGEST_KEY:
        return key
    return key[:16] + hashlib.blake2b(key.encode(), digest_size=16).hexdigest()


def _closed(size: Size) -> str:
    """The text with the parentheses that a lone comparison or choice drops."""
    return str(lone_atom(size) or size)


def _operand(size: Size) -> str:
    return str(size) if isinstance(size, int) or isinstance(lone_atom(size), Symbol) else f"({size})"
