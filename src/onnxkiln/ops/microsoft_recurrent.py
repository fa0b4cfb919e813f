"""The LSTM that onnxruntime's dynamic quantizer writes."""

from typing import TypedDict, Unpack

from onnxkiln import tensor as tn
from onnxkiln.ops.broadcasting import exactly
from onnxkiln.ops.microsoft_layers import dynamic_quantize_matmul
from onnxkiln.ops.microsoft_signatures import microsoft_op
from onnxkiln.ops.recurrent import Product, lstm_of
from onnxkiln.tensor import Tensor


class _Attributes(TypedDict, total=False):
    activation_alpha: list[float]
    activation_beta: list[float]
    activations: list[str]
    clip: float
    direction: str
    hidden_size: int
    input_forget: int


def _product(name: str, weights: Tensor, scale: Tensor, zero: Tensor) -> Product:
    """Each direction has one scale and zero point, or one for each column."""
    message = name + " has shape {}; expected [directions, inputs, 4 * hidden_size]"
    tn.require(weights.rank == 3, message, weights.shape)
    sides, _, columns = weights.shape
    scale, zero = (
        exactly(f"{name}_{role}", x, [sides, columns] if x.rank > 1 else [sides])
        for role, x in (("scale", scale), ("zero_point", zero))
    )
    return lambda x, codes, side: dynamic_quantize_matmul(
        x, codes, tn.at(scale, 0, side), tn.at(zero, 0, side)
    )


@microsoft_op("DynamicQuantizeLSTM", "FAAFIFFFFAFA")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    **attributes: Unpack[_Attributes],
) -> tuple[Tensor, ...]:
    """The input is quantized as a whole, and the batch's state at each step. W and R come transposed."""
    products = _product("w", w, w_scale, w_zero_point), _product("r", r, r_scale, r_zero_point)
    w, r = (tn.transpose(weights, (0, 2, 1)) for weights in (w, r))
    return lstm_of(*products, x, w, r, b, sequence_lens, initial_h, initial_c, p, **attributes)
