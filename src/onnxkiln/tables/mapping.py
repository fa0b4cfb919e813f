"""Which columns feed which input."""

import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from onnxkiln.base.dtypes import DType, Port
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.session import signature_of
from onnxkiln.tables.feed import Feed
from onnxkiln.tables.header import Header, brief
from onnxkiln.tables.predictor import Predictor


def feeds(predictor: Predictor, header: Header, keep: Collection[str], chosen: Sequence[str]) -> list[Feed]:
    """By name if the model names its columns, and otherwise in order."""
    ports = predictor.inputs
    rows = [_row(port) for port in ports]
    free = [name for name in header.names if name not in keep and name not in header.index]
    if chosen:
        free = [header.find(name) for name in chosen]
        header = replace(header, names=free, index=())
    if not (missing := _without_column(ports, header)):
        groups = [[name] for name in _find_each(header, [port.name for port in ports])]
    elif not chosen and (features := _feature_names(predictor)) and not all(map(str.isdecimal, free)):
        groups = [_find_each(header, features)]
    elif len(ports) == 1 or chosen:
        groups = _in_order(ports, [_width(row) for row in rows], header, free)
        if not chosen:
            _require_rising_numbers(free)
    else:
        raise InputError(f"the table has no column to fill the inputs {brief(missing)}; {header}")
    return [Feed(port.name, _dtype(port), row, group) for port, row, group in zip(ports, rows, groups)]


def is_by_name(predictor: Predictor, header: Header) -> bool:
    """Whether the model's own names find its columns, so that their order does not matter."""
    features = _feature_names(predictor)
    return not _without_column(predictor.inputs, header) or bool(
        features and all(map(header.matches, features))
    )


def _without_column(ports: Sequence[Port], header: Header) -> list[str]:
    if (
        len(ports) == 1 and _width(_row(ports[0])) != 1
    ):  # a matrix `x` takes more than the first of x, y and z
        return [] if any(name in header.lists for name in header.matches(ports[0].name)) else [ports[0].name]
    return [port.name for port in ports if not header.matches(port.name)]


def _find_each(header: Header, names: Sequence[str]) -> list[str]:
    wanted_by: dict[str, str] = {}
    for name in names:
        if (other := wanted_by.setdefault(column := header.find(name), name)) != name:
            raise InputError(
                f"the column {column!r} matches both {other!r} and {name!r}; expected one for each"
            )
    return [header.find(name) for name in names]


def _feature_names(predictor: Predictor) -> list[str]:
    """The columns of a single input, if the model's metadata lists them, in JSON or between commas."""
    text = signature_of(predictor.session).metadata["custom_metadata_map"].get("feature_names")
    if not text or len(predictor.inputs) > 1:
        return []
    try:
        names = json.loads(text)
    except ValueError:
        names = [name.strip(" '\"") for name in text.strip("[]").split(",")]
    fits = isinstance(names, list) and _width(_row(predictor.inputs[0])) in (None, len(names))
    return [str(name) for name in names] if fits else []


def _require_rising_numbers(names: Sequence[str]) -> None:
    """Columns such as x0, x1, x10, x2 have been sorted or shuffled, before training or after."""
    parts = [match for name in names if (match := re.fullmatch(r"(\D*)([0-9]{1,9})", name))]
    if len(parts) < len(names) or len({match[1] for match in parts}) != 1:
        return
    numbers = [int(match[2]) for match in parts]
    if numbers != sorted(numbers) == list(range(min(numbers), min(numbers) + len(numbers))):
        raise InputError(
            f"the columns {brief(names)} are numbered, but not in order, and the model does not name its "
            "features. Put them in order, or give the order of training with --column"
        )


def _dtype(port: Port) -> DType:
    if not isinstance(port.type, np.dtype):
        raise UnsupportedError(f"the input {port.name!r} is of type {port.type}; a table only feeds tensors")
    return port.type


def _row(port: Port) -> tuple[int, ...]:
    _dtype(port)
    row = (-1,) if port.shape is None else tuple(n if isinstance(n, int) else -1 for n in port.shape[1:])
    if port.shape == () or row.count(-1) > 1:
        raise UnsupportedError(
            f"the input {port.name!r} has shape {list(port.shape or ())}; a table needs an axis for its "
            "rows, and at most one more of unknown length. Feed it with InferenceSession.run"
        )
    return row


def _width(row: tuple[int, ...]) -> int | None:
    return None if -1 in row else math.prod(row)


def _in_order(
    ports: Sequence[Port], widths: Sequence[int | None], header: Header, free: list[str]
) -> list[list[str]]:
    if len(set(header.names)) < len(header.names):
        free = [header.find(name) for name in free]  # refuses a name that two columns have
    if len(ports) == 1 and free and (widths[0] is None or any(name in header.lists for name in free)):
        return [free]  # the width is checked on the data
    ends = np.cumsum([width or 1 for width in widths]).tolist()
    if ends[-1] != len(free):
        raise InputError(
            f"the model takes {ends[-1]} columns for {brief([port.name for port in ports])}, but the table "
            f"offers {len(free)} (--keep sets columns aside, and --column chooses them); {header}"
        )
    return [free[start:end] for start, end in zip([0, *ends], ends)]
