"""A table's column names, and how a name finds its column."""

import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxkiln.errors import InputError

_BRIEF = reprlib.Repr()
_BRIEF.maxlist, _BRIEF.maxstring = 12, 80


def brief(names: Sequence[str]) -> str:
    return _BRIEF.repr(list(names))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _identifier(name: str) -> str:
    """The name that skl2onnx gives the input for a column."""
    name = re.sub(r"[^\w+]", "_", unicodedata.normalize("NFC", name))
    return f"_{name}" if re.match("[0-9]", name) else name


_SPELLINGS: Sequence[Callable[[str], str]] = (
    str,
    _composed,
    lambda name: _composed(name).casefold(),
    _identifier,
    lambda name: _identifier(name.strip()).casefold(),
)
"""From the strictest to the loosest."""


@dataclass(frozen=True)
class Header:
    names: Sequence[str]
    lists: Collection[str] = ()
    """The columns whose cells may be lists."""
    index: Collection[str] = ()
    """Those that only label the rows, and so are no features unless they are asked for."""
    decimal: str | None = None
    """The decimal mark, if the table is a CSV file."""
    coded: Collection[str] = ()
    """The pandas categories whose values may differ from their codes."""

    def matches(self, name: str) -> list[str]:
        for spelling in _SPELLINGS:
            if spelling not in self._by_spelling:
                groups = self._by_spelling[spelling] = {}
                for each in self.names:
                    groups.setdefault(spelling(each), []).append(each)
            if found := self._by_spelling[spelling].get(spelling(name)):
                return found
        return []

    def find(self, name: str) -> str:
        if len(found := self.matches(name)) > 1:
            advice = ". If the first line is data, add a header" if self.decimal else ""
            raise InputError(f"the columns {brief(found)} all match {name!r}; rename all but one{advice}")
        if not found:
            raise InputError(f"the table has no column {name!r}; {self}")
        return found[0]

    def __str__(self) -> str:
        unsplit = len(self.names) == 1 or any(set(name) & set(";\t|") for name in self.names)
        odd = self.decimal and (unsplit or "" in self.names)
        advice = ". If that is not the header, give --delimiter, or --skip-rows to pass over a title"
        return f"its columns are {brief(self.names)}{advice if odd else ''}"

    @cached_property
    def _by_spelling(self) -> dict[Callable[[str], str], dict[str, list[str]]]:
        return {}
