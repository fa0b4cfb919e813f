"""From a batch's columns to the array for one input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from onnxkiln.base.dtypes import Array, DType
from onnxkiln.errors import InputError
from onnxkiln.tables.categories import UnclearCell
from onnxkiln.tables.cells import Reading
from onnxkiln.tables.header import brief
from onnxkiln.tables.readers import Listed

_CACHED_BYTES = 1 << 17


@dataclass(frozen=True)
class Feed:
    """An input, and the columns that fill each of its rows."""

    name: str
    dtype: DType
    row: tuple[int, ...]
    """-1 is a length that the data decides."""
    columns: Sequence[str]

    def array(self, column: Callable[[str], Any], first_row: int, decimal: str | None) -> Array:
        cells = [Reading(name, self.dtype, first_row, decimal).values(column(name)) for name in self.columns]
        parts = [each.reshape(len(each), -1) for each in cells]
        matrix = parts[0] if len(parts) == 1 else _side_by_side(parts)
        try:
            array = matrix.reshape(len(matrix), *self.row)
        except ValueError:
            raise InputError(
                f"the columns {brief(self.columns)} hold {matrix.shape[1]} values in a row; "
                f"the input {self.name!r} expects rows of shape {list(self.row)}"
            ) from None
        for name, each in zip(self.columns, cells):
            if each.ndim > 2 and not _axes_agree(each.shape[1:], array.shape[1:]):
                raise InputError(
                    f"the column {name!r} holds cells of shape {list(each.shape[1:])}; the input "
                    f"{self.name!r} expects rows of shape {list(self.row)}. Transpose or reshape the cells"
                )
        return array

    def respell(self, strings: Array, listed: Listed, first_row: int, decimal: str | None) -> Array:
        """The strings as the model lists its categories, and with text for those that are missing."""
        matrix = strings.reshape(len(strings), -1).copy()
        for position in range(matrix.shape[1]):
            cells = matrix[:, position].tolist()
            changes: dict[str | None, str] = {}
            if (categories := listed.get((self.name, position))) is None:
                changes = {None: ""} if None in cells else {}
            else:
                for cell in dict.fromkeys(cells):
                    try:
                        if (text := categories.resolve(cell, decimal)) != cell:
                            changes[cell] = text
                    except UnclearCell as unclear:
                        name = self.columns[position * len(self.columns) // matrix.shape[1]]
                        reading = Reading(name, self.dtype, first_row, decimal)
                        raise reading.refusal(cells.index(cell), cell, str(unclear)) from None
            if changes:
                matrix[:, position] = np.fromiter(map(changes.get, cells, cells), object, len(cells))
        return matrix.reshape(strings.shape)

    def empty(self) -> Array:
        length = max(1, len(self.columns) // max(1, abs(math.prod(self.row))))
        return np.empty((0, *(length if n < 0 else n for n in self.row)), self.dtype)


def _axes_agree(cell: Sequence[int], row: Sequence[int]) -> bool:
    """Whether cells fill a row without their axes changing meaning. A flat list has no axes to confuse."""
    cell, row = ([n for n in shape if n != 1] for shape in (cell, row))
    if len(cell) < 2 or len(row) < 2:
        return True
    # Several columns may be stacked, or joined along their first axis.
    return cell in (row, row[1:]) or cell[1:] == row[1:]


def _side_by_side(parts: Sequence[Array]) -> Array:
    """Transposing a block that fits the cache is several times faster than striding down each column."""
    rows, width, dtype = len(parts[0]), sum(part.shape[1] for part in parts), parts[0].dtype
    columns, matrix = _pooled((width, rows), dtype), _pooled((rows, width), dtype)
    np.concatenate([part.T for part in parts], out=columns)
    step = max(16, _CACHED_BYTES // matrix[0].nbytes)
    for start in range(0, rows, step):
        matrix[start : start + step] = columns[:, start : start + step].T
    return matrix


def _pooled(shape: tuple[int, int], dtype: DType) -> Array:
    """Arrow's allocator keeps freed pages. Faulting new ones in for each batch costs more than the copy."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    return np.frombuffer(pa.allocate_buffer(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
