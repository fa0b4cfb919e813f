"""How an operator gives its derivative another formula than its value.

The best formula for a value may have the wrong slope at a kink, or one that overflows. These calls change
nothing, and cost nothing, unless a function is being recorded for its gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from onnxkiln.base.dtypes import INT32, Array
from onnxkiln.ir.graph import Fact, Prim, Value
from onnxkiln.tensor import trace
from onnxkiln.tensor.core import Tensor, carried, cast, elementwise

_DIFFERENTIATING = ContextVar("differentiating", default=False)


@dataclass(frozen=True)
class Surrogate(Prim):
    """The first operand's value, with the second's derivative or with none. The compiler never sees one."""

    def infer(self, *inputs: Value) -> Fact:
        return inputs[0].dtype, inputs[0].shape

    def compute(self, *inputs: Array) -> Array:
        return inputs[0]


@contextmanager
def differentiating() -> Iterator[None]:
    token = _DIFFERENTIATING.set(True)
    try:
        yield
    finally:
        _DIFFERENTIATING.reset(token)


def is_differentiating() -> bool:
    return _DIFFERENTIATING.get()


def differentiated_as(y: Tensor, formula: Callable[[], Tensor]) -> Tensor:
    """`y`, with the derivatives of another formula."""
    if not is_differentiating() or y.held.is_constant:
        return y
    return Tensor(trace.apply(Surrogate(), carried(y), carried(formula())), y.dtype)


def held_constant(y: Tensor) -> Tensor:
    """`y`, with no derivative. For a shift that the result does not depend on."""
    if not is_differentiating() or y.held.is_constant:
        return y
    return Tensor(trace.apply(Surrogate(), carried(y)), y.dtype)


def as_codes_of(codes: Tensor, x: Tensor) -> Tensor:
    """`codes`, which refuse a gradient as a cast of `x` to integers does. Rounding would only make it 0."""
    return differentiated_as(codes, lambda: cast(x, INT32))


def flat_at_zero(root: Callable[[Tensor], Tensor], total: Tensor) -> Tensor:
    """The root that ends a norm. At 0 its slope is infinite, and PyTorch gives the norm a slope of 0."""

    def formula() -> Tensor:
        is_zero = elementwise("eq", total, 0)
        return elementwise("where", is_zero, 0, root(elementwise("where", is_zero, 1, total)))

    return differentiated_as(root(total), formula)
