"""Operators on boxes: pooling over regions, and suppressing overlaps."""

from collections.abc import Callable, Sequence
from functools import reduce

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL, INT64, DType
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError
from onnxkiln.ops.interpolation import Filter, clamped, total
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Item, Tensor


def _stacked(count: Size, shape: Sequence[Size], dtype: DType, row: Callable[[Size], Tensor]) -> Tensor:
    """`row(0)`, `row(1)`, ... along a new first axis."""
    if 0 in (count, *shape):
        return tn.full([count, *shape], 0, dtype)
    _, (rows,) = tn.loop(count, None, [], lambda i, _: (None, [], [row(i)]))
    return tn.reshape(rows, [count, *shape])


def _check_regions(x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]) -> None:
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"the pooled shape is {list(bins)}; expected a positive height and width")
    fits = x.rank == 4 and dims.gt(x.shape[2] * x.shape[3], 0)
    tn.require(fits, "expected a shape [batch, channels, height, width] with pixels, found {}", x.shape)
    fits = rois.rank == 2 and dims.eq(rois.shape[1], columns)
    tn.require(fits, "expected regions of shape [count, {}], found {}", columns, rois.shape)
    tn.require_all(abs(rois) < 2.0**31, "a region has a coordinate that is not finite, or is beyond 2**31")


def _image(x: Tensor, index: Tensor) -> Tensor:
    position = tn.cast(index, INT64).as_size()
    tn.require(dims.ge(position, 0), "a region has the negative batch index {}", position)
    return tn.at(x, 0, position)


def _crossed(image: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[channels, height, width] at [bins, samples] of each axis: [channels, *rows.shape, *columns.shape]."""
    return tn.gather(image, [_upright(rows), columns], 1)


def _upright(rows: Tensor) -> Tensor:
    return tn.unsqueeze(rows, 2, 3)


_SAMPLE_AXES = (2, 4)


@op("RoiAlign", since=16, widen=True)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel"
    )
    choice("mode", mode, "avg", "max")
    if sampling_ratio < 0:
        raise ModelError(f"sampling_ratio is {sampling_ratio}; expected 0 or more")
    _check_regions(x, rois, 4, (output_height, output_width))
    fits = batch_indices.rank == 1 and dims.eq(batch_indices.size, rois.shape[0])
    tn.require(
        fits, "there are {} regions, but batch indices of shape {}", rois.shape[0], batch_indices.shape
    )
    centred = coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - (0.5 if centred else 0)

    def taps(start: Tensor, end: Tensor, bins: int, length: Size) -> list[tuple[Tensor, Tensor]]:
        """Indices and weights of shape [bins, samples], for both neighbours of the samples of one axis."""
        step = (end - start if centred else tn.maximum(end - start, 1)) / bins
        wanted = sampling_ratio or tn.cast(tn.ceil(step), INT64).as_size()
        count = dims.maximum(wanted, 1)
        firsts = start + tn.cast(tn.iota(bins), x.dtype) * step
        position = tn.unsqueeze(firsts, 1) + (tn.cast(tn.iota(count), x.dtype) + 0.5) * step / count
        near = (position >= -1) & (position <= length) & tn.scalar(dims.gt(wanted, 0), BOOL)
        pairs = Filter().taps(tn.clip(position, 0, length - 1))
        return [(clamped(place, length), tn.where(near, weight, 0)) for place, weight in pairs]

    def region(i: Size) -> Tensor:
        image = _image(x, tn.at(batch_indices, 0, i))
        left, top, right, bottom = _columns(tn.at(corners, 0, i), 4)
        rows, columns = (
            taps(top, bottom, output_height, x.shape[2]),
            taps(left, right, output_width, x.shape[3]),
        )
        terms = [_crossed(image, r, c) * (_upright(u) * v) for r, u in rows for c, v in columns]
        if mode == "max":  # of the weighted neighbours and not of their sum, as in ONNX's own examples
            return tn.reduce_max(reduce(tn.maximum, terms), _SAMPLE_AXES)
        return tn.reduce_mean(total(terms), _SAMPLE_AXES)

    return _stacked(rois.shape[0], [x.shape[1], output_height, output_width], x.dtype, region)


@op("RoiAlign", since=10, widen=True)
def roi_align_unshifted(x: Tensor, rois: Tensor, batch_indices: Tensor, **attributes: Item) -> Tensor:
    return roi_align(x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", **attributes)


def _columns(x: Tensor, count: int) -> list[Tensor]:
    return [tn.at(x, -1, i) for i in range(count)]


@op("MaxRoiPool", widen=True)
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    _check_regions(x, rois, 5, pooled_shape)
    scaled = tn.narrow(rois, 1, 1, 4) * spatial_scale
    corners = tn.where(scaled < 0, tn.ceil(scaled - 0.5), tn.floor(scaled + 0.5))

    def region(i: Size) -> Tensor:
        image = _image(x, tn.at(tn.at(rois, 0, i), 0, 0))
        left, top, right, bottom = _columns(tn.at(corners, 0, i), 4)
        rows, tall = _bins(top, bottom, pooled_shape[0], x.shape[2])
        columns, wide = _bins(left, right, pooled_shape[1], x.shape[3])
        best = tn.reduce_max(_crossed(image, rows, columns), _SAMPLE_AXES)
        return tn.where(tn.unsqueeze(tall, 1) & wide, best, 0)

    return _stacked(rois.shape[0], [x.shape[1], *pooled_shape], x.dtype, region)


def _bins(first: Tensor, last: Tensor, count: int, length: Size) -> tuple[Tensor, Tensor]:
    """The indices in each bin, the last one repeated to make them all as long, and which bins have any."""
    step = tn.maximum(last - first + 1, 1) / count
    i = tn.cast(tn.iota(count), first.dtype)
    starts, ends = (
        tn.cast(tn.clip(first + edge, 0, length), INT64)
        for edge in (tn.floor(i * step), tn.ceil((i + 1) * step))
    )
    longest = dims.maximum(tn.reduce_max(ends - starts).as_size(), 1)
    places = tn.minimum(tn.unsqueeze(starts, 1) + tn.iota(longest), tn.unsqueeze(ends - 1, 1))
    return clamped(places, length), ends > starts


_SMALL_LIMIT = 1024
"""Each class gets room for the limit. Exporters write a huge one for none, so then it pays to count first."""


@op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    choice("center_point_box", center_point_box, 0, 1)
    fits = boxes.rank == scores.rank == 3 and dims.all_of(
        *map(dims.eq, boxes.shape, (scores.shape[0], scores.shape[2], 4))
    )
    tn.require(fits, "boxes of shape {} do not fit scores of shape {}", boxes.shape, scores.shape)
    _, classes, count = scores.shape
    most = _number("max_output_boxes_per_class", max_output_boxes_per_class, INT64)
    limit = 0 if most is None else dims.clamp(most.as_size(), 0, count)
    least = _number("score_threshold", score_threshold, scores.dtype)
    tolerated = _number("iou_threshold", iou_threshold, boxes.dtype)
    if tolerated is None:
        tolerated = tn.scalar(0, boxes.dtype)
    tn.require_all((tolerated >= 0) & (tolerated <= 1), "iou_threshold must be from 0 to 1")
    if least is not None and dims.le(limit, _SMALL_LIMIT) != 1:
        entrants = tn.reduce_sum(tn.cast(scores > least, INT64), 2)
        limit = dims.clamp(tn.reduce_max(entrants).as_size(), 0, limit)
    table = tn.flatten(tn.suppress(boxes, scores, limit, tolerated, least, centred=bool(center_point_box)))
    slots = tn.nonzero(table >= 0)
    return tn.stack([slots / limit / classes, slots / limit % classes, tn.pick(table, slots)], 1)


def _number(name: str, x: Tensor | None, dtype: DType) -> Tensor | None:
    if x is None or x.size == 0:
        return None
    tn.require(dims.eq(x.size, 1), f"expected one number in '{name}', found shape {{}}", x.shape)
    return tn.cast(tn.reshape(x, []), dtype)
