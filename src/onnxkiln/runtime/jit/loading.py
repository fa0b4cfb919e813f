"""Load a shared library from its contents, wherever this machine lets code be run from."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from onnxkiln.errors import ToolchainError
from onnxkiln.runtime.jit import cache, systems
from onnxkiln.runtime.jit.transient import lasting_folder, transient_folder

_Handle = TypeVar("_Handle", bound=ctypes.CDLL)
_SERIALS = itertools.count()


def load_library(kind: type[_Handle], contents: bytes) -> _Handle:
    """Folders may be read-only or mounted `noexec`, so a file in memory comes first."""
    places: list[Callable[[bytes], AbstractContextManager[str]]] = [_in_memory]
    kind_of_folder = transient_folder if systems.HERE.deletes_loaded_files else lasting_folder
    places += (partial(_in_folder, scratch) for scratch in cache.scratch_folders(kind_of_folder))
    failures = []
    for place in places:
        try:
            with place(contents) as path:
                return kind(path)
        except (OSError, ToolchainError) as error:
            failures.append(error)
    raise ToolchainError(f"cannot load a compiled library: {failures[-1]}") from failures[-1]


def load_for(owner: object, contents: bytes) -> ctypes.CDLL:
    """A library that stays loaded for as long as its owner lives."""
    code = load_library(ctypes.CDLL, contents)
    # At exit a daemon thread may still be running it.
    weakref.finalize(owner, systems.HERE.unload, code._handle, code._name).atexit = False
    return code


@contextmanager
def _in_memory(contents: bytes) -> Iterator[str]:
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no files in memory")
    with open(os.memfd_create("onnxkiln"), "wb") as file:
        file.write(contents)
        file.flush()
        # The loader takes a name that it has seen for the library that had it, and descriptors are reused.
        # So the path spells out a serial number, in steps that lead nowhere.
        detour = f"{next(_SERIALS):b}".replace("0", "/").replace("1", "./")
        yield f"/proc/self/fd/{detour}{file.fileno()}"


@contextmanager
def _in_folder(folder: Callable[[], AbstractContextManager[Path]], contents: bytes) -> Iterator[str]:
    with folder() as scratch:
        (path := scratch / f"onnxkiln-{next(_SERIALS)}{systems.HERE.suffix}").write_bytes(contents)
        yield str(path)
