"""Pools, and the operators that spread windows back over an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT64, STRING
from onnxkiln.dims import Shape, Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.scalars import identity, sum_type
from onnxkiln.ops.broadcasting import exactly
from onnxkiln.ops.registry import choice, op
from onnxkiln.ops.window import Window
from onnxkiln.tensor import Operand, Tensor
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.shaping import SHORT_AXIS, first_windows


@dataclass(frozen=True)
class _Pool:
    window: Window
    lengths: Shape
    declared: list[tuple[Size, Size]]
    """The padding that the attributes ask for."""
    reached: list[tuple[Size, Size]]
    """The padding that the windows cover: more if the last one overhangs, and less if it stops short."""
    counts: list[Size]

    @classmethod
    def over(
        cls,
        x: Tensor,
        *,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Sequence[int] = (),
        kernel_shape: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> Self:
        choice("ceil_mode", ceil_mode, 0, 1)
        window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
        declared, reached, counts = window.padding(x.shape[2:]), [], []
        for n, (before, after), stride, span in zip(x.shape[2:], declared, window.strides, window.spans):
            tn.require(dims.gt(n, 0), "cannot pool an empty axis of the shape {}", x.shape)
            tn.require(dims.gt(before + n + after + 2 * stride, span), SHORT_AXIS, span, before + n + after)
            if ceil_mode and not auto_pad.startswith("SAME"):
                # Round the count up, but let no window start in the padding.
                after = dims.minimum(after + stride - 1, span - 1)
            room = before + n + after - span
            count = room // stride + 1
            known_room = room - n + dims.maximum(n, 1)  # the same, for proofs that need `n` to be positive
            if not ceil_mode and stride > 1 and not tn.assume(dims.ge(known_room, 0)):
                # onnxruntime divides toward zero, which keeps a window that overhangs by less than a stride.
                always = dims.gt(known_room, -stride) == 1
                count = dims.maximum(count, 1 if always else dims.gt(room, -stride))
                after += dims.clamp(-room, 0, stride - 1)
            elif isinstance(unused := room % stride, int) and dims.ge(room, 0) == 1:
                after = dims.maximum(after - unused, 0)
            reached.append((before, after))
            counts.append(count)
        return cls(window, x.shape[2:], declared, reached, counts)

    @property
    def tap_axes(self) -> range:
        return range(-len(self.lengths), 0)

    def windows(self, x: Tensor, fill: Operand = 0) -> Tensor:
        padded = tn.pad(x, self.reached, fill=fill)
        return first_windows(
            padded, self.counts, self.window.taps, self.window.strides, self.window.dilations
        )

    def divisor(self, total: Tensor, include_padding: bool) -> Tensor:
        """How many elements each window counts. What overhangs the declared padding never does."""
        window = self.window
        counted = self.declared if include_padding else [(0, 0)] * len(self.lengths)
        result = tn.constant(1, total.dtype)
        for axis, ((before, after), (low, high)) in enumerate(zip(self.reached, counted)):
            if dims.all_of(dims.le(before, low), dims.le(after, high)) == 1:
                result *= window.taps[axis]
                continue
            places = window.places(axis, total.shape[2:]) - before
            inside = places >= -low
            if dims.le(after, high) != 1:
                inside &= places < self.lengths[axis] + high
            result *= tn.reduce_sum(tn.cast(inside, total.dtype), range(len(self.lengths)))
        return result


def _window(
    x: Tensor,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    if min(kernel_shape, default=0) < 1:
        raise ModelError(f"kernel_shape is {list(kernel_shape)}; expected positive lengths")
    return Window.over(x, kernel_shape, strides, dilations, pads, auto_pad)


@op("MaxPool", widen=True)
def max_pool(x: Tensor, *, storage_order: int = 0, outputs: int, **geometry: Any) -> tuple[Tensor, ...]:
    choice("storage_order", storage_order, 0, 1)
    pool = _Pool.over(x, **geometry)
    windows = pool.windows(x, identity("max", x.dtype))
    y = _first_largest(windows, len(pool.lengths))
    if outputs == 1:
        return (y,)

    area = dims.product(pool.lengths)
    places = pool.windows(tn.reshape(tn.iota(area), pool.lengths), area)
    winners = tn.equal(windows, tn.unsqueeze(y, *pool.tap_axes)) | tn.is_nan(windows)
    first = tn.reduce_min(tn.where(winners, places, area), pool.tap_axes)
    planes = tn.reshape(tn.iota(x.shape[0] * x.shape[1]), [*x.shape[:2], *[1] * len(pool.lengths)])
    index = planes * area + (_column_major(first, pool.lengths) if storage_order else first)
    return y, tn.where(first < area, index, -1)  # a window of padding alone has no element to name


def _first_largest(x: Tensor, axes: int) -> Tensor:
    """The maximum over so many last axes. Of the elements that tie for it, a gradient goes to the first."""
    last = range(x.rank - axes, x.rank)
    y = tn.reduce_max(x, last)

    def formula() -> Tensor:
        shape = x.shape[x.rank - axes :]
        count = dims.product(shape)
        kind = x.dtype if dims.le(count, 2**24) == 1 else INT64  # floats share a vector with the elements
        places = tn.reshape(tn.cast(tn.iota(count), kind), shape)
        wins = tn.equal(x, tn.unsqueeze(y, *last)) | tn.is_nan(x)
        first = tn.reduce_min(tn.where(wins, places, count), last, keepdims=True)
        return tn.reduce_sum(tn.where(tn.equal(places, first), x, 0), last)

    return tn.differentiated_as(y, formula) if dtypes.is_float(x.dtype) else y


def _column_major(index: Tensor, lengths: Shape) -> Tensor:
    result = tn.constant(0, INT64)
    for n in reversed(lengths):
        result, index = result * n + index % n, index / n
    return result


@op("AveragePool", since=19, widen=True)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    pool = _Pool.over(x, **geometry)
    total = tn.reduce_sum(pool.windows(x), pool.tap_axes)
    return total / pool.divisor(total, bool(count_include_pad))


@op("AveragePool", widen=True)
def average_pool_1(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    """Here onnxruntime counts the whole of a window that is longer than its axis, unless in ceil_mode."""
    if not count_include_pad or geometry.get("ceil_mode"):
        return average_pool(x, count_include_pad=count_include_pad, **geometry)
    pool = _Pool.over(x, **geometry)
    return tn.reduce_sum(pool.windows(x), pool.tap_axes) / dims.product(pool.window.taps)


@op("LpPool", widen=True)
def lp_pool(x: Tensor, *, p: float = 2, **geometry: Any) -> Tensor:
    pool = _Pool.over(x, **geometry)
    return _norm(x, p, lambda powers: tn.reduce_sum(pool.windows(powers), pool.tap_axes))


def _norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if not p > 0:
        raise ModelError(f"the attribute 'p' is {p}; expected a positive number")
    if p == 1:
        return add_up(abs(x))
    if p == 2:
        return tn.flat_at_zero(tn.sqrt, add_up(x * x))
    return tn.flat_at_zero(lambda total: tn.power(total, 1 / p), add_up(tn.power(abs(x), p)))


def _spatial_axes(x: Tensor) -> range:
    if x.rank < 2:
        raise OperandError(f"expected a shape [batch, channels, ...], found {list(x.shape)}")
    return range(2, x.rank)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return tn.reduce_mean(x, _spatial_axes(x), keepdims=True)


@op("GlobalMaxPool", widen=True)
def global_max_pool(x: Tensor) -> Tensor:
    axes = _spatial_axes(x)
    return tn.unsqueeze(_first_largest(x, len(axes)), *axes)


@op("GlobalLpPool", widen=True)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _norm(x, p, lambda powers: tn.reduce_sum(powers, _spatial_axes(x), keepdims=True))


@op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = _window(x, kernel_shape, strides, (), pads, "NOTSET")
    exactly("the input of indices", indices, x.shape)
    if output_shape is None:
        axes = zip(x.shape[2:], window.strides, window.spans, window.pads)
        shape = [*x.shape[:2], *((n - 1) * stride + span - sum(pair) for n, stride, span, pair in axes)]
    elif len(shape := output_shape.sizes()) != x.rank:
        raise OperandError(f"output_shape has {len(shape)} lengths, but the input has rank {x.rank}")
    tn.require_all(indices >= 0, "an index is negative")
    zeros = tn.full(shape, 0, x.dtype)
    return tn.reshape(tn.scatter(tn.flatten(zeros), [indices], x), zeros.shape)


@op("Col2Im", since=18)
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    tn.require(x.rank == 3, "expected a shape [batch, channels * block, blocks], found {}", x.shape)
    if x.dtype == STRING:
        raise OperandError("blocks are added up, which is not defined for strings")
    lengths, taps = image_shape.sizes(), block_shape.sizes()
    block = dims.product(taps)
    batch, channels = x.shape[0], x.shape[1] // dims.maximum(block, 1)
    image = tn.full([batch, channels, *lengths], 0, x.dtype)
    window = Window.over(image, taps, strides, dilations, pads, "NOTSET")
    padded = [n + sum(pair) for n, pair in zip(image.shape[2:], window.pads)]
    counts = tn.window_counts(padded, taps, window.strides, window.dilations)
    fits = dims.all_of(dims.eq(x.shape[1], channels * block), dims.eq(x.shape[2], dims.product(counts)))
    tn.require(fits, "an input of shape {} does not hold {} blocks of shape {}", x.shape, counts, taps)

    addends = tn.widen(x) if dtypes.is_float(x.dtype) else tn.cast(x, INT64)
    total = sum_type(addends.dtype, dims.bounds(block)[1])
    steps = tuple(window.strides), tuple(window.dilations), tuple(before for before, _ in window.pads)
    prim = OverlapAdd((batch * channels, *image.shape[2:]), total, *steps)
    sums = apply(prim, tn.reshape(addends, [batch * channels, *taps, *counts]))
    return tn.reshape(tn.cast_lazily(sums, x.dtype), image.shape)
