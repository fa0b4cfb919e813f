"""Build an export for this machine, and call it through its C interface, as a user's program would."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxkiln.base.dtypes import INT64, STRING, Array
from onnxkiln.compiler.tracing import MOST_AXES
from onnxkiln.errors import VerificationError
from onnxkiln.exporting import folders
from onnxkiln.exporting.programs import ExportedPort, Programs
from onnxkiln.runtime.jit import systems, toolchain
from onnxkiln.runtime.jit.loading import load_for
from onnxkiln.runtime.jit.weights import aligned_bytes


class _Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * MOST_AXES))


class _Context(ctypes.Structure):
    """Room for a `kiln_context`, of which only the message is read here."""

    _fields_ = (
        ("before", ctypes.c_uint64 * 3),
        ("message", ctypes.c_char * 504),
        ("after", ctypes.c_uint64 * 9),
    )


class Built:
    def __init__(self, name: str, files: Mapping[str, bytes], programs: Programs) -> None:
        self._name, self._programs, self._context = name, programs, _Context()
        with folders.unpacked(name, files) as (folder, source):
            toolchain.build([source], library := folder / f"export{systems.HERE.suffix}")
            self._library = load_for(self, library.read_bytes())
        stored = np.frombuffer(files.get(f"{name}.weights", b""), np.uint8)
        self._weights = aligned_bytes(stored.size)
        self._weights[:] = stored

    def __call__(self, calls: list[list[Array]]) -> list[list[Array]]:
        """Each call's outputs. The calls share one new context, and so its state."""
        self._call("init", ctypes.c_void_p(self._weights.ctypes.data), ctypes.c_size_t(self._weights.size))
        try:
            return list(map(self._run, calls))
        finally:
            self._function("release", None)(ctypes.byref(self._context))

    def _run(self, arrays: list[Array]) -> list[Array]:
        arrays = [self._indices(x) if x.dtype == STRING else x for x in arrays]
        ports = self._programs.outputs
        inputs = (_Tensor * len(arrays))(*(_Tensor(x.ctypes.data, x.shape) for x in arrays))
        outputs = (_Tensor * len(ports))()
        self._call("plan", inputs, outputs, None)
        buffers = [
            np.empty(np.maximum(y.shape[: len(p.shape)], 0).astype(int), p.type)
            for y, p in zip(outputs, ports)
        ]
        for y, buffer in zip(outputs, buffers):
            y.data = buffer.ctypes.data
            ctypes.memset(y.data, 0x7F, buffer.nbytes)  # freed memory may still hold the right results
        self._call("run", inputs, outputs)
        return [self._copied(y, port) for y, port in zip(outputs, ports)]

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

    def _copied(self, y: _Tensor, port: ExportedPort) -> Array:
        array = np.empty(y.shape[: len(port.shape)], port.type)
        ctypes.memmove(array.ctypes.data, y.data, array.nbytes)
        if not port.is_text:
            return array
        text = self._function("string_at", ctypes.c_char_p)
        return np.array([text(ctypes.c_int64(i)).decode() for i in array.flat], object).reshape(array.shape)
