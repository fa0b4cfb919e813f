"""What is written for users: text that is safe on a terminal, and files that appear whole or not at all."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxkiln.errors import InputError

_ACCESS_LIST = "system.posix_acl_access"


def printable(text: str) -> str:
    """Names from a model may hold line breaks, or a terminal's control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def drafted(path: str | Path) -> Iterator[Path]:
    """A file to write, which takes the name `path` only when it is complete. Until then it is private."""
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxkiln-", dir=Path(path).parent) as scratch:
            yield (draft := Path(scratch, "draft"))
            copy_permissions(Path(path), draft)
            os.replace(draft, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def copy_permissions(old: Path, new: Path) -> None:
    """Let the same users at `new` as at the file that it will replace, if there is one."""
    if os.name != "posix" or not old.is_file():
        return
    status = old.stat()
    mode = status.st_mode & 0o777
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # it takes a member of that group, and root to give a file away
            os.chown(new, owner, group)
    if new.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # another group gets what everybody had
    if hasattr(os, "setxattr"):
        with suppress(OSError):  # the folder may have handed down a list of its own
            os.removexattr(new, _ACCESS_LIST)
        with suppress(OSError):  # most files have none
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    with suppress(PermissionError):  # on FAT and its like, the mount sets one mode for all files
        new.chmod(mode)
