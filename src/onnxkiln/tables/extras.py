"""Libraries that a plain installation lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxkiln.errors import UnsupportedError


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(f"{error}; install onnxkiln's extra '{extra}'") from error
