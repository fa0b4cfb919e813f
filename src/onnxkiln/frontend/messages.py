"""ONNX's protobuf classes, without the `onnx` package, whose import takes most of a second.

Modules that a start needs take the classes from here, and import `onnx` only inside rarely used functions.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from google.protobuf.internal import api_implementation

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "TensorProto",
    "TensorShapeProto",
    "TypeProto",
    "ValueInfoProto",
]


def _generated_module() -> ModuleType:
    """Protobuf's usual implementation has one class for each message, however often it is defined.

    So the generated module can run by itself, unknown to `sys.modules`, and `onnx` gets the same classes.
    """
    if "onnx" not in sys.modules and api_implementation.Type() == "upb":
        package = importlib.util.find_spec("onnx")
        folders = list(package.submodule_search_locations or ()) if package else []
        spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders)
        if spec and spec.loader:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        TensorProto,
        TensorShapeProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__})
