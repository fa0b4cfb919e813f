"""Reductions, and running results along an axis."""

import math
from collections.abc import Callable, Iterable, Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, INT64
from onnxkiln.dims import Size
from onnxkiln.ops.arithmetic import real
from onnxkiln.ops.registry import op
from onnxkiln.tensor import Item, Tensor

Reduction = Callable[[Tensor, Sequence[int]], Tensor]
"""A function of a tensor and axes, which it keeps with length 1."""


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Counted from the front, for operators where naming an axis twice means no more than once."""
    return list(dict.fromkeys(tn.normal_axis(axis, rank) for axis in axes))


def _reduction(name: str) -> Callable[[Reduction], Reduction]:
    def register(function: Reduction) -> Reduction:
        @op(name, widen=True)
        def reduce(
            x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Tensor:
            chosen = [] if axes is None or axes.size == 0 else distinct_axes(axes.ints(), x.rank)
            if not chosen and not noop_with_empty_axes:
                chosen = list(range(x.rank))
            result = tn.cast_lazily(function(x, chosen), x.dtype)
            return result if keepdims else tn.squeeze(result, *chosen)

        return function

    return register


@_reduction("ReduceSum")
def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tn.reduce_sum(x, axes, keepdims=True)


@_reduction("ReduceMean")
def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Of no elements it is 0, as in onnxruntime. An exported EmbeddingBag relies on that for an empty bag."""
    count = dims.product(x.shape[axis] for axis in axes)
    if not dtypes.is_float(x.dtype) or dims.gt(count, 0) == 1:
        return tn.reduce_mean(x, axes, keepdims=True)
    return tn.reduce_sum(x, axes, keepdims=True) / dims.maximum(count, 1)


@_reduction("ReduceProd")
def product(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tn.reduce_prod(x, axes, keepdims=True)


@_reduction("ReduceMax")
def largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tn.reduce_max(x, axes, keepdims=True)


@_reduction("ReduceMin")
def smallest(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tn.reduce_min(x, axes, keepdims=True)


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(x * x, axes)


@_reduction("ReduceL1")
def l1_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(abs(x), axes)


@_reduction("ReduceL2")
def l2_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tn.flat_at_zero(tn.sqrt, sum_of_squares(real(x), axes))


@_reduction("ReduceLogSum")
def log_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tn.log(total(real(x), axes))


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = real(x)
    peak = tn.held_constant(largest(x, axes))
    shift = tn.where(tn.is_inf(peak), 0, peak)  # inf - inf would be NaN
    return log_sum(tn.exp(x - shift), axes) + shift


@op("ArgMax", widen=True)
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return tn.argmax(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


@op("ArgMin", widen=True)
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return tn.argmin(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


@op("CumSum", since=11)
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running("add", 0, x, axis, exclusive, reverse)


@op("CumProd", since=26)
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running("mul", 1, x, axis, exclusive, reverse)


def one_axis(axis: Tensor, rank: int) -> int:
    """An axis that is an input, counted from the front."""
    tn.require(dims.eq(axis.size, 1), "expected one axis, found shape {}", axis.shape)
    return tn.normal_axis(axis.ints()[0], rank)


def _running(combiner: str, neutral: int, x: Tensor, where: Tensor, exclusive: int, reverse: int) -> Tensor:
    axis = one_axis(where, x.rank)
    x = tn.flip(x, axis) if reverse else x
    if exclusive:
        shifted = tn.pad(x, [(1, 0)] + [(0, 0)] * (x.rank - 1 - axis), fill=neutral)
        x = tn.narrow(shifted, axis, 0, x.shape[axis])
    result = tn.cumulate(combiner, x, axis)
    return tn.flip(result, axis) if reverse else result


@op("LogCumSumExp", since=29, widen=True)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """No single shift suits every prefix, so this joins pairs of spans, which double each round."""
    length = x.shape[tn.normal_axis(axis, x.rank)]

    def double(_: Size, states: list[Item]) -> tuple[Tensor, list[Item], list[Tensor]]:
        y, span = states
        source = tn.iota(length) - span
        earlier = tn.gather(y, [tn.maximum(source, 0)], axis)
        earlier = tn.where(tn.along(source >= 0, axis, y.rank), earlier, -math.inf)
        return span * 2 < length, [_log_add_exp(y, earlier), span * 2], []

    (result, _), _ = tn.loop(None, tn.scalar(dims.gt(length, 1), BOOL), [x, tn.scalar(1, INT64)], double)
    return result  # type: ignore[no-any-return]


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    peak = tn.maximum(a, b)
    y = tn.where(tn.is_inf(peak), peak, peak + tn.log1p(tn.exp(-abs(a - b))))

    def formula() -> Tensor:
        shift = tn.held_constant(tn.where(tn.is_inf(peak), 0, peak))
        return shift + tn.flat_at_zero(tn.log, tn.exp(a - shift) + tn.exp(b - shift))

    return tn.differentiated_as(y, formula)
