"""From file to file. This thread reads and writes, while another, or a cluster, runs the model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from onnxkiln.base.dtypes import STRING, Array
from onnxkiln.base.progress import Progress
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.tables import parquet, writers
from onnxkiln.tables.delimited import CsvFile, Dialect
from onnxkiln.tables.extras import needs
from onnxkiln.tables.grouping import GroupingCheck
from onnxkiln.tables.headerless import require_header
from onnxkiln.tables.job import Job, Plan
from onnxkiln.tables.predictor import Predictor
from onnxkiln.tables.totals import TotalsCheck

Workers = tuple[Callable[[Any], Any], Callable[[], int]]
"""A function from feeds to a future of the results, and one for how many may be under way."""

Batch = tuple[Any, dict[str, Array]]
"""Some rows as Arrow read them, and as the model's feeds."""

_ROW_GROUP_BYTES = 1 << 21


def score(job: Job, path: Path, output: Path, dialect: Dialect, scheduler: str | None) -> int:
    _check_paths(path, output)
    is_parquet = path.is_dir() or path.suffix.lower() in parquet.SUFFIXES
    if is_parquet and dialect != Dialect():
        raise InputError(f"{path} is read as Parquet, to which the options for CSV do not apply")
    file = parquet.ParquetFiles(path) if is_parquet else CsvFile(path, dialect)
    plan = Plan(job, file.header)
    if isinstance(file, CsvFile):
        require_header(path, file.header, plan)
        batches = _checked_csv(plan, _fed(plan, file.batches(plan.batch_size), file.schema), path, dialect)
    else:
        columns = list(dict.fromkeys([*plan.kept, *plan.features]))
        batches = _fed(plan, file.batches(columns, plan.batch_size), file.schema)
    with _workers(job.predictor, scheduler) as workers, Progress("scoring", file.rows, " rows") as progress:
        rows = 0
        tables = _grouped(_scored(plan, batches, workers, progress))
        first = next(tables)
        with writers.writer(output, first.schema) as write:
            for table in chain([first], tables):
                write(table)
                rows += len(table)
    return rows


def _check_paths(path: Path, output: Path) -> None:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"cannot read {path}: {'it is not a' if path.exists() else 'there is no such'} file")
    if output.suffix.lower() not in (*parquet.SUFFIXES, *writers.DELIMITERS) or output.is_dir():
        raise InputError(f"the output is {output}; expected a file that ends in .parquet, .csv or .tsv")
    if output.exists() and output.samefile(path):
        raise InputError(f"the output {output} is the input file; give another name")
    if output.parent.resolve().is_relative_to(path.resolve()):
        raise InputError(f"the output {output} would become part of the input {path}; give another folder")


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


def _fed(plan: Plan, batches: Iterable[Any], schema: Any) -> Iterator[Batch]:
    """A file with no rows gives one empty batch, so that the output still has its columns."""
    rows = 0
    for batch in batches:
        yield batch, plan.feeds(batch.column, rows, len(batch))
        rows += len(batch)
    if not rows:
        empty = schema.empty_table()
        yield empty, plan.feeds(empty.column, 0, 0)


def _checked_csv(plan: Plan, batches: Iterable[Batch], path: Path, dialect: Dialect) -> Iterator[Batch]:
    """Raises, before the output is complete, for the faults that only the whole file shows."""
    numeric = [name for feed in plan.inputs if feed.dtype != STRING for name in feed.columns]
    grouping = GroupingCheck(
        path, numeric if dialect.delimiter == ";" and not dialect.is_decimal_given else ()
    )
    totals = TotalsCheck(path, {name for listed in plan.categories().values() for name in listed.names})
    for batch, feeds in batches:
        grouping.add(batch)
        totals.add(batch, feeds)
        yield batch, feeds
    grouping.finish()
    totals.finish()


def _scored(plan: Plan, batches: Iterable[Batch], workers: Workers, progress: Progress) -> Iterator[Any]:
    """The output for each batch, in order."""
    submit, capacity = workers
    pending: deque[tuple[dict[str, Any], int, Any]] = deque()

    def finish() -> Any:
        kept, count, future = pending.popleft()
        table = pa.table(kept | plan.columns(future.result()))
        progress.update(count)
        return table

    for batch, feeds in batches:
        pending.append(({name: batch.column(name) for name in plan.kept}, len(batch), submit(feeds)))
        while len(pending) > capacity():
            yield finish()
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
