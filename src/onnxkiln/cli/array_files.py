"""Read arrays from .npy, .npz and ONNX .pb files. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_DAMAGE = (
    ValueError,
    TypeError,
    SyntaxError,
    EOFError,
    OverflowError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            start = file.read(len(_NPY))
            file.seek(0)
            if start == _NPY:
                return _array(file, str(path))
            if start.startswith(_ZIP):
                return _archive(file, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    if not start:
        raise InputError(f"{path} is empty")
    if path.suffix != ".pb":
        raise InputError(f"{path} is not a .npy, .npz or ONNX .pb file")
    from onnxkiln.frontend.tensors import read_tensor  # slow to import

    return read_tensor(path)


def _array(file: IO[bytes], where: str) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{where} holds pickled objects, which are never loaded; save plain arrays"
            ) from None
        raise InputError(f"{where} is cut short, or is not a .npy array: {error}") from error
    return array


def _archive(file: IO[bytes], path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file) as archive:
            return {
                name.removesuffix(".npy"): _array(archive.open(name), f"{name} in {path}")
                for name in archive.namelist()
            }
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is cut short, or is not a .npz archive: {error}") from error
