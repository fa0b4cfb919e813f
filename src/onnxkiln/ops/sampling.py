"""Operators that read an image at positions that are data."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT64
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.broadcasting import exactly
from onnxkiln.ops.convolution import conv
from onnxkiln.ops.interpolation import Filter, as_real, clamped, filler, saturated, total, within
from onnxkiln.ops.registry import choice, op
from onnxkiln.ops.window import Window
from onnxkiln.tensor import Tensor


def _sample(
    x: Tensor, positions: Sequence[Tensor], kernel: Filter | None, padding: str, aligned: bool = False
) -> Tensor:
    """[batch, channels, *lengths] read at one [batch, 1, *points] tensor of positions for each axis.

    Without a kernel, the nearest element is taken.
    """
    lengths, rank = x.shape[2:], positions[0].rank
    shape = (*x.shape[:2], *positions[0].shape[2:])
    possible = dims.any_of(dims.gt(dims.product(lengths), 0), dims.eq(dims.product(shape), 0))
    tn.require(possible, "cannot sample the empty image of shape {}", x.shape)
    planes = [tn.along(tn.iota(n), axis, rank) for axis, n in enumerate(x.shape[:2])]

    def read(indices: list[Tensor]) -> Tensor:
        if len(indices) == len(lengths):
            return tn.gather(x, [*planes, *indices])
        position, n = positions[len(indices)], lengths[len(indices)]
        if padding == "border":
            position = tn.clip(position, -2, n + 1)  # beyond every tap's reach, but finite

        def tap(place: Tensor, weight: Tensor | None) -> Tensor:
            index = clamped(_reflected(place, n, aligned) if padding == "reflection" else place, n)
            value = read([*indices, index])
            value = value if weight is None else value * tn.cast(weight, value.dtype)
            return tn.where(within(place, n), value, filler(0, x.dtype)) if padding == "zeros" else value

        if kernel is None:
            return tap(tn.rint(position), None)
        return total(tap(*pair) for pair in kernel.taps(position))

    return tn.broadcast_to(filler(0, x.dtype), shape) if 0 in shape else read([])


def _reflected(place: Tensor, length: Size, aligned: bool) -> Tensor:
    """The mirrors stand on the centres of the end elements if `aligned`, and else on their outer edges."""
    period = dims.maximum(2 * length - 2 * aligned, 1)
    phase = place % period
    return tn.minimum(phase, (period if aligned else period - 1) - phase)


@op("GridSample", since=20)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    choice("mode", mode, "nearest", "linear", "cubic")
    choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    fits = x.rank == grid.rank > 2 and dims.all_of(
        dims.eq(grid.shape[0], x.shape[0]), dims.eq(grid.shape[-1], x.rank - 2)
    )
    tn.require(fits, "a grid of shape {} does not fit an input of shape {}", grid.shape, x.shape)
    values = x if mode == "nearest" else as_real(x)
    grid = tn.cast(grid, FLOAT64) if values.dtype == FLOAT64 else tn.widen(grid)
    grid = tn.reshape(grid, [x.shape[0], 1, *grid.shape[1:-1], x.rank - 2])
    positions = []
    for axis, n in enumerate(x.shape[2:]):
        shifted = tn.at(grid, -1, -1 - axis) + 1  # the grid names the last axis first
        positions.append(shifted / 2 * (n - 1) if align_corners else (shifted * n - 1) / 2)
    if mode == "nearest":
        return _sample(x, positions, None, padding_mode, bool(align_corners))
    y = _sample(values, positions, Filter(mode == "cubic"), padding_mode, bool(align_corners))
    return saturated(y, x.dtype)


@op("GridSample", since=16)
def grid_sample_image(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Tensor:
    choice("mode", mode, "nearest", "bilinear", "bicubic")
    mode = mode.removeprefix("bi")
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@op("AffineGrid", since=20, widen=True)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = size.sizes()
    rank = len(shape) - 2
    if rank not in (2, 3):
        raise OperandError(f"expected 4 or 5 lengths in 'size', found {len(shape)}")
    fits = theta.rank == 3 and dims.all_of(*map(dims.eq, theta.shape, (shape[0], rank, rank + 1)))
    tn.require(fits, "matrices of shape {} do not fit images of shape {}", theta.shape, shape)
    matrices = tn.reshape(theta, [theta.shape[0], *[1] * rank, rank, rank + 1])
    grid = tn.at(matrices, -1, rank)
    for axis, n in enumerate(shape[2:]):
        i = tn.cast(tn.iota(n), theta.dtype)
        steps = 2 * i / dims.maximum(n - 1, 1) if align_corners else (2 * i + 1) / n
        grid += tn.at(matrices, -1, rank - 1 - axis) * tn.along(steps - 1, 1 + axis, grid.rank)
    return grid


@op("DeformConv", since=19, widen=True)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    if offset_group < 1:
        raise ModelError(f"offset_group is {offset_group}; expected a positive number")
    window = Window.over(x, w.shape[2:], strides, dilations, pads, "NOTSET")
    if kernel_shape:
        exactly("W", w, [*w.shape[:2], *kernel_shape])
    (batch, channels, *lengths), taps = x.shape, window.taps
    fits = dims.all_of(dims.eq(channels, w.shape[1] * group), dims.eq(channels % offset_group, 0))
    message = "an input of shape {} does not fit weights of shape {} in {} groups and {} offset groups"
    tn.require(fits, message, x.shape, w.shape, group, offset_group)
    padded = [n + sum(pair) for n, pair in zip(lengths, window.pads)]
    counts = tn.window_counts(padded, taps, window.strides, window.dilations)
    rank, block, images = len(taps), dims.product(taps), batch * offset_group

    exactly("offset", offset, [batch, offset_group * block * rank, *counts])
    offset = tn.reshape(offset, [images, 1, *taps, rank, *counts])
    positions = [
        tn.at(offset, 2 + rank, axis) + tn.cast(window.places(axis, counts) - before, x.dtype)
        for axis, (before, _) in enumerate(window.pads)
    ]
    columns = _sample(
        tn.reshape(x, [images, channels // offset_group, *lengths]), positions, Filter(), "zeros"
    )
    if mask is not None:
        exactly("mask", mask, [batch, offset_group * block, *counts])
        columns *= tn.reshape(mask, [images, 1, *taps, *counts])
    pointwise = tn.reshape(w, [w.shape[0], w.shape[1] * block, *[1] * rank])
    return conv(tn.reshape(columns, [batch, channels * block, *counts]), pointwise, bias, group=group)
