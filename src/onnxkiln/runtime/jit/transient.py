"""A folder for what must not stay on disk."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxkiln.runtime.jit import processes
from onnxkiln.runtime.jit.upkeep import SCRATCH_PREFIX

# The input ends with no line only if this process has died. Its compilers may go on writing for a while.
_SWEEP = 'read -r line || for pause in 1 2 4 8 16 32 64 0; do rm -rf -- "$0"; sleep $pause; done'


@contextmanager
def transient_folder(parent: Path | None = None) -> Iterator[Path]:
    """Only its owner can enter it. It is removed afterwards, and by a shell if the process is killed."""
    with ExitStack() as stack:
        # On NFS a file that is still mapped outlasts its deletion, until it is unmapped.
        made = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True)
        with suppress(OSError):  # there is no shell
            sweeper = processes.start(
                ["/bin/sh", "-c", _SWEEP, made.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(sweeper.communicate, b"\n")
        yield Path(stack.enter_context(made))
