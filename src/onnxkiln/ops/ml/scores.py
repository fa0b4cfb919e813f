"""What the models share: rows of features on the way in, and scores and labels on the way out."""

import math
from collections.abc import Callable

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, Array
from onnxkiln.errors import OperandError
from onnxkiln.ops.registry import choice
from onnxkiln.tensor import Tensor


def real(x: Tensor) -> Tensor:
    """`x` in the type that models compute in. Integers become float64, where they stay exact."""
    return x if x.dtype == FLOAT32 else tn.cast(x, FLOAT64)


def rows_of(x: Tensor) -> Tensor:
    """[rows, features]. A vector is one row."""
    if x.rank not in (1, 2):
        raise OperandError(f"expected an input of shape [rows, features], found {list(x.shape)}")
    return x if x.rank == 2 else tn.unsqueeze(x, 0)


def dot(x: Tensor, weights: Array) -> Tensor:
    """The product of each row of `x` with each row of `weights`."""
    require_width(x, weights.shape[1])
    return tn.matmul(x, tn.constant(weights.T, x.dtype))


def require_width(x: Tensor, width: int) -> None:
    tn.require(dims.eq(x.shape[-1], width), "the input has {} features; expected {}", x.shape[-1], width)


def both_classes(margin: Tensor) -> Tensor:
    """A binary model's one column of scores, as a column against the second class and one for it."""
    return margin * tn.constant([-1, 1], margin.dtype)


def label_at(labels: Array, position: Tensor) -> Tensor:
    return tn.gather(tn.constant(labels), [position])


def _softmax(x: Tensor) -> Tensor:
    e = tn.exp(x - tn.reduce_max(x, 1, keepdims=True))
    return e / tn.reduce_sum(e, 1, keepdims=True)


def _softmax_zero(x: Tensor) -> Tensor:
    """Scores of zero take no part, and stay zero unless the whole row is."""
    zero = abs(x) <= 1e-7
    all_zero = tn.reduce_min(zero, 1, keepdims=True)
    return _softmax(tn.where(zero & ~all_zero, -math.inf, x))


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse error function, which other runtimes agree on."""
    a = 0.147
    x = 2 * p - 1
    logarithm = tn.log1p(-x * x)
    middle = 2 / (math.pi * a) + logarithm / 2
    size = tn.sqrt(2 * tn.maximum(tn.sqrt(middle * middle - logarithm / a) - middle, 0))
    return tn.where(x < 0, -size, size)


TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "SOFTMAX": _softmax,
    "LOGISTIC": tn.sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}
"""In the order of TreeEnsemble's codes."""


def finished(scores: Tensor, post_transform: str) -> Tensor:
    """The scores as an output, which is float32 whatever the input was."""
    choice("post_transform", post_transform, *TRANSFORMS)
    return tn.cast(TRANSFORMS[post_transform](scores), FLOAT32)
