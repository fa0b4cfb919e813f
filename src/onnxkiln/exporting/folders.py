"""An export's files on disk: all of them together, or none."""

import errno
import itertools
import mmap
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from onnxkiln.base.writing import copy_permissions
from onnxkiln.errors import InputError
from onnxkiln.runtime.jit.transient import transient_folder

_CMAKE = "CMakeLists.txt"
_SOURCE = re.compile(rb'\A((/\*|//) (The|Runs the) model "|"""An ONNX model, written out by onnxkiln)')
_MARKS = {
    **dict.fromkeys([".c", ".h", ".hpp", ".py", ".js", ".ts"], _SOURCE),
    **dict.fromkeys([".a", ".so", ".dylib", ".dll"], re.compile(rb"_init has not succeeded on this context")),
    ".lib": re.compile(rb"__imp_\w+_plan\0"),
    ".npz": re.compile(rb"\nweights = eager\.load_weights\(__file__\)"),
    ".wasm": re.compile(rb"onnxkiln_mark"),
    ".weights": re.compile(rb"\AKILNWGTS"),
}
"""What each kind of file holds if an export wrote it. For a `.npz` it is in the module beside it."""


def write(folder: Path, files: Mapping[str, bytes], *, cmake: bool) -> list[Path]:
    """A `CMakeLists.txt` of the user's own is left as it is."""
    ours = resources.files("onnxkiln.exporting").joinpath("templates", _CMAKE).read_bytes()
    try:
        wanted = {**files, _CMAKE: ours} if cmake and not os.path.lexists(folder / _CMAKE) else files
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".onnxkiln-", dir=folder) as scratch:
            for name, contents in wanted.items():
                if (folder / name).is_dir():
                    raise IsADirectoryError(errno.EISDIR, f"{name} is a folder")
                Path(scratch, name).write_bytes(contents)
                copy_permissions(folder / name, Path(scratch, name))
            for path in [folder / name for name in wanted if _is_the_user_s(folder / name)]:
                _set_aside(path)
            for name in wanted:
                os.replace(Path(scratch, name), folder / name)
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from error
    return [folder / name for name in files]


def _is_the_user_s(path: Path) -> bool:
    """Names come from the model's, so `net.py` and `net.weights` may well be what `net.onnx` came from."""
    if path.suffix not in _MARKS or not path.is_file() or not path.stat().st_size:
        return False
    witness = path.with_suffix(".py") if path.suffix == ".npz" else path
    if not witness.is_file() or not witness.stat().st_size:
        return True
    with witness.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return not _MARKS[path.suffix].search(contents)


def _set_aside(path: Path) -> None:
    places = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
    path.rename(backup := next(place for place in places if not os.path.lexists(place)))
    warnings.warn(f"{path} was not written by onnxkiln, and is now {backup.name}", stacklevel=4)


@contextmanager
def unpacked(name: str, files: Mapping[str, bytes]) -> Iterator[tuple[Path, Path]]:
    """A temporary folder with an export's code in it, and the C file to compile there."""
    implementation = f'#define {name}_IMPLEMENTATION\n#include "{name}.h"\n'.encode()
    with transient_folder() as scratch:
        Path(scratch, f"{name}.h").write_bytes(files[f"{name}.h"])
        (source := Path(scratch, f"{name}.c")).write_bytes(files.get(f"{name}.c", implementation))
        yield scratch, source
