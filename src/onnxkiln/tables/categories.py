"""Cells as the categories that a model lists. An encoder takes any other spelling for an unknown one."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import TypeVar

from onnxkiln.tables.spellings import GROUPED, MISSING

_Key = TypeVar("_Key")

_ZERO_FRACTION = re.compile(r"([-+]?\d+)\.0*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,4})?")
_INVISIBLE = dict.fromkeys(map(ord, "\0\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")


class UnclearCell(Exception):
    """A cell may or may not be a listed category. The text says what was expected."""


class Categories:
    """The keys of the encoders that read one column."""

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        self.names = frozenset(name for names in lists for name in names)
        self._missing = sorted({name for names in lists for name in _missing_names(names)})

    def resolve(self, cell: str | None, decimal: str | None) -> str:
        """The text to feed. `decimal` is the mark of a CSV file, where a missing value is text too."""
        if cell is None:
            return self._choose_missing(self._missing)
        if cell in self.names and (cell or decimal is None):
            return cell
        text = _tidy(cell)
        if not text:
            return self._choose_missing(self._missing + [""] * ("" in self.names))
        if decimal == "," and text not in self._by_value and _NUMBER.fullmatch(text.replace(",", ".")):
            text = text.replace(",", ".")
        if same := self._by_value.get(_value(text)):
            if len(same) > 1:
                same = [name for name in same if _tidy(name) == text] or same
            if len(same) > 1:
                raise UnclearCell(f"one of the model's categories {same}, spelled exactly")
            return same[0]
        if decimal is not None and text in MISSING and (self._missing or "" in self.names):
            return self._choose_missing(self._missing)
        if similar := self._by_likeness.get(_likeness(text)):
            raise UnclearCell(
                f"the model's category {similar[0]!r} if that is meant, or else a name that is not so like it"
            )
        return cell

    def _choose_missing(self, names: Sequence[str]) -> str:
        if len(names) > 1:
            raise UnclearCell(f"one of the model's categories {names}, since each may mean a missing value")
        return names[0] if names else ""

    @cached_property
    def _by_value(self) -> dict[str, list[str]]:
        return self._group(_value)

    @cached_property
    def _by_likeness(self) -> dict[object, list[str]]:
        return self._group(_likeness)

    def _group(self, key: Callable[[str], _Key]) -> dict[_Key, list[str]]:
        groups: dict[_Key, list[str]] = {}
        for name in sorted(self.names):
            groups.setdefault(key(_tidy(name)), []).append(name)
        return groups


def _missing_names(names: Sequence[str]) -> list[str]:
    """skl2onnx stores `str` of a missing value. scikit-learn lists it last, unlike a real "None"."""
    last = [name for name in names if name != "nan"][-1:]
    return [name for name in names if name in ("nan", "<NA>") or (name == "None" and last == [name])]


def _tidy(text: str) -> str:
    """Without what a reader cannot see, or the quotes that stay in a CSV cell if a space comes first."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


def _value(text: str) -> str:
    """Equal for texts that surely mean the same: pandas writes 1 as 1.0, and spreadsheets True as TRUE."""
    if text.lower() in ("true", "false"):
        return text.lower()
    whole = _ZERO_FRACTION.fullmatch(text)
    return whole[1] if whole and not re.match(GROUPED, text) else text


def _likeness(text: str) -> object:
    """Equal for texts that may mean the same, such as "paris" and "Paris", or "7" and "007"."""
    text = unicodedata.normalize("NFKD", text.translate(_TYPOGRAPHY)).casefold().removeprefix("'")
    return Decimal(text) if _NUMBER.fullmatch(text) else text
