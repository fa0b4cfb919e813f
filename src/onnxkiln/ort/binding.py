"""onnxruntime's `OrtValue` and `IOBinding`, for arrays in the CPU's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.errors import InputError


class OrtValue:
    """An array that is not copied, or a result that is no tensor."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _check_device(device_type)
        if not isinstance(array, np.ndarray):
            raise InputError(f"expected a NumPy array, found a {type(array).__name__}")
        return cls(array)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(_lengths(shape), _dtype(element_type)), device_type)

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise InputError(f"the value is a {type(self._value).__name__}, and not a tensor")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return dtypes.describe(self.numpy().dtype)

    def data_ptr(self) -> int:
        if not self.numpy().flags.c_contiguous:
            raise InputError("the array is not contiguous, so one address does not describe it")
        return int(self.numpy().ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def update_inplace(self, array: Array) -> None:
        _check_fits(source := np.asarray(array), self.numpy(), "the new array")
        self.numpy()[...] = source


class IOBinding:
    """Inputs are read when the run starts, and outputs written when it has succeeded, so they may overlap."""

    def __init__(self, session: Any = None) -> None:
        """onnxruntime's needs a session. This holds only names and arrays, so it serves any."""
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue._value

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no buffer, each run allocates the output."""
        _check_device(device_type)
        self._targets[name] = (
            None if buffer_ptr is None else OrtValue(_array_at(buffer_ptr, element_type, shape))
        )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order of binding."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [y.numpy().copy() if y.is_tensor() else y._value for y in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """On the CPU nothing is ever pending."""

    synchronize_outputs = synchronize_inputs

    def _run(self, session: Any, run_options: Any) -> None:
        if not self._targets:
            raise InputError("the binding has no output; call bind_output first")
        results = session.run(list(self._targets), self._inputs, run_options)
        bound = [(name, y, target) for (name, target), y in zip(self._targets.items(), results) if target]
        for name, y, target in bound:
            _check_fits(np.asarray(y), target.numpy(), f"the output '{name}'")
        for _, y, target in bound:
            target.numpy()[...] = y
        self._results = [target or OrtValue(y) for target, y in zip(self._targets.values(), results)]


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise InputError(f"the device is {device_type!r}; onnxkiln has only 'cpu'")


def _check_fits(array: Array, buffer: Array, what: str) -> None:
    if (array.dtype, array.shape) != (buffer.dtype, buffer.shape):
        found, expected = (f"{x.dtype} {list(x.shape)}" for x in (array, buffer))
        raise InputError(f"{what} is {found}, but the buffer for it is {expected}")
    if not buffer.flags.writeable:
        raise InputError(f"the buffer for {what} is read-only")


def _dtype(element_type: Any) -> DType:
    """From NumPy's type or ONNX's number."""
    try:
        dtype = (
            dtypes.BY_CODE[element_type] if isinstance(element_type, int) else np.dtype(element_type or "")
        )
    except (KeyError, TypeError):
        dtype = dtypes.STRING
    if dtype not in dtypes.NAMES or not dtypes.is_numeric(dtype):
        raise InputError(f"the element type is {element_type!r}; expected one of ONNX's types of numbers")
    return dtype


def _lengths(shape: Sequence[int] | None) -> tuple[int, ...]:
    if shape is None or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise InputError(f"the shape is {shape!r}; expected lengths")
    return tuple(map(int, shape))


def _array_at(address: int, element_type: Any, shape: Sequence[int] | None) -> Array:
    """The caller answers for the memory, as with onnxruntime."""
    dtype, lengths = _dtype(element_type), _lengths(shape)
    if (nbytes := math.prod(lengths) * dtype.itemsize) == 0:
        return np.empty(lengths, dtype)
    if not isinstance(address, int) or address <= 0:
        raise InputError(f"the buffer's address is {address!r}")
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address)).view(dtype).reshape(lengths)
