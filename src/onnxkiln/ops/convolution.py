"""Conv and ConvTranspose."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError
from onnxkiln.ops.registry import op
from onnxkiln.ops.window import Window
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.shaping import SHORT_AXIS


def _taps(w: Tensor, kernel_shape: Sequence[int]) -> Sequence[Size]:
    if kernel_shape:
        matches = len(kernel_shape) == w.rank - 2 and dims.all_of(*map(dims.eq, kernel_shape, w.shape[2:]))
        tn.require(matches, "kernel_shape is {}, but the weights have shape {}", kernel_shape, w.shape)
    return kernel_shape or w.shape[2:]


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    fits = bias.rank == 1 and dims.eq(bias.size, y.shape[1])
    tn.require(fits, "the bias has shape {}, but there are {} output channels", bias.shape, y.shape[1])
    return y + tn.along(bias, 1, y.rank)


@op("Conv", widen=True)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = Window.over(x, _taps(w, kernel_shape), strides, dilations, pads, auto_pad)
    padded = tn.pad(x, window.padding(x.shape[2:]))
    for n, span in zip(padded.shape[2:], window.spans):
        tn.require(dims.ge(n, span), SHORT_AXIS, span, n)
    return _with_bias(tn.conv(padded, w, window.strides, window.dilations, group), bias)


@op("ConvTranspose", widen=True)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = Window.over(x, _taps(w, kernel_shape), strides, dilations, pads, auto_pad)
    rank = x.rank - 2
    extras = output_padding or [0] * rank
    if len(extras) != rank or not all(
        0 <= e < max(s, d) for e, s, d in zip(extras, window.strides, window.dilations)
    ):
        raise ModelError(
            f"output_padding is {list(extras)}; expected {rank} numbers below the stride or dilation"
        )
    if len(output_shape) == x.rank:  # some exporters include the batch and the channels
        output_shape = output_shape[2:]
    if len(output_shape) not in (0, rank):
        raise ModelError(f"output_shape is {list(output_shape)}; expected {rank} lengths")

    crops, lengths = [], []
    for axis, (n, stride, span, extra) in enumerate(zip(x.shape[2:], window.strides, window.spans, extras)):
        whole = (n - 1) * stride + span + extra
        length: Size
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis] if output_shape else n * stride
            # A result longer than the whole grows at its end, as with output_padding.
            excess = dims.maximum(whole - length, 0)
            crop = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        else:
            crop, after = window.pads[axis]
            length = whole - crop - after
        crops.append(crop)
        lengths.append(length)
    tn.require(dims.all_of(*(dims.gt(n, 0) for n in lengths)), "the output would have lengths {}", lengths)
    return _with_bias(tn.conv_transpose(x, w, window.strides, window.dilations, group, crops, lengths), bias)
