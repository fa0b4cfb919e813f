"""Lines of totals in a CSV file, which would be scored as if they were rows."""

import re
from collections.abc import Collection, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from onnxkiln.base.dtypes import STRING, Array
from onnxkiln.errors import InputError

_TOTAL_WORDS = "totals?|totale|totaal|sum|summe|somme|suma|gesamt|gesamtsumme|gesamtergebnis|合計|合计|итого"
_TOTAL = re.compile(rf"\W*({_TOTAL_WORDS})\W*", re.IGNORECASE)
"""These may also be data, so they count only in the last row."""
_SUBTOTAL = r"(?i)^\s*(sub|grand)[ -]?totals?\W*$"
_FEWEST_TERMS = 5
"""With fewer numbers than this, a row may well be their sum by chance."""


class TotalsCheck:
    """Sees every row of a file, in order, and refuses those whose label or numbers show them to be totals."""

    def __init__(self, path: Path, categories: Collection[str]) -> None:
        self._path, self._categories, self._rows = path, categories, 0
        self._last_label: tuple[int, str] | None = None
        self._last_numbers: tuple[int, Array] | None = None
        self._sums = self._largest = self._terms = np.zeros(1)

    def add(self, batch: Any, feeds: Mapping[str, Array]) -> None:
        """`batch` has all the file's columns."""
        if len(batch):
            self._add_labels(batch)
            if parts := [x.reshape(len(x), -1) for x in feeds.values() if x.dtype != STRING]:
                self._add_numbers(np.concatenate(parts, axis=1, dtype=np.float64, casting="unsafe"))
            self._rows += len(batch)

    def finish(self) -> None:
        if self._last_label and self._last_label[0] and _TOTAL.fullmatch(self._last_label[1]):
            self._refuse_label(*self._last_label)
        if self._last_numbers is None:
            return
        row, last = self._last_numbers
        with np.errstate(all="ignore"):
            is_sum = np.isclose(self._sums - last, last, rtol=1e-4, atol=0)
        # Small numbers of both signs often add up to another, but seldom to the largest.
        telling = is_sum & (self._terms > 2) & (np.abs(last) >= self._largest)
        if is_sum[np.isfinite(last)].all() and (self._terms[telling] - 1).sum() >= _FEWEST_TERMS:
            raise self._refusal(row, "its numbers are the sums of those above")

    def _add_labels(self, batch: Any) -> None:
        first = batch.column(0)
        if (row := pc.index(pc.match_substring_regex(first, _SUBTOTAL), True).as_py()) >= 0:
            self._refuse_label(self._rows + row, first[row].as_py())
        if (row := _last_filled(batch)) is not None:
            label = next(filter(None, (cells[row].as_py() for cells in batch.columns)))
            self._last_label = self._rows + row, label

    def _add_numbers(self, numbers: Array) -> None:
        finite = np.isfinite(numbers)
        if (filled := np.flatnonzero(finite.any(axis=1))).size:
            self._last_numbers = self._rows + int(filled[-1]), numbers[filled[-1]].copy()
        numbers[~finite] = 0
        with np.errstate(all="ignore"):
            self._sums = self._sums + numbers.sum(axis=0)
        self._largest = np.maximum(self._largest, np.abs(numbers).max(axis=0))
        self._terms = self._terms + np.count_nonzero(numbers, axis=0)

    def _refuse_label(self, row: int, label: str) -> None:
        if label.strip() not in self._categories:
            raise self._refusal(row, f"it begins with {label!r}")

    def _refusal(self, row: int, evidence: str) -> InputError:
        return InputError(
            f"row {row + 1} of {self._path} looks like a line of totals: {evidence}. "
            "Delete it or, if it is data, save the table as Parquet"
        )


def _last_filled(batch: Any) -> int | None:
    """The last row that has any text."""
    if any(cells[-1].as_py() for cells in batch.columns):
        return len(batch) - 1
    filled = pc.indices_nonzero(reduce(pc.or_, (pc.not_equal(cells, "") for cells in batch.columns)))
    return filled[-1].as_py() if len(filled) else None
