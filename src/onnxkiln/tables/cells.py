"""One column's cells as the element type of an input."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.errors import InputError
from onnxkiln.tables.spellings import GROUPED, MISSING

_MISSING = pa.array(sorted(MISSING))


def is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_number(kind: Any) -> bool:
    tests = (types.is_floating, types.is_integer, types.is_decimal, types.is_boolean, types.is_null)
    return any(test(kind) for test in tests)


@dataclass(frozen=True)
class Reading:
    """How a column is read, and where its cells lie, for messages."""

    column: str
    dtype: DType
    first_row: int
    decimal: str | None
    """A CSV file's decimal mark; None for other tables."""

    def values(self, cells: Any) -> Array:
        """[rows, *the shape of a cell]. A cell may be a list or a tensor, of the same shape in each row.

        A missing string is None.
        """
        rows = len(cells)
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        if types.is_float32(cells.type) and self.dtype == dtypes.FLOAT32:  # the usual case needs no checks
            return np.asarray(cells.to_numpy(zero_copy_only=False))
        shape, kind = [], cells.type
        if isinstance(cells, pa.ExtensionArray):
            cells = cells.storage
        while is_list(cells.type):
            lengths = pc.list_value_length(cells).fill_null(-1).to_numpy()
            if (odd := np.flatnonzero((lengths != lengths[0]) | (lengths <= 0))).size:
                found = "no list" if lengths[odd[0]] < 0 else f"a list of {lengths[odd[0]]}"
                raise self._fault(odd[0] * rows // len(cells), found, "lists of one length")
            cells = cells.flatten()
            shape.append(int(lengths[0]))
        if types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        flat = self._strings(cells) if self.dtype == dtypes.STRING else self._numbers(cells, rows)
        if not isinstance(kind, pa.FixedShapeTensorType):
            return flat.reshape(rows, *shape)
        axes = kind.permutation or range(len(kind.shape))
        return flat.reshape(rows, *kind.shape).transpose(0, *(axis + 1 for axis in axes))

    def _strings(self, cells: Any) -> Array:
        if types.is_floating(cells.type):  # pandas makes floats of integers that have gaps
            with suppress(pa.ArrowInvalid):
                cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
        if not (is_text(cells.type) or types.is_integer(cells.type) or cells.null_count == len(cells)):
            raise InputError(f"the column {self.column!r} is of type {cells.type}; expected text")
        return np.asarray(cells.cast(pa.large_string()).to_numpy(zero_copy_only=False))

    def _numbers(self, cells: Any, rows: int) -> Array:
        if not (_is_number(cells.type) or is_text(cells.type)):
            raise InputError(f"the column {self.column!r} is of type {cells.type}; expected numbers")
        try:
            return self._converted(cells)
        except ValueError:
            position = self._first_refused(cells)
        cell = cells[position].as_py()
        raise self.refusal(position * rows // len(cells), cell, self._expected(cell, position)) from None

    def _converted(self, cells: Any) -> Array:
        """Raises ValueError if any cell does not fit."""
        real = dtypes.is_float(self.dtype)
        if is_text(cells.type):
            cells = self._numerals(cells.cast(pa.large_string()))
            if not real:  # pandas writes 3.0 in a column with gaps, and a float would round 19 digits
                if pc.any(pc.match_substring_regex(cells, GROUPED)).as_py():
                    raise ValueError
                cells = pc.replace_substring_regex(cells, r"^\+|\.0*$", "")
        if real:
            if not types.is_floating(cells.type):
                cells = cells.cast(pa.float64(), safe=False)
            numbers = cells.to_numpy(zero_copy_only=False)
            with np.errstate(over="ignore"):
                values = np.asarray(numbers, self.dtype)
            if (infinite := np.isinf(values)).any() and np.isfinite(numbers[infinite]).any():
                raise ValueError
            return values
        if cells.null_count:
            raise ValueError
        stored = dtypes.UINT8 if self.dtype == dtypes.BOOL else dtypes.widened(self.dtype)
        whole = cells.cast(pa.from_numpy_dtype(stored)).to_numpy()
        if not np.array_equal(values := np.asarray(whole, self.dtype), whole):
            raise ValueError
        return values

    def _numerals(self, text: Any) -> Any:
        """Text as Arrow's casts read it."""
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.is_in(text, _MISSING), None, text)
        if self.decimal == ",":
            if pc.any(pc.match_substring(text, ".")).as_py():  # 1.234 may be a thousand times that
                raise ValueError
            text = pc.replace_substring(text, ",", ".")
        truth = pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"]))
        return text if truth.null_count == len(text) else pc.coalesce(truth.cast(text.type), text)

    def _first_refused(self, cells: Any) -> int:
        """Arrow does not say which cell it was, so bisect."""
        low, high = 0, len(cells)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self._converted(cells[low:middle])
                low = middle
            except ValueError:
                high = middle
        return low

    def _expected(self, cell: object, position: int) -> str:
        expected = f"a {'number' if dtypes.is_float(self.dtype) else 'value'} that {self.dtype} can hold"
        if isinstance(cell, str) and re.match(
            GROUPED, text := cell.strip().replace(self.decimal or ".", ".")
        ):
            return f"{text[:-4]} or {text.replace('.', '')}, since the mark may be digit grouping"
        if cell is None or cell == "" or cell != cell:
            return f"{expected}. That type has no NaN, so fill the cell or drop the row"
        if self.decimal is None:
            return expected
        if (other := "," if self.decimal == "." else ".") in str(cell):
            return f"{expected}. Give --decimal '{other}' if that is the mark, or remove digit grouping"
        if self.first_row + position == 0 and not any(map(str.isdigit, str(cell))):
            return f"{expected}. If a title comes before the header, pass over it with --skip-rows"
        return f"{expected}, written plainly as in -1234{self.decimal}5"

    def refusal(self, row: int, cell: object, expected: str) -> InputError:
        return self._fault(row, "an empty cell" if cell in (None, "") else f"{cell!r:.80}", expected)

    def _fault(self, row: int, found: str, expected: str) -> InputError:
        place = f"row {self.first_row + row + 1} of the column {self.column!r}"
        return InputError(f"{place} holds {found}; expected {expected}")
