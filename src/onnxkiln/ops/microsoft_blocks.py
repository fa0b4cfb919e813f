"""The products and the lookup of `com.microsoft` whose weights are quantized in blocks."""

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, INT64, UINT8
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, UnsupportedError
from onnxkiln.ops.blocks import dequantize_blocks, rounded_to_bytes, unpack_codes
from onnxkiln.ops.broadcasting import exactly
from onnxkiln.ops.microsoft_layers import biased
from onnxkiln.ops.microsoft_signatures import microsoft_op
from onnxkiln.ops.registry import choice
from onnxkiln.tensor import Tensor

_IN_BYTES = 4
"""The `accuracy_level` that allows int8 activations. At any other, float32 is at least what was asked for."""
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.array(
    [
        [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0],
        [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0],
    ],
    np.float32,
).ravel()
"""What the 16 codes of bitsandbytes stand for: a small float, or quantiles of the normal distribution."""


def _check_block_size(block_size: int) -> None:
    if block_size < 16 or block_size.bit_count() != 1:
        raise ModelError(f"the attribute 'block_size' is {block_size}; expected a power of 2, 16 or more")


def _check_product(a: Tensor, **lengths: int) -> None:
    """The first of the lengths is the one that is summed over."""
    for name, length in lengths.items():
        if length < 1:
            raise ModelError(f"the attribute '{name}' is {length}; expected a positive number")
    name, depth = next(iter(lengths.items()))
    fits = a.rank > 0 and dims.eq(a.shape[-1], depth)
    tn.require(fits, "a has shape {}, but the attribute '" + name + "' is {}", a.shape, depth)


def _table(name: str, x: Tensor, rows: int, columns: int) -> Tensor:
    """Some quantizers write it flat."""
    flat = x.rank == 1 and dims.eq(x.size, rows * columns)
    fits = dims.any_of(flat, x.rank == 2 and dims.all_of(*map(dims.eq, x.shape, (rows, columns))))
    tn.require(fits, name + " has shape {}; expected {} or {}", x.shape, [rows, columns], [rows * columns])
    return tn.reshape(x, [rows, columns])


def _zero_points(given: Tensor | None, bits: int, rows: int, blocks: int) -> Tensor:
    if given is None:
        return tn.scalar(2 ** (bits - 1), UINT8)
    if given.dtype != UINT8:
        return _table("zero_points", given, rows, blocks)
    return unpack_codes(_table("zero_points", given, rows, -(-blocks * bits // 8)), bits, blocks)


def _groups(g_idx: Tensor, depth: int, blocks: int, block_size: int) -> Tensor:
    """The block whose scale each column takes."""
    fits = g_idx.rank == 1 and dims.any_of(*(dims.eq(g_idx.size, n) for n in (depth, blocks * block_size)))
    tn.require(fits, "g_idx has shape {}; expected [{}]", g_idx.shape, depth)
    groups = tn.narrow(g_idx, 0, 0, depth)
    tn.require_all((groups >= 0) & (groups < blocks), f"g_idx names a block outside 0 to {blocks - 1}")
    return groups


@microsoft_op("MatMulNBits", "FUFZIF")
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Tensor:
    choice("accuracy_level", accuracy_level, 0, 1, 2, 3, 4)
    choice("bits", bits, 2, 4, 8)
    if weight_prepacked:
        raise UnsupportedError("'weight_prepacked' is a GPU's layout; quantise the model without it")
    _check_block_size(block_size)
    _check_product(a, K=K, N=N)
    blocks, width = -(-K // block_size), block_size * bits // 8
    if b.size == 0 and b.rank == 3 and all(n in (0, full) for n, full in zip(b.shape, (N, blocks, width))):
        return biased(tn.full([*a.shape[:-1], N], 0, a.dtype), bias)  # an optional projection, left out
    data = tn.reshape(exactly("b", b, (N, blocks, width)), [N, blocks * width])
    scales, zeros = _table("scales", scales, N, blocks), _zero_points(zero_points, bits, N, blocks)
    if g_idx is not None:
        groups = _groups(g_idx, K, blocks, block_size)
        scales, zeros = (tn.gather(x, [groups], 1) if x.rank else x for x in (scales, zeros))
        data, bits, block_size = unpack_codes(data, bits, K), 8, 1
    if accuracy_level == _IN_BYTES and a.dtype == FLOAT32 and zeros.dtype == UINT8:
        a = rounded_to_bytes(a, block_size)
    weights = dequantize_blocks(data, scales, zeros, bits=bits, block_size=block_size, length=a.shape[-1])
    return biased(tn.matmul(a, tn.transpose(weights, (1, 0))), bias)


@microsoft_op("MatMulBnb4", "FUF")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """The blocks run over the flattened [N, K] weights, and a byte's high bits come first."""
    choice("quant_type", quant_type, 0, 1)
    choice("training_mode", training_mode, 0, 1)  # it only keeps a runtime from packing the weights
    _check_block_size(block_size)
    _check_product(a, **({"K": K, "N": N} if transB else {"N": N, "K": K}))
    b, absmax = exactly("b", b, [(N * K + 1) // 2]), exactly("absmax", absmax, [-(-N * K // block_size)])
    codes = unpack_codes((b << 4) | (b >> 4), 4, N * K)
    levels = tn.pick(tn.constant(_NF4 if quant_type else _FP4, a.dtype), tn.cast(codes, INT64))
    weights = tn.reshape(dequantize_blocks(levels, absmax, None, block_size=block_size, length=N * K), [N, K])
    return tn.matmul(a, tn.transpose(weights, (1, 0)) if transB else weights)


def _with_length(x: Tensor, axis: int, length: Size) -> list[Size]:
    return [length if i == axis else n for i, n in enumerate(x.shape)]


def _packed_bits(data: Tensor, bits: int, gather_axis: int, quantize_axis: int) -> int:
    """The bits of a code that shares its element with others, or else 8."""
    if data.dtype != UINT8:
        choice("bits", bits, *([4] if dtypes.is_integer(data.dtype) else [2, 4, 8]))  # floats have their own
        return 8
    choice("bits", bits, 2, 4, 8)
    if bits < 8 and not gather_axis < quantize_axis == data.rank - 1:
        raise ModelError(
            f"gather_axis is {gather_axis} and quantize_axis is {quantize_axis}; packed bytes are quantized"
            " along their last axis, and gathered along another"
        )
    return bits


@microsoft_op("GatherBlockQuantized", "TNFT", widen=False)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the gathered rows are dequantized. Unlike in Gather, an index out of range gives zeros."""
    rows, axis = tn.normal_axis(gather_axis, data.rank), tn.normal_axis(quantize_axis, data.rank)
    packing, is_float = _packed_bits(data, bits, rows, axis), dtypes.is_float(data.dtype)
    if block_size or not is_float:
        _check_block_size(block_size)
    length = data.shape[axis] * (8 // packing)
    width = block_size or dims.maximum(length, 1)
    blocks = dims.ceil_div(length, width)
    shape = _with_length(data, axis, blocks)
    if is_float and scales.rank == data.rank:  # the rows of a table of floats may share their scales
        shared = [shape[i] if n == 1 and i != axis else n for i, n in enumerate(scales.shape)]
        scales = tn.broadcast_to(scales, shared)
    scales = exactly("scales", scales, shape)
    if zero_points is not None:
        if is_float:
            raise ModelError(f"data of type {dtypes.NAMES[data.dtype]} takes no zero_points")
        packed = _with_length(data, axis, dims.ceil_div(blocks * packing, 8))
        zero_points = exactly("zero_points", zero_points, packed)

    indices, count = tn.cast(indices, INT64), data.shape[rows]
    inside = (indices >= -count) & (indices < count)
    indices = tn.where(inside, tn.where(indices < 0, indices + count, indices), 0)
    if rows == axis:  # each gathered code is then a block of its own
        groups, width, length = indices / width, 1, 1
    else:
        groups = indices
    place = axis + (indices.rank - 1 if axis > rows else 0)

    def gathered(table: Tensor, at: Tensor) -> Tensor:
        """With the quantized axis last."""
        x = tn.gather(table, [at], rows)
        return tn.unsqueeze(x, -1) if rows == axis else tn.move_axis(x, place, -1)

    codes, scales = gathered(data, indices), gathered(scales, groups)
    zeros = tn.scalar(2 ** (bits - 1), UINT8) if data.dtype == UINT8 else None
    if zero_points is not None:
        zeros = unpack_codes(gathered(zero_points, groups), packing, scales.shape[-1])
    y = dequantize_blocks(codes, scales, zeros, bits=packing, block_size=width, length=length)
    y = tn.squeeze(y, -1) if rows == axis else tn.move_axis(y, -1, place)
    inside = tn.reshape(inside, [*inside.shape, *[1] * (data.rank - 1 - rows)])
    return tn.cast_lazily(tn.where(inside, y, 0), scales.dtype)
