"""Ending a run from outside. Both engines call `check` now and then."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from onnxkiln.errors import TerminatedError

_OPTIONS: ContextVar[object] = ContextVar("run_options", default=None)


@contextmanager
def watching(run_options: object) -> Iterator[None]:
    token = _OPTIONS.set(run_options)
    try:
        check()
        yield
    finally:
        _OPTIONS.reset(token)


def check() -> None:
    if getattr(_OPTIONS.get(), "terminate", False):
        raise TerminatedError("the run was stopped, because its options have terminate set")
