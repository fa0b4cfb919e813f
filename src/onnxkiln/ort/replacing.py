"""Have `import onnxruntime` give onnxkiln.

The stand-in is an ordinary package with ordinary metadata, in a folder that goes first on `sys.path`. So
submodules, `find_spec` and `importlib.metadata` need no hooks, and `multiprocessing` hands it to its workers.
"""

import importlib
import sys
from pathlib import Path

from onnxkiln.errors import OnnxkilnError

_FOLDER = Path(__file__).absolute().with_name("site")


def replace_onnxruntime() -> None:
    """Make every package that imports onnxruntime run on onnxkiln, in this process and in its workers.

    Call it before importing any of them. onnxruntime need not be installed.
    """
    if (module := sys.modules.get("onnxruntime")) is None:
        sys.modules.pop("onnxruntime", None)  # None there would block the import
        sys.path.insert(0, str(_FOLDER))
        module = importlib.import_module("onnxruntime")
    origin = getattr(module, "__file__", None)
    if origin is None or not Path(origin).is_relative_to(_FOLDER):
        raise OnnxkilnError(
            f"it is too late to replace onnxruntime: it has been imported, as {module!r};"
            " call onnxkiln.replace_onnxruntime() before importing any package that uses it"
        )
