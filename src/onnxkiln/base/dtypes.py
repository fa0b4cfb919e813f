"""Element types. They are NumPy dtypes throughout; this module names and classifies them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)
BOXED: DType = np.dtype([("content", object)])
"""A scalar that holds a map, or a sequence of maps, as the Python object that users see."""

# In the order of TensorProto's codes, which start at 1. A string names a type of ml_dtypes.
_TYPES: dict[str, type | str] = {
    "float": np.float32,
    "uint8": np.uint8,
    "int8": np.int8,
    "uint16": np.uint16,
    "int16": np.int16,
    "int32": np.int32,
    "int64": np.int64,
    "string": object,
    "bool": np.bool_,
    "float16": np.float16,
    "double": np.float64,
    "uint32": np.uint32,
    "uint64": np.uint64,
    "complex64": np.complex64,
    "complex128": np.complex128,
    "bfloat16": "bfloat16",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "uint4": "uint4",
    "int4": "int4",
    "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu",
    "uint2": "uint2",
    "int2": "int2",
    "float6e2m3": "float6_e2m3fn",
    "float6e3m2": "float6_e3m2fn",
}

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


def _ml_dtypes() -> Any:
    """Importing it takes most of a second, which a model of NumPy's own types need not wait for."""
    import ml_dtypes

    return ml_dtypes


def _is_from_ml_dtypes(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type.__module__.startswith("ml_dtypes")


class _Table(Mapping[_Key, _Entry]):
    """An entry for each type, made from its code, name and dtype. Those of ml_dtypes come when needed."""

    def __init__(
        self, entry: Callable[[int, str, DType], tuple[_Key, _Entry]], keys: Collection[_Key] | None = None
    ) -> None:
        """Without `keys`, the dtypes are the keys."""
        self._entry, self._keys = entry, keys
        self._plain = self._entries(everything=False)

    def _entries(self, *, everything: bool) -> dict[_Key, _Entry]:
        return dict(
            self._entry(code, name, np.dtype(getattr(_ml_dtypes(), kind) if isinstance(kind, str) else kind))
            for code, (name, kind) in enumerate(_TYPES.items(), 1)
            if everything or not isinstance(kind, str)
        )

    @cached_property
    def _all(self) -> dict[_Key, _Entry]:
        return self._entries(everything=True)

    def __getitem__(self, key: _Key) -> _Entry:
        if key in self._plain:
            return self._plain[key]
        if not (_is_from_ml_dtypes(key) if self._keys is None else key in self._keys):
            raise KeyError(key)
        return self._all[key]

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._keys or self._all)

    def __len__(self) -> int:
        return len(_TYPES)


BY_NAME = _Table(lambda code, name, dtype: (name, dtype), _TYPES)
BY_CODE = _Table(lambda code, name, dtype: (code, dtype), range(1, len(_TYPES) + 1))
CODES = _Table(lambda code, name, dtype: (dtype, code))
NAMES = _Table(lambda code, name, dtype: (dtype, name))


@cache
def is_float(dtype: DType) -> bool:
    return dtype == FLOAT64 or "float" in NAMES.get(dtype, "")


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in NAMES.get(dtype, "")


def is_numeric(dtype: DType) -> bool:
    """Whether compiled code can hold the type: booleans, integers and real floats."""
    return is_float(dtype) or is_integer(dtype) or dtype == BOOL


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in. Narrow types only store values."""
    if is_float(dtype) and dtype.itemsize < 4:
        return FLOAT32
    if is_integer(dtype) and dtype.kind not in "iu":
        return INT8
    return dtype


def is_narrow(dtype: DType) -> bool:
    return widened(dtype) != dtype


def is_half(dtype: DType) -> bool:
    """float16 or bfloat16. Narrower floats are a model's quantisation, and these are only its storage."""
    return is_float(dtype) and dtype.itemsize == 2


@cache
def bits(dtype: DType) -> int:
    """The width in a file. In memory, a type below a byte takes a whole one."""
    stem = NAMES[dtype].removeprefix("u").partition("e")[0]
    return {"int2": 2, "int4": 4, "float4": 4, "float6": 6}.get(stem, 8 * dtype.itemsize)


def suffix(dtype: DType) -> str:
    """How C functions name a type: `f32`, `u8`."""
    return f"{dtype.kind.replace('b', 'u')}{8 * dtype.itemsize}"


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value; integers for an integer type."""
    if dtype == BOOL:
        return 0, 1
    if is_integer(dtype):
        whole = (_ml_dtypes() if _is_from_ml_dtypes(dtype) else np).iinfo(dtype)
        return int(whole.min), int(whole.max)
    real = float_info(dtype)
    return float(real.min), float(real.max)


def float_info(dtype: DType) -> Any:
    """As `np.finfo`, for any float type."""
    return (_ml_dtypes() if _is_from_ml_dtypes(dtype) else np).finfo(dtype)


@dataclass(frozen=True)
class SequenceType:
    element: "Type"

    def __str__(self) -> str:
        return f"seq({describe(self.element)})"


@dataclass(frozen=True)
class OptionalType:
    element: "Type"

    def __str__(self) -> str:
        return f"optional({describe(self.element)})"


@dataclass(frozen=True)
class MapType:
    key: DType
    value: "Type"

    def __str__(self) -> str:
        return f"map({NAMES[self.key]},{describe(self.value)})"


Type: TypeAlias = DType | SequenceType | OptionalType | MapType
"""A tensor's type is its element type."""


def describe(kind: Type) -> str:
    """The type as ONNX spells it, such as `seq(tensor(float))`."""
    return f"tensor({NAMES.get(kind, kind)})" if isinstance(kind, np.dtype) else str(kind)


def parse(text: str) -> Type:
    """The inverse of `describe`."""
    kind, _, inside = text.removesuffix(")").partition("(")
    if kind == "map":
        key, _, value = inside.partition(",")
        return MapType(BY_NAME[key], parse(value))
    if kind == "tensor":
        return BY_NAME[inside]
    return SequenceType(parse(inside)) if kind == "seq" else OptionalType(parse(inside))


def boxed(kind: Type) -> DType:
    """Equal to `BOXED`, with a note of the content's type, which Python's own numbers do not tell."""
    return np.dtype(BOXED, metadata={"content": kind})


def content_type(dtype: DType) -> Type | None:
    return dtype.metadata.get("content") if dtype.metadata else None


def box(content: object, dtype: DType = BOXED) -> Array:
    array = np.empty((), dtype)
    array["content"][()] = content
    return array


def unbox(array: Array) -> object:
    return array["content"][()]


def unboxed(result: object) -> object:
    """A model's result as users get it, whether or not it travelled in a box."""
    return unbox(result) if isinstance(result, np.ndarray) and result.dtype == BOXED else result


def is_boxed(kind: Type) -> bool:
    """Whether values of this type travel as `BOXED` scalars."""
    return isinstance(kind, MapType) or (isinstance(kind, SequenceType) and is_boxed(kind.element))


@dataclass(frozen=True)
class Port:
    """A graph's input or output, as the model declares it."""

    name: str
    type: Type | None
    shape: tuple[int | str | None, ...] | None
    """A length, a name or None for each axis; None if even the rank is left open."""
    element_shape: tuple[int | None, ...] | None = field(default=None, compare=False)
    """For a sequence, the fixed lengths of its tensors. A name may stand for another length in each."""
    dim_params: tuple[str, ...] = field(default=(), compare=False, repr=False, kw_only=True)
    """Each axis's name as the model spells it. For one that names nothing, as `?`, `shape` has None."""
