"""Convert the types that a `NodeArg` spells, such as `tensor(float)`."""

from importlib import import_module
from typing import Any

from onnxkiln.base import dtypes
from onnxkiln.errors import InputError


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _dtype(ort_type).type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return dtypes.CODES[_dtype(ort_type)]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        torch = import_module("torch")
        if not isinstance(dtype := getattr(torch, _dtype(ort_type).name, None), torch.dtype):
            raise InputError(f"PyTorch has no type for {ort_type}")
        return dtype


def _dtype(ort_type: str) -> dtypes.DType:
    name = ort_type.removeprefix("tensor(").removesuffix(")")
    try:
        return dtypes.BY_NAME[name]
    except KeyError:
        raise InputError(f"{ort_type!r} is not the type of a tensor") from None
