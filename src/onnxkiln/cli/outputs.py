"""Results of `onnxkiln run`: summed up in a line, or saved without pickling."""

import reprlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.base.writing import drafted
from onnxkiln.errors import InputError

_MOST_SHOWN = 10


def summary(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}" + (f", starting with {summary(value[0])}" if value else "")
    if not isinstance(value, np.ndarray):
        return "an empty optional" if value is None else reprlib.repr(value)
    head = f"{'string' if value.dtype == dtypes.STRING else value.dtype} {list(value.shape)}"
    if value.size > _MOST_SHOWN and dtypes.is_numeric(value.dtype):
        numbers = value.astype(np.float64)
        with np.errstate(all="ignore"):
            return f"{head}  min {numbers.min():.6g}  mean {numbers.mean():.6g}  max {numbers.max():.6g}"
    first = _plain(value.ravel()[:_MOST_SHOWN]).tolist()
    shown = [f"{item:.6g}" if isinstance(item, float) else repr(item) for item in first]
    return f"{head}  {' '.join(shown)}{' ...' * (value.size > _MOST_SHOWN)}".rstrip()


def save(path: Path, results: Mapping[str, Any]) -> None:
    """`np.savez` would take an output called `file` for its own argument."""
    arrays: dict[str, Array] = {}
    for key, array in (pair for name, value in results.items() for pair in _arrays(name, value)):
        if "\0" in key or key in arrays:
            raise InputError(f"{key!r} cannot name an array in {path}; choose outputs with --output-name")
        arrays[key] = array
    with drafted(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, np.ndarray):
        yield name, _plain(value)
    elif isinstance(value, dict):
        yield f"{name}/keys", np.array(list(value))
        yield f"{name}/values", np.array(list(value.values()))
    elif value and all(isinstance(row, dict) and list(row) == list(value[0]) for row in value):
        yield f"{name}/keys", np.array(list(value[0]))
        yield f"{name}/values", np.array([list(row.values()) for row in value])
    else:
        for position, item in enumerate(value or ()):
            yield from _arrays(f"{name}/{position}", item)


def _plain(array: Array) -> Array:
    """In a type that .npy has, with the same values."""
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    return array if array.dtype == dtypes.FLOAT16 else array.astype(dtypes.widened(array.dtype), copy=False)
