"""The user's values on their way in: checked against the model's inputs, and made plain arrays."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import STRING, Array, DType, MapType, OptionalType, Port, SequenceType, Type
from onnxkiln.errors import InputError


def checked(feeds: Mapping[str, Any], inputs: Sequence[Port], overridable: Sequence[Port]) -> dict[str, Any]:
    """The feeds in the model's order. Each is an array, a list of them, or None."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"the feeds must map input names to values, but they are a {type(feeds).__name__}")
    ports = {port.name: port for port in (*inputs, *overridable)}
    expected = [port.name for port in inputs]
    for name in feeds:
        if name not in ports:
            raise InputError(f"the model has no input {name!r}; its inputs are {expected}")
    for port in inputs:
        if port.name not in feeds and not isinstance(port.type, OptionalType):
            raise InputError(f"the input '{port.name}' is missing; the model's inputs are {expected}")
    return {
        name: _converted(feeds.get(name), port.type, port)
        for name, port in ports.items()
        if name in feeds or port in inputs
    }


def _converted(value: Any, kind: Type | None, port: Port) -> Any:
    match kind:
        case OptionalType(element):
            return None if value is None else _converted(value, element, port)
        case MapType() | SequenceType() if dtypes.is_boxed(kind):
            if not isinstance(value, Mapping if isinstance(kind, MapType) else list):
                raise InputError(f"the input '{port.name}' is a {type(value).__name__}; expected {kind}")
            return dtypes.box(value, dtypes.boxed(kind))
        case SequenceType(element):
            if not isinstance(value, list | tuple):
                raise InputError(f"the input '{port.name}' is a {type(value).__name__}; expected {kind}")
            return [_converted(item, element, port) for item in value]
    assert kind is None or isinstance(kind, np.dtype)
    array = _array(value, kind, port.name)
    if port.shape is not None and not (
        array.ndim == len(port.shape)
        and all(want == have for want, have in zip(port.shape, array.shape) if isinstance(want, int))
    ):
        expected = ", ".join("?" if length is None else str(length) for length in port.shape)
        raise InputError(f"the input '{port.name}' has shape {list(array.shape)}; expected [{expected}]")
    return array


def _array(value: Any, dtype: DType | None, name: str) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value)
        array = np.asarray(value, object if dtype == STRING else None)
        if dtype == STRING:
            plain = set(map(type, array.ravel().tolist())) <= {str}  # spares a Python call for each string
            if not plain and (
                value is None or getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"
            ):
                raise TypeError(f"expected strings, found {getattr(value, 'dtype', None)}")
            return array if plain else np.asarray(np.frompyfunc(_text, 1, 1)(array), object)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"the input '{name}' cannot be read as a tensor: {error}") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is not None and array.dtype != dtype:
        fitted = _fitted(value, array, dtype) if type(value) in (list, tuple, int, float, bool) else None
        if fitted is None:
            found = "None" if value is None else f"of type {array.dtype}"
            raise InputError(f"the input '{name}' is {found}; expected {dtype}. Convert it with astype")
        array = fitted
    if array.dtype not in dtypes.NAMES:
        raise InputError(f"the input '{name}' is of type {array.dtype}, which ONNX does not have")
    if array.dtype == dtypes.BOOL:
        array = np.asarray(array.view(np.uint8) != 0)  # a view of other bytes may hold more than 0 and 1
    return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])


def _fitted(value: Any, numbers: Array, dtype: DType) -> Array | None:
    """Python's own numbers, which have no fixed type, in this one; None if it cannot hold them."""
    if numbers.dtype.kind not in "biuf":
        return None
    if dtypes.is_float(dtype):
        return numbers.astype(dtype)
    if numbers.dtype.kind == "f" and dtype.kind in "iu":
        numbers = np.asarray(value, object)  # NumPy reads [2**63 + 1, 1] as floats, and rounds it
    with suppress(OverflowError, ValueError), np.errstate(all="ignore"):
        if np.array_equal(fitted := numbers.astype(dtype), numbers):
            return fitted
    return None


def _text(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode()
    # A missing value is "nan" or "None", as in onnxruntime and in the categories that skl2onnx stores.
    if isinstance(item, str | int | float | np.number | np.bool_ | None) or type(item).__name__ == "NAType":
        return str(item)
    raise TypeError(f"expected strings, found {item!r}")
