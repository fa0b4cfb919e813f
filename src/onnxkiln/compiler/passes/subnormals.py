"""Take subnormal numbers out of a product, without changing its result.

Weight decay leaves whole input channels of some trained layers with subnormal weights, and Intel's CPUs take
over a hundred cycles to multiply by one. Such a channel's weights are scaled up by a power of two and its
inputs down, so each term keeps its value. An input that would turn subnormal becomes 0: its terms are below
half of the smallest number, and so would have been rounded away.
"""

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, is_float
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.ir import constants
from onnxkiln.ir.graph import Value
from onnxkiln.ir.kernels import Conv, MatMul, Product
from onnxkiln.ir.slabs import slabs_of
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply

_CHUNK = 1 << 16


@rule(Op(Product, "x", Constant("w")))
def scale_out_subnormals(match: Match[Product], x: Tensor, w: Tensor) -> Tensor | None:
    if w.dtype not in (FLOAT32, FLOAT64):
        return None
    prim, info = match.prim, np.finfo(w.dtype)
    lift = 2.0 ** (info.nmant + 1)
    sources = (value for value in constants.ingredients([w.value]) if not constants.operands_of(value))
    if not any(_has_any_below(value, lift**-2) for value in sources):
        return None  # without having computed the weights
    weights = w.numpy()
    channels = _by_channel(prim, weights)
    peaks = np.maximum(channels.max((1, 3)), -channels.min((1, 3)))
    groups, faint = np.nonzero(peaks < lift**-2)
    suspects = np.abs(channels[groups, :, faint])
    if not ((suspects > 0) & (suspects < info.smallest_normal)).any():
        return None

    scales = np.ones_like(peaks)
    scales[groups, faint] = lift
    lifted = (channels * scales[:, None, :, None]).reshape(weights.shape)
    scales = scales.reshape(-1, *[1] * (0 if isinstance(prim, MatMul) else x.rank - 2))
    floors = np.where(scales == 1, 0, scales * info.smallest_normal)
    kept = tn.where(abs(x) < tn.constant(floors, x.dtype), 0, x)
    return apply(prim, kept * tn.constant(1 / scales, x.dtype), tn.constant(lifted, w.dtype))


def _has_any_below(constant: Value, bound: float) -> bool:
    """Zeros do not count."""
    if not is_float(constant.dtype) or constant.dtype == FLOAT16:
        return False
    flats = (part.ravel("K") for part in slabs_of(constant) or [constants.evaluate(constant)])
    chunks = (np.abs(flat[start : start + _CHUNK]) for flat in flats for start in range(0, flat.size, _CHUNK))
    return any(np.any(sizes[sizes < bound]) for sizes in chunks)


def _by_channel(prim: Product, weights: Array) -> Array:
    """A view whose first and third axes together count the input's channels."""
    if isinstance(prim, MatMul):
        return weights.reshape(1, -1, *weights.shape[-2:])
    if isinstance(prim, Conv):
        return weights.reshape(prim.groups, len(weights) // prim.groups, weights.shape[1], -1)
    return weights.reshape(len(weights), 1, 1, -1)
