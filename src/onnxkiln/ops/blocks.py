"""Weights that are quantized in blocks along their last axis, each with a scale and a zero point."""

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT32, UINT8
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
    if zeros is not None:
        exact = INT32 if dtypes.is_integer(zeros.dtype) else scales.dtype
        codes = tn.cast(codes, exact) - tn.cast(tn.unsqueeze(zeros, -1) if zeros.rank else zeros, exact)
    weights = tn.cast(codes, scales.dtype) * tn.unsqueeze(scales, -1)
    return tn.narrow(tn.reshape(weights, [*rows, padded]), -1, 0, length)
