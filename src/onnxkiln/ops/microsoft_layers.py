"""The products, activations and normalizations that onnxruntime's optimisers fuse and save."""

import inspect
from collections.abc import Callable

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, INT32
from onnxkiln.errors import ModelError
from onnxkiln.ops import activations, experimental
from onnxkiln.ops.activations import gelu, swish
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.linear_algebra import gemm_7
from onnxkiln.ops.microsoft_signatures import microsoft_op
from onnxkiln.ops.normalization import layer_norm, rms_norm
from onnxkiln.ops.quantization import dynamic_quantize_linear, matmul_integer
from onnxkiln.ops.reductions import mean
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor

_EPSILON = 9.999999960041972e-13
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


def _normalized(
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
    epsilon: float = _EPSILON,
) -> tuple[Tensor, ...]:
    total = _residual(x, skip, bias)
    return *_normalized(total, gamma, beta, epsilon), tn.cast_lazily(total, x.dtype)


@microsoft_op("SkipSimplifiedLayerNormalization", "FFFF", widen=False)
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = _EPSILON
) -> tuple[Tensor, ...]:
    total = _residual(x, skip, bias)
    y = rms_norm(total, exactly("gamma", gamma, x.shape[-1:]), epsilon=epsilon)
    inverse = tn.cast(1 / tn.sqrt(mean(total * total, [-1]) + epsilon), FLOAT32)
    return y, tn.full(inverse.shape, 0, FLOAT32), inverse, tn.cast_lazily(total, x.dtype)


def _embedded(kind: str, table: Tensor, ids: Tensor, width: dims.Size) -> Tensor:
    fits = table.rank == 2 and dims.eq(table.shape[1], width)
    tn.require(fits, kind + "_embedding has shape {}; expected [rows, {}]", table.shape, width)
    tn.require_all(ids >= 0, f"a {kind} id is negative")
    return tn.widen(tn.gather(tn.reshape(table, [table.shape[0], width]), [ids]))


@microsoft_op("EmbedLayerNormalization", "IIFFFFFII", widen=False)
def embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    choice("mask_index_type", mask_index_type, 0, 1)  # it only tells whether the second output is used
    shape, width = input_ids.shape, gamma.size
    tn.require(input_ids.rank == 2, "input_ids has shape {}; expected [batch, length]", shape)
    if (segment_ids is None) != (segment_embedding is None):
        raise ModelError("segment_ids and segment_embedding must come together")
    if position_ids is None:
        positions = tn.iota(shape[1])
    else:
        positions = fitted(exactly("position_ids", position_ids, (*position_ids.shape[:1], shape[1])), shape)
    total = _embedded("word", word_embedding, input_ids, width)
    total += _embedded("position", position_embedding, positions, width)
    if segment_ids is not None and segment_embedding is not None:
        total += _embedded("segment", segment_embedding, exactly("segment_ids", segment_ids, shape), width)
    kept = tn.full(shape, 0, INT32) if mask is None else exactly("mask", mask, shape)
    lengths = tn.reduce_sum(tn.cast(tn.equal(kept, 1), INT32), 1)
    return _normalized(total, gamma, beta, epsilon)[0], lengths, tn.cast_lazily(total, gamma.dtype)
