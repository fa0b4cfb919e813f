"""Stray quotes in CSV. Arrow reads on from one to the next quote, and the rows between become one cell."""

import csv
import io
import re
from collections import deque
from itertools import chain, islice, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from onnxkiln.errors import InputError
from onnxkiln.tables.spellings import NUMBER

_LONGEST_CELL = 1 << 22
"""More than Arrow takes."""
_ADVICE = 'Close or remove the quote; within a quoted cell, write one as ""'


def has_line_break(cells: Any) -> bool:
    """Searches the bytes of all the cells at once, which is far faster than a search of each."""
    data = cells.buffers()[2].to_pybytes()
    return b"\n" in data or b"\r" in data


def check_quotes_close(path: Path, delimiter: str, encoding: str, skip_rows: int) -> None:
    """Each must close at the end of a cell. Arrow has no strict mode, so Python's reader checks the file."""
    with io.TextIOWrapper(pa.input_stream(path), encoding, errors="replace", newline="") as text:
        lines = islice(chain([text.readline().removeprefix("\ufeff")], text), skip_rows, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
        last: deque[tuple[list[str], int]] = deque([([], 0)], maxlen=1)
        limit = csv.field_size_limit(max(_LONGEST_CELL, csv.field_size_limit()))
        try:
            # Keeps the last good row and the line that it ends on, with no Python code run for each row.
            last.extend(zip(reader, map(attrgetter("line_num"), repeat(reader))))
        except csv.Error:
            raise InputError(
                f"line {skip_rows + last[0][1] + 1} of {path} opens a quote that does not close at the end "
                f"of a cell. {_ADVICE}. If {delimiter!r} does not part the cells, give --delimiter"
            ) from None
        finally:
            csv.field_size_limit(limit)


def check_no_rows_in_cells(block: Any, column: int, delimiter: str, first_row: int) -> None:
    """Two stray quotes may pair up, as in `"Best ever` and `12"`. The cell then holds what look like rows."""
    cells, width = block.column(column), block.num_columns
    lines = pc.replace_substring_regex(cells, r"[\r\n]+", "\n")
    breaks, delimiters = (pc.count_substring(lines, mark).to_numpy() for mark in ("\n", delimiter))
    for row in ((breaks > 0) & (delimiters > 0) & (delimiters == breaks * (width - 1))).nonzero()[0].tolist():
        neighbours = ["" if n == column else block.column(n)[row].as_py() for n in range(width)]
        numeric = [n for n, cell in enumerate(neighbours) if re.match(NUMBER, cell)]
        text = delimiter * column + lines[row].as_py() + delimiter * (width - 1 - column)
        rows = [line.split(delimiter) for line in text.split("\n")]
        if all(len(each) == width for each in rows):
            numbers = [each[n] for each in rows for n in numeric if each[n]]
            if numbers and 2 * sum(bool(re.match(NUMBER, cell)) for cell in numbers) > len(numbers):
                raise InputError(
                    f"row {first_row + row + 1} of the column {block.schema.names[column]!r} opens a quote "
                    f"that takes in the next {len(rows) - 1} rows. {_ADVICE}"
                )
