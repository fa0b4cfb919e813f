"""onnxkiln under onnxruntime's names. `onnxkiln.replace_onnxruntime` puts this package on the path."""

from pkgutil import extend_path

from onnxkiln import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    InferenceSession,
    IOBinding,
    ModelMetadata,
    NodeArg,
    OrtValue,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_seed,
)

from . import capi

__version__ = "1.32.0"
"""The release whose interface this follows, as in the metadata beside it. Packages test it for features."""

# If onnxruntime is installed, its tools that rewrite models in Python, such as `quantization`, are found too.
__path__ = extend_path(__path__, __name__)

get_all_providers = get_available_providers
set_default_logger_verbosity = set_default_logger_severity

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
