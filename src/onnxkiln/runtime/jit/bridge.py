"""Python's side of `bridge.c`. Wheels have a copy, so it imports no more than they can."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base import dtypes, runs, stopping
from onnxkiln.base.dtypes import Array, DType, Port
from onnxkiln.errors import OperandError, ToolchainError

SOURCES = ("compiler/c/runtime/kiln_types.h", "compiler/c/runtime/kiln_pool.h", "runtime/jit/bridge.c")
_GUARD_FAILED = -1


def preamble(object_bytes: int) -> str:
    """What goes before the `SOURCES`, for a Python with this `sizeof(PyObject)`."""
    return f"#define _POSIX_C_SOURCE 200809L\n#define KILN_OBJECT_SIZE {object_bytes}\n"


class Entry(NamedTuple):
    """A program in a loaded library."""

    run: Any
    release: Any
    weights: int
    """The address that its context needs."""
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    owner: object
    """Whatever keeps the library loaded, and the weights in memory."""


class Bridge:
    def __init__(self, library: ctypes.PyDLL) -> None:
        self._library = library
        library.kiln_dictionaries.argtypes = [ctypes.py_object] * 3
        library.kiln_bind.restype = library.kiln_dictionaries.restype = ctypes.py_object
        api = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
        if not library.kiln_start(*map(ctypes.py_object, (api, stopping.check, runs.number)), _entropy()):
            raise ToolchainError(f"the native engine does not know the C interface of NumPy {np.__version__}")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: library.kiln_forked(_entropy()))

    def bind(self, entry: Entry, threads: int, memory_limit: int) -> Callable[[Any], Any]:
        """The function that runs the program. See `bridge.c` for what it takes and returns."""
        functions = [ctypes.cast(function, ctypes.c_void_p).value for function in (entry.run, entry.release)]
        both = (*entry.inputs, *entry.outputs)
        ports = [n for x in both for n in (id(x.name), id(_shared(x.type)), len(x.shape or ()))]
        counts = [threads, memory_limit, len(entry.inputs), len(entry.outputs)]
        table = np.array([*functions, entry.weights, *counts, 0, *ports], np.uint64)
        function = self._library.kiln_bind(ctypes.py_object((table, entry)))
        # At exit a daemon thread may still be running the model.
        weakref.finalize(function, self._close, table, entry).atexit = False
        return function  # type: ignore[no-any-return]

    def _close(self, table: Array, entry: Entry) -> None:
        """This calls the entry's library, so it must still be loaded."""
        self._library.kiln_close(ctypes.c_void_p(table.ctypes.data))

    def dictionaries(self, keys: tuple[int | str, ...], scores: Array, blank: dict[Any, None]) -> object:
        """A copy of `blank` for each row of the scores, whose columns have these keys."""
        matrix = np.require(scores, None if scores.dtype == np.float32 else np.float64, ["C", "A"])
        return self._library.kiln_dictionaries(keys, blank, matrix)


def _entropy() -> ctypes.c_uint64:
    return ctypes.c_uint64(int.from_bytes(os.urandom(8)))


def _shared(dtype: Any) -> DType:
    """NumPy's own object for the type. Unpickling gives a copy, which outputs would then carry."""
    return dtypes.BY_NAME[dtypes.NAMES[dtype]]


def outcome(returned: list[Array] | tuple[int, bytes]) -> list[Array] | None:
    """The outputs of a call on checked feeds, or None if they break one of the program's assumptions."""
    if isinstance(returned, list):
        return returned
    status, message = returned
    if status == _GUARD_FAILED:
        return None
    raise OperandError(message.decode(errors="replace"))
