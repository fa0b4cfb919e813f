"""The operators of `com.microsoft` on quantized tensors: mostly a float operator between two conversions."""

from collections.abc import Callable
from typing import Unpack

from onnxkiln import tensor as tn
from onnxkiln.errors import ModelError
from onnxkiln.ops.activations import leaky_relu, softmax, softmax_1
from onnxkiln.ops.broadcasting import fitted
from onnxkiln.ops.microsoft_signatures import ConvAttributes, PoolAttributes, microsoft_op
from onnxkiln.ops.pooling import average_pool_1, global_average_pool, max_pool
from onnxkiln.ops.quantization import dequantize_linear, matmul_integer, qlinear_conv, quantize_linear
from onnxkiln.ops.reductions import distinct_axes, mean
from onnxkiln.ops.registry import choice
from onnxkiln.ops.scales import dequantize_tensor, one_number, one_or_each, quantize_tensor
from onnxkiln.tensor import Tensor


@microsoft_op("QuantizeLinear", "FFQ")
def quantize(x: Tensor, y_scale: Tensor, y_zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantize_linear(x, y_scale, y_zero_point, axis=axis)


@microsoft_op("DequantizeLinear", "DFD", widen=False)
def dequantize(x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return dequantize_linear(x, x_scale, x_zero_point, axis=axis)


def _define_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @microsoft_op(name, "AFAAFAFA")
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor | None,
        c_scale: Tensor,
        c_zero_point: Tensor | None = None,
    ) -> Tensor:
        left = dequantize_tensor("a", a, a_scale, a_zero_point)
        right = dequantize_tensor("b", b, b_scale, b_zero_point)
        return quantize_tensor("c", function(left, right), c_scale, c_zero_point, a.dtype)


_define_binary("QLinearAdd", Tensor.__add__)
_define_binary("QLinearMul", Tensor.__mul__)


@microsoft_op("QLinearSigmoid", "AFAFA")
def qlinear_sigmoid(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    y = tn.sigmoid(dequantize_tensor("x", x, x_scale, x_zero_point))
    return quantize_tensor("y", y, y_scale, y_zero_point, x.dtype)


@microsoft_op("QLinearLeakyRelu", "AFAFA")
def qlinear_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 0.009999999776482582,
) -> Tensor:
    y = leaky_relu(dequantize_tensor("x", x, x_scale, x_zero_point), alpha=alpha)
    return quantize_tensor("y", y, y_scale, y_zero_point, x.dtype)


@microsoft_op("QLinearSoftmax", "AFAFA")
def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    axis: int = -1,
    opset: int,
) -> Tensor:
    """`opset` is that of the Softmax that it replaces, whose axis changed its meaning at 13."""
    y = (softmax if opset >= 13 else softmax_1)(dequantize_tensor("x", x, x_scale, x_zero_point), axis=axis)
    return quantize_tensor("y", y, y_scale, y_zero_point, x.dtype)


@microsoft_op("QLinearReduceMean", "AFAFA")
def qlinear_reduce_mean(
    data: Tensor,
    data_scale: Tensor,
    data_zero_point: Tensor | None,
    reduced_scale: Tensor,
    reduced_zero_point: Tensor | None = None,
    *,
    axes: list[int],
    keepdims: int,
) -> Tensor:
    chosen = distinct_axes(axes or range(data.rank), data.rank)
    y = mean(dequantize_tensor("data", data, data_scale, data_zero_point), chosen)
    y = y if keepdims else tn.squeeze(y, *chosen)
    return quantize_tensor("reduced", y, reduced_scale, reduced_zero_point, data.dtype)


@microsoft_op("QLinearWhere", "LAFAAFAFA")
def qlinear_where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
) -> Tensor:
    chosen = dequantize_tensor("x", x, x_scale, x_zero_point)
    other = dequantize_tensor("y", y, y_scale, y_zero_point)
    return quantize_tensor("z", tn.where(condition, chosen, other), z_scale, z_zero_point, x.dtype)


@microsoft_op("QLinearConcat", "FA" + "AFA")
def qlinear_concat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise ModelError(
            f"it has {len(inputs)} inputs after y_zero_point; expected a tensor, a scale and a zero point"
            " for each part"
        )
    parts = [dequantize_tensor(f"part{i // 3}", *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    y = tn.concat(parts, axis, ignore_empty=True)
    return quantize_tensor("y", y, y_scale, y_zero_point, y_zero_point.dtype)


def _on_channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    choice("channels_last", channels_last, 0, 1)
    tn.require(x.rank >= 3, "the input has shape {}; expected a batch, channels and further axes", x.shape)
    return tn.move_axis(function(tn.move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


@microsoft_op("QLinearAveragePool", "AFAFA")
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Unpack[PoolAttributes],
) -> Tensor:
    def pool(image: Tensor) -> Tensor:
        image = dequantize_tensor("x", image, x_scale, x_zero_point)
        y = average_pool_1(image, count_include_pad=count_include_pad, **window)
        return quantize_tensor("y", y, y_scale, y_zero_point, x.dtype)

    return _on_channels_first(pool, x, channels_last)


@microsoft_op("QLinearGlobalAveragePool", "AFAFA")
def qlinear_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    channels_last: int = 0,
) -> Tensor:
    def pool(image: Tensor) -> Tensor:
        y = global_average_pool(dequantize_tensor("x", image, x_scale, x_zero_point))
        return quantize_tensor("y", y, y_scale, y_zero_point, x.dtype)

    return _on_channels_first(pool, x, channels_last)


@microsoft_op("NhwcMaxPool", "A")
def nhwc_max_pool(x: Tensor, **window: Unpack[PoolAttributes]) -> Tensor:
    return _on_channels_first(lambda image: max_pool(image, outputs=1, **window)[0], x, channels_last=1)


@microsoft_op("QLinearConv", "AFABFBFCI")
def qlinear_conv_in_either_layout(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **window: Unpack[ConvAttributes],
) -> Tensor:
    """The weights have their channels first in both."""
    operands = x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias
    return _on_channels_first(lambda image: qlinear_conv(image, *operands, **window), x, channels_last)


@microsoft_op("QGemm", "AFABFBIFC")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """C is in the units of the sums, so alpha scales it too. Without y_scale, the result is a float."""
    tn.require(a.rank == b.rank == 2, "a and b have shapes {} and {}; expected matrices", a.shape, b.shape)
    if (y_scale is None) != (y_zero_point is None):
        raise ModelError("y_scale and y_zero_point must come together")
    a, b = (tn.transpose(x, (1, 0)) if flag else x for x, flag in ((a, transA), (b, transB)))
    zeros = one_number("a_zero_point", a_zero_point), one_or_each("b_zero_point", b_zero_point, b.shape[1])
    sums = matmul_integer(a, b, *zeros)
    if c is not None:
        sums += fitted(c, sums.shape)
    scale = one_number("a_scale", a_scale) * alpha * one_or_each("b_scale", b_scale, b.shape[1])
    y = dequantize_linear(sums, scale, axis=1)
    if y_scale is None or y_zero_point is None:
        return y
    return quantize_tensor("y", y, y_scale, y_zero_point, y_zero_point.dtype)
