"""Types and ports, between protobuf and our own terms."""

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import DType, MapType, OptionalType, Port, SequenceType, Type
from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend.messages import TensorShapeProto, TypeProto, ValueInfoProto


def port_of(value: ValueInfoProto) -> Port:
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    shape = None
    if kind.tensor_type.HasField("shape"):
        shape = tuple(map(_length, kind.tensor_type.shape.dim))
    element, fixed = kind.sequence_type.elem_type.tensor_type, None
    if element.HasField("shape"):
        fixed = tuple(n if isinstance(n, int) else None for n in map(_length, element.shape.dim))
    names = tuple(str(dim.dim_param) for dim in kind.tensor_type.shape.dim)
    return Port(value.name, type_of(value.type), shape, fixed, dim_params=names)


def _length(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1", "None") else str(dim.dim_param)


def type_of(proto: TypeProto) -> Type | None:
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


def proto_of(kind: Type | None, rank: int | None = None) -> TypeProto:
    import onnx

    match kind:
        case None:
            return TypeProto()
        case SequenceType(element):
            return onnx.helper.make_sequence_type_proto(proto_of(element))
        case OptionalType(element):
            return onnx.helper.make_optional_type_proto(proto_of(element))
        case MapType(key, value):
            return onnx.helper.make_map_type_proto(dtypes.CODES[key], proto_of(value))
    return onnx.helper.make_tensor_type_proto(dtypes.CODES[kind], None if rank is None else [None] * rank)


def element_type(code: int) -> DType:
    if code not in dtypes.BY_CODE:
        raise UnsupportedError(f"the element type {code} is not known")
    return dtypes.BY_CODE[code]
