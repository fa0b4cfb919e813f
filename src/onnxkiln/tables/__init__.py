"""Score the rows of a table: in memory, from file to file, or on a Dask cluster."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxkiln.errors import InputError
from onnxkiln.frontend.source import Model
from onnxkiln.session import InferenceSession
from onnxkiln.tables.extras import needs

with needs("tables"):
    from onnxkiln.tables import files, frames
    from onnxkiln.tables.delimited import Dialect
    from onnxkiln.tables.job import Job
    from onnxkiln.tables.predictor import Predictor


def score(
    model: Model,
    data: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    keep: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    prefix: str = "",
    batch_size: int | None = None,
    scheduler: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
) -> Any:
    """Run a model, or an `InferenceSession`, on each row of `data`.

    A pandas, Polars, Arrow or Dask table gives one of the same kind: the columns in `keep`, and then the
    model's outputs, with `prefix` before their names. A Parquet or CSV file, or a folder of Parquet files,
    is streamed to the file `output`, through the Dask cluster at `scheduler` if there is one, and gives the
    number of rows.

    Columns feed the inputs of the same name, or else one matrix input in order; `columns` chooses and
    orders them. The last four arguments say how a CSV file is written.
    """
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise InputError(f"the batch size is {batch_size!r}; expected a positive integer")
    is_file = isinstance(data, str | os.PathLike)
    dialect = Dialect(
        delimiter, "." if decimal is None else decimal, encoding, skip_rows, decimal is not None
    )
    if is_file and output is None:
        raise InputError(f"the scores of the file {data} need an output file, such as 'scores.parquet'")
    if not is_file and (output, scheduler, dialect) != (None, None, Dialect()):
        raise InputError("output, scheduler and the CSV options are for files; a table's scores are returned")
    session = model if isinstance(model, InferenceSession) else InferenceSession(model)
    predictor = Predictor.of(session, _names(output_names))
    job = Job(predictor, _names(keep), _names(columns), prefix, batch_size)
    if output is None:
        return frames.score(job, data)
    return files.score(job, Path(data), Path(output), dialect, scheduler)


def _names(given: Sequence[str] | None) -> list[str]:
    """pandas may name its columns with numbers."""
    return [given] if isinstance(given, str) else [] if given is None else [str(name) for name in given]
