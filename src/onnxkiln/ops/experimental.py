"""The experimental operators of ONNX's first opsets, as onnxruntime runs them."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.errors import ModelError
from onnxkiln.ops.activations import softplus, thresholded_relu
from onnxkiln.ops.reductions import mean
from onnxkiln.ops.registry import op
from onnxkiln.ops.shaping import identity, slice_
from onnxkiln.tensor import Tensor

op("DynamicSlice")(slice_)
op("ThresholdedRelu", widen=True)(thresholded_relu)
# onnxruntime saves these two where a value moves between devices.
op("MemcpyFromHost")(identity)
op("MemcpyToHost")(identity)


@op("Affine", widen=True)
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@op("Scale", widen=True)
def scale_(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@op("ScaledTanh", widen=True)
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * tn.tanh(beta * x)


@op("ParametricSoftplus", widen=True)
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * softplus(beta * x)


def _require_images(x: Tensor) -> None:
    tn.require(x.rank == 4, "expected a shape [batch, channels, height, width], found {}", x.shape)


@op("ImageScaler", widen=True)
def image_scaler(x: Tensor, *, bias: Sequence[float], scale: float = 1.0) -> Tensor:
    _require_images(x)
    tn.require(dims.eq(x.shape[1], len(bias)), "there are {} biases for {} channels", len(bias), x.shape[1])
    return x * scale + tn.along(tn.constant(bias, x.dtype), 1, x.rank)


@op("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the result's height and width. It takes the place of the right and bottom borders."""
    if len(border) != 4 or len(scale) not in (0, 2) or min([*border, *scale]) < 0:
        raise ModelError(
            f"border is {list(border)} and scale is {list(scale)};"
            " expected four numbers and two or none, and no negative one"
        )
    _require_images(x)
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return tn.narrow(tn.narrow(x, 2, top, height), 3, left, width)


@op("MeanVarianceNormalization", widen=True)
def mean_variance_norm_1(x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1) -> Tensor:
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    deviations = x - mean(x, axes)
    return deviations / tn.sqrt(mean(deviations * deviations, axes)) if normalize_variance else deviations
