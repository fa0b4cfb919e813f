"""Run a WebAssembly export in Node, through its ES module, as a user's program would."""

import base64
import json
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import ToolchainError, VerificationError
from onnxkiln.exporting.programs import ExportedPort, Programs
from onnxkiln.exporting.references import Calls
from onnxkiln.exporting.wasm import scripts
from onnxkiln.runtime.jit.transient import transient_folder


def find() -> str:
    if (program := shutil.which("node")) is None:
        raise ToolchainError("verifying WebAssembly needs Node, and there is no `node` on the PATH")
    return program


def run(name: str, files: Mapping[str, bytes], programs: Programs, calls: Calls) -> Calls:
    own = {
        "package.json": json.dumps({"type": "module"}),
        "calls.json": json.dumps([list(map(_encoded, inputs, programs.inputs)) for inputs in calls]),
        "kiln.js": scripts.filled("verify.js", name=name),
    }
    with transient_folder() as folder:
        for file, contents in {**files, **{file: text.encode() for file, text in own.items()}}.items():
            (folder / file).write_bytes(contents)
        done = subprocess.run([find(), "kiln.js"], cwd=folder, capture_output=True)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip()[:2000]
            raise VerificationError(f"the export failed in Node: {reason}")
        results = json.loads((folder / "results.json").read_bytes())
    return [list(map(_decoded, outputs, programs.outputs)) for outputs in results]


def _encoded(x: Array, port: ExportedPort) -> dict[str, Any]:
    data = x.ravel().tolist() if port.is_text else base64.b64encode(x.tobytes()).decode()
    return {"data": data, "dims": x.shape}


def _decoded(y: Mapping[str, Any], port: ExportedPort) -> Array:
    flat = (
        np.array(y["data"], object) if port.is_text else np.frombuffer(base64.b64decode(y["data"]), port.type)
    )
    return flat.reshape(y["dims"])
