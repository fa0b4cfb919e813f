"""Python's side of `runtime/jit/bridge.c`, for code that stays loaded."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxkiln.base import runs, stopping
from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import OperandError

_GUARD_FAILED = -1


class Bridge:
    def __init__(self, library: ctypes.PyDLL) -> None:
        self._library = library
        library.kiln_dictionaries.argtypes = [ctypes.py_object] * 3
        library.kiln_bind.restype = library.kiln_dictionaries.restype = ctypes.py_object
        api = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
        if not library.kiln_start(*map(ctypes.py_object, (api, stopping.check, runs.number)), _entropy()):
            raise ImportError(f"the wheel does not know the C interface of NumPy {np.__version__}")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: library.kiln_forked(_entropy()))

    def bind(
        self,
        run: Any,
        release: Any,
        weights: int,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        threads: int,
        memory_limit: int,
    ) -> Callable[[Any], Any]:
        """The bridge's function for one program."""
        entries = [ctypes.cast(function, ctypes.c_void_p).value for function in (run, release)]
        both = (*inputs, *outputs)
        ports = [n for x in both for n in (id(x.name), id(x.type), len(x.shape or ()))]
        counts = [threads, memory_limit, len(inputs), len(outputs)]
        table = np.array([*entries, weights, *counts, 0, *ports], np.uint64)
        function = self._library.kiln_bind(ctypes.py_object((table, both)))
        # At exit a daemon thread may still be running the model.
        weakref.finalize(function, self._close, table).atexit = False
        return function  # type: ignore[no-any-return]

    def _close(self, table: Array) -> None:
        self._library.kiln_close(ctypes.c_void_p(table.ctypes.data))

    def dictionaries(self, keys: tuple[int | str, ...], scores: Array, blank: dict[Any, None]) -> object:
        """A copy of `blank` for each row of the scores, whose columns have these keys."""
        matrix = np.require(scores, None if scores.dtype == np.float32 else np.float64, ["C", "A"])
        return self._library.kiln_dictionaries(keys, blank, matrix)


def _entropy() -> ctypes.c_uint64:
    return ctypes.c_uint64(int.from_bytes(os.urandom(8)))


def outcome(returned: list[Array] | tuple[int, bytes]) -> list[Array] | None:
    """The outputs of a call on checked feeds, or None if they break one of the program's assumptions."""
    if isinstance(returned, list):
        return returned
    status, message = returned
    if status == _GUARD_FAILED:
        return None
    raise OperandError(message.decode(errors="replace"))
