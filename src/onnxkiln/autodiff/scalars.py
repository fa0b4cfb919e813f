"""The derivatives of the scalar operations. At kinks and ties they are PyTorch's."""

import math
from collections.abc import Callable, Sequence

from onnxkiln import tensor as tn
from onnxkiln.autodiff.moves import summed_to
from onnxkiln.ir.elementwise import Map
from onnxkiln.tensor import Tensor


def _if_larger(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return tn.where(a < b, 0, tn.where(tn.equal(a, b), g * 0.5, g))


def _of_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    is_flat = tn.equal(b, 0) & tn.equal(a, 0)  # 0 * 0 ** -1
    return g * b * tn.power(tn.where(is_flat, 1, a), b - 1)


def _of_exponent(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * y * tn.log(tn.where(tn.equal(a, 0) & (b >= 0), 1, a))


def _of_divisor(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The remainder is `a` less a whole number of `b`s."""
    return g * tn.rint((y - a) / b)


_UNARY: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "neg": lambda g, y, x: -g,
    "abs": lambda g, y, x: tn.where(x < 0, -g, tn.where(x > 0, g, 0)),
    "sqrt": lambda g, y, x: g * 0.5 / y,
    "exp": lambda g, y, x: g * y,
    "expm1": lambda g, y, x: g * tn.exp(x),
    "log": lambda g, y, x: g / x,
    "log1p": lambda g, y, x: g / (1 + x),
    "sin": lambda g, y, x: g * tn.cos(x),
    "cos": lambda g, y, x: -g * tn.sin(x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "asin": lambda g, y, x: g / tn.sqrt((1 - x) * (1 + x)),
    "acos": lambda g, y, x: -g / tn.sqrt((1 - x) * (1 + x)),
    "atan": lambda g, y, x: g / (1 + x * x),
    "sinh": lambda g, y, x: g * tn.cosh(x),
    "cosh": lambda g, y, x: g * tn.sinh(x),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "asinh": lambda g, y, x: g / tn.sqrt(1 + x * x),
    "acosh": lambda g, y, x: g / tn.sqrt((x - 1) * (x + 1)),
    "atanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
    "erf": lambda g, y, x: g * (2 / math.sqrt(math.pi)) * tn.exp(-x * x),
    "sigmoid": lambda g, y, x: g * (y * (1 - y)),
}

_BY_OPERAND: dict[str, dict[int, Callable[..., Tensor]]] = {
    **{op: {0: rule} for op, rule in _UNARY.items()},
    "add": {0: lambda g, y, a, b: g, 1: lambda g, y, a, b: g},
    "sub": {0: lambda g, y, a, b: g, 1: lambda g, y, a, b: -g},
    "mul": {0: lambda g, y, a, b: g * b, 1: lambda g, y, a, b: g * a},
    "div": {0: lambda g, y, a, b: g / b, 1: lambda g, y, a, b: -(g / b) * y},
    "mod": {0: lambda g, y, a, b: g, 1: _of_divisor},
    "fmod": {0: lambda g, y, a, b: g, 1: _of_divisor},
    "pow": {0: _of_base, 1: _of_exponent},
    "min": {0: lambda g, y, a, b: _if_larger(g, b, a), 1: lambda g, y, a, b: _if_larger(g, a, b)},
    "max": {0: lambda g, y, a, b: _if_larger(g, a, b), 1: lambda g, y, a, b: _if_larger(g, b, a)},
    "where": {1: lambda g, y, c, a, b: tn.where(c, g, 0), 2: lambda g, y, c, a, b: tn.where(c, 0, g)},
    "dequantize": {2: lambda g, y, codes, zero, scale: g * tn.dequantize(codes, zero, tn.scalar(1, g.dtype))},
}


def of_map(prim: Map, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    return summed_to(_BY_OPERAND[prim.op][position](g, y, *xs), xs[position].shape)
