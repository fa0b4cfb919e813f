"""Weights that are quantized in blocks along their last axis, each with a scale and a zero point."""

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT8, UINT8
from onnxkiln.dims import Size
from onnxkiln.tensor import Tensor


def unpack_codes(data: Tensor, bits: int, count: Size) -> Tensor:
    """The first `count` codes of each row of bytes, from the low bits up.

    At 8 bits each element is a code already, and may have any type.
    """
    if bits < 8:
        shifts = tn.constant(np.arange(0, 8, bits), UINT8)
        codes = (tn.unsqueeze(data, -1) >> shifts) & (2**bits - 1)
        data = tn.reshape(codes, [*data.shape[:-1], data.shape[-1] * (8 // bits)])
    return tn.narrow(data, -1, 0, count)


def dequantize_blocks(
    data: Tensor, scales: Tensor, zeros: Tensor | None, *, bits: int = 8, block_size: Size, length: Size
) -> Tensor:
    """`(codes - zero) * scale`, of shape [..., length], in the type that the scales compute in.

    `data` is as `unpack_codes` takes it, and its last block may be partial. `scales` is [..., blocks].
    `zeros` is a scalar or has the shape of `scales`: unpacked codes, or floats.
    """
    *rows, blocks = scales.shape
    scales, padded = tn.widen(scales), blocks * block_size
    data = tn.pad(data, [(0, padded * bits // 8 - data.shape[-1])])
    codes = tn.reshape(unpack_codes(data, bits, padded), [*rows, blocks, block_size])
    zeros = tn.scalar(0, codes.dtype) if zeros is None else tn.unsqueeze(zeros, -1) if zeros.rank else zeros
    weights = tn.dequantize(codes, zeros, tn.unsqueeze(scales, -1))
    return tn.narrow(tn.reshape(weights, [*rows, padded]), -1, 0, length)


def rounded_to_bytes(x: Tensor, block_size: int) -> Tensor:
    """`x`, padded to whole blocks along its last axis, with each block quantized to int8 and back."""
    blocks = dims.ceil_div(x.shape[-1], block_size)
    x = tn.reshape(tn.pad(x, [(0, blocks * block_size - x.shape[-1])]), [*x.shape[:-1], blocks, block_size])
    scales, zero = tn.reduce_max(abs(x), -1, keepdims=True) / 127, tn.scalar(0, INT8)
    rounded = tn.dequantize(tn.quantize(x / scales, zero), zero, scales)
    return tn.reshape(rounded, [*x.shape[:-2], blocks * block_size])
