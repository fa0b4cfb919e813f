"""A compiled model, loaded and callable."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import resources
from typing import Any

import numpy as np

from onnxkiln.base import dtypes, runs, stopping
from onnxkiln.base.dtypes import Array, DType, Port
from onnxkiln.errors import OnnxkilnError, OperandError, ToolchainError
from onnxkiln.frontend.source import Audience
from onnxkiln.runtime.jit import cache as disk
from onnxkiln.runtime.jit.loading import load_for, load_library
from onnxkiln.runtime.jit.weights import Place, WeightStore

_GUARD_FAILED = -1
_BRIDGES: list[ctypes.PyDLL] = []


def _packaged(*names: str) -> str:
    return "".join(resources.files("onnxkiln").joinpath(name).read_text() for name in names)


def compile_model(units: Sequence[str], audience: Audience) -> disk.Binary:
    """The library for a module's units, with the entry points that the bridge calls."""
    head = _packaged("compiler/c/runtime/kiln_types.h", "runtime/jit/weights.h")
    first, *others = (head + unit for unit in units)
    return disk.compile_library([first + _packaged("runtime/jit/entry.c"), *others], audience)


@cache
def _bridge_code() -> bytes:
    head = f"#define _POSIX_C_SOURCE 200809L\n#define KILN_OBJECT_SIZE {object.__basicsize__}\n"
    files = ("compiler/c/runtime/kiln_types.h", "compiler/c/runtime/kiln_pool.h", "runtime/jit/bridge.c")
    return disk.compile_library([head + _packaged(*files)], "anyone").contents


@contextmanager
def compiling_bridge() -> Iterator[None]:
    """Meanwhile, as the bridge does not depend on the model. Whoever needs it later will meet any failure."""

    def work() -> None:
        with suppress(OnnxkilnError):
            _bridge_code()

    (thread := threading.Thread(target=work, name="onnxkiln bridge")).start()
    try:
        yield
    finally:
        thread.join()


def _bridge() -> ctypes.PyDLL:
    """One serves the process, with one pool of threads. Of two that race to start, the first is kept."""
    if not _BRIDGES:
        _BRIDGES.append(_start_bridge())
    return _BRIDGES[0]


def _start_bridge() -> ctypes.PyDLL:
    bridge = load_library(ctypes.PyDLL, _bridge_code())
    bridge.kiln_dictionaries.argtypes = [ctypes.py_object] * 3
    bridge.kiln_bind.restype = bridge.kiln_dictionaries.restype = ctypes.py_object
    api = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    if not bridge.kiln_start(*map(ctypes.py_object, (api, stopping.check, runs.number)), _entropy()):
        raise ToolchainError(f"the native engine does not know the C interface of NumPy {np.__version__}")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: bridge.kiln_forked(_entropy()))
    return bridge


def _entropy() -> ctypes.c_uint64:
    return ctypes.c_uint64(int.from_bytes(os.urandom(8)))


@dataclass(frozen=True, eq=False)
class Library:
    binary: disk.Binary = field(repr=False)
    weights: tuple[Place, ...]
    """For each of the numbers that the code gives to `KILN_WEIGHT`."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    integer_nodes: tuple[str, ...] = ()
    has_narrow_weights: bool = False

    def load(self) -> ctypes.CDLL:
        """With the bridge. The code stays loaded for as long as this object lives."""
        _bridge()
        return self._code

    @cached_property
    def _code(self) -> ctypes.CDLL:
        return load_for(self, self.binary.contents)

    def bind(self, store: WeightStore, threads: int, memory_limit: int) -> Callable[[Any], Any]:
        """The bridge's function for this model. See `bridge.c` for what it takes and returns."""
        code, weights = self.load(), store.addresses(self.weights)
        entries = [ctypes.cast(f, ctypes.c_void_p).value for f in (code.kiln_model, code.kiln_model_release)]
        both = (*self.inputs, *self.outputs)
        ports = [n for x in both for n in (id(x.name), id(_shared(x.type)), len(x.shape or ()))]
        counts = [threads, memory_limit, len(self.inputs), len(self.outputs)]
        table = np.array([*entries, weights.ctypes.data, *counts, 0, *ports], np.uint64)
        function = _bridge().kiln_bind(ctypes.py_object((table, self, weights, store)))
        # At exit a daemon thread may still be running the model.
        weakref.finalize(function, _close, table, self).atexit = False
        return function  # type: ignore[no-any-return]


def _shared(dtype: Any) -> DType:
    """NumPy's own object for the type. Unpickling gives a copy, which outputs would then carry."""
    return dtypes.BY_NAME[dtypes.NAMES[dtype]]


def _close(table: Array, library: Library) -> None:
    """This calls the library, so it must still be loaded."""
    _bridge().kiln_close(ctypes.c_void_p(table.ctypes.data))


def dictionaries(keys: tuple[int | str, ...], scores: Array) -> object:
    """What `ir.control.Dictionaries` computes, with no Python loop. `scores` is [rows, len(keys)]."""
    matrix = np.require(scores, None if scores.dtype == np.float32 else np.float64, ["C", "A"])
    return _bridge().kiln_dictionaries(keys, dict.fromkeys(keys), matrix)


def outcome(returned: list[Array] | tuple[int, bytes]) -> list[Array] | None:
    """The outputs of a call on checked feeds, or None if they break one of the library's assumptions."""
    if isinstance(returned, list):
        return returned
    status, message = returned
    if status == _GUARD_FAILED:
        return None
    raise OperandError(message.decode(errors="replace"))
