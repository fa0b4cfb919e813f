"""Resize and Upsample, one axis at a time.

Scales are fractions of sizes. That keeps output lengths symbolic, and makes a source position a
single division of integers, so that one which lies half way between two elements is seen to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, FLOAT64, INT64
from onnxkiln.dims import Size
from onnxkiln.errors import OperandError
from onnxkiln.ops.interpolation import Filter, as_real, clamped, filler, saturated, total, within
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda position: tn.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: tn.floor(position + 0.5),
    "floor": tn.floor,
    "ceil": tn.ceil,
}
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((transform, f"round_prefer_{side}") for transform in _CENTRED for side in ("floor", "ceil")),
}
"""With these, growing by a whole factor repeats each element that many times."""

# Few enough that the search folds when the scale is a constant.
_DENOMINATORS = np.array([*range(1, 2001), *(2**power for power in range(11, 34))], FLOAT64)


@dataclass(frozen=True)
class _Axis:
    """An axis goes from `old` to `new` elements, by the scale `up / down`."""

    index: int
    old: Size
    new: Size
    up: Size
    down: Size
    transform: str = "asymmetric"
    crop: tuple[Tensor, Tensor] | None = None

    def unchanged(self) -> Tensor:
        same = tn.scalar(dims.eq(self.up, self.down), BOOL)
        return same if self.crop is None else same & tn.equal(self.crop[0], 0) & tn.equal(self.crop[1], 1)

    def sources(self) -> Tensor:
        """For each new element, its position among the old ones."""
        i, steps = tn.cast(tn.iota(self.new), FLOAT64), dims.maximum(self.new - 1, 1)
        several = tn.scalar(dims.gt(self.new, 1), BOOL)
        if self.crop is not None:
            start, end = self.crop
            spread = (start * (self.new - 1 - i) + end * i) * (self.old - 1) / steps
            return tn.where(several, spread, (start + end) * (self.old - 1) / 2)
        if self.transform == "align_corners":
            return i * (self.old - 1) / steps
        shift = {
            "asymmetric": 0,
            "tf_half_pixel_for_nn": self.down,
            "half_pixel_symmetric": self.down - self.up + self.old * self.up - self.new * self.down,
        }.get(self.transform, self.down - self.up)
        position = (i * (2 * self.down) + shift) / (2 * self.up)
        return tn.where(several, position, 0) if self.transform == "pytorch_half_pixel" else position


def _fraction(scale: Tensor) -> tuple[Size, Size]:
    """The simplest fraction that rounds to this float.

    Taken to the letter, float32's 0.7 would turn 10 elements into 6, which no exporter means.
    """
    if scale.known is not None and float(scale.known).is_integer():
        return int(scale.known), 1
    wide, denominators = tn.cast(scale, FLOAT64), tn.constant(_DENOMINATORS)
    fits = tn.equal(tn.cast(tn.rint(wide * denominators) / denominators, scale.dtype), scale)
    down = tn.reduce_min(tn.where(fits, denominators, _DENOMINATORS[-1]))
    up, down = (tn.cast(part, INT64) for part in (tn.rint(wide * down), down))
    return dims.maximum(up.as_size(), 1), dims.maximum(down.as_size(), 1)


def _entries(name: str, vector: Tensor, count: int) -> Tensor:
    fits = vector.rank == 1 and dims.eq(vector.size, count)
    tn.require(fits, f"expected {count} numbers in '{name}', found shape {{}}", vector.shape)
    return tn.reshape(vector, [count])


def _by_scales(x: Tensor, chosen: Sequence[int], scales: Tensor) -> list[_Axis]:
    scales = _entries("scales", scales, len(chosen))
    tn.require_all((scales > 0) & (scales < 2.0**31), "the scales must be above 0 and below 2**31")
    fractions = (_fraction(tn.at(scales, 0, i)) for i in range(len(chosen)))
    return [
        _Axis(axis, x.shape[axis], x.shape[axis] * up // down, up, down)
        for axis, (up, down) in zip(chosen, fractions)
    ]


def _by_sizes(x: Tensor, chosen: Sequence[int], sizes: Tensor, policy: str) -> list[_Axis]:
    wanted = _entries("sizes", sizes, len(chosen)).sizes()
    tn.require(dims.all_of(*(dims.ge(n, 0) for n in wanted)), "the sizes {} have a negative length", wanted)
    axes = [_Axis(axis, x.shape[axis], new, *_ratio(new, x.shape[axis])) for axis, new in zip(chosen, wanted)]
    if policy == "stretch":
        return axes
    up, down = axes[0].up, axes[0].down
    for axis in axes[1:]:
        better = (dims.lt if policy == "not_larger" else dims.gt)(axis.up * down, up * axis.down)
        up, down = dims.select(better, axis.up, up), dims.select(better, axis.down, down)
    return [replace(axis, new=(2 * axis.old * up + down) // (2 * down), up=up, down=down) for axis in axes]


def _ratio(new: Size, old: Size) -> tuple[Size, Size]:
    factor = 1 if new == old else dims.floor_div(new, old)
    return (factor, 1) if isinstance(factor, int) and old * factor == new else (new, dims.maximum(old, 1))


def _nearest(x: Tensor, axis: _Axis, rounding: str) -> Tensor:
    if axis.down == 1 and axis.new == axis.old * axis.up and (axis.transform, rounding) in _REPEATING:
        before, after = x.shape[: axis.index], x.shape[axis.index + 1 :]
        copies = tn.broadcast_to(tn.unsqueeze(x, axis.index + 1), [*before, axis.old, axis.up, *after])
        return tn.reshape(copies, [*before, axis.new, *after])
    return tn.gather(x, [clamped(_ROUNDINGS[rounding](axis.sources()), axis.old)], axis.index)


def _blend(x: Tensor, axis: _Axis, kernel: Filter, antialias: bool, exclude_outside: bool) -> Tensor:
    # To antialias is to stretch the filter by as much as the axis shrinks.
    up = dims.maximum(axis.up, 1)
    stretch = dims.maximum(axis.down, up) if antialias else up
    reach = kernel.radius if stretch == up else dims.ceil_div(kernel.radius * stretch, up)
    sources = axis.sources()
    places = tn.floor(sources) + tn.unsqueeze(tn.cast(tn.iota(2 * reach) + (1 - reach), FLOAT64), 1)
    weights = kernel.weight(places - sources if stretch == up else (places - sources) * up / stretch)
    if exclude_outside:
        weights = tn.where(within(places, axis.old), weights, 0)
    if exclude_outside or stretch != up:
        sums = tn.reduce_sum(weights, 0)
        weights /= tn.where(tn.equal(sums, 0), 1, sums)

    def terms(index: Tensor, weight: Tensor) -> Tensor:
        trailing = range(axis.index + 1 - x.rank, 0)
        return tn.gather(x, [index], axis.index) * tn.unsqueeze(weight, *trailing)

    indices, weights = clamped(places, axis.old), tn.cast(weights, x.dtype)
    if stretch != up:
        return tn.reduce_sum(terms(indices, weights), axis.index)
    return total(terms(tn.at(indices, 0, tap), tn.at(weights, 0, tap)) for tap in range(2 * kernel.radius))


def _resample(x: Tensor, axes: Sequence[_Axis], step: Callable[[Tensor, _Axis], Tensor]) -> Tensor:
    # Gathering along the last axis costs the most, so it comes when the tensor is at its smallest.
    shrinking = [axis for axis in axes if dims.lt(axis.up, axis.down) == 1]
    for axis in (*shrinking, *(axis for axis in reversed(axes) if axis not in shrinking)):
        x = _resample_axis(x, axis, step)
    return x


def _resample_axis(x: Tensor, axis: _Axis, step: Callable[[Tensor, _Axis], Tensor]) -> Tensor:
    possible = dims.any_of(dims.gt(axis.old, 0), dims.eq(axis.new, 0))
    tn.require(possible, "axis {} is empty, so it cannot be resized to {}", axis.index, axis.new)
    shape = [axis.new if i == axis.index else n for i, n in enumerate(x.shape)]
    if 0 in shape:
        return tn.broadcast_to(filler(0, x.dtype), shape)
    y: Tensor = tn.cond(axis.unchanged(), lambda: [tn.reshape(x, shape)], lambda: [step(x, axis)])[0]
    return y


def _interpolate(
    x: Tensor, axes: Sequence[_Axis], kernel: Filter, antialias: bool = False, exclude_outside: bool = False
) -> Tensor:
    step = partial(_blend, kernel=kernel, antialias=antialias, exclude_outside=exclude_outside)
    y = _resample(as_real(x), axes, step)
    return saturated(tn.rint(y) if dtypes.is_integer(x.dtype) else y, x.dtype)


def _given(x: Tensor | None) -> Tensor | None:
    """Opset 11 has no way to omit `roi` and `scales` but to leave them empty."""
    return None if x is None or x.size == 0 else x


def _cropped(axes: Sequence[_Axis], roi: Tensor | None) -> list[_Axis]:
    if roi is None:
        raise OperandError("tf_crop_and_resize needs the input 'roi'")
    roi = tn.cast(_entries("roi", roi, 2 * len(axes)), FLOAT64)
    return [
        replace(axis, crop=(tn.at(roi, 0, i), tn.at(roi, 0, len(axes) + i))) for i, axis in enumerate(axes)
    ]


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = coordinate_transformation_mode
    choice("coordinate_transformation_mode", transform, *_TRANSFORMS)
    choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller")
    choice("mode", mode, "nearest", "linear", "cubic")
    choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    chosen = tn.normal_axes(axes or range(x.rank), x.rank)
    if (sizes := _given(sizes)) is not None:
        tn.require(scales is None or dims.eq(scales.size, 0), "it has both 'scales' and 'sizes'")
        plan = _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    elif (scales := _given(scales)) is not None:
        # The spec's summary has the crop scale the length too; its shape rule and its examples do not.
        plan = _by_scales(x, chosen, scales)
    else:
        raise OperandError("it has neither 'scales' nor 'sizes'")
    plan = [replace(axis, transform=transform) for axis in plan]
    if transform == "tf_crop_and_resize":
        plan = _cropped(plan, _given(roi))

    if mode == "nearest":
        y = _resample(x, plan, partial(_nearest, rounding=nearest_mode))
    else:
        kernel = Filter(mode == "cubic", cubic_coeff_a)
        y = _interpolate(x, plan, kernel, bool(antialias), bool(exclude_outside))
    for axis in plan:
        if axis.crop is not None:
            inside = within(axis.sources(), axis.old)
            if inside.known is None or not inside.known.all():
                y = tn.where(tn.along(inside, axis.index, y.rank), y, filler(extrapolation_value, y.dtype))
    return y


@op("Resize", since=10)
def resize_from_corner(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    choice("mode", mode, "nearest", "linear")
    plan = _by_scales(x, range(x.rank), scales)
    return _resample(x, plan, _nearest_from_corner) if mode == "nearest" else _interpolate(x, plan, Filter())


def _nearest_from_corner(x: Tensor, axis: _Axis) -> Tensor:
    """Opset 10 names no rounding. Its examples round down when growing, and up when shrinking."""
    if dims.ge(axis.up, axis.down) == 1:
        return _nearest(x, axis, "floor")
    shrinks = tn.scalar(dims.lt(axis.up, axis.down), BOOL)
    sources = axis.sources()
    index = clamped(tn.where(shrinks, tn.ceil(sources), tn.floor(sources)), axis.old)
    return tn.gather(x, [index], axis.index)


@op("Upsample", since=7)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    tn.require_all(scales >= 1, "the scales must be at least 1; Resize can shrink an axis")
    return resize_from_corner(x, scales, mode=mode)


@op("Upsample")
def upsample_image(x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Tensor:
    choice("mode", mode, "nearest", "bilinear")
    tn.require(x.rank == 4, "expected a shape [batch, channels, height, width], found {}", x.shape)
    scales = tn.constant([1, 1, height_scale, width_scale], dtypes.FLOAT32)
    return upsample(x, scales, mode=mode.removeprefix("bi"))
