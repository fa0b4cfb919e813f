"""Which columns feed which input."""

import math
import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from onnxkiln.dtypes import Array, DType, Port
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.tables.cells import Reading

_BRIEF = reprlib.Repr()
_BRIEF.maxlist, _BRIEF.maxstring = 12, 80
_CACHED_BYTES = 1 << 17


@dataclass(frozen=True)
class Header:
    names: Sequence[str]
    lists: Collection[str] = ()
    """The columns whose cells may be lists."""
    index: Collection[str] = ()
    """Those that only label the rows, and so are no features unless they are asked for."""
    decimal: str | None = None
    """The decimal mark, if the table is a CSV file."""

    def matches(self, name: str) -> list[str]:
        exact = [each for each in self.names if each == name]
        return exact or [each for each in self.names if each.strip().casefold() == name.strip().casefold()]

    def find(self, name: str) -> str:
        if len(found := self.matches(name)) > 1:
            raise InputError(f"the columns {brief(found)} all match {name!r}; rename all but one")
        if not found:
            raise InputError(f"the table has no column {name!r}; {self}")
        return found[0]

    def __str__(self) -> str:
        unsplit = len(self.names) == 1 or any(set(name) & set(";\t|") for name in self.names)
        odd = self.decimal and (unsplit or "" in self.names)
        advice = ". If that is not the header, give --delimiter, or --skip-rows to pass over a title"
        return f"its columns are {brief(self.names)}{advice if odd else ''}"


@dataclass(frozen=True)
class Feed:
    """An input, and the columns that fill each of its rows."""

    name: str
    dtype: DType
    row: tuple[int, ...]
    """-1 is a length that the data decides."""
    columns: Sequence[str]

    def array(self, column: Callable[[str], Any], first_row: int, decimal: str | None) -> Array:
        parts = [Reading(name, self.dtype, first_row, decimal).values(column(name)) for name in self.columns]
        matrix = parts[0] if len(parts) == 1 else _side_by_side(parts)
        try:
            return matrix.reshape(len(matrix), *self.row)
        except ValueError:
            raise InputError(
                f"the columns {brief(self.columns)} hold {matrix.shape[1]} values in a row; "
                f"the input {self.name!r} expects rows of shape {list(self.row)}"
            ) from None

    def empty(self) -> Array:
        return np.empty((0, *(len(self.columns) if n < 0 else n for n in self.row)), self.dtype)


def feeds(ports: Sequence[Port], header: Header, keep: Collection[str], chosen: Sequence[str]) -> list[Feed]:
    """By name if every input has its column, and otherwise in order."""
    rows = [_row(port) for port in ports]
    free = [name for name in header.names if name not in keep and name not in header.index]
    if chosen:
        free = [header.find(name) for name in chosen]
        header = Header(free, header.lists, (), header.decimal)
    named = [bool(header.matches(port.name)) for port in ports]
    if len(ports) == 1 and _width(rows[0]) != 1:  # a matrix `x` takes more than the first of x, y and z
        named = [any(name in header.lists for name in header.matches(ports[0].name))]
    if all(named):
        groups = [[header.find(port.name)] for port in ports]
    elif len(ports) == 1 or chosen:
        groups = _in_order(ports, [_width(row) for row in rows], header, free)
    else:
        missing = [port.name for port, found in zip(ports, named) if not found]
        raise InputError(f"the table has no column to fill the inputs {brief(missing)}; {header}")
    return [Feed(port.name, _dtype(port), row, group) for port, row, group in zip(ports, rows, groups)]


def brief(names: Sequence[str]) -> str:
    return _BRIEF.repr(list(names))


def _dtype(port: Port) -> DType:
    if not isinstance(port.type, np.dtype):
        raise UnsupportedError(f"the input {port.name!r} is of type {port.type}; a table only feeds tensors")
    return port.type


def _row(port: Port) -> tuple[int, ...]:
    _dtype(port)
    row = (-1,) if port.shape is None else tuple(n if isinstance(n, int) else -1 for n in port.shape[1:])
    if port.shape == () or row.count(-1) > 1:
        raise UnsupportedError(
            f"the input {port.name!r} has shape {list(port.shape or ())}; a table needs an axis for its "
            "rows, and at most one more of unknown length. Feed it with InferenceSession.run"
        )
    return row


def _width(row: tuple[int, ...]) -> int | None:
    return None if -1 in row else math.prod(row)


def _in_order(
    ports: Sequence[Port], widths: Sequence[int | None], header: Header, free: list[str]
) -> list[list[str]]:
    if len(set(header.names)) < len(header.names):
        free = [header.find(name) for name in free]  # refuses a name that two columns have
    if len(ports) == 1 and free and (widths[0] is None or any(name in header.lists for name in free)):
        return [free]  # the width is checked on the data
    ends = np.cumsum([width or 1 for width in widths]).tolist()
    if ends[-1] != len(free):
        raise InputError(
            f"the model takes {ends[-1]} columns for {brief([port.name for port in ports])}, but the table "
            f"offers {len(free)} (--keep sets columns aside, and --column chooses them); {header}"
        )
    return [free[start:end] for start, end in zip([0, *ends], ends)]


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
