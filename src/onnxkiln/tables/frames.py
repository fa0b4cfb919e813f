"""Tables in memory: pandas, Polars and Arrow, and Dask's frames of pandas partitions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.tables.cells import is_list
from onnxkiln.tables.extras import needs
from onnxkiln.tables.header import Header
from onnxkiln.tables.job import Job, Plan

_KINDS = {
    ("pandas", "DataFrame"): "pandas",
    ("polars", "DataFrame"): "polars",
    ("pyarrow", "Table"): "arrow",
    ("pyarrow", "RecordBatch"): "arrow",
    ("dask", "DataFrame"): "dask",
}


@dataclass(frozen=True)
class Frame:
    header: Header
    rows: int
    column: Callable[[str], Any]
    """As an Arrow array. Columns that the model does not read are never converted."""

    def results(self, plan: Plan) -> list[Array]:
        columns = {name: self.column(name) for name in plan.features}

        def batch(start: int) -> list[Array]:
            rows = min(plan.batch_size, self.rows - start)
            return plan.job.predictor(plan.feeds(lambda name: columns[name].slice(start, rows), start, rows))

        batches = list(map(batch, range(0, max(self.rows, 1), plan.batch_size)))
        for output, parts in zip(plan.job.predictor.outputs, zip(*batches)):
            if len({part.shape[1:] for part in parts}) > 1:
                raise UnsupportedError(f"the width of the output {output.name!r} changes between batches")
        return [np.concatenate(parts) for parts in zip(*batches)]


def kind_of(data: object) -> str | None:
    """By the names of its classes, so that no library is imported to learn that it is not in use."""
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in type(data).__mro__)
    return next((_KINDS[key] for key in keys if key in _KINDS), None)


def header_of(schema: Any) -> Header:
    lists = [field.name for field in schema if is_list(getattr(field.type, "storage_type", field.type))]
    pandas = schema.pandas_metadata or {}
    index = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]
    coded = [
        each.get("field_name") for each in pandas.get("columns", ()) if each["pandas_type"] == "categorical"
    ]
    return Header(schema.names, lists, index, coded=coded)


def frame_of(data: Any) -> Frame:
    match kind_of(data):
        case "arrow":
            return Frame(header_of(data.schema), len(data), data.column)
        case "polars":
            lists = [name for name, dtype in data.schema.items() if dtype.is_nested()]
            return Frame(Header(data.columns, lists), len(data), lambda name: data[name].to_arrow())
        case "pandas":
            names = [str(name) for name in data.columns]
            lists = [name for name, dtype in zip(names, data.dtypes) if _may_hold_lists(dtype)]
            series = dict(zip(names, (cells for _, cells in data.items())))
            coded = {name for name, dtype in zip(names, data.dtypes) if _differs_from_codes(dtype)}
            return Frame(
                Header(names, lists, coded=coded), len(data), lambda name: arrow_array(name, series[name])
            )
    raise InputError(
        f"the data is a {type(data).__name__}; expected a path, or a pandas, Polars, Arrow or Dask table"
    )


def arrow_array(name: str, cells: Any) -> Any:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"the column {name!r} must hold cells of one plain type: {error}") from error


def score(job: Job, data: Any) -> Any:
    kind = kind_of(data)
    if kind == "dask":
        with needs("dask"):
            from onnxkiln.tables import cluster
        return cluster.map_partitions(score, replace(job, is_partition=data.npartitions > 1), data)
    frame = frame_of(data)
    plan = Plan(job, frame.header)
    scores = plan.columns(frame.results(plan))
    if kind == "arrow":
        return type(data).from_pydict({name: data.column(name) for name in plan.kept} | scores)
    if kind == "polars":
        import polars

        return polars.DataFrame({name: data[name] for name in plan.kept} | scores)
    import pandas

    kept = data.iloc[:, [frame.header.names.index(name) for name in plan.kept]]
    return pandas.concat([kept, pa.table(scores).to_pandas().set_axis(data.index)], axis=1)


def _differs_from_codes(dtype: Any) -> bool:
    categories = getattr(dtype, "categories", None)
    return categories is not None and categories.tolist() != list(range(len(categories)))


def _may_hold_lists(dtype: Any) -> bool:
    return is_list(dtype.pyarrow_dtype) if hasattr(dtype, "pyarrow_dtype") else dtype == np.dtype(object)
