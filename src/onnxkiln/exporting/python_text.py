"""A model's names and values as Python source. Nothing from a model reaches the source by another way."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.dims import Atom, Call, Size

_WIDTH = 110
_LONGEST_LITERAL = 8
_FUNCTIONS = {
    "//": "({}) // ({})",
    "%": "({}) % ({})",
    "min": "np.minimum({}, {})",
    "max": "np.maximum({}, {})",
    "broadcast": "{1} if {0} == 1 else {0}",
    ">=": "1 * ({} >= 0)",
    "==": "1 * ({} == 0)",
    "select": "{1} if {0} else {2}",
}


class Identifiers:
    """Hands out names that are all distinct."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *keyword.kwlist, "float", "object", "__debug__"}
        self._uses: Counter[str] = Counter()

    def new(self, wish: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", wish).strip("_")
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name


def is_plain(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)) and not keyword.iskeyword(name)


def is_short(value: Array | list[Any]) -> bool:
    """Whether it reads well as a literal."""
    if isinstance(value, list):
        return len(value) <= 2 * _LONGEST_LITERAL
    exact = value.dtype.kind in "biuO" or value.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    return exact and 0 < value.size <= _LONGEST_LITERAL


def literal(value: Any) -> str:
    """A Python float is an attribute, and so a float32."""
    if isinstance(value, np.ndarray):
        return f"np.array({_elements(value)}, {dtype(value.dtype)})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float):
        return _number(np.float32(value))
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def _elements(array: Array) -> str:
    if array.ndim:
        return f"[{', '.join(_elements(array[i, ...]) for i in range(len(array)))}]"
    return _number(array[()]) if array.dtype.kind == "f" else literal(array.item())


def _number(number: Any) -> str:
    if not math.isfinite(number):
        return f'float("{number}")'
    # Python reads the digits as a float64, and rounding twice may miss.
    return str(number) if type(number)(float(str(number))) == number else repr(float(number))


def dtype(kind: DType) -> str:
    if kind == dtypes.STRING:
        return "object"
    return f"np.{kind.name}".replace("bool", "bool_") if hasattr(np, kind.name) else f'"{kind.name}"'


def listed(opening: str, parts: list[str], closing: str) -> list[str]:
    """On one line, or else with a line for each part."""
    line = f"{opening}{', '.join(parts)}{closing}"
    return [line] if len(line) <= _WIDTH else [opening, *(f"    {p}," for p in parts), closing]


def length(size: Size, known: Mapping[Atom | None, str]) -> str:
    """An expression for it, given one for each of its symbols."""

    def factor(atom: Atom) -> str:
        if atom in known:
            return known[atom]
        assert isinstance(atom, Call)
        return f"({_FUNCTIONS[atom.function].format(*(length(arg, known) for arg in atom.args))})"

    terms = (
        [*map(factor, monomial), *([] if monomial and coefficient == 1 else [str(coefficient)])]
        for monomial, coefficient in dims.terms_of(size)
    )
    return " + ".join(map(" * ".join, terms)) or "0"
