"""Output files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet, types

from onnxkiln.base.writing import drafted
from onnxkiln.errors import InputError
from onnxkiln.tables.cells import is_text
from onnxkiln.tables.spellings import NUMBER

DELIMITERS = {".csv": ",", ".tsv": "\t"}

_FORMULA = r"^([\t\r]|\s*[=@]|\s*[-+]\s*\S)"


@contextmanager
def writer(path: Path, schema: Any) -> Iterator[Callable[[Any], None]]:
    """A function that appends a table to the file."""
    try:
        with drafted(path) as draft:
            if delimiter := DELIMITERS.get(path.suffix.lower()):
                options = csv.WriteOptions(delimiter=delimiter)
                escaped = _escape_formulas(schema.empty_table()).schema
                with csv.CSVWriter(str(draft), escaped, write_options=options) as file:
                    yield lambda table: file.write_table(_escape_formulas(table))
            else:
                with _parquet_writer(str(draft), schema) as file:
                    yield file.write_table
    except pa.ArrowException as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _parquet_writer(path: str, schema: Any) -> Any:
    # Scores and identifiers seldom repeat, so a dictionary of numbers would only cost time.
    deltas = {field.name: "DELTA_BINARY_PACKED" for field in schema if field.type == pa.int64()}
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    return parquet.ParquetWriter(path, schema, use_dictionary=texts, column_encoding=deltas)


def _escape_formulas(table: Any) -> Any:
    """A spreadsheet computes a cell such as =1+1 even if it is quoted, but not after an apostrophe."""
    names = _escape_text(pa.array(table.column_names, pa.string())).to_pylist()
    return pa.table(
        [_escape_text(cells) if _is_written_as_text(cells.type) else cells for cells in table.columns], names
    )


def _is_written_as_text(kind: Any) -> bool:
    if types.is_dictionary(kind):
        return _is_written_as_text(kind.value_type)
    kind = getattr(kind, "storage_type", kind)
    is_binary = kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind)
    return is_text(kind) or is_binary


def _escape_text(cells: Any) -> Any:
    text = cells.cast(pa.string())
    risky = pc.match_substring_regex(text, _FORMULA)
    if not pc.any(risky).as_py():
        return text
    risky = pc.and_not(risky, pc.match_substring_regex(text, NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
