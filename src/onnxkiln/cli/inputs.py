"""What `--input`, `--dim` and `--random` ask for."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxkiln.base import samples
from onnxkiln.base.dtypes import Array
from onnxkiln.cli import array_files
from onnxkiln.errors import InputError
from onnxkiln.frontend.fixing import with_lengths
from onnxkiln.frontend.source import Source


def from_files(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Arrays that come without a name go, in order, to the inputs that nothing else feeds."""
    feeds: dict[str, Array] = {}
    nameless = []
    for argument in arguments:
        name, path = _split(argument, names)
        contents = array_files.read(path)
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


def lengths(dims: Sequence[str]) -> dict[str, int]:
    """From the arguments of `--dim`."""
    found = {}
    for dim in dims:
        label, _, number = dim.rpartition("=")
        if not (label and number.isdecimal()):
            raise InputError(f"--dim is {dim!r}; expected NAME=N, where N is a length")
        found[label] = int(number)
    return found


def made_up(source: Source, given: Mapping[str, Array], dims: Sequence[str], seed: int) -> dict[str, Array]:
    return samples.made_up(with_lengths(source.graph, lengths(dims)).inputs, given, seed)
