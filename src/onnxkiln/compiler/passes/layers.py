"""Whole quantised layers, for microcontrollers: a product of bytes, a bias, a clamp and the next codes.

Layers share two hand-written kernels, which need no floats and no padded copy. So the code does not grow with
the model. What this rule declines takes the usual way, through `Contract`.
"""

from dataclasses import dataclass, replace

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT8, INT32, Array, DType
from onnxkiln.compiler.passes.codes import number_in, on_behalf_of, operands, producer
from onnxkiln.compiler.passes.integers import centred_bytes
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.compiler.passes.quantized import BYTES
from onnxkiln.dims import Shape
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.graph import Fact, Node, Prim, Value
from onnxkiln.ir.indexing import Pad
from onnxkiln.ir.kernels import Conv, MatMul
from onnxkiln.tensor import Tensor, trace

_BIAS_ERROR = 2.0**-8
"""In codes: the most that rounding a bias to a whole number of the sum's steps may change a result by."""


@dataclass(frozen=True)
class Layer(Prim):
    """A convolution of the codes [images, height, width, channels], to codes of this shape and type.

    Its other operands are the weights and a `kiln_layer`, both as `kiln_layers.h` reads them. Taps outside
    the image, which starts after `before`, add nothing.
    """

    shape: Shape
    dtype: DType
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    groups: int

    def infer(self, *inputs: Value) -> Fact:
        return self.dtype, self.shape

    def is_depthwise(self, channels: dims.Size) -> bool:
        return 1 < self.groups == channels == self.shape[-1]


@dataclass(frozen=True)
class _Epilogue:
    """`clip(scale * x + offset, low, high)`, for a value on the way from a product's sums to `quantize`."""

    x: Tensor
    scale: Array
    offset: Array
    low: float = -np.inf
    high: float = np.inf

    def from_operand(self) -> "_Epilogue | None":
        """The same result, from one primitive earlier."""
        node, scale, offset = self.x.value.node, self.scale, self.offset
        inputs = [] if node is None else list(map(Tensor, node.inputs))
        varying = [x for x in inputs if not x.value.is_constant]
        if node is None or len(varying) != 1 or (x := varying[0]).shape != self.x.shape:
            return None
        if isinstance(node.prim, Cast):
            return replace(self, x=x) if (x.dtype, self.x.dtype) == (INT32, dtypes.FLOAT32) else None
        if not isinstance(node.prim, Map) or node.prim.op not in ("add", "mul", "dequantize", "min", "max"):
            return None
        match node.prim.op, [each.numpy().astype(np.float64) for each in inputs if each is not x]:
            case "add", [bias]:
                return replace(self, x=x, offset=offset + scale * bias)
            case "mul", [factor] if x.dtype == dtypes.FLOAT32:
                return replace(self, x=x, scale=scale * factor)
            case "dequantize", [zero, factor] if x is inputs[0] and not zero.any():
                return replace(self, x=x, scale=scale * factor)
            case "min" | "max" as op, [limit] if (scale > 0).all():
                bounds = np.unique(np.clip(scale * limit + offset, self.low, self.high))
                if len(bounds) == 1 and not np.isnan(bound := bounds.item()):
                    return replace(self, x=x, low=bound) if op == "max" else replace(self, x=x, high=bound)
        return None


@rule(Op(Map, "steps", Constant("zero"), op="quantize"))
def whole_layer(match: Match[Map], steps: Tensor, zero: Tensor) -> Tensor | None:
    if zero.dtype not in BYTES or zero.size != 1 or steps.shape != match.prim.shape:
        return None
    epilogue = _Epilogue(steps, np.ones(()), np.zeros(()))
    with np.errstate(all="ignore"):
        while (earlier := epilogue.from_operand()) is not None:
            epilogue = earlier
    node = epilogue.x.value.node
    if node is None or epilogue.x.dtype != INT32 or not isinstance(node.prim, Conv | MatMul):
        return None
    with on_behalf_of(node):
        return _layer(node, epilogue, zero) if node.inputs[1].is_constant else None


def _layer(node: Node, epilogue: _Epilogue, zero: Tensor) -> Tensor | None:
    (a, b), product = map(Tensor, node.inputs), node.prim
    assert isinstance(product, Conv | MatMul)
    axis = 1 if isinstance(product, Conv) else a.rank - 1
    a, before = _unpadded(a) if isinstance(product, Conv) else (a, ())
    w, found = _filters(product, b), centred_bytes(a)
    if w is None or found is None or (input_zero := number_in(found[1])) is None:
        return None
    if (rescaling := _rescaling(epilogue, w, axis)) is None:
        return None

    x, (features, _, *taps) = tn.move_axis(found[0], axis, -1), w.shape
    last = (*product.shape[:axis], *product.shape[axis + 1 :], features)
    if isinstance(product, Conv):
        x = tn.reshape(x, [x.shape[0], *(1, *x.shape[1:])[-3:]])
        steps = (1, *product.strides)[-2:], (1, *product.dilations)[-2:]
        shape = (last[0], *(1, *last[1:])[-3:])
        prim = Layer(shape, zero.dtype, tuple(taps), *steps, (0, *before)[-2:], product.groups)
    else:
        x = tn.reshape(x, [dims.product(last[:-1]), 1, 1, x.shape[-1]])
        prim = Layer((*x.shape[:-1], features), zero.dtype, (1, 1), (1, 1), (1, 1), (0, 0), 1)

    channels, flip, output_zero = int(x.shape[-1]), 128 if x.dtype == INT8 else 0, zero.numpy().item()
    limits = np.clip(np.rint([epilogue.low, epilogue.high]) + output_zero, *dtypes.limits(zero.dtype))
    geometry = [channels, features, prim.groups, *taps, *prim.strides, *prim.dilations]
    table = np.array([*geometry, flip, input_zero + flip, output_zero, *limits, *rescaling], INT32)
    packed = _by_channels(w) if prim.is_depthwise(channels) else _by_columns(w, prim.groups)
    y = Tensor(trace.apply(prim, x.value, tn.constant(packed).value, tn.constant(table).value))
    return tn.move_axis(tn.reshape(y, last), -1, axis)


def _unpadded(x: Tensor) -> tuple[Tensor, Shape]:
    """A convolution's input without its padding of zeros, and how much of that came before each axis."""
    node, padded = producer(x), operands(x, Pad)
    has_zeros = len(padded) == 2 and number_in(padded[1]) == 0
    if node and isinstance(node.prim, Pad) and has_zeros and padded[0].shape[:2] == x.shape[:2]:
        return padded[0], node.prim.before[2:]
    return x, (0,) * (x.rank - 2)


def _filters(product: Conv | MatMul, b: Tensor) -> Array | None:
    """The weights as int8 [features, channels, height, width], if they fit that."""
    w = b.numpy()
    if isinstance(product, MatMul):
        if not w.size or w.size != w.shape[-2] * w.shape[-1]:
            return None
        w = w.reshape(w.shape[-2:]).T[:, :, None]
    if not w.size or w.ndim not in (3, 4) or w.min() < -128 or w.max() > 127:
        return None
    return w.astype(INT8).reshape(*w.shape[:2], -1, w.shape[-1])


def _rescaling(epilogue: _Epilogue, w: Array, axis: int) -> list[int] | None:
    """The layer's left shift, and then each column's `kiln_rescaling`. None if 32 bits could overflow."""
    shape = [len(w) if each == axis else 1 for each in range(epilogue.x.rank)]
    if np.broadcast_shapes(shape, epilogue.scale.shape, epilogue.offset.shape) != tuple(shape):
        return None
    scale, offset = (np.broadcast_to(x, shape).ravel() for x in (epilogue.scale, epilogue.offset))
    if not ((scale > 2.0**-100) & (scale < 2.0**28) & np.isfinite(offset)).all():
        return None
    bias = np.rint(offset / scale)
    mantissa, exponent = np.frexp(scale.astype(np.float32))
    left = max(int(exponent.max()) + 2, 0)
    reach = 255 * np.abs(w.astype(np.int64)).sum((1, 2, 3)) + np.abs(bias)
    if reach.max() * 2**left >= 2**31 or np.abs(bias * scale - offset).max() > _BIAS_ERROR:
        return None
    factor = np.ldexp(mantissa, 31).astype(np.int64) | np.minimum(left - exponent - 2, 31)
    return [left, *np.stack([bias.astype(np.int64), factor], 1).ravel().tolist()]


def _padded(x: Array, *multiples: int) -> Array:
    return np.pad(x, [(0, -length % multiple) for length, multiple in zip(x.shape, multiples)])


def _by_columns(w: Array, groups: int) -> Array:
    w = _padded(np.moveaxis(w, 1, -1).reshape(groups, len(w) // groups, -1), 1, 2, 4)
    return w.reshape(groups, w.shape[1] // 2, 2, -1, 4).swapaxes(2, 3)[..., [0, 2, 1, 3]].ravel()


def _by_channels(w: Array) -> Array:
    w = _padded(w.reshape(len(w), -1), 4, 1)
    return w.reshape(len(w) // 4, 4, -1).swapaxes(1, 2).ravel()
