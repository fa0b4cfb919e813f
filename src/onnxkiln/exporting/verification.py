"""Build an export for this machine, call it through its C interface, and compare it with the NumPy engine."""

import ctypes
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from onnxkiln import dtypes, feeds, samples
from onnxkiln.differences import difference
from onnxkiln.dtypes import INT64, STRING, Array
from onnxkiln.engines.eager import Interpreter
from onnxkiln.engines.tracing import MOST_AXES
from onnxkiln.errors import InputError, OperandError, VerificationError
from onnxkiln.exporting import folders
from onnxkiln.exporting.programs import Argument, Programs
from onnxkiln.frontend.graph import Graph
from onnxkiln.jit import toolchain
from onnxkiln.jit.library import aligned_bytes, loaded

_TOLERANCE = 1e-3
_LENGTHS = [(3, 32), (3, 3), (1, 224), (1, 1)]
"""For made-up inputs, the first that the model accepts: the length of a first axis, and of any other."""


@dataclass(frozen=True)
class Check:
    given: Mapping[str, Any]
    tolerance: float

    @classmethod
    def of(cls, verify: bool | Mapping[str, Any], tolerance: float | None) -> Self | None:
        if verify is False and tolerance is not None:
            raise InputError("the tolerance has no effect without verify")
        tolerance = _TOLERANCE if tolerance is None else tolerance
        if not isinstance(verify, bool | Mapping):
            raise InputError(f"verify is a {type(verify).__name__}; expected True, False or some feeds")
        if not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
            raise InputError(f"the tolerance is {tolerance!r}; expected a number of at least 0")
        return None if verify is False else cls({} if verify is True else verify, tolerance)

    def run(self, graph: Graph, programs: Programs, name: str, files: Mapping[str, bytes]) -> None:
        engine = Interpreter(graph)
        inputs, expected = self._example(graph, engine, programs.strings)
        again = engine(inputs)
        results = _Built(name, files, programs)(inputs)
        compared = 0
        for y, found, wanted, other in zip(programs.outputs, results, expected, again):
            wanted, other = _as_array(wanted, y), _as_array(other, y)
            if difference(other, wanted).error:
                warnings.warn(f"the output '{y.name}' is random, so it was not verified", stacklevel=3)
                continue
            compared += 1
            if (gap := difference(found, wanted)).error > self.tolerance:
                raise VerificationError(
                    f"the export's output '{y.name}' differs from the NumPy engine's: {gap}"
                )
        if not compared:
            raise VerificationError("every output is random; give inputs for which the model draws no noise")

    def _example(self, graph: Graph, engine: Interpreter, table: list[str]) -> tuple[list[Any], list[Any]]:
        texts = {port.name for port in graph.inputs if port.type == STRING}
        given = {name: _spelt_out(x, table) if name in texts else x for name, x in self.given.items()}
        given = feeds.checked(given, (), graph.inputs)
        failures = []
        for lengths in _LENGTHS:
            made = samples.made_up(graph.inputs, given, lengths=lengths, words=[*table, _outside(table)])
            inputs = [(given | made)[port.name] for port in graph.inputs]
            try:
                return inputs, engine(inputs)
            except OperandError as error:
                if not made:
                    raise
                failures.append(error)
        raise InputError(f"cannot make up inputs that the model accepts, so give some. {failures[0]}")


def _outside(table: list[str]) -> str:
    return max(table, key=len, default="") + "?"


def _spelt_out(value: Any, table: list[str]) -> Any:
    """A string input may be given as the export takes it."""
    if not (isinstance(value, np.ndarray) and dtypes.is_integer(value.dtype)):
        return value
    if ((value < -1) | (value >= len(table))).any():
        raise InputError(f"the index of a string must be from -1 to {len(table) - 1}")
    return np.array([*table, _outside(table)], object)[value]


def _as_array(result: Any, y: Argument) -> Array:
    if y.labels is None:
        return np.asarray(result)
    rows: Any = dtypes.unbox(result)
    return np.array([[row[key] for key in y.labels] for row in rows], y.dtype).reshape(-1, len(y.labels))


class _Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * MOST_AXES))


class _Context(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_uint64 * 3),
        ("message", ctypes.c_char * 512),
        ("after", ctypes.c_uint64 * 8),
    )


class _Built:
    def __init__(self, name: str, files: Mapping[str, bytes], programs: Programs) -> None:
        self._name, self._programs, self._context = name, programs, _Context()
        with folders.unpacked(name, files) as (folder, source):
            toolchain.build([source], folder / "export.so")
            self._library = loaded(ctypes.CDLL, folder / "export.so")
        stored = np.frombuffer(files.get(f"{name}.weights", b""), np.uint8)
        self._weights = aligned_bytes(stored.size)
        self._weights[:] = stored

    def __call__(self, arrays: list[Array]) -> list[Array]:
        arrays = [self._indices(x) if x.dtype == STRING else x for x in arrays]
        ports = self._programs.outputs
        inputs = (_Tensor * len(arrays))(*(_Tensor(x.ctypes.data, x.shape) for x in arrays))
        outputs = (_Tensor * len(ports))()
        self._call("init", ctypes.c_void_p(self._weights.ctypes.data), ctypes.c_size_t(self._weights.size))
        try:
            self._call("plan", inputs, outputs, None)
            buffers = [
                np.empty(np.maximum(y.shape[: len(p.shape)], 0).astype(int), p.dtype)
                for y, p in zip(outputs, ports)
            ]
            for y, buffer in zip(outputs, buffers):
                y.data = buffer.ctypes.data
            self._call("run", inputs, outputs)
            return [self._copied(y, port) for y, port in zip(outputs, ports)]
        finally:
            self._function("release", None)(ctypes.byref(self._context))

    def _function(self, name: str, returns: Any) -> Any:
        function = self._library[f"{self._name}_{name}"]
        function.restype = returns
        return function

    def _call(self, name: str, *arguments: object) -> None:
        if self._function(name, ctypes.c_int)(ctypes.byref(self._context), *arguments):
            raise VerificationError(f"the export failed: {self._context.message.decode(errors='replace')}")

    def _indices(self, strings: Array) -> Array:
        index = self._function("string_index", ctypes.c_int64)
        return np.array([index(text.encode()) for text in strings.flat], INT64).reshape(strings.shape)

    def _copied(self, y: _Tensor, port: Argument) -> Array:
        array = np.empty(y.shape[: len(port.shape)], port.dtype)
        ctypes.memmove(array.ctypes.data, y.data, array.nbytes)
        if not port.is_text:
            return array
        text = self._function("string_at", ctypes.c_char_p)
        return np.array([text(ctypes.c_int64(i)).decode() for i in array.flat], object).reshape(array.shape)
