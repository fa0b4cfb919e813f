"""Run ONNX models as compiled C, infer their shapes and types, and export them as plain C.

The names in `__all__` are the public API. So are those of `tensor` and `backend`; other modules are private.
"""

from onnxkiln.custom import register_op
from onnxkiln.dims import Dim
from onnxkiln.errors import (
    FallbackWarning,
    InputError,
    ModelError,
    OnnxkilnError,
    OperandError,
    ToolchainError,
    UnsupportedError,
    VerificationError,
)
from onnxkiln.exporting import export
from onnxkiln.inference import Sizes, infer_shapes, infer_sizes, infer_types
from onnxkiln.options import SessionOptions
from onnxkiln.session import InferenceSession

__version__ = "0.1.0"

__all__ = [
    "Dim",
    "FallbackWarning",
    "InferenceSession",
    "InputError",
    "ModelError",
    "OnnxkilnError",
    "OperandError",
    "SessionOptions",
    "Sizes",
    "ToolchainError",
    "UnsupportedError",
    "VerificationError",
    "export",
    "infer_shapes",
    "infer_sizes",
    "infer_types",
    "register_op",
]
