"""Winograd's convolution: evaluate a tile and the taps at a few points, multiply there, and interpolate.

A 3x3 convolution then takes a quarter of the multiplications. But each output gets a rounding error in
proportion to all the terms of its tile, and not just to its own. So this is only for weights that treat all
inputs roughly alike, and `kiln_winograd.h` sums directly any tile whose inputs are not of like size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, Array
from onnxkiln.compiler.passes.narrow import stored_form
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size
from onnxkiln.ir.graph import Fact, Prim, Value, numbers
from onnxkiln.ir.indexing import Pad
from onnxkiln.ir.kernels import Conv
from onnxkiln.ir.scalars import is_long_sum
from onnxkiln.tensor import Tensor, trace

TILE = 4
"""The outputs of a tile, along each axis that has several taps."""
_FEWEST_TILES = 12
"""With fewer, taking the weights to the points would cost most of what it saves."""
_FAINTEST_FILTER = 2.0**-12
_FAINTEST_TAP = 2.0**-5
_LEAST_IMPORTANCE = 2.0**-40
"""Even a channel with no weights must not overflow in the transforms."""


@dataclass(frozen=True)
class Winograd(Prim):
    """A convolution of [images, height, width, channels], with at least one tile in an image.

    Its other operands are the weights, [panels, taps, channels, width], in float32 or a type of 16 bits, and
    how much each channel's square weighs in the result.
    """

    taps: tuple[int, int]
    features: int
    lanes: int
    cache_bytes: int

    def infer(self, *inputs: Value) -> Fact:
        images, *lengths, _ = inputs[0].shape
        return FLOAT32, (images, *(n - k + 1 for n, k in zip(lengths, self.taps)), self.features)


@rule(Op(Conv, "x", Constant("w")))
def conv_by_winograd(match: Match[Conv], x: Tensor, w: Tensor) -> Tensor | None:
    if not pays(match.prim, w.value, match.target) or (importance := _importance(w.numpy())) is None:
        return None
    features, channels, *taps = numbers(w.shape)
    long = [axis for axis, count in enumerate(taps, 2) if count > 1]
    order = [0, *(axis for axis in range(2, x.rank) if axis not in long), *long, 1]
    height, width = [1, *(taps[axis - 2] for axis in long)][-2:]

    least = [count + TILE - 1 if count > 1 else 0 for count in taps]
    x = tn.transpose(_padded(x, [dims.maximum(k - n, 0) for k, n in zip(least, x.shape[2:])]), order)
    outer, inner = x.shape[: -1 - len(long)], x.shape[-1 - len(long) : -1]
    x = tn.reshape(x, [dims.product(outer), *(1, *inner)[-2:], channels])

    w = stored if dtypes.is_half((stored := stored_form(w, match.target)).dtype) else w
    w = tn.transpose(tn.reshape(w, [features, channels, height, width]), [2, 3, 1, 0])
    w = _in_panels(tn.reshape(w, [height * width, channels, features]), match.target)

    prim = Winograd((height, width), features, match.target.lanes(FLOAT32), match.target.l2_bytes)
    y = Tensor(trace.apply(prim, x.value, w.value, tn.constant(importance, FLOAT32).value))
    y = tn.transpose(tn.reshape(y, [*outer, *y.shape[-1 - len(long) :]]), np.argsort(order).tolist())
    for axis in long:
        y = tn.narrow(y, axis, 0, match.prim.shape[axis])
    return y


def _padded(x: Tensor, after: Sequence[Size]) -> Tensor:
    """With any values, for outputs that are dropped. If `x` is padded already, that padding grows."""
    node = x.value.node
    if node is None or not isinstance(pad := node.prim, Pad):
        return tn.pad(x, [(0, n) for n in after])
    shape = (*x.shape[:2], *(n + more for n, more in zip(x.shape[2:], after)))
    return Tensor(trace.apply(replace(pad, shape=shape), *node.inputs)) if shape != x.shape else x


def pays(conv: Conv, w: Value, target: Target) -> bool:
    if target.is_microcontroller:  # its scratch memory would outweigh the image
        return False
    if w.dtype != FLOAT32 or {conv.groups, *conv.strides, *conv.dilations} != {1}:
        return False
    features, channels, *taps = numbers(w.shape)
    if channels < max(target.lanes(FLOAT32), 16) or is_long_sum(FLOAT32, channels):
        return False
    long = tuple(count for count in taps if count > 1)
    tiles = dims.product(dims.ceil_div(n, TILE) if k > 1 else n for n, k in zip(conv.shape[2:], taps))
    is_short = any(dims.lt(n, TILE + 1) == 1 for n, count in zip(conv.shape[2:], taps) if count > 1)
    # The multiplications that there are to save, for each number that is transformed.
    reuse = channels * features / (channels + features)
    if is_short or reuse < {(3, 3): 8, (5,): 24, (3,): 48}.get(long, np.inf):
        return False
    images = conv.shape[0] if isinstance(conv.shape[0], int) else 1
    return dims.lt(images * tiles, _FEWEST_TILES) != 1


def _importance(w: Array) -> Array | None:
    """How much each channel's square weighs in the result. None unless the weights are fit for this method.

    Weights of few digits may be made by hand, for results that are exact. A filter or a tap far fainter than
    its feature and its channel suggest is a mask, and what lies under it must not reach the result.
    """
    sizes = np.abs(w.reshape(*w.shape[:2], -1), dtype=FLOAT64)
    if not 0 < (largest := sizes.max()) < 2.0**32:
        return None
    digits = np.ldexp(sizes, 16 - np.frexp(largest)[1])
    if np.array_equal(digits, np.rint(digits)):
        return None
    sizes = sizes[sizes.any(axis=(1, 2))]
    sizes /= sizes.mean(axis=(1, 2), keepdims=True)
    importance: Array = sizes.mean(axis=(0, 2))
    shares = sizes[:, importance > 0] / importance[importance > 0, None]
    shares /= shares.mean(axis=(1, 2), keepdims=True)
    filters, taps = shares.mean(axis=2).min(), min(shares.mean(axis=axis).min() for axis in (0, 1))
    if filters < _FAINTEST_FILTER or taps < _FAINTEST_TAP:
        return None
    return np.asarray(np.maximum(importance**2, _LEAST_IMPORTANCE))


def _in_panels(w: Tensor, target: Target) -> Tensor:
    """From [taps, channels, features] to [panels, taps, channels, width]."""
    features, lanes, vectors = int(w.shape[-1]), target.lanes(FLOAT32), target.panel_vectors
    while vectors > 1 and -features % (vectors * lanes) >= max(lanes, features // 8):
        vectors //= 2
    width = vectors * lanes
    w = tn.pad(w, [(0, -features % width)])
    return tn.move_axis(tn.reshape(w, [*w.shape[:2], w.shape[2] // width, width]), 2, 0)
