"""A compiled model, loaded and callable."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import resources
from typing import Any

from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import OnnxkilnError
from onnxkiln.frontend.source import Audience
from onnxkiln.runtime.jit import cache as disk
from onnxkiln.runtime.jit.bridge import SOURCES, Bridge, Entry, preamble
from onnxkiln.runtime.jit.loading import load_for, load_library
from onnxkiln.runtime.jit.weights import Place, WeightStore

_BRIDGES: list[Bridge] = []


def _packaged(*names: str) -> str:
    return "".join(resources.files("onnxkiln").joinpath(name).read_text() for name in names)


def compile_model(units: Sequence[str], audience: Audience) -> disk.Binary:
    """The library for a module's units, with the entry points that the bridge calls."""
    head = _packaged("compiler/c/runtime/kiln_types.h", "runtime/jit/weights.h")
    first, *others = (head + unit for unit in units)
    return disk.compile_library([first + _packaged("runtime/jit/entry.c"), *others], audience)


@cache
def _bridge_code() -> bytes:
    source = preamble(object.__basicsize__) + _packaged(*SOURCES)
    return disk.compile_library([source], "anyone").contents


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


def _bridge() -> Bridge:
    """One serves the process, with one pool of threads. Of two that race to start, the first is kept."""
    if not _BRIDGES:
        _BRIDGES.append(_start_bridge())
    return _BRIDGES[0]


def _start_bridge() -> Bridge:
    return Bridge(load_library(ctypes.PyDLL, _bridge_code()))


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
        code, weights = self.load(), store.addresses(self.weights)
        functions, owner = (code.kiln_model, code.kiln_model_release), (self, weights, store)
        entry = Entry(*functions, weights.ctypes.data, self.inputs, self.outputs, owner)
        return _bridge().bind(entry, threads, memory_limit)


def dictionaries(keys: tuple[int | str, ...], scores: Array) -> object:
    """What `ir.control.Dictionaries` computes, with no Python loop. `scores` is [rows, len(keys)]."""
    return _bridge().dictionaries(keys, scores, dict.fromkeys(keys))
