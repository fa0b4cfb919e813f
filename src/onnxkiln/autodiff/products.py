"""Rules for products, and for the sliding windows that convolutions and pools are made of."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.autodiff.moves import summed_to
from onnxkiln.dims import Shape
from onnxkiln.ir.indexing import Windows
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.scalars import sum_type
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.shaping import first_windows

_FEW_CHANNELS = 8
"""For fewer results than these, the transposed convolution fills its vectors better."""


def of_matmul(prim: MatMul, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    a, b = xs
    if position == 0:
        return _summed_product(g, _swapped(b), a.shape)
    return _summed_product(_swapped(a), g, b.shape)


def _swapped(x: Tensor) -> Tensor:
    return tn.move_axis(x, -1, -2)


def _summed_product(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """`a @ b`, summed to this shape. The axes to sum over join the depth, so no larger product is made."""
    batch = range(len(shape) - 2)
    summed = [axis for axis in batch if shape[axis] == 1 and 1 not in (a.shape[axis], b.shape[axis])]
    if not summed:
        return summed_to(tn.matmul(a, b), shape)
    kept = [axis for axis in batch if axis not in summed]

    def deepened(x: Tensor) -> Tensor:
        x = tn.transpose(x, [*kept, *summed, x.rank - 2, x.rank - 1])
        return tn.reshape(x, [*x.shape[: len(kept)], dims.product(x.shape[len(kept) : -1]), x.shape[-1]])

    return tn.matmul(_swapped(deepened(_swapped(a))), deepened(b))


def of_conv(prim: Conv, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    x, w = xs
    if position == 1:
        return _of_filters(prim, x, g, w.shape)
    features, channels, *taps = w.shape
    if set(prim.strides) != {1} or dims.lt(channels * prim.groups, _FEW_CHANNELS) == 1:
        return tn.conv_transpose(
            g, w, prim.strides, prim.dilations, prim.groups, [0] * len(taps), x.shape[2:]
        )
    # A plain convolution by the mirrored filters has faster kernels.
    w = tn.move_axis(tn.reshape(w, [prim.groups, features // prim.groups, channels, *taps]), 1, 2)
    w = tn.reshape(w, [prim.groups * channels, features // prim.groups, *taps])
    g = tn.pad(g, [(n - count, n - count) for n, count in zip(x.shape[2:], g.shape[2:])])
    return apply(replace(prim, shape=x.shape), g, reduce(tn.flip, range(2, w.rank), w))


def of_conv_transpose(
    prim: ConvTranspose, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]
) -> Tensor:
    x, w = xs
    g = _uncropped(prim, g, x.shape[2:], w.shape[2:])
    if position == 1:
        return _of_filters(prim, g, x, w.shape)
    return apply(Conv(x.shape, prim.strides, prim.dilations, prim.groups), g, w)


def _of_filters(prim: Conv | ConvTranspose, image: Tensor, features: Tensor, shape: Shape) -> Tensor:
    """Each window of the image times the features at its position, summed over positions and the batch."""
    rank, groups, batch = len(prim.strides), prim.groups, image.shape[0]
    area = dims.product(features.shape[2:])
    windows = first_windows(image, features.shape[2:], shape[2:], prim.strides, prim.dilations)
    windows = tn.transpose(windows, [0, *range(2, 2 + rank), 1, *range(2 + rank, windows.rank)])
    columns = tn.reshape(windows, [batch * area, groups, dims.product(shape[1:])])
    rows = tn.reshape(tn.move_axis(features, 0, 1), [groups, shape[0] // groups, batch * area])
    return tn.matmul(rows, tn.move_axis(columns, 1, 0))


def _uncropped(prim: ConvTranspose | OverlapAdd, g: Tensor, counts: Shape, taps: Shape) -> Tensor:
    """With zeros wherever a window reaches outside the result."""
    axes = zip(counts, taps, prim.strides, prim.dilations, prim.crops, g.shape[-len(taps) :])
    return tn.pad(g, [(crop, (n - 1) * s + (t - 1) * d + 1 - crop - have) for n, t, s, d, crop, have in axes])


def of_overlap_add(prim: OverlapAdd, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    rank = len(prim.strides)
    taps, counts = xs[0].shape[1 : 1 + rank], xs[0].shape[1 + rank :]
    windows = first_windows(_uncropped(prim, g, counts, taps), counts, taps, prim.strides, prim.dilations)
    return _halves_exchanged(windows)


def of_windows(prim: Windows, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    (x,), rank = xs, len(prim.strides)
    counts, taps, lengths = g.shape[-2 * rank : -rank], g.shape[-rank:], x.shape[-rank:]
    images = dims.product(x.shape[:-rank])
    g = tn.reshape(g, [images, *counts, *taps])
    if taps == prim.strides and set(prim.dilations) == {1}:  # they are tiles
        tiles = tn.transpose(g, [0, *(axis + half for axis in range(1, 1 + rank) for half in (0, rank))])
        covered = [count * side for count, side in zip(counts, taps)]
        return tn.pad(tn.reshape(tiles, [images, *covered]), [(0, n - m) for n, m in zip(lengths, covered)])
    total = sum_type(g.dtype, dims.bounds(dims.product(taps))[1])
    overlap = OverlapAdd((images, *lengths), total, prim.strides, prim.dilations, (0,) * rank)
    return apply(overlap, _halves_exchanged(g))


def _halves_exchanged(x: Tensor) -> Tensor:
    """[images, *positions, *taps] becomes [images, *taps, *positions]."""
    middle = 1 + x.rank // 2
    return tn.transpose(x, [0, *range(middle, x.rank), *range(1, middle)])
