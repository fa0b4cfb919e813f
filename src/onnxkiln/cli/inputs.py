"""Feeds for `onnxkiln run`: read from files, or made up."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from onnxkiln import samples
from onnxkiln.dtypes import Array
from onnxkiln.errors import InputError
from onnxkiln.fixing import with_lengths
from onnxkiln.source import Source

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


def from_files(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Arrays that come without a name go, in order, to the inputs that nothing else feeds."""
    feeds: dict[str, Array] = {}
    nameless = []
    for argument in arguments:
        name, path = _split(argument, names)
        contents = _read(path)
        if name is not None:
            contents = {name: _member(contents, name, path) if isinstance(contents, dict) else contents}
        if not isinstance(contents, dict):
            nameless.append(contents)
        elif twice := feeds.keys() & contents.keys():
            raise InputError(f"the input '{min(twice)}' is given twice")
        else:
            feeds |= contents
    unfed = [name for name in names if name not in feeds]
    if len(nameless) > len(unfed):
        raise InputError(f"there are more files than inputs; the model's inputs are {list(names)}")
    return feeds | dict(zip(unfed, nameless))


def _split(argument: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Both an input's name and a path may contain `=`."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and ("=" not in argument or Path(argument).exists()):
        return None, Path(argument)
    name = name or argument.partition("=")[0]
    return name, Path(argument[len(name) + 1 :])


def _member(archive: dict[str, Array], name: str, path: Path) -> Array:
    if name not in archive and len(archive) != 1:
        raise InputError(f"{path} has no array '{name}'; it has {list(archive)}")
    return archive.get(name, next(iter(archive.values())))


def _read(path: Path) -> Array | dict[str, Array]:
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
    from onnxkiln.frontend.types import read_tensor  # importing onnx is slow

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


def lengths(dims: Sequence[str]) -> dict[str, int]:
    """From the arguments of `--dim`."""
    found = {}
    for dim in dims:
        label, _, number = dim.rpartition("=")
        if not (label and number.isdecimal()):
            raise InputError(f"--dim is {dim!r}; expected NAME=N, where N is a length")
        found[label] = int(number)
    return found


def made_up(model: Path, given: Mapping[str, Array], dims: Sequence[str], seed: int) -> dict[str, Array]:
    return samples.made_up(with_lengths(Source.of(model).graph, lengths(dims)).inputs, given, seed)
