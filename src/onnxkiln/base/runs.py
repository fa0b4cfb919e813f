"""The number of the run under way, from which random operators with a seed draw."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NUMBER: ContextVar[int] = ContextVar("run_number", default=0)

number = _NUMBER.get
"""How many runs of the session came before this one."""


@contextmanager
def numbered(run: int) -> Iterator[None]:
    """All the segments and retries of a run go inside, so that they agree on its number."""
    token = _NUMBER.set(run)
    try:
        yield
    finally:
        _NUMBER.reset(token)
