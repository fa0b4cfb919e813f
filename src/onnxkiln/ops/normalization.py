"""Normalization by batch, layer, instance, group and neighbourhood."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT64, DType
from onnxkiln.dims import Shape
from onnxkiln.errors import ModelError
from onnxkiln.ops.activations import axes_from
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.reductions import distinct_axes, l1_norm, l2_norm, mean
from onnxkiln.ops.registry import choice, op, type_choice
from onnxkiln.tensor import Tensor

# The schemas' defaults are float32 numbers, which shows in float64 results.
_EPSILON = 9.999999747378752e-06
_MOMENTUM = 0.8999999761581421


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance. Two passes, since E[x²] - E[x]² cancels."""
    centre = mean(x, axes)
    deviations = x - centre
    return centre, deviations, mean(deviations * deviations, axes)


def _stash(stash_type: int) -> DType:
    dtype = type_choice("stash_type", stash_type)
    if not dtypes.is_float(dtype):
        raise ModelError(f"stash_type is {dtypes.NAMES[dtype]}; expected a floating-point type")
    return dtype


def _precise(x: Tensor, stash_type: int) -> Tensor:
    """`x` in at least the stash type's precision. It never loses any of its own."""
    return tn.cast(x, FLOAT64) if _stash(stash_type) == FLOAT64 else tn.widen(x)


def _require_channels(x: Tensor) -> None:
    tn.require(x.rank >= 2, "expected a batch axis and a channel axis, found shape {}", x.shape)


def _from_axis_1(parameter: Tensor, shape: Shape, x: Tensor) -> Tensor:
    """A parameter in `x`'s type, laid out to broadcast against the axes that follow the batch."""
    return tn.reshape(tn.cast_lazily(parameter, x.dtype), shape + (1,) * (x.rank - 1 - len(shape)))


def _batch_norm(
    x: Tensor, parameters: Sequence[Tensor], epsilon: float, momentum: float, spatial: int, training: bool
) -> tuple[Tensor, ...]:
    """The result; in training also the running mean and variance, and then those of this batch."""
    tn.require(x.rank >= 1, "expected a batch axis, found a scalar")
    wide = tn.widen(x) if x.rank > 1 else tn.unsqueeze(tn.widen(x), 1)
    shape = wide.shape[1:2] if spatial else wide.shape[1:]
    scale, bias, old_mean, old_variance = (
        _from_axis_1(exactly(name, parameter, shape), shape, wide)
        for name, parameter in zip(("scale", "B", "mean", "var"), parameters)
    )
    statistics = []
    if training:
        centre, deviations, variance = _moments(wide, [0, *range(1 + len(shape), wide.rank)])
        y = deviations * (scale / tn.sqrt(variance + epsilon)) + bias
        pairs = (old_mean, centre), (old_variance, variance)
        statistics = [*(old * momentum + new * (1 - momentum) for old, new in pairs), centre, variance]
    else:
        gain = scale / tn.sqrt(old_variance + epsilon)
        y = wide * gain + (bias - old_mean * gain)
    y = tn.cast_lazily(tn.reshape(y, x.shape), x.dtype)
    return y, *(tn.cast_lazily(tn.reshape(each, shape), parameters[2].dtype) for each in statistics)


@op("BatchNormalization")
def batch_norm_1(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = _EPSILON,
    is_test: int = 0,
    momentum: float = _MOMENTUM,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    # Before opset 7, stored statistics may have one value for each channel whatever `spatial` says.
    spatial = spatial or (parameters[0].rank == 1 and is_test)
    return _batch_norm(x, parameters, epsilon, momentum, spatial, training=not is_test)


@op("BatchNormalization", since=7)
def batch_norm_7(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = _EPSILON,
    momentum: float = _MOMENTUM,
    spatial: int = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    return _batch_norm(x, parameters, epsilon, momentum, spatial, training=outputs > 1)


@op("BatchNormalization", since=14)
def batch_norm(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = _EPSILON,
    momentum: float = _MOMENTUM,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    return _batch_norm(x, parameters, epsilon, momentum, spatial=1, training=bool(training_mode))


@op("LayerNormalization", since=17)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    centre, deviations, variance = _moments(_precise(x, stash_type), axes_from(axis, x.rank))
    inverse = 1 / tn.sqrt(variance + epsilon)
    y = deviations * inverse * tn.cast_lazily(fitted(scale, x.shape), inverse.dtype)
    if bias is not None:
        y += tn.cast_lazily(fitted(bias, x.shape), y.dtype)
    return (
        tn.cast_lazily(y, x.dtype),
        tn.cast_lazily(centre, _stash(stash_type)),
        tn.cast_lazily(inverse, _stash(stash_type)),
    )


@op("RMSNormalization", since=23)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    x, gain = _precise(x, stash_type), tn.widen(fitted(scale, x.shape))
    normalized = x * (1 / tn.sqrt(mean(x * x, axes_from(axis, x.rank)) + epsilon))
    return tn.cast_lazily(tn.cast_lazily(normalized, gain.dtype) * gain, scale.dtype)


def _normalize_each(x: Tensor, scale: Tensor, bias: Tensor, shape: Shape, epsilon: float) -> Tensor:
    """Normalize each `x[n, c]`. The parameters take `shape`, from axis 1 on."""
    _, deviations, variance = _moments(x, range(2, x.rank))
    gain = _from_axis_1(scale, shape, x) / tn.sqrt(variance + epsilon)
    return deviations * gain + _from_axis_1(bias, shape, x)


@op("InstanceNormalization", widen=True)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON) -> Tensor:
    _require_channels(x)
    shape = x.shape[1:2]
    return _normalize_each(x, exactly("scale", scale, shape), exactly("B", bias, shape), shape, epsilon)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, groups: int, epsilon: float, *, per_channel: bool
) -> Tensor:
    _require_channels(x)
    batch, channels, *lengths = x.shape
    divides = groups > 0 and dims.eq(channels % groups, 0)
    tn.require(divides, "{} channels do not divide into {} groups", channels, groups)
    grouped = tn.reshape(x, [batch, groups, channels // groups, *lengths])
    given, shape = ((channels,), grouped.shape[1:3]) if per_channel else ((groups,), (groups,))
    y = _normalize_each(grouped, exactly("scale", scale, given), exactly("bias", bias, given), shape, epsilon)
    return tn.reshape(y, x.shape)


@op("GroupNormalization", since=18, widen=True)
def group_norm_18(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON, num_groups: int
) -> Tensor:
    return _group_norm(x, scale, bias, num_groups, epsilon, per_channel=False)


@op("GroupNormalization", since=21)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON, num_groups: int, stash_type: int = 1
) -> Tensor:
    y = _group_norm(_precise(x, stash_type), scale, bias, num_groups, epsilon, per_channel=True)
    return tn.cast_lazily(y, x.dtype)


@op("MeanVarianceNormalization", since=9, widen=True)
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    _, deviations, variance = _moments(x, distinct_axes(axes or range(x.rank), x.rank))
    return deviations / (tn.flat_at_zero(tn.sqrt, variance) + epsilon)


@op("LpNormalization", widen=True)
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    choice("p", p, 1, 2)
    norm = (l1_norm if p == 1 else l2_norm)(x, [axis])
    is_zero = tn.equal(norm, 0)
    y = tn.where(is_zero, 0, x / norm)
    return tn.differentiated_as(y, lambda: tn.where(is_zero, 0, x / tn.where(is_zero, 1, norm)))


@op("LRN", widen=True)
def local_response_norm(
    x: Tensor, *, alpha: float = 9.999999747378752e-05, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    _require_channels(x)
    if size < 1:
        raise ModelError(f"size is {size}; expected a positive number")
    squares = tn.pad(x * x, [((size - 1) // 2, size // 2)] + [(0, 0)] * (x.rank - 2))
    ones = [1] * (x.rank - 1)
    neighbours = tn.windows(squares, [size, *ones[1:]], ones, ones)
    level = tn.reduce_sum(neighbours, range(x.rank, neighbours.rank)) * (alpha / size) + bias
    if beta == 0.75:  # nearly every model's value, and two square roots are much cheaper than a power
        root = tn.sqrt(level)
        return x / (root * tn.sqrt(root))
    return x / tn.power(level, beta)
