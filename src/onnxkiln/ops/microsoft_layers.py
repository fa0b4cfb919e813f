"""The products, activations and normalizations that onnxruntime's optimisers fuse and save."""

import inspect
from collections.abc import Callable
from typing import Unpack

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32
from onnxkiln.errors import ModelError
from onnxkiln.ops import activations, experimental
from onnxkiln.ops.activations import gelu, swish
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.convolution import conv
from onnxkiln.ops.linear_algebra import gemm_7
from onnxkiln.ops.microsoft_signatures import ConvAttributes, microsoft_op
from onnxkiln.ops.normalization import layer_norm, rms_norm
from onnxkiln.ops.quantization import dynamic_quantize_linear, matmul_integer
from onnxkiln.ops.reductions import mean
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor

EPSILON = 9.999999960041972e-13
_ACTIVATIONS: dict[str | None, Callable[..., Tensor]] = {
    None: lambda x: x,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "LeakyRelu": activations.leaky_relu,
    "ParametricSoftplus": experimental.parametric_softplus,
    "Relu": activations.relu,
    "ScaledTanh": experimental.scaled_tanh,
    "Selu": activations.selu,
    "Sigmoid": tn.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tanh": tn.tanh,
    "ThresholdedRelu": activations.thresholded_relu,
}
_CONV_ACTIVATIONS: dict[str | None, tuple[Callable[..., Tensor], int]] = {
    None: (lambda x: x, 0),
    "Clip": (tn.clip, 2),
    "HardSigmoid": (lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta), 2),
    "HardSwish": (activations.hard_swish, 0),
    "LeakyRelu": (lambda x, alpha: activations.leaky_relu(x, alpha=alpha), 1),
    "Relu": (activations.relu, 0),
    "Sigmoid": (tn.sigmoid, 0),
    "Tanh": (tn.tanh, 0),
}
"""Each function, and how many `activation_params` it takes."""

# onnxruntime saves these two in the default domain, at any opset.
op("LayerNormalization")(layer_norm)
op("SimplifiedLayerNormalization")(rms_norm)


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + exactly("bias", bias, x.shape[-1:])


def _oriented(x: Tensor, rows_first: int, transposed: int) -> Tensor:
    x = tn.move_axis(x, 0, -2) if rows_first else x
    return tn.move_axis(x, -1, -2) if transposed and x.rank > 1 else x


@microsoft_op("FusedMatMul", "FF")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if transBatchA or transBatchB:
        message = "transBatchA and transBatchB need inputs of one rank, 3 or more; found shapes {} and {}"
        tn.require(a.rank == b.rank >= 3, message, a.shape, b.shape)
    y = tn.matmul(_oriented(a, transBatchA, transA), _oriented(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@microsoft_op("TransposeMatMul", "FF")
def transpose_matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    return fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)


def _activated(x: Tensor, name: str | None, **parameters: float | None) -> Tensor:
    choice("activation", name, *_ACTIVATIONS)
    given = {key: value for key, value in parameters.items() if value is not None}
    formals = inspect.signature(_ACTIVATIONS[name]).parameters
    for key, formal in formals.items():
        if formal.kind is formal.KEYWORD_ONLY and formal.default is formal.empty and key not in given:
            raise ModelError(f"the activation {name} needs the attribute 'activation_{key}'")
    for key in given:
        if key not in formals:
            raise ModelError(f"the attribute 'activation_{key}' means nothing for the activation {name}")
    return _ACTIVATIONS[name](x, **given)


@microsoft_op("FusedGemm", "FFF")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm_7(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@microsoft_op("FusedConv", "FFFF")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_params: list[float] | None = None,
    **window: Unpack[ConvAttributes],
) -> Tensor:
    """`z` is added before the activation."""
    choice("activation", activation, *_CONV_ACTIVATIONS)
    (function, count), parameters = _CONV_ACTIVATIONS[activation], activation_params or []
    if len(parameters) != count:
        raise ModelError(f"activation_params is {parameters}, but the activation {activation} takes {count}")
    y = conv(x, w, bias, **window)
    return function(y if z is None else y + exactly("z", z, y.shape), *parameters)


@microsoft_op("MatMulIntegerToFloat", "ABFFABF", widen=False)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if a_zero_point is not None:
        message = "a_zero_point has shape {}; expected one number"
        tn.require(dims.eq(a_zero_point.size, 1), message, a_zero_point.shape)
    product = matmul_integer(a, b, a_zero_point, b_zero_point)
    # The optimiser takes the scales from a Mul, in either order, so they broadcast as they did there.
    scale = fitted(tn.widen(a_scale) * tn.widen(b_scale), product.shape)
    y = tn.cast_lazily(product, scale.dtype) * scale
    return tn.cast_lazily(biased(y, None if bias is None else tn.widen(bias)), a_scale.dtype)


@microsoft_op("DynamicQuantizeMatMul", "FBFBF")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(
        levels, b, tn.cast_lazily(scale, a.dtype), b_scale, zero, b_zero_point, bias
    )


@microsoft_op("Gelu", "F")
def exact_gelu(x: Tensor) -> Tensor:
    return gelu(x)


@microsoft_op("BiasGelu", "FF")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(biased(x, bias))


@microsoft_op("FastGelu", "FF")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(biased(x, bias), approximate="tanh")


@microsoft_op("QuickGelu", "F")
def quick_gelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return swish(x, alpha=alpha)


def _residual(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    tn.require(x.rank in (2, 3), "the input has shape {}; expected rank 2 or 3", x.shape)
    skip = fitted(exactly("skip", skip, (*skip.shape[:-2], *x.shape[-2:])), x.shape)
    return biased(tn.widen(x) + tn.widen(skip), None if bias is None else tn.widen(bias))


def normalized(
    x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    beta = None if beta is None else exactly("beta", beta, x.shape[-1:])
    y, centre, inverse = layer_norm(x, exactly("gamma", gamma, x.shape[-1:]), beta, epsilon=epsilon)
    return tn.cast_lazily(y, gamma.dtype), centre, inverse


@microsoft_op("SkipLayerNormalization", "FFFFF", widen=False)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = EPSILON,
) -> tuple[Tensor, ...]:
    total = _residual(x, skip, bias)
    return *normalized(total, gamma, beta, epsilon), tn.cast_lazily(total, x.dtype)


@microsoft_op("SkipSimplifiedLayerNormalization", "FFFF", widen=False)
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = EPSILON
) -> tuple[Tensor, ...]:
    total = _residual(x, skip, bias)
    y = rms_norm(total, exactly("gamma", gamma, x.shape[-1:]), epsilon=epsilon)
    inverse = tn.cast(1 / tn.sqrt(mean(total * total, [-1]) + epsilon), FLOAT32)
    return y, tn.full(inverse.shape, 0, FLOAT32), inverse, tn.cast_lazily(total, x.dtype)
