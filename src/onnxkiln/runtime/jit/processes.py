"""Start a program in a way that a fork in another thread cannot disturb."""

import os
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_STARTING = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_STARTING.acquire, after_in_parent=_STARTING.release, after_in_child=_STARTING.release
    )


def start(arguments: Sequence[str | Path], **options: Any) -> subprocess.Popen[Any]:
    """A fork meanwhile would inherit the program's ends of its pipes, and keep them from ever closing."""
    with _STARTING:
        return subprocess.Popen(arguments, **options)
