"""Activation functions, gated units and the softmax family."""

import math
from collections.abc import Callable, Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.ops.arithmetic import real
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.arithmetic import position_type

op("Sigmoid")(tn.sigmoid)
op("Tanh")(tn.tanh)


@op("Relu")
def relu(x: Tensor) -> Tensor:
    y = tn.maximum(x, 0)
    return tn.differentiated_as(y, lambda: tn.where(y <= 0, 0, x))


@op("LeakyRelu", widen=True)
def leaky_relu(x: Tensor, *, alpha: float = 0.009999999776482582) -> Tensor:
    return _leaky(x, alpha)


def _leaky(x: Tensor, slope: tn.Operand) -> Tensor:
    return tn.differentiated_as(tn.where(x < 0, x * slope, x), lambda: tn.where(x > 0, x, x * slope))


@op("PRelu")
def prelu_1(x: Tensor, slope: Tensor) -> Tensor:
    """Before opset 7, a vector of slopes has one for each channel."""
    return prelu(x, tn.along(slope, 1, x.rank) if slope.rank == 1 < x.rank else slope)


@op("PRelu", since=7, widen=True)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return _leaky(x, fitted(slope, x.shape))


@op("ThresholdedRelu", since=10, widen=True)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tn.where(x > alpha, x, 0)


@op("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = real(x)
    return tn.cast_lazily(
        tn.where(wide < -lambd, wide + bias, tn.where(wide > lambd, wide - bias, 0)), x.dtype
    )


@op("Elu", widen=True)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_unit(x, lambda x: tn.expm1(x) * alpha)


def _exponential_unit(x: Tensor, below: Callable[[Tensor], Tensor]) -> Tensor:
    def formula() -> Tensor:  # the side that is not taken must not overflow
        return tn.where(x > 0, x, below(tn.where(x > 0, 0, x)))

    return tn.differentiated_as(tn.where(x < 0, below(x), x), formula)


@op("Selu", widen=True)
def selu_1(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Tensor:
    return selu(x, alpha=alpha, gamma=gamma)


@op("Selu", since=6, widen=True)
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@op("Celu", since=12, widen=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_unit(x, lambda x: tn.expm1(x / alpha) * alpha)


@op("HardSigmoid", widen=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tensor:
    line = x * alpha + beta
    y = tn.clip(line, 0, 1)
    return tn.differentiated_as(y, lambda: tn.where((y <= 0) | (y >= 1), 0, line))


@op("HardSwish", since=14, widen=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@op("Softplus", widen=True)
def softplus(x: Tensor) -> Tensor:
    def formula() -> Tensor:  # both terms take one side at 0
        return tn.where(x > 0, x, 0) + tn.log1p(tn.exp(tn.where(x > 0, -x, x)))

    return tn.differentiated_as(relu(x) + tn.log1p(tn.exp(-abs(x))), formula)


@op("Softsign", widen=True)
def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@op("Mish", since=18, widen=True)
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is a ratio of polynomials in e, and rounds to 1 from x = 20 on.
    e = tn.exp(tn.minimum(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


@op("Swish", since=24, widen=True)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * tn.sigmoid(x if alpha == 1 else x * alpha)


@op("Gelu", since=20, widen=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    choice("approximate", approximate, "none", "tanh")
    if approximate == "none":
        return x * 0.5 * (tn.erf(x * math.sqrt(0.5)) + 1)
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative u.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * tn.sigmoid(x * (x * x * (0.044715 * slope) + slope))


@op("SwiGLU", since=28, widen=True)
def swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * exactly("B", value, gate.shape)


@op("GeGLU", since=29, widen=True)
def geglu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(gate, approximate=approximate) * exactly("B", value, gate.shape)


def axes_from(axis: int, rank: int) -> range:
    return range(tn.normal_axis(axis, rank), rank)


def _shifted(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x - tn.held_constant(tn.reduce_max(x, axes, keepdims=True))


def _softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    e = tn.exp(_shifted(x, axes))
    return e * (1 / tn.reduce_sum(e, axes, keepdims=True))


def _log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = _shifted(x, axes)
    # Each peak adds exactly 1 to the sum. Counted apart, they do not swamp terms below the rounding error.
    at_peak = tn.equal(shifted, 0)
    peaks = tn.reduce_sum(tn.cast(at_peak, x.dtype), axes, keepdims=True)
    others = tn.reduce_sum(tn.where(at_peak, 0, tn.exp(shifted)), axes, keepdims=True)
    rest = tn.differentiated_as(
        others + (peaks - 1), lambda: tn.reduce_sum(tn.exp(shifted), axes, keepdims=True) - 1
    )
    return shifted - tn.log1p(rest)


@op("Softmax", since=13, widen=True)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _softmax(x, [axis])


@op("LogSoftmax", since=13, widen=True)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _log_softmax(x, [axis])


@op("Hardmax", since=13, widen=True)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    # Not through argmax, which refuses an empty axis.
    length = x.shape[tn.normal_axis(axis, x.rank)]
    kind = position_type(x, axis)
    positions = tn.along(tn.cast(tn.iota(length), kind), axis, x.rank)
    best = tn.equal(x, tn.reduce_max(x, axis, keepdims=True)) | tn.is_nan(x)
    first = tn.reduce_min(tn.where(best, positions, length), axis, keepdims=True)
    return tn.cast(tn.equal(positions, first), x.dtype)


# Before opset 13, these three treat all the axes from `axis` on as one.


@op("Softmax", widen=True)
def softmax_1(x: Tensor, *, axis: int = 1) -> Tensor:
    return _softmax(x, axes_from(axis, x.rank))


@op("LogSoftmax", widen=True)
def log_softmax_1(x: Tensor, *, axis: int = 1) -> Tensor:
    return _log_softmax(x, axes_from(axis, x.rank))


@op("Hardmax", widen=True)
def hardmax_1(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = tn.normal_axis(axis, x.rank)
    return tn.reshape(hardmax(tn.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])), x.shape)
