"""Take subnormal numbers out of a product, without changing its result.

Weight decay leaves whole input channels of some trained layers with subnormal weights, and Intel's CPUs take
over a hundred cycles to multiply by one. Such a channel's weights are scaled up by a power of two and its
inputs down, so each term keeps its value. An input that would turn subnormal becomes 0: its terms are below
half of the smallest number, and so would have been rounded away.
"""

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, Array, is_float
from onnxkiln.ir.kernels import Conv, MatMul, Product
from onnxkiln.tensor import Tensor, trace

_CHUNK = 1 << 14


def rebalanced(prim: Product, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    if w.dtype not in (FLOAT32, FLOAT64):
        return x, w
    info = np.finfo(w.dtype)
    lift = 2.0 ** (info.nmant + 1)
    if not any(_has_any_below(array, lift**-2) for array in trace.ingredients(w.value)):
        return x, w  # which spares `infer_sizes` from computing the weights
    weights = w.numpy()
    channels = _by_channel(prim, weights)
    peaks = np.maximum(channels.max((1, 3)), -channels.min((1, 3)))
    groups, faint = np.nonzero(peaks < lift**-2)
    suspects = np.abs(channels[groups, :, faint])
    if not ((suspects > 0) & (suspects < info.smallest_normal)).any():
        return x, w

    scales = np.ones_like(peaks)
    scales[groups, faint] = lift
    lifted = (channels * scales[:, None, :, None]).reshape(weights.shape)
    scales = scales.reshape(-1, *[1] * (0 if isinstance(prim, MatMul) else x.rank - 2))
    floors = np.where(scales == 1, 0, scales * info.smallest_normal)
    kept = tn.where(abs(x) < tn.constant(floors, x.dtype), 0, x)
    return kept * tn.constant(1 / scales, x.dtype), tn.constant(lifted, w.dtype)


def _has_any_below(array: Array, bound: float) -> bool:
    """Zeros do not count."""
    if not is_float(array.dtype):
        return False
    chunks = np.nditer(
        array,
        ["external_loop", "buffered", "zerosize_ok"],
        None,
        [FLOAT64],
        casting="unsafe",
        buffersize=_CHUNK,
    )
    return any(((sizes < bound) & (sizes > 0)).any() for sizes in map(np.abs, chunks))


def _by_channel(prim: Product, weights: Array) -> Array:
    """A view whose first and third axes together count the input's channels."""
    if isinstance(prim, MatMul):
        return weights.reshape(1, -1, *weights.shape[-2:])
    if isinstance(prim, Conv):
        return weights.reshape(prim.groups, len(weights) // prim.groups, weights.shape[1], -1)
    return weights.reshape(len(weights), 1, 1, -1)
