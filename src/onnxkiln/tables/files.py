"""From file to file. This thread reads and writes, while another, or a cluster, runs the model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv, parquet

from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.progress import Progress
from onnxkiln.tables.delimited import CsvFile, Dialect
from onnxkiln.tables.extras import needs
from onnxkiln.tables.frames import header_of
from onnxkiln.tables.job import Job, Plan
from onnxkiln.tables.predictor import Predictor
from onnxkiln.writing import drafted

Workers = tuple[Callable[[Any], Any], Callable[[], int]]
"""A function from feeds to a future of the results, and one for how many may be under way."""

_PARQUET = (".parquet", ".pq", ".parq")
_ROW_GROUP_BYTES = 1 << 21


class _ParquetFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self.schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self.header = header_of(self.schema)

    def batches(self, columns: Sequence[str], size: int) -> Iterator[Any]:
        with self._opened() as file:
            # Decoding in parallel costs more in all, and pays only when the model would outrun one reader.
            yield from file.iter_batches(size, columns=columns, use_threads=pa.cpu_count() > 2)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        # By default Arrow holds whole row groups, which may be the whole file. What passes through the
        # buffer is copied once more, so it is only as large as the look ahead for a page's header.
        try:
            with parquet.ParquetFile(self._path, pre_buffer=False, buffer_size=1 << 14) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {self._path} as Parquet: {error}") from error


def score(job: Job, path: Path, output: Path, dialect: Dialect, scheduler: str | None) -> int:
    _check_paths(path, output)
    if path.suffix.lower() in _PARQUET and dialect != Dialect():
        raise InputError(f"{path} is a Parquet file, to which the options for CSV do not apply")
    file = _ParquetFile(path) if path.suffix.lower() in _PARQUET else CsvFile(path, dialect)
    plan = Plan(job, file.header)
    if isinstance(file, CsvFile) and not job.columns:
        file.require_header(plan.features)
    batches = file.batches(list(dict.fromkeys([*plan.kept, *plan.features])), plan.batch_size)
    with _workers(job.predictor, scheduler) as workers, Progress("scoring", file.rows, " rows") as progress:
        rows = 0
        tables = _grouped(_scored(plan, batches, file.schema, workers, progress))
        first = next(tables)
        with _writer(output, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
                rows += len(table)
    return rows


def _check_paths(path: Path, output: Path) -> None:
    if not path.is_file():
        raise InputError(f"cannot read {path}: {'it is not a' if path.exists() else 'there is no such'} file")
    if output.suffix.lower() not in (*_PARQUET, ".csv", ".tsv") or output.is_dir():
        raise InputError(f"the output is {output}; expected a file that ends in .parquet, .csv or .tsv")
    if output.exists() and output.samefile(path):
        raise InputError(f"the output {output} is the input file; give another name")


def _workers(predictor: Predictor, scheduler: str | None) -> AbstractContextManager[Workers]:
    if scheduler is None:
        return _thread(predictor)
    with needs("dask"):
        from onnxkiln.tables import cluster
    return cluster.workers(predictor, scheduler)


@contextmanager
def _thread(predictor: Predictor) -> Iterator[Workers]:
    with ThreadPoolExecutor(1) as executor:
        yield lambda feeds: executor.submit(predictor, feeds), lambda: 2


def _scored(
    plan: Plan, batches: Iterable[Any], schema: Any, workers: Workers, progress: Progress
) -> Iterator[Any]:
    """The output for each batch, in order. A file with no rows still gives its columns."""
    submit, capacity = workers
    pending: deque[tuple[dict[str, Any], int, Any]] = deque()
    rows = 0

    def start(batch: Any) -> None:
        future = submit(plan.feeds(batch.column, rows, len(batch)))
        pending.append(({name: batch.column(name) for name in plan.kept}, len(batch), future))

    def finish() -> Any:
        kept, count, future = pending.popleft()
        table = pa.table(kept | plan.columns(future.result()))
        progress.update(count)
        return table

    for batch in batches:
        start(batch)
        rows += len(batch)
        while len(pending) > capacity():
            yield finish()
    if not rows:
        start(schema.empty_table())
    while pending:
        yield finish()


def _grouped(tables: Iterable[Any]) -> Iterator[Any]:
    """Each write makes a row group, and small ones are slow to read."""
    group, size, schema = [], 0, None
    for table in tables:
        if table.schema != (schema := schema or table.schema):
            raise UnsupportedError("the width of the model's outputs changes between batches")
        group.append(table)
        if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


@contextmanager
def _writer(path: Path, schema: Any) -> Iterator[Any]:
    try:
        with drafted(path) as draft, _encoder(str(draft), path.suffix.lower(), schema) as writer:
            yield writer
    except pa.ArrowException as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _encoder(path: str, suffix: str, schema: Any) -> Any:
    if suffix not in _PARQUET:
        options = csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
        return csv.CSVWriter(path, schema, write_options=options)
    # Scores and identifiers seldom repeat, so a dictionary of numbers would only cost time.
    deltas = {field.name: "DELTA_BINARY_PACKED" for field in schema if field.type == pa.int64()}
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    return parquet.ParquetWriter(path, schema, use_dictionary=texts, column_encoding=deltas)
