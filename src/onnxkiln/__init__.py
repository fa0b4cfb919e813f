"""Run ONNX models as compiled C, infer their shapes and types, and export them as plain C.

The names in `__all__` are the public API. So are those of `backend`, `compat`, `eager`, `sklearn` and
`tensor`; other modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from onnxkiln.dims import Dim
from onnxkiln.errors import (
    FallbackWarning,
    InputError,
    ModelError,
    OnnxkilnError,
    OperandError,
    TerminatedError,
    ToolchainError,
    UnsupportedError,
    VerificationError,
)
from onnxkiln.exporting import export
from onnxkiln.frontend.custom import register_op
from onnxkiln.inference import Sizes, infer_shapes, infer_sizes, infer_types
from onnxkiln.ort.binding import IOBinding, OrtValue
from onnxkiln.ort.dropin import (
    ModelMetadata,
    NodeArg,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from onnxkiln.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from onnxkiln.ort.replacing import replace_onnxruntime
from onnxkiln.ort.seeding import set_seed
from onnxkiln.session import InferenceSession
from onnxkiln.streams.stream import Stream

if TYPE_CHECKING:
    from onnxkiln.tables import score
    from onnxkiln.tools.comparison import compare
    from onnxkiln.tools.differentiation import gradient
    from onnxkiln.tools.inspection import inspect

__version__ = "0.1.0"

_ON_DEMAND = {
    "compare": "tools.comparison",
    "gradient": "tools.differentiation",
    "inspect": "tools.inspection",
    "score": "tables",
}


def __getattr__(name: str) -> object:
    """These would slow every start down."""
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'onnxkiln' has no attribute {name!r}")
    return getattr(import_module(f"onnxkiln.{_ON_DEMAND[name]}"), name)


__all__ = [
    "Dim",
    "ExecutionMode",
    "ExecutionOrder",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OnnxkilnError",
    "OperandError",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "Sizes",
    "Stream",
    "TerminatedError",
    "ToolchainError",
    "UnsupportedError",
    "VerificationError",
    "compare",
    "disable_telemetry_events",
    "export",
    "get_available_providers",
    "get_device",
    "gradient",
    "infer_shapes",
    "infer_sizes",
    "infer_types",
    "inspect",
    "register_op",
    "replace_onnxruntime",
    "score",
    "set_default_logger_severity",
    "set_seed",
]
