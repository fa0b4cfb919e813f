"""Types and tensors, between protobuf and our own terms."""

import math
from pathlib import Path

import numpy as np
import onnx

from onnxkiln.base import dtypes, limits
from onnxkiln.base.dtypes import Array, DType, MapType, OptionalType, Port, SequenceType, Type
from onnxkiln.errors import InputError, ModelError, UnsupportedError
from onnxkiln.frontend import external

_CODES = {dtype: code for code, dtype in dtypes.BY_CODE.items()}


def port_of(value: onnx.ValueInfoProto) -> Port:
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    shape = None
    if kind.tensor_type.HasField("shape"):
        shape = tuple(map(_length, kind.tensor_type.shape.dim))
    element, fixed = kind.sequence_type.elem_type.tensor_type, None
    if element.HasField("shape"):
        fixed = tuple(n if isinstance(n, int) else None for n in map(_length, element.shape.dim))
    return Port(value.name, type_of(value.type), shape, fixed)


def _length(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1", "None") else str(dim.dim_param)


def type_of(proto: onnx.TypeProto) -> Type | None:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return dtypes.BY_CODE.get(proto.tensor_type.elem_type)
        case "sequence_type" if (element := type_of(proto.sequence_type.elem_type)) is not None:
            return SequenceType(element)
        case "optional_type" if (element := type_of(proto.optional_type.elem_type)) is not None:
            return OptionalType(element)
        case "map_type" if (value := type_of(proto.map_type.value_type)) is not None:
            return MapType(element_type(proto.map_type.key_type), value)
    return None


def proto_of(kind: Type | None, rank: int | None = None) -> onnx.TypeProto:
    match kind:
        case None:
            return onnx.TypeProto()
        case SequenceType(element):
            return onnx.helper.make_sequence_type_proto(proto_of(element))
        case OptionalType(element):
            return onnx.helper.make_optional_type_proto(proto_of(element))
        case MapType(key, value):
            return onnx.helper.make_map_type_proto(_CODES[key], proto_of(value))
    return onnx.helper.make_tensor_type_proto(_CODES[kind], None if rank is None else [None] * rank)


def element_type(code: int) -> DType:
    if code not in dtypes.BY_CODE:
        raise UnsupportedError(f"the element type {code} is not known")
    return dtypes.BY_CODE[code]


def array_of(proto: onnx.TensorProto, model_path: Path | None = None) -> Array:
    """A read-only array. External data is looked for beside `model_path`."""
    dtype = element_type(proto.data_type)
    if proto.data_location == onnx.TensorProto.EXTERNAL and model_path is None:
        raise ModelError(f"the tensor '{proto.name}' is stored in another file; open the model by its path")
    try:
        if dtype == dtypes.STRING:
            array = np.array([text.decode() for text in proto.string_data], object)
        elif proto.data_location == onnx.TensorProto.EXTERNAL:
            array = _external(proto, model_path or Path(), dtype)
        else:
            array = onnx.numpy_helper.to_array(proto)
        if min(proto.dims, default=0) < 0 or array.size != math.prod(proto.dims):
            raise ValueError(f"it holds {array.size} elements")
        array = array.reshape(tuple(proto.dims))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"cannot read the tensor '{proto.name}' of shape {list(proto.dims)}: {error}"
        ) from error
    array.flags.writeable = False
    return array


def _external(proto: onnx.TensorProto, model_path: Path, dtype: DType) -> Array:
    bits = dtypes.bits(dtype)
    data = external.contents(proto, model_path, (max(math.prod(proto.dims), 0) * bits + 7) // 8)
    if bits >= 8:
        return np.frombuffer(data, dtype)
    return onnx.numpy_helper.to_array(
        onnx.TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=data)
    )


def dense_array_of(proto: onnx.SparseTensorProto, model_path: Path | None) -> Array:
    values, indices = array_of(proto.values, model_path), array_of(proto.indices, model_path)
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
        return array_of(onnx.load_tensor(path, format="protobuf"), path)
    except Exception as error:
        raise InputError(f"{path} does not hold an ONNX tensor: {error}") from error
