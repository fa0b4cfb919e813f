"""From ONNX's tensors to arrays. A large one stays in its file until someone needs its elements."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxkiln.base import dtypes, limits
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.errors import InputError, ModelError
from onnxkiln.frontend import wire
from onnxkiln.frontend.contents import Contents
from onnxkiln.frontend.external import ModelFiles
from onnxkiln.frontend.messages import SparseTensorProto, TensorProto
from onnxkiln.frontend.types import element_type
from onnxkiln.ir.constants import Stored
from onnxkiln.ort.options import DATA_FOLDER

_LISTS = {
    "float": ("float_data", np.float32),
    "double": ("double_data", np.float64),
    "int64": ("int64_data", np.int64),
    **dict.fromkeys(["uint32", "uint64"], ("uint64_data", np.uint64)),
    **dict.fromkeys(["int8", "uint8", "int16", "uint16", "int32", "bool"], ("int32_data", np.int32)),
}
"""Where a tensor with no raw data has its numbers, for the types that need no more than a cast."""


def array_of(proto: TensorProto, files: ModelFiles | None = None) -> Array:
    """A read-only array."""
    return np.asarray(constant_of(proto, files))


def constant_of(proto: TensorProto, files: ModelFiles | None) -> Array | Stored:
    dtype, shape = element_type(proto.data_type), tuple(proto.dims[:])
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a length is negative")
        if proto.HasField("segment"):
            raise ValueError("it is one segment of a tensor")
        if dtype == dtypes.STRING:
            array = np.array([text.decode() for text in proto.string_data], object)
        elif proto.data_location == TensorProto.EXTERNAL:
            return _from_file(*_external(proto, files, _nbytes(dtype, shape)), dtype, shape)
        elif not proto.HasField("raw_data"):
            array = _listed(proto, dtype)
        elif (place := wire.referenced(data := proto.raw_data)) and files and files.model:
            offset, length = place
            if length < _nbytes(dtype, shape) or (length > _nbytes(dtype, shape) and dtypes.bits(dtype) >= 8):
                raise ValueError(f"it holds {length} bytes, and its shape needs {_nbytes(dtype, shape)}")
            return _from_file(files.model, offset, dtype, shape)
        else:
            array = _decoded(data, dtype, math.prod(shape))
        if array.size != math.prod(shape):
            raise ValueError(f"it holds {array.size} elements")
        array = array.reshape(shape)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the tensor '{proto.name}' of shape {list(shape)}: {error}") from error
    array.flags.writeable = False
    return array


def _nbytes(dtype: DType, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * dtypes.bits(dtype) + 7) // 8


def _listed(proto: TensorProto, dtype: DType) -> Array:
    if (name := dtypes.NAMES[dtype]) in _LISTS:
        field, kind = _LISTS[name]
        return np.asarray(getattr(proto, field), kind).astype(dtype, copy=False)
    if dtype == dtypes.FLOAT16:
        return np.asarray(proto.int32_data, np.int32).astype(np.uint16).view(dtype)
    import onnx

    return onnx.numpy_helper.to_array(proto)


def _decoded(data: bytes | memoryview, dtype: DType, count: int) -> Array:
    if dtypes.bits(dtype) >= 8:
        return np.frombuffer(data, dtype)
    import onnx

    packed = TensorProto(data_type=dtypes.CODES[dtype], dims=[count], raw_data=bytes(data))
    return onnx.numpy_helper.to_array(packed)


def _external(proto: TensorProto, files: ModelFiles | None, nbytes: int) -> tuple[Contents, int]:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
    if files is None or not files.can_open(location):
        raise ModelError(
            f"the tensor '{proto.name}' is stored in another file; open the model by its path,"
            f" or give a session that file's folder in the options' entry {DATA_FOLDER}"
        )
    contents = files.open(location)
    if int(entries.get("length") or nbytes) != nbytes:
        raise ValueError(f"its external data has {entries['length']} bytes, and its shape needs {nbytes}")
    if not 0 <= offset <= contents.size - nbytes:
        raise ValueError(
            f"{location}, which has {contents.size} bytes, is too short to have {nbytes} at offset {offset}"
        )
    return contents, offset


def _from_file(contents: Contents, offset: int, dtype: DType, shape: tuple[int, ...]) -> Array | Stored:
    np.broadcast_to(np.empty((), dtype), shape)  # refuses a shape that no array can have
    stored = Stored(dtype, shape, _Elements(contents, offset, dtype))
    if contents.is_held and _nbytes(dtype, shape) >= wire.LARGE:
        return stored
    array = stored.compute().copy()  # without the rest of the blocks that it lies in
    array.flags.writeable = False
    return array


@dataclass(frozen=True)
class _Elements:
    contents: Contents
    offset: int
    dtype: DType

    def __call__(self, start: int, stop: int) -> Array:
        bits = dtypes.bits(self.dtype)
        first = start - start % 8  # this element begins a byte, whatever the type
        data = self.contents.read(self.offset + first * bits // 8, _nbytes(self.dtype, (stop - first,)))
        return _decoded(data.data, self.dtype, stop - first)[start - first :]


def dense_array_of(proto: SparseTensorProto, files: ModelFiles | None) -> Array:
    values, indices = array_of(proto.values, files), array_of(proto.indices, files)
    try:
        if math.prod(proto.dims) * values.itemsize > limits.MOST_SPARSE_BYTES:
            raise ValueError(f"with its zeros it would take more than {limits.MOST_SPARSE_BYTES:,} bytes")
        dense = np.full(tuple(proto.dims), "" if values.dtype == dtypes.STRING else 0, values.dtype)
        dense.flat[_positions(indices, values.size, dense.shape)] = values
    except ValueError as error:
        raise ModelError(f"cannot read the sparse tensor '{proto.values.name}': {error}") from error
    return dense


def _positions(indices: Array, count: int, shape: tuple[int, ...]) -> Array:
    """Each value has a row of coordinates, or one index into the flattened tensor."""
    if indices.dtype.kind != "i" or indices.shape not in ((count,), (count, len(shape))):
        raise ValueError(f"it has {count} values, and {indices.dtype} indices of shape {list(indices.shape)}")
    if indices.ndim == 1:
        indices, shape = indices[:, None], (math.prod(shape),)
    if not ((indices >= 0) & (indices < np.array(shape, np.int64))).all():
        raise ValueError("an index is out of range")
    return indices @ np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def read_tensor(path: Path) -> Array:
    """The contents of a `.pb` file, as ONNX's test data has them."""
    try:
        return array_of(TensorProto.FromString(path.read_bytes()), ModelFiles(path))
    except Exception as error:
        raise InputError(f"{path} does not hold an ONNX tensor: {error}") from error
