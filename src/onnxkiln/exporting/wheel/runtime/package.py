"""An installed wheel: it picks a CPU level, and loads that level's code and weights."""

import ctypes
import os
from collections.abc import Callable, Collection, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.dtypes import INT64, Array, Port
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.exporting.wheel.runtime.contents import BRIDGE, NATIVE_FOLDER, WEIGHTS_FILE, Contents
from onnxkiln.exporting.wheel.runtime.weights import assemble
from onnxkiln.runtime.jit.bridge import Bridge, Entry, outcome

LEVEL_VARIABLE = "ONNXKILN_CPU_LEVEL"
_MESSAGE_BYTES = 512


class _Loaded(NamedTuple):
    library: ctypes.CDLL
    weights: Array
    address: int
    """Of the weights, as a context has it."""


class Package:
    """Its sessions share the code, the weights and the threads. It has no lock that a fork could strand."""

    def __init__(self, contents: Contents, folder: Path) -> None:
        self.contents, self._folder = contents, folder.absolute() / NATIVE_FOLDER
        library = ctypes.PyDLL(self._path_of(BRIDGE))
        library.kiln_cpu_levels.restype = ctypes.c_char_p
        offered = library.kiln_cpu_levels().decode().split()
        self.usable = [level for level in contents.levels if level in offered]
        self.level = self._chosen_level()
        self.bridge = Bridge(library)
        self._loaded: dict[str, _Loaded] = {}

    def load(self, export: str) -> _Loaded:
        """Of two threads that race to load it, the first's is kept."""
        return self._loaded.get(export) or self._loaded.setdefault(export, self._open(export))

    def _open(self, export: str) -> _Loaded:
        library = ctypes.CDLL(self._path_of(f"{export}.{self.level}"))
        library.kiln_open.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
        library.kiln_open.restype = ctypes.c_void_p
        layout = self.contents.exports[export].weights[self.level]
        weights = assemble(layout, path := self._folder / WEIGHTS_FILE)
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        if (address := library.kiln_open(weights.ctypes.data, weights.size, message)) is None:
            raise ModelError(f"{path}: {message.value.decode()}; install the wheel again")
        return _Loaded(library, weights, address)

    def _path_of(self, library: str) -> str:
        return str(self._folder / f"{library}{self.contents.library_suffix}")

    def _chosen_level(self) -> str:
        if not self.usable:
            raise ImportError(
                f"this CPU lacks the instructions of {self.contents.levels[-1]}, the least that the wheel has"
                " code for; build it with --target PLATFORM:generic"
            )
        level = os.environ.get(LEVEL_VARIABLE) or self.usable[0]
        if level not in self.usable:
            raise ImportError(
                f"{LEVEL_VARIABLE} is {level!r}; of the wheel's levels this CPU runs {', '.join(self.usable)}"
            )
        return level


class Function:
    """An export as a function of checked arrays, with strings and dictionaries where the model has them."""

    def __init__(self, package: Package, name: str, threads: int, memory_limit: int) -> None:
        export, loaded = package.contents.exports[name], package.load(name)
        self._export, self._bridge = export, package.bridge
        sides = (export.inputs, export.outputs)
        inputs, outputs = ([Port(x.name, x.dtype, (None,) * x.rank) for x in side] for side in sides)
        rest = (loaded.library.kiln_model_release, loaded.address, inputs, outputs, loaded)
        self._usual, self._general = (
            self._bridge.bind(Entry(run, *rest), threads, memory_limit)
            for run in (loaded.library.kiln_usual, loaded.library.kiln_general)
        )
        self._strings = np.array(export.strings, object)
        self._indices = {text: index for index, text in enumerate(export.strings)}
        self._texts = [i for i, x in enumerate(export.inputs) if x.is_text]
        self._labelled = [i for i, y in enumerate(export.outputs) if y.is_text or y.labels is not None]
        self._blanks = {i: dict.fromkeys(sorted(y.labels)) for i, y in enumerate(export.outputs) if y.labels}

    @property
    def shortcut(self) -> Callable[[Any], Any] | None:
        """The bridge's own function, if the model takes and gives only numbers."""
        return None if self._texts or self._labelled else self._usual

    def __call__(self, inputs: Sequence[Array], wanted: Collection[int] | None = None) -> list[Any]:
        """An output whose position is not among those `wanted` may be anything."""
        arrays = list(inputs)
        for i in self._texts:
            found = map(self._indices.get, arrays[i].ravel().tolist(), repeat(-1))
            arrays[i] = np.fromiter(found, INT64, arrays[i].size).reshape(arrays[i].shape)
        results: list[Any] | None = outcome(self._usual(arrays)) or outcome(self._general(arrays))
        if results is None:
            raise OperandError("the wheel has no code for these inputs")
        for i in self._labelled:
            if wanted is None or i in wanted:
                results[i] = self._with_labels(i, results[i])
        return results

    def _with_labels(self, position: int, y: Array) -> object:
        if (labels := self._export.outputs[position].labels) is None:
            return self._strings[y.ravel()].reshape(y.shape)
        return self._bridge.dictionaries(labels, y, self._blanks[position])
