"""A folder for what must not stay on disk."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxkiln.runtime.jit import processes, systems
from onnxkiln.runtime.jit.upkeep import SCRATCH_PREFIX

_LASTING: dict[Path | None, Path] = {}
_SWEEPERS: list[object] = []
"""Their pipes must stay open until the process ends."""


@contextmanager
def transient_folder(parent: Path | None = None) -> Iterator[Path]:
    """Only its owner can enter it. It is removed afterwards, and by a sweeper if the process is killed."""
    with ExitStack() as stack:
        # On NFS a file that is still mapped outlasts its deletion, until it is unmapped.
        made = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True)
        if sweeper := _start_sweeper(made.name):
            stack.callback(sweeper.communicate, b"\n")
        yield Path(stack.enter_context(made))


@contextmanager
def lasting_folder(parent: Path | None = None) -> Iterator[Path]:
    """The same for files that cannot be deleted while they are in use. It goes when the process has ended."""
    if parent not in _LASTING or not _LASTING[parent].is_dir():
        made = tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent)
        _SWEEPERS.append(_start_sweeper(made))
        _LASTING[parent] = Path(made)
    yield _LASTING[parent]


def _start_sweeper(folder: str) -> subprocess.Popen[bytes] | None:
    """It works in the root, so that it keeps none of the user's folders in use."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with suppress(OSError):  # there is no shell
        if command := systems.HERE.sweeper(folder := os.path.abspath(folder)):
            return processes.start(command, cwd=Path(folder).anchor, **pipes, **systems.HERE.detached)
    return None
