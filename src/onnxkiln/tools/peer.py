"""onnxruntime, where it is installed, as something to measure against."""

import importlib
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxkiln.errors import UnsupportedError
from onnxkiln.ort.options import DATA_FOLDER, SessionOptions

_ONLY_FATAL = 4


def tried(model: bytes, folder: Path | None, feeds: Mapping[str, Any], threads: int) -> tuple[Any, list[Any]]:
    """An onnxruntime session, and the outputs of its first run. `folder` has the model's external data."""
    if importlib.util.find_spec("onnxruntime") is None:
        raise UnsupportedError("onnxruntime is not installed; add it with `pip install onnxruntime`")
    onnxruntime = importlib.import_module("onnxruntime")
    if isinstance(options := onnxruntime.SessionOptions(), SessionOptions):
        raise UnsupportedError(
            "onnxkiln has replaced onnxruntime in this process; use another to compare them"
        )
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
    if folder is not None:
        options.add_session_config_entry(DATA_FOLDER, str(folder))
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return session, session.run(None, feeds)
    except Exception as error:  # its errors have no common base
        raise UnsupportedError(f"onnxruntime cannot run this: {error}") from error
