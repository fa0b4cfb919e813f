"""What is to be scored, and how a batch of any kind of table goes in and comes out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from onnxkiln import dtypes
from onnxkiln.dtypes import Array
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.tables import mapping
from onnxkiln.tables.mapping import Header
from onnxkiln.tables.predictor import Output, Predictor

# Columns whose length is a power of two would compete for the same cache lines when they are transposed.
_BATCH_ROWS, _BATCH_VALUES = 60_000, 2_000_000


@dataclass(frozen=True)
class Job:
    predictor: Predictor
    keep: Sequence[str] = ()
    columns: Sequence[str] = ()
    prefix: str = ""
    batch_size: int | None = None


class Plan:
    """A job, matched to one table's columns."""

    def __init__(self, job: Job, header: Header) -> None:
        self.job, self._decimal = job, header.decimal
        self.kept = list(dict.fromkeys(map(header.find, job.keep)))
        self._feeds = mapping.feeds(job.predictor.inputs, header, self.kept, job.columns)
        self.features = list(dict.fromkeys(name for feed in self._feeds for name in feed.columns))
        width = sum(max(abs(math.prod(feed.row)), len(feed.columns)) for feed in self._feeds)
        self.batch_size = job.batch_size or max(1, min(_BATCH_ROWS, _BATCH_VALUES // width))

    def feeds(self, column: Callable[[str], Any], first_row: int, rows: int) -> dict[str, Array]:
        """`column` gives a batch's cells as an Arrow array."""
        return {
            feed.name: feed.array(column, first_row, self._decimal) if rows else feed.empty()
            for feed in self._feeds
        }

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
