"""How narrow the operands of an integer product can be made, with the result still exact."""

import math
from typing import NamedTuple

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT8, INT32, UINT8, Array, DType
from onnxkiln.compiler.passes.codes import beneath_moves, operands
from onnxkiln.compiler.passes.quantized import BYTES
from onnxkiln.compiler.target import Target
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.graph import Value
from onnxkiln.ir.indexing import Pad, View
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul, Product
from onnxkiln.tensor import Tensor

_INT16: DType = np.dtype(np.int16)


class Operands(NamedTuple):
    """Their product, in int32, plus the corrections is the product that was asked for."""

    a: Tensor
    b: Tensor
    corrections: tuple[Tensor, ...] = ()


def narrow_operands(prim: Product, a: Tensor, b: Tensor, target: Target) -> Operands:
    """Bytes, int16 or int32, whichever hold them. Wrapping around commutes with sums and products."""
    if max(magnitude(a.value), magnitude(b.value)) >= 2**15:
        return Operands(tn.cast(a, INT32), tn.cast(b, INT32))
    found = _as_bytes(prim, b) if b.value.is_constant else None
    if found is None:
        return _grouped(prim, Operands(_cast_first(a, _INT16), _cast_first(b, _INT16)))
    w, offsets = found
    corrections = () if offsets is None else (_row_sums(prim, a, b) * _by_column(prim, offsets),)
    left = None if isinstance(prim, ConvTranspose) else _left_bytes(prim, a, w, target)
    if left is None:
        return _grouped(prim, Operands(_cast_first(a, _INT16), w, corrections))
    codes, zero = left
    totals = tn.reduce_sum(tn.cast(w, INT32), _depth_axes(prim, w), keepdims=True)
    return _grouped(prim, Operands(codes, w, (*corrections, -zero * _by_column(prim, totals))))


def _depth_axes(prim: Product, b: Tensor) -> tuple[int, ...]:
    """The right operand's axes that are summed over. The first holds the terms that are taken together."""
    if isinstance(prim, MatMul):
        return (b.rank - 2,)
    return (1 if isinstance(prim, Conv) else 0, *range(2, b.rank))


def _by_column(prim: Product, x: Tensor) -> Tensor:
    return x if isinstance(prim, MatMul) else tn.along(tn.reshape(x, [x.size]), 1, x.rank)


def _cast_first(x: Tensor, dtype: DType) -> Tensor:
    """A cast beneath the padding joins the kernel that computes `x`."""
    leaf, move = beneath_moves(x)
    return move(tn.cast(leaf, dtype), 0)


def _as_bytes(prim: Product, b: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weights as int8, and what was taken off each column to make them fit."""
    w, axes = b.numpy(), _depth_axes(prim, b)
    least, most = w.min(axes, keepdims=True).astype(INT32), w.max(axes, keepdims=True).astype(INT32)
    if least.min() >= -128 and most.max() <= 127:
        return tn.cast(b, INT8), None
    if (most - least).max() > 255 or isinstance(prim, ConvTranspose):
        return None
    offsets = tn.constant(least + 128)
    return tn.cast(tn.cast(b, INT32) - offsets, INT8), offsets


def _row_sums(prim: Product, a: Tensor, b: Tensor) -> Tensor:
    """The product with weights that are all 1."""
    a = tn.cast(a, INT32)
    if not isinstance(prim, Conv):
        return tn.reduce_sum(a, -1, keepdims=True)
    (batch, features, *positions), (_, channels, *taps), groups = prim.shape, b.shape, prim.groups
    leaf = _cast_first(a, _INT16)
    pixels = tn.reduce_sum(tn.cast(tn.reshape(leaf, [batch, groups, channels, *a.shape[2:]]), INT32), 2)
    sums = tn.reduce_sum(
        tn.windows(pixels, taps, prim.strides, prim.dilations), range(a.rank, a.rank + len(taps))
    )
    if groups == 1:
        return sums
    spread = tn.broadcast_to(tn.unsqueeze(sums, 2), [batch, groups, features // groups, *positions])
    return tn.reshape(spread, prim.shape)


def centred_bytes(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """If `x` is bytes less a zero point: those bytes, padded with that point, and the point in int32."""
    leaf, move = beneath_moves(x)
    wide, zero = operands(leaf, Map, "sub") or (leaf, tn.constant(0, INT32))
    codes = next(iter(operands(wide, Cast)), None)
    if codes is None or codes.dtype not in BYTES or leaf.dtype != INT32 or codes.shape != leaf.shape:
        return None
    if not _is_within(zero, codes.dtype) or (zero.size != 1 and leaf.value is not x.value):
        return None
    return move(codes, zero), zero if zero.size != 1 else tn.reshape(zero, [])


def _is_within(zero: Tensor, dtype: DType) -> bool:
    if not zero.value.is_constant:
        return any(source.dtype == dtype for source in operands(beneath_moves(zero)[0], Cast))
    lowest, highest = dtypes.limits(dtype)
    return bool(lowest <= zero.numpy().min() and zero.numpy().max() <= highest)


def _left_bytes(prim: Product, a: Tensor, w: Tensor, target: Target) -> tuple[Tensor, Tensor] | None:
    """The left operand as the bytes that the target multiplies, and its zero point."""
    if (found := centred_bytes(a)) is None:
        return None
    codes, zero = found
    if zero.size != 1 and not (isinstance(prim, MatMul) and zero.shape[-1] == 1):
        return None
    if target.byte_sums is None and (
        not target.byte_pairs or _may_saturate(np.moveaxis(w.numpy(), _depth_axes(prim, w)[0], 0))
    ):
        return None
    if codes.dtype == (wanted := target.byte_sums or UINT8):
        return codes, zero
    leaf, move = beneath_moves(a)
    (own,) = operands((operands(leaf, Map, "sub") or [leaf])[0], Cast)
    zero += 128 if wanted == UINT8 else -128
    return move(tn.bitcast(tn.bitcast(own, UINT8) ^ 128, wanted), zero), zero


def _may_saturate(w: Array) -> bool:
    """Without VNNI, x86 adds each pair of byte products in 16 bits. A reduced range stays within that."""
    even = len(w) // 2 * 2
    return int(np.abs(w[:even:2].astype(_INT16) + w[1:even:2]).max(initial=0)) * 255 >= 2**15


def _grouped(prim: Product, given: Operands) -> Operands:
    """CPUs multiply 32 bits of the left operand at once, so the depth is padded to whole such groups."""
    a, b, group = given.a, given.b, 4 // given.a.dtype.itemsize
    if isinstance(prim, MatMul):
        more = -a.shape[-1] % group
        return Operands(tn.pad(a, [(0, more)]), tn.pad(b, [(0, more), (0, 0)]), given.corrections)
    assert isinstance(prim, Conv | ConvTranspose)
    channels = a.shape[1] // prim.groups
    if (more := -channels % group) == 0:
        return given

    def padded(x: Tensor, axis: int) -> Tensor:
        before, groups, after = x.shape[:axis], x.shape[axis] // channels, x.shape[axis + 1 :]
        x = tn.pad(tn.reshape(x, [*before, groups, channels, *after]), [(0, more), *[(0, 0)] * len(after)])
        return tn.reshape(x, [*before, groups * (channels + more), *after])

    if isinstance(channels, dims.Dim):
        return Operands(tn.cast(a, INT32), tn.cast(b, INT32), given.corrections)
    return Operands(padded(a, 1), padded(b, _depth_axes(prim, b)[0]), given.corrections)


def magnitude(value: Value) -> float:
    """A bound on the elements of an integer tensor, from how it was made: a byte less a zero point, say."""
    lowest, highest = dtypes.limits(value.dtype)
    node, bound = value.node or value.recipe, math.inf
    if node is not None and value.dtype.kind == "i" and value.dtype.itemsize > 1:
        widening = isinstance(node.prim, Cast) and dtypes.is_integer(node.inputs[0].dtype)
        if widening or isinstance(node.prim, View | Pad):
            bound = max(map(magnitude, node.inputs))
        elif isinstance(node.prim, Map) and node.prim.op == "sub":
            bound = sum(map(magnitude, node.inputs))
    if value.is_constant and bound >= 2**15 and value.dtype.itemsize > 1:
        data = Tensor(value).numpy()
        return max(-int(data.min(initial=0)), int(data.max(initial=0)))
    return min(bound, max(-lowest, highest))
