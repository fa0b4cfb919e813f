"""Parquet input: a file, or a folder of them as Spark, Dask and pandas write it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import parquet

from onnxkiln.errors import InputError
from onnxkiln.tables.frames import header_of
from onnxkiln.tables.header import brief

SUFFIXES = (".parquet", ".pq", ".parq")


class ParquetFiles:
    def __init__(self, path: Path) -> None:
        self._keys = {part: _partition(part, path) for part in _parts(path)} if path.is_dir() else {path: {}}
        self.rows = 0
        first, schemas = next(iter(self._keys)), list[Any]()
        for part, keys in self._keys.items():
            with _opened(part) as file:
                schema = file.schema_arrow
                self.rows += file.metadata.num_rows
            for name in schema.names:
                keys.pop(name, None)  # some writers store the key in the file too
            for name in keys:
                schema = schema.append(pa.field(name, pa.string()))
            if schemas and (odd := set(schema.names) ^ set(schemas[0].names)):
                raise InputError(f"only one of {first} and {part} has the columns {brief(sorted(odd))}")
            if schema not in schemas:
                schemas.append(schema)
        try:
            unified = schemas[1:] and pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"the files in {path} differ in the type of a column: {error}") from error
        self.schema = unified or schemas[0]
        header = header_of(self.schema)
        # A key has lost its place among the columns, so it cannot feed an input in order.
        self.header = replace(header, index=[*header.index, *self._keys[first]])

    def batches(self, columns: Sequence[str], size: int) -> Iterator[Any]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        for part, keys in self._keys.items():
            stored = [name for name in columns if name not in keys]
            with _opened(part) as file:
                # Decoding in parallel costs more in all, and pays only if the model outruns one reader.
                for batch in file.iter_batches(size, columns=stored, use_threads=pa.cpu_count() > 2):
                    for name, value in keys.items():
                        batch = batch.append_column(
                            name, pa.repeat(pa.scalar(value, pa.string()), len(batch))
                        )
                    yield batch if batch.schema == schema else batch.select(columns).cast(schema)


def _parts(folder: Path) -> list[Path]:
    """In order of name, with part.2 before part.10. A name that starts with _ or a dot is no part."""
    if (folder / "_delta_log").exists() or any(folder.glob("metadata/*.metadata.json")):
        raise InputError(
            f"{folder} is a Delta or Iceberg table, whose files also hold deleted rows; export it as Parquet"
        )
    if not (parts := sorted(_visible_files(folder), key=_natural_order)):
        raise InputError(f"the folder {folder} is empty; expected Parquet files")
    return parts


def _visible_files(folder: Path) -> Iterator[Path]:
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    for entry in entries:
        if not entry.name.startswith(("_", ".")) or (entry.is_dir() and "=" in entry.name):
            yield from _visible_files(entry) if entry.is_dir() else [entry]


def _natural_order(path: Path) -> list[int | str]:
    return [int(piece) if n % 2 else piece for n, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def _partition(part: Path, folder: Path) -> dict[str, str | None]:
    """The columns that folders such as `year=2024` stand for. They stay text, so that 007 survives."""
    pairs = (name.split("=", 1) for name in part.relative_to(folder).parent.parts if "=" in name)
    return {
        unquote(key): None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for key, text in pairs
    }


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # By default Arrow holds whole row groups, which may be the whole file. What passes through the
    # buffer is copied once more, so it is only as large as the look ahead for a page's header.
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 14) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error
