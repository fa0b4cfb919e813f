"""A compiled model, loaded and callable."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.base import runs, stopping
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.errors import OperandError, ToolchainError
from onnxkiln.frontend.source import Audience
from onnxkiln.runtime.jit import cache as disk

_GUARD_FAILED = -1


@dataclass(frozen=True)
class Socket:
    """An input or output, as the bridge checks or allocates it."""

    name: str
    dtype: DType
    rank: int


def _packaged(*names: str) -> str:
    return "".join(resources.files("onnxkiln").joinpath(name).read_text() for name in names)


def compiled(first: str, *others: str, audience: Audience) -> Path | bytes:
    """The library for a module's units, with the entry points that the bridge calls."""
    types = _packaged("compiler/c/runtime/kiln_types.h")
    return disk.compiled(
        types + first + _packaged("runtime/jit/entry.c"),
        *(types + unit for unit in others),
        audience=audience,
    )


@cache
def _bridge() -> ctypes.PyDLL:
    head = f"#define _POSIX_C_SOURCE 200809L\n#define KILN_OBJECT_SIZE {object.__basicsize__}\n"
    source = head + _packaged(
        "compiler/c/runtime/kiln_types.h", "compiler/c/runtime/kiln_pool.h", "runtime/jit/bridge.c"
    )
    bridge = loaded(ctypes.PyDLL, disk.compiled(source, audience="anyone"))
    bridge.kiln_dictionaries.argtypes = [ctypes.py_object] * 3
    bridge.kiln_bind.restype = bridge.kiln_dictionaries.restype = ctypes.py_object
    api = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    if not bridge.kiln_start(*map(ctypes.py_object, (api, stopping.check, runs.number)), _entropy()):
        raise ToolchainError(f"the native engine does not know the C interface of NumPy {np.__version__}")
    os.register_at_fork(after_in_child=lambda: bridge.kiln_forked(_entropy()))
    return bridge  # type: ignore[no-any-return]


def _entropy() -> ctypes.c_uint64:
    return ctypes.c_uint64(int.from_bytes(os.urandom(8)))


def loaded(kind: type[ctypes.CDLL], library: Path | bytes) -> Any:
    if isinstance(library, bytes):
        with disk.transient() as scratch:
            # The loader takes a name that it has seen for the library that had it.
            (path := scratch / f"{disk.key(library)}.so").write_bytes(library)
            return loaded(kind, path)
    try:
        return kind(str(library))
    except OSError as error:
        raise ToolchainError(f"cannot load a compiled library: {error}") from error


def aligned_bytes(count: int) -> Array:
    memory = np.zeros(count + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:count]


@dataclass(frozen=True)
class Library:
    file: Path | bytes
    """Its place in the cache, or its contents."""
    weights: Array
    inputs: Sequence[Socket]
    outputs: Sequence[Socket]

    @cached_property
    def code(self) -> ctypes.CDLL:
        code: ctypes.CDLL = loaded(ctypes.CDLL, self.file)
        weakref.finalize(self, _unload, code._handle).atexit = False
        return code

    def bind(self, threads: int, memory_limit: int) -> Callable[[Any], Any]:
        """The bridge's function for this model. See `bridge.c` for what it takes and returns."""
        code, bridge = self.code, _bridge()
        entries = [ctypes.cast(f, ctypes.c_void_p).value for f in (code.kiln_model, code.kiln_model_release)]
        ports = [
            n for port in (*self.inputs, *self.outputs) for n in (id(port.name), id(port.dtype), port.rank)
        ]
        counts = [threads, memory_limit, len(self.inputs), len(self.outputs)]
        table = np.array([*entries, self.weights.ctypes.data, *counts, 0, *ports], np.uint64)
        function = bridge.kiln_bind(ctypes.py_object((table, self)))
        # At exit a daemon thread may still be running the model.
        weakref.finalize(function, _close, table, self).atexit = False
        return function  # type: ignore[no-any-return]


def _close(table: Array, library: Library) -> None:
    """This calls the library, so it must still be loaded."""
    _bridge().kiln_close(ctypes.c_void_p(table.ctypes.data))


def _unload(handle: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))  # which ctypes never does


def dictionaries(keys: tuple[int | str, ...], scores: Array) -> object:
    """What `prims.control.Dictionaries` computes, with no Python loop. `scores` is [rows, len(keys)]."""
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
