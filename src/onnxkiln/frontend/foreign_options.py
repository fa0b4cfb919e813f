"""What onnxruntime's own `SessionOptions` would do to a model.

The object has no getters for what was added to it. But a session with no nodes, which is never run, shows
the lengths that it fixes, and gives a copy of it that can be tried out.
"""

import importlib
import secrets
import threading
from typing import Any

import numpy as np
import onnx

from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend import reader, weights
from onnxkiln.ort.options import Override

_WAY_OUT = "use onnxkiln.SessionOptions, which has the same methods"
_BYTE = onnx.TensorProto.UINT8
_ONLY_FATAL = 4
_NO_TRACES = {"log_severity_level": _ONLY_FATAL, "enable_profiling": False, "optimized_model_filepath": ""}
_LOCK = threading.Lock()
"""Threads may share the options, whose `_NO_TRACES` are changed for a moment."""


def overrides_in(options: Any, model: onnx.ModelProto) -> tuple[Override, ...]:
    """The lengths that the options fix. Weights cannot be read from them, so with any they are refused."""
    onnxruntime = importlib.import_module("onnxruntime")
    dims = [dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
    kinds = ("denotation", "dim_param")
    labels = sorted({(kind, label) for dim in dims for kind in kinds if (label := getattr(dim, kind))})
    session = _opened(onnxruntime, _probe(labels), options)
    copy = session.get_session_options()
    if reader.external_files(model) and _has_files(onnxruntime, options, copy):
        raise UnsupportedError(f"sess_options is onnxruntime's, and its files cannot be read; {_WAY_OUT}")
    for name in dict(weights.initializers(model)):
        if _has_initializer(onnxruntime, copy, name):
            raise UnsupportedError(
                f"sess_options is onnxruntime's, and its value for '{name}' cannot be read; {_WAY_OUT}"
            )
    return tuple(
        (kind, label.lower() if kind == "denotation" else label, port.shape[0])
        for (kind, label), port in zip(labels, session.get_inputs())
        if isinstance(port.shape[0], int)
    )


def _probe(labels: list[tuple[str, str]]) -> bytes:
    """A model that returns its inputs: a vector with each label on its axis, and then a plain one."""
    ports = [onnx.helper.make_tensor_value_info(str(i), _BYTE, [None]) for i in range(len(labels) + 1)]
    for port, (kind, label) in zip(ports, labels):
        setattr(port.type.tensor_type.shape.dim[0], kind, label)
    return _serialised(onnx.helper.make_graph([], "probe", ports, ports))


def _serialised(graph: onnx.GraphProto) -> bytes:
    model = onnx.helper.make_model(graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)])
    return bytes(model.SerializeToString())


def _opened(onnxruntime: Any, probe: bytes, options: Any) -> Any:
    """It fails for options with external initializers, since the probe has none to replace."""
    with _LOCK:
        before = {name: getattr(options, name) for name in _NO_TRACES}
        try:
            for name, value in _NO_TRACES.items():
                setattr(options, name, value)
            return onnxruntime.InferenceSession(
                probe, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors have no common base
            raise UnsupportedError(
                "sess_options is onnxruntime's, and holds something that cannot be read from it, such as"
                f" external initializers; {_WAY_OUT}. onnxruntime says: {error}"
            ) from error
        finally:
            for name, value in before.items():
                setattr(options, name, value)


def _has_initializer(onnxruntime: Any, copy: Any, name: str) -> bool:
    """A second value for a name is refused. No session may be opened with the copy afterwards."""
    try:
        copy.add_initializer(name, onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1)))
    except RuntimeError:
        return True
    return False


def _has_files(onnxruntime: Any, options: Any, copy: Any) -> bool:
    """The copy lacks any files in memory, so then the two complain differently of one that is nowhere."""
    byte = onnx.TensorProto(name="byte", data_type=_BYTE, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    byte.external_data.add(key="location", value=secrets.token_hex())
    port = onnx.helper.make_tensor_value_info("byte", _BYTE, [1])
    probe, complaints = _serialised(onnx.helper.make_graph([], "probe", [], [port], [byte])), set()
    for each in (options, copy):
        try:
            _opened(onnxruntime, probe, each)
        except UnsupportedError as error:
            complaints.add(str(error))
    return len(complaints) != 1
