"""CSV files. Every cell is read as text, so that identifiers stay as they are written."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from onnxkiln.base.writing import printable
from onnxkiln.errors import InputError
from onnxkiln.tables import quoting
from onnxkiln.tables.header import Header

_OTHER_FORMATS = {
    b"ARROW1\0": "a Feather or Arrow file. Save it as Parquet, or pass it to onnxkiln.score as a table",
    b"FEA1\0": "a Feather file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream. Save it as Parquet, or pass it to onnxkiln.score as a table",
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1\x15": "a Parquet file. End its name in .parquet",
    b"\x1f\x8b": "compressed with gzip. End its name in .gz",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. End its name in .zst",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"\x93NUMPY": "a NumPy array. Feed it with `onnxkiln run`",
    b"\x89HDF": "an HDF5 file. Save the table as Parquet",
    b"SQLite format 3\0": "an SQLite database. Save the table as Parquet or CSV",
}
_NOT_TEXT = "it is not text in this encoding. Name the file's own with --encoding, such as cp1252 or utf-16"
_RAGGED = (
    ". Every row needs as many cells as the header. Give --delimiter if the file uses another, "
    "or --skip-rows if a title comes before the header"
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str | None = None
    decimal: str = "."
    encoding: str = "utf-8"
    skip_rows: int = 0
    is_decimal_given: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.delimiter is not None and not (len(self.delimiter) == 1 and self.delimiter.isascii()):
            raise InputError(f"the delimiter is {self.delimiter!r}; expected one ASCII character")
        if self.decimal not in (".", ","):
            raise InputError(f"the decimal mark is {self.decimal!r}; expected '.' or ','")
        if not (isinstance(self.skip_rows, int) and 0 <= self.skip_rows < 2**31):
            raise InputError(f"skip_rows is {self.skip_rows!r}; expected a number of lines")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InputError(f"the encoding {self.encoding!r} is unknown; try cp1252 or utf-16") from None


class CsvFile:
    rows = None
    """Not known until the end."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self._path, self._dialect = path, dialect
        self._delimiter = dialect.delimiter or ("\t" if ".tsv" in path.name.lower() else ",")
        self._quotes_checked = False
        self._refuse_other_formats()
        with self._opened(None) as reader:
            names = reader.schema.names
        if any("\0" in name for name in names):
            raise InputError(f"cannot read {path}: {_NOT_TEXT}")
        if any("\n" in name or "\r" in name for name in names):
            self._check_quotes()
        self.schema = pa.schema([(name, pa.string()) for name in names])
        # A column with no name is pandas's index, or comes of a delimiter at the end of each line.
        self.header = Header(names, (), [name for name in names if not name.strip()], dialect.decimal)

    def batches(self, size: int) -> Iterator[Any]:
        """With all the columns."""
        rows = 0
        with self._opened(csv.ConvertOptions(column_types=self.schema)) as reader:
            if reader.schema.names != self.schema.names:
                raise InputError(f"{self._path} has empty lines above its header; give --skip-rows")
            for block in reader:
                self._check_rows(block, rows)
                rows += len(block)
                unpadded = self._unpadded(block)
                for start in range(0, len(block), size):
                    yield unpadded.slice(start, size)

    def _refuse_other_formats(self) -> None:
        try:
            with pa.input_stream(self._path) as stream:
                start = stream.read(16)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {self._path}: {error}") from error
        for signature, what in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise InputError(f"cannot read {self._path} as CSV: it is {what}")

    def _check_rows(self, block: Any, first_row: int) -> None:
        """Rows can be lost only within a cell that spans lines, so other files are read just once."""
        for column, cells in enumerate(block.columns):
            if quoting.has_line_break(cells):
                self._check_quotes()
                quoting.check_no_rows_in_cells(block, column, self._delimiter, first_row)
        names = self.schema.names
        if len(names) > 1 and pc.index(block.column(len(names) - 1), names[-1]).as_py() >= 0:
            repeats = reduce(pc.and_, map(pc.equal, block.columns, names))
            # pandas's numbered header is also a possible row.
            if (row := pc.index(repeats, True).as_py()) >= 0 and any(map(str.isalpha, "".join(names))):
                raise InputError(f"row {first_row + row + 1} of {self._path} repeats the header; delete it")

    def _check_quotes(self) -> None:
        if not self._quotes_checked:
            self._quotes_checked, dialect = True, self._dialect
            quoting.check_quotes_close(self._path, self._delimiter, dialect.encoding, dialect.skip_rows)

    def _unpadded(self, block: Any) -> Any:
        """If the header has a space after each delimiter, such spaces are no part of the cells."""
        names = self.schema.names
        if len(names) == 1 or not all(name.startswith(" ") for name in names[1:]):
            return block
        return pa.record_batch([pc.ascii_ltrim(cells, " ") for cells in block.columns], block.schema.names)

    @contextmanager
    def _opened(self, types: Any) -> Iterator[Any]:
        dialect = self._dialect
        reading = csv.ReadOptions(use_threads=False, skip_rows=dialect.skip_rows, encoding=dialect.encoding)
        parsing = csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=True,
            # In a file of one column an empty line is a row with an empty cell.
            ignore_empty_lines=types is None or len(self.schema) > 1,
        )
        try:
            with csv.open_csv(self._path, reading, parsing, types) as reader:
                yield reader
        except (pa.ArrowException, UnicodeError, OSError) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error) or "\0" in str(error):
                raise InputError(f"cannot read {self._path}: {_NOT_TEXT}") from error
            if isinstance(error, pa.ArrowInvalid):  # a stray quote makes a row too short or too long
                self._check_quotes()
            advice = _RAGGED if "columns, got" in str(error) else ""
            if str(error).rstrip().endswith("got 1:"):
                advice = ". That line holds only spaces; delete it"
            raise InputError(f"cannot read {self._path}: {printable(str(error))}{advice}") from error
