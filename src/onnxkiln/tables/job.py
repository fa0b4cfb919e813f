"""What is to be scored, and how a batch of any kind of table goes in and comes out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.tables import mapping
from onnxkiln.tables.header import Header
from onnxkiln.tables.independence import SAMPLE_ROWS, require_independent_rows
from onnxkiln.tables.predictor import Output, Predictor
from onnxkiln.tables.readers import Listed, listed_categories, may_take_codes

# Columns whose length is a power of two would compete for the same cache lines when they are transposed.
_BATCH_ROWS, _BATCH_VALUES = 60_000, 2_000_000


@dataclass(frozen=True)
class Job:
    predictor: Predictor
    keep: Sequence[str] = ()
    columns: Sequence[str] = ()
    prefix: str = ""
    batch_size: int | None = None
    is_partition: bool = False
    """Whether the table is one part of a larger one."""


class Plan:
    """A job, matched to one table's columns."""

    def __init__(self, job: Job, header: Header) -> None:
        self.job, self._decimal = job, header.decimal
        self.kept = list(dict.fromkeys(map(header.find, job.keep)))
        self.inputs = mapping.feeds(job.predictor, header, self.kept, job.columns)
        self.features = list(dict.fromkeys(name for feed in self.inputs for name in feed.columns))
        width = sum(max(abs(math.prod(feed.row)), len(feed.columns)) for feed in self.inputs)
        self.batch_size = job.batch_size or max(1, min(_BATCH_ROWS, _BATCH_VALUES // width))
        self._sample: dict[str, Array] | None = None
        self._refuse_coded(header)

    def feeds(self, column: Callable[[str], Any], first_row: int, rows: int) -> dict[str, Array]:
        """`column` gives a batch's cells as an Arrow array. Batches must come in order."""
        if not rows:
            return {feed.name: feed.empty() for feed in self.inputs}
        arrays = {feed.name: feed.array(column, first_row, self._decimal) for feed in self.inputs}
        listed = listed_categories(self.job.predictor.session, arrays)
        for feed in self.inputs:
            if feed.dtype == dtypes.STRING:
                arrays[feed.name] = feed.respell(arrays[feed.name], listed, first_row, self._decimal)
        self._check_cut(arrays, first_row, rows)
        return arrays

    def categories(self) -> Listed:
        """Those that the model lists, for a table that has no columns of lists."""
        return listed_categories(
            self.job.predictor.session, {feed.name: feed.empty() for feed in self.inputs}
        )

    def _refuse_coded(self, header: Header) -> None:
        for feed in self.inputs:
            coded = [name for name in feed.columns if name in header.coded]
            if (
                coded
                and feed.dtype != dtypes.STRING
                and may_take_codes(self.job.predictor.session, feed.name)
            ):
                raise InputError(
                    f"the column {coded[0]!r} is a pandas category. LightGBM and XGBoost train on its codes, "
                    "and the model does not list the categories. Give `.cat.codes`, with the categories of "
                    "training, or `.astype(float)` if the model was trained on the values"
                )

    def _check_cut(self, arrays: dict[str, Array], first_row: int, rows: int) -> None:
        """Once the table proves to take more than one run, check that this cannot change its scores."""
        if not first_row:
            self._sample = {name: x[:SAMPLE_ROWS].copy() for name, x in arrays.items()}
        is_cut = first_row or self.job.is_partition or self.job.predictor.fixed_rows not in (None, 1, rows)
        if is_cut and self._sample is not None:
            sample, self._sample = self._sample, None
            require_independent_rows(self.job.predictor, sample)

    def columns(self, results: Sequence[Array]) -> dict[str, Any]:
        """The scores as Arrow arrays."""
        columns: dict[str, Any] = {}
        for output, result in zip(self.job.predictor.outputs, results):
            for name, values in _split(output, result):
                if (name := self.job.prefix + name) in self.kept:
                    raise InputError(
                        f"{name!r} is both a kept column and a score; give the scores a --prefix"
                    )
                if name in columns:
                    raise InputError(f"two scores are called {name!r}; choose outputs with --output-name")
                columns[name] = pa.array(values, pa.string() if values.dtype == dtypes.STRING else None)
        return columns


def _split(output: Output, result: Array) -> Iterator[tuple[str, Array]]:
    if result.dtype.kind == "c":
        raise UnsupportedError(f"the output {output.name!r} is complex, which a table cannot hold")
    width = math.prod(result.shape[1:])
    matrix = result.reshape(len(result), width).astype(dtypes.widened(result.dtype), copy=False)
    if output.classes is None and width == 1:
        yield output.name, matrix[:, 0]
    else:
        for suffix, values in zip(output.classes or range(width), matrix.T, strict=True):
            yield f"{output.name}_{suffix}", values
