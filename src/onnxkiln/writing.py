"""What is written for users: text that is safe on a terminal, and files that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxkiln.errors import InputError


def printable(text: str) -> str:
    """Names from a model may hold line breaks, or a terminal's control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def drafted(path: str | Path) -> Iterator[Path]:
    """A file to write, which takes the name `path` only when it is complete."""
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxkiln-", dir=Path(path).parent) as scratch:
            yield (draft := Path(scratch, "draft"))
            os.replace(draft, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
