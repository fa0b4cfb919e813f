"""How narrow the operands of an integer product can be made, with the result still exact."""

import math

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT8, INT32, UINT8, DType
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.graph import Value
from onnxkiln.ir.indexing import Pad, View
from onnxkiln.tensor import Tensor

_INT16: DType = np.dtype(np.int16)


def narrow_operands(a: Tensor, b: Tensor, depth: Size) -> tuple[Tensor, Tensor]:
    """As int16 if they fit, and otherwise as int32: wrapping around commutes with sums and products."""
    fits = depth % 2 == 0 and max(_magnitude(a.value), _magnitude(b.value)) < 2**15
    return tn.cast(a, _INT16 if fits else INT32), tn.cast(b, _INT16 if fits else INT32)


def as_bytes(x: Tensor, zero: Tensor, b: Tensor, target: Target) -> tuple[Tensor, Tensor, Tensor] | None:
    """Matrices of bytes, and what to add to their product to get `(x - zero) @ b`.

    Without VNNI, x86 adds each pair of byte products in 16 bits, and saturates. So there this is only for
    weights in which no pair can reach the limit, as is true of those quantised with a reduced range.
    """
    if x.dtype not in (UINT8, INT8) or b.shape[-2] % 4 != 0:
        return None
    w = b.numpy()
    if w.min() < -128 or w.max() > 127:
        return None
    if target.byte_sums is None and np.abs(w[..., ::2, :] + w[..., 1::2, :]).max() * 255 >= 2**15:
        return None
    if x.dtype != (wanted := UINT8 if target.byte_sums is None else target.byte_sums):
        x, zero = tn.bitcast(tn.bitcast(x, UINT8) ^ 128, wanted), zero + (128 if wanted == UINT8 else -128)
    return x, tn.cast(b, INT8), -zero * tn.reduce_sum(b, -2, keepdims=True)


def _magnitude(value: Value) -> float:
    """A bound on the elements of an integer tensor, from how it was made: a byte less a zero point, say."""
    if (data := Tensor(value).known) is not None:
        return max(-int(data.min(initial=0)), int(data.max(initial=0)))
    lowest, highest = dtypes.limits(value.dtype)
    node, bound = value.node, math.inf
    if node is not None and value.dtype.kind == "i" and value.dtype.itemsize > 1:
        widening = isinstance(node.prim, Cast) and dtypes.is_integer(node.inputs[0].dtype)
        if widening or isinstance(node.prim, View | Pad):
            bound = max(map(_magnitude, node.inputs))
        elif isinstance(node.prim, Map) and node.prim.op == "sub":
            bound = sum(map(_magnitude, node.inputs))
    return min(bound, max(-lowest, highest))
