"""What a model may ask for. Each limit is far above what real ones need."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from onnxkiln.errors import OperandError, UnsupportedError

MOST_INLINED_NODES = 500_000
MOST_SPARSE_BYTES = 1 << 31
LONGEST_WINDOW_STEP = 2**31 - 1
"""For strides, dilations and pads, whose products with a tensor's strides must fit 64 bits."""
MOST_FOLDED_ELEMENTS = 1 << 28
"""For a constant that is larger than each of its operands. Past that it is computed when the model runs."""
MOST_FOLDED_GROWTH = 1 << 29
"""The bytes that folding may add to the weights, beyond widening them to float32."""

_MEMORY: ContextVar[int] = ContextVar("memory_limit", default=2**62)


@contextmanager
def memory(limit: int) -> Iterator[None]:
    token = _MEMORY.set(limit)
    try:
        yield
    finally:
        _MEMORY.reset(token)


def check_memory(nbytes: int) -> None:
    if nbytes > (limit := _MEMORY.get()):
        raise OperandError(f"a value of {nbytes} bytes is too large; the memory_limit is {limit}")


@contextmanager
def compiler_depth() -> Iterator[None]:
    """The compiler follows views and expressions by recursion."""
    try:
        yield
    except RecursionError:
        raise UnsupportedError("a chain of several hundred views or sizes is too deep to compile") from None
