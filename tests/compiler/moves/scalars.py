"""Moves that work on one element at a time, in every type."""

import ml_dtypes
import numpy as np
from compiler.moves import need
from support import node

from onnxkiln.base import dtypes

_UNARY = {
    "f": """Relu Tanh Sigmoid Neg Erf Sin Cos Atan Asinh Sinh Cosh LeakyRelu Abs Exp Elu Selu Softplus
        Softsign HardSigmoid HardSwish Gelu Mish Celu Floor Ceil Round Sign Reciprocal ThresholdedRelu
        Shrink IsNaN IsInf""",
    "i": "Neg Abs Sign Relu BitwiseNot",
    "u": "Abs Sign BitwiseNot",
    "b": "Not Identity",
}
_WHOLE = "Add Sub Mul Div Mod Max Min BitwiseAnd BitwiseOr BitwiseXor"
_BINARY = {
    "f": "Add Add Sub Mul Mul Div Max Min PRelu Sum Mean",
    "i": f"{_WHOLE} Pow",
    "u": _WHOLE,
    "b": "And Or Xor Equal",
}
_NARROW = [each for each in dtypes.NAMES if dtypes.is_numeric(each) and dtypes.is_narrow(each)]


def kind(array):
    return "f" if dtypes.is_float(array.dtype) else array.dtype.kind


def unary(g, x, y, like=None):
    """`like` has the type of an `x` that is not a value of the graph yet."""
    need((letter := kind(g[like or x])) in _UNARY)
    return [node(g.one_of(_UNARY[letter]), x, y)]


def positive(g, x, y, like=None):
    half = g.constant(0.5, g[like or x].dtype)
    power = g.weights(like) if like else g.operand(x)
    last = g.random.choice([("Sqrt", f"{y}p"), ("Log", f"{y}p"), ("Pow", f"{y}p {power}")])
    return [node("Abs", x, f"{y}a"), node("Add", f"{y}a {half}", f"{y}p"), node(*last, y)]


def _divided(g, op, a, b, y, like, **attributes):
    """An integer divisor of 0 is an error, and so becomes 1."""
    if kind(g[like]) not in "iu":
        return [node(op, f"{a} {b}", y, **attributes)]
    return [
        node("Equal", f"{b} {g.constant(0, g[like].dtype)}", f"{y}z"),
        node("CastLike", f"{y}z {b}", f"{y}o"),
        node("Add", f"{b} {y}o", f"{y}d"),
        node(op, f"{a} {y}d", y, **attributes),
    ]


def binary(g, x, y):
    need(kind(g[x]) in _BINARY)
    op, operands = g.one_of(_BINARY[kind(g[x])]), g.random.sample([x, g.operand(x)], 2)
    return _divided(g, op, *operands, y, x) if op in ("Div", "Mod") else [node(op, " ".join(operands), y)]


def by_scalar(g, x, y):
    """These are the constants that a compiler is tempted to simplify."""
    number = g.constant(np.array(g.random.choice([0, 1, -1, 2, 3, 8])).astype(g[x].dtype), None)
    return [node(g.one_of("Add Sub Mul Div Pow Max Min"), " ".join(g.random.sample([x, number], 2)), y)]


def remainder(g, x, y):
    return _divided(g, "Mod", x, g.operand(x), y, x, fmod=1)


def shift(g, x, y):
    return [node("BitShift", f"{x} {g.operand(x)}", y, direction=g.one_of("LEFT RIGHT"))]


def compare(g, x, y):
    return [node(g.one_of("Less LessOrEqual Greater GreaterOrEqual Equal"), f"{x} {g.operand(x)}", y)]


def is_zero(g, x, y):
    """A partial convolution finds its holes in this way."""
    return [node("Equal", f"{x} {g.constant(0, g[x].dtype)}", f"{y}z"), node("CastLike", f"{y}z {x}", y)]


def where(g, x, y):
    return [*compare(g, g.pick(), f"{y}c"), node("Where", f"{y}c {g.operand(x)} {x}", y)]


def clip(g, x, y):
    low, high = (g.random.choice(["_", g.weights(x)]) for _ in range(2))
    return [node("Clip", f"{x} {low} {high}", y)]


def cast(g, x, y):
    return [node("Cast", x, y, to=g.code(g.random.choice(g.types)))]


def cast_like(g, x, y):
    return [node("CastLike", f"{x} {g.pick()}", y)]


def narrow(g, x, y):
    """There and back, since few operators take these types."""
    need(g.exotic)
    to = g.code(g.random.choice([*_NARROW, ml_dtypes.int4, ml_dtypes.uint4]))
    view = g.random.choice([node(op, f"{y}n", f"{y}v") for op in ("Identity", "Transpose")])
    back = g.code(g.random.choice(g.types))
    return [node("Cast", x, f"{y}n", to=to, saturate=g.flag()), view, node("Cast", f"{y}v", y, to=back)]


def quantize(g, x, y):
    types = [np.int8, np.uint8, *[np.int16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn] * g.exotic]
    dtype, axis = np.dtype(g.random.choice(types)), g.axis(x)
    shape = g.random.choice([(), g[x].shape[axis : axis + 1]])
    scale = g.constant(np.full(shape, g.random.choice([1 / 64, 0.25])), g[x].dtype)
    zero = g.constant(np.full(shape, 0 if dtypes.is_float(dtype) else g.random.randint(0, 5)), dtype)
    if dtype.kind in "iu" and g.flag():
        return [node("QuantizeLinear", f"{x} {scale} {zero}", y, axis=axis)]
    return [
        node("QuantizeLinear", f"{x} {scale} {zero}", f"{y}q", axis=axis),
        node("DequantizeLinear", f"{y}q {scale} {zero}", y, axis=axis),
    ]


CHAINED = [unary, binary]
ON_IMAGES = [unary, unary, binary, is_zero]
FUSED = [*[binary] * 6, *[unary] * 3, *[cast, where] * 2, positive, by_scalar, clip, quantize]
MOVES = [*[unary, cast] * 4, *[binary] * 8, *[by_scalar, where] * 2]
MOVES += [positive, remainder, shift, compare, clip, cast_like, narrow, quantize]
