"""The weights of an exported Python module, as a `.npz` file without pickles.

The member `.index` is JSON, with the format's version and each array's type and shape. Strings are stored
as a JSON list, and the types that NumPy lacks as unsigned integers of their size. JSON is stored as bytes.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import STRING, Array
from onnxkiln.errors import ModelError, UnsupportedError

_VERSION = 1
_INDEX = ".index"


def packed(arrays: Mapping[str, Array]) -> bytes:
    facts = {name: [dtypes.NAMES[array.dtype], array.shape] for name, array in arrays.items()}
    members = {name: _stored(array) for name, array in arrays.items()}
    members[_INDEX] = _as_json({"version": _VERSION, "arrays": facts})
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an array named `file` for its own
        for name, array in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return file.getvalue()


def _as_json(data: object) -> Array:
    return np.frombuffer(json.dumps(data).encode(), np.uint8)


def _stored(array: Array) -> Array:
    if array.dtype == STRING:
        return _as_json(array.ravel().tolist())
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"u{array.itemsize}")


def unpacked(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            index = json.loads(archive[_INDEX].tobytes())
            if index["version"] != _VERSION:
                raise UnsupportedError(
                    f"{path} has format {index['version']}, and this onnxkiln reads {_VERSION}; upgrade it"
                )
            return {name: _restored(archive[name], *facts) for name, facts in index["arrays"].items()}
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise ModelError(
            f"cannot read the weights {path}: {error}. Keep the file beside its module, or export again"
        ) from error


def _restored(stored: Array, kind: str, shape: list[int]) -> Array:
    dtype = dtypes.BY_NAME[kind]
    array = np.array(json.loads(stored.tobytes()), STRING) if dtype == STRING else stored.view(dtype)
    array = array.reshape(shape)
    array.flags.writeable = False
    return array
