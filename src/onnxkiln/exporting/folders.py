"""An export's files on disk: all of them together, or none."""

import errno
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from onnxkiln.errors import InputError

_CMAKE = "CMakeLists.txt"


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
            for name in wanted:
                os.replace(Path(scratch, name), folder / name)
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from error
    return [folder / name for name in files]


@contextmanager
def unpacked(name: str, files: Mapping[str, bytes]) -> Iterator[tuple[Path, Path]]:
    """A temporary folder with an export's code in it, and the C file to compile there."""
    implementation = f'#define {name}_IMPLEMENTATION\n#include "{name}.h"\n'.encode()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, f"{name}.h").write_bytes(files[f"{name}.h"])
        (source := Path(scratch, f"{name}.c")).write_bytes(files.get(f"{name}.c", implementation))
        yield Path(scratch), source
