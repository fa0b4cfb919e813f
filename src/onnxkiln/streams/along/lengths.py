"""Lengths that follow a signal's. Each grows at a steady rate, with a ripple where there are strides."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import INT64, Array
from onnxkiln.dims import Call, Size, Symbol
from onnxkiln.errors import UnsupportedError

LONG = Symbol("length", 2**26, 2**29)
"""The length of a whole signal: longer than any window, and shorter than a number that means "the end"."""
SEEN = Symbol("seen")
"""How many steps of the inputs have been fed."""

_LONGEST_PERIOD = 2**22
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "//": lambda a, b: np.where(b == 0, 0, a // np.where(b == 0, 1, b)),
    "%": lambda a, b: a % np.where(b == 0, 1, b),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
    ">=": lambda a: (a >= 0).astype(INT64),
    "==": lambda a: (a == 0).astype(INT64),
    "select": np.where,
}


class Refusal(UnsupportedError):
    """A node that cannot run on blocks."""

    def __init__(self, reason: str, node: str | None = None) -> None:
        super().__init__(reason)
        self.node = node

    def __str__(self) -> str:
        return f"{super().__str__()}, so the model cannot run on blocks"


def is_timed(*sizes: Size) -> bool:
    return LONG in dims.symbols_of(*sizes)


def after(size: Size, steps: Size) -> Size:
    """The value of a size in `SEEN` after so many steps."""
    return dims.substitute(size, {SEEN: steps})


def so_far(size: Size) -> Size:
    """A size in `LONG`, as one in `SEEN`. A batch may be left in it by a division that did not cancel."""
    others = dims.symbols_of(size) - {LONG}
    forms = {dims.substitute(size, dict.fromkeys(others, n)) for n in (1, 7, 1009)}
    if len(forms) > 1 or any(symbol.opaque for symbol in others):
        raise Refusal("its length along the axis depends on more than the signal's length")
    return dims.substitute(forms.pop(), {LONG: SEEN.dim})


def require_fixed(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise Refusal(f"{what} is not the same for all inputs and lengths")
    return size


def upper_bound(size: Size, conditions: Sequence[Size] = ()) -> int:
    """The most that a size in `SEEN` can be, where the conditions hold. It must not grow or shrink."""
    period = _common_period(size, *conditions)
    near, far = np.arange(period), _far(period)
    values = _sampled(size, far)
    if not np.array_equal(_sampled(size, near), values):
        raise Refusal("it combines parts of the signal that drift apart")
    return int(values[_holding(conditions, far)].max())


def earliest(ends: Sequence[Size]) -> Size:
    result, *others = dict.fromkeys(ends)
    for end in others:
        if upper_bound(result - end) > 0:
            result = end if upper_bound(end - result) <= 0 else dims.minimum(result, end)
    return result


def sample_length(conditions: Sequence[Size]) -> int | None:
    """A long length that meets the conditions, if there is one."""
    lengths = _far(_common_period(*conditions))
    return next(map(int, lengths[_holding(conditions, lengths)]), None)


def phases(size: Size) -> list[int]:
    """Values of `SEEN` that show all of a size's ripple, early and late. It may have other symbols."""
    others = dict.fromkeys(dims.symbols_of(size), 1)
    if SEEN not in others:
        return [0]
    far = _far(_common_period(dims.substitute(size, {**others, SEEN: SEEN.dim + 2**28})))
    return [*range(len(far) + 1), *far.tolist()]


def _far(period: int) -> Array:
    return np.arange(period) + 2**28 // period * period


def _holding(conditions: Sequence[Size], lengths: Array) -> Array:
    result = np.ones(len(lengths), bool)
    for condition in conditions:
        result &= _sampled(condition, lengths) != 0
    return result


def _common_period(*sizes: Size) -> int:
    period = math.lcm(*map(_period, sizes))
    if period > _LONGEST_PERIOD:
        raise Refusal(f"the strides up to it multiply to more than {_LONGEST_PERIOD}")
    return period


@lru_cache(maxsize=1024)
def _period(size: Size) -> int:
    """A number of steps after which the ripple repeats."""
    result = 1
    for atom in (atom for monomial, _ in dims.terms_of(size) for atom in monomial):
        if isinstance(atom, Call):
            inner = math.lcm(*map(_period, atom.args))
            if atom.function in ("//", "%") and isinstance(divisor := atom.args[1], int):
                rise = int(np.diff(_sampled(atom.args[0], np.array([0, inner])))[0])
                inner *= abs(divisor) // math.gcd(rise, divisor)
            result = math.lcm(result, inner)
    return result


def _sampled(size: Size, lengths: Array) -> Array:
    known: dict[dims.Atom, Array] = {SEEN: lengths}

    def of_atom(atom: dims.Atom) -> Array:
        if atom not in known:
            assert isinstance(atom, Call)
            known[atom] = _ON_ARRAYS[atom.function](*map(of_size, atom.args))
        return known[atom]

    def of_size(part: Size) -> Array:
        total = np.zeros(len(lengths), INT64)
        for monomial, coefficient in dims.terms_of(part):
            total += math.prod(map(of_atom, monomial), start=coefficient)
        return total

    return of_size(size)
