"""The classes that onnxruntime defines in C++. Each exception is what onnxkiln raises in its place."""

from onnxkiln import (  # noqa: F401
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
    errors,
    get_available_providers,
    get_device,
    set_seed,
)

Fail = errors.OnnxkilnError  # onnxruntime has it for faults of the model and of a run alike
InvalidArgument = errors.InputError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = errors.ModelError
NotImplemented = errors.UnsupportedError
RuntimeException = errors.OperandError
EngineError = EPFail = errors.ToolchainError


class _NeverRaised(Exception):
    """For a failure of something that onnxkiln lacks."""


DeviceReset = ModelLoadCanceled = ModelLoaded = ModelRequiresCompilation = NotFound = _NeverRaised
