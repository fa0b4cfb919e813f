"""CSV files. Every cell is read as text, so that identifiers stay as they are written."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from onnxkiln.errors import InputError
from onnxkiln.tables.mapping import Header, brief

_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    delimiter: str | None = None
    decimal: str = "."
    encoding: str = "utf-8"
    skip_rows: int = 0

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
        with self._opened(None) as reader:
            names = reader.schema.names
        self.schema = pa.schema([(name, pa.string()) for name in names])
        # A column with no name is pandas's index, or comes of a delimiter at the end of each line.
        self.header = Header(names, (), [name for name in names if not name.strip()], dialect.decimal)

    def require_header(self, features: Sequence[str]) -> None:
        """Without one, the first row would be lost. pandas numbers the columns that have no names."""
        counted = list(features) == [str(n) for n in range(len(features))]
        if not counted and all(map(_NUMBER.fullmatch, features)):
            raise InputError(
                f"the first line of {self._path} holds the numbers {brief(features)}; expected a header. "
                "Add one, or name the columns with --column if that is it"
            )

    def batches(self, columns: Sequence[str], size: int) -> Iterator[Any]:
        blank = 0
        with self._opened(csv.ConvertOptions(column_types=self.schema)) as reader:
            for block in reader:
                filled = block.filter(reduce(pc.or_, (pc.not_equal(cells, "") for cells in block.columns)))
                blank += len(block) - len(filled)
                for start in range(0, len(filled), size):
                    yield filled.select(columns).slice(start, size)
        if blank:
            warnings.warn(f"{self._path}: skipped {blank} of its rows, which are blank", stacklevel=1)

    @contextmanager
    def _opened(self, types: Any) -> Iterator[Any]:
        dialect = self._dialect
        reading = csv.ReadOptions(use_threads=False, skip_rows=dialect.skip_rows, encoding=dialect.encoding)
        parsing = csv.ParseOptions(
            delimiter=dialect.delimiter or ("\t" if ".tsv" in self._path.name.lower() else ","),
            newlines_in_values=True,
            # In a file of one column an empty line may be a row, which must not go unmentioned.
            ignore_empty_lines=types is None or len(self.schema) > 1,
        )
        try:
            with csv.open_csv(self._path, reading, parsing, types) as reader:
                yield reader
        except (pa.ArrowException, UnicodeError, OSError) as error:
            raise InputError(f"cannot read {self._path}: {error}{_advice(error)}") from error


def _advice(error: Exception) -> str:
    if isinstance(error, UnicodeError) or "UTF8" in str(error) or "\0" in str(error):
        return ". Name the file's encoding with --encoding, such as cp1252 or utf-16"
    if "columns, got" in str(error):
        return (
            ". Every row needs as many cells as the header. Give --delimiter if the file uses another, "
            "or --skip-rows if a title comes before the header"
        )
    return ""
