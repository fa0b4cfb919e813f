"""Softmax attention, and the rotary embedding of its queries and keys."""

import math
from typing import Any

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, DType
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.activations import softmax
from onnxkiln.ops.registry import Body, choice, op, type_choice
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.attention import Band, attend, banded, capped, grouped_product, raw_scores, weights_of

_UNTURNABLE = "cannot rotate {} elements, in pairs, of a head of {}"


def split_heads(x: Tensor, heads: int | None, attribute: str) -> Tensor:
    """[batch, length, heads * width] becomes [batch, length, heads, width]."""
    if heads is None or heads < 1:
        raise ModelError(f"inputs of rank 3 need a positive attribute '{attribute}'")
    if x.rank != 3:
        raise OperandError(f"expected [batch, length, heads * width], found shape {list(x.shape)}")
    tn.require(dims.eq(x.shape[2] % heads, 0), "cannot split shape {} into {} heads", x.shape, heads)
    return tn.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads])


def _heads_first(x: Tensor, heads: int | None, attribute: str) -> Tensor:
    if x.rank == 3:
        return tn.move_axis(split_heads(x, heads, attribute), 2, 1)
    if heads is not None:
        tn.require(
            dims.eq(x.shape[1], heads), attribute + " is {}, but an input has shape {}", heads, x.shape
        )
    return x


def _check_ranks(q: Tensor, k: Tensor, v: Tensor, *allowed: int) -> None:
    if not q.rank == k.rank == v.rank or q.rank not in allowed:
        expected = " or ".join(map(str, allowed))
        raise OperandError(f"Q, K and V have ranks {q.rank}, {k.rank} and {v.rank}; expected all {expected}")


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    fits = dims.all_of(
        dims.eq(q.shape[0], k.shape[0]),
        dims.eq(q.shape[3], k.shape[3]),
        dims.gt(k.shape[1], 0),
        dims.eq(q.shape[1] % k.shape[1], 0),
        *map(dims.eq, k.shape[:3], v.shape[:3]),
    )
    message = "as [batch, heads, length, width], Q {}, K {} and V {} do not fit together"
    tn.require(fits, message, q.shape, k.shape, v.shape)


def _softmax_type(code: int | None, scores: Tensor) -> DType:
    if code is None:
        return scores.dtype
    return type_choice("softmax_precision", code, "float", "float16", "bfloat16", "double")


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    """Masking selects and does not add, so that it also hides scores that are infinite or NaN."""
    mask = mask if mask.dtype == BOOL else tn.cast_lazily(mask, scores.dtype)
    if mask.rank:
        missing = scores.shape[3] - mask.shape[-1]
        tn.require(
            dims.ge(missing, 0), "a mask of shape {} is too long for {} keys", mask.shape, scores.shape[3]
        )
        mask = tn.pad(mask, [(0, missing)], fill=False if mask.dtype == BOOL else -math.inf)
    mask = tn.broadcast_to(mask, scores.shape)
    if mask.dtype == BOOL:
        return tn.where(mask, scores, -math.inf)
    return tn.where(tn.equal(mask, -math.inf), mask, scores + mask)


def _band(q: Tensor, past: Size, lengths: Tensor | None, left: int, right: int) -> Band:
    if lengths is None:
        return Band(past, left, right)
    batch, _, queries, _ = q.shape
    fits = lengths.rank == 1 and dims.eq(lengths.size, batch)
    tn.require(fits, "nonpad_kv_seqlen has shape {}, but the batch is {}", lengths.shape, batch)
    lengths = tn.reshape(lengths, [batch])
    return Band(lengths - queries, left, right, lengths)


@op("Attention", since=24)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    choice("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    if min(left_window_size, right_window_size) < -1:
        raise ModelError(
            f"the window sizes are {left_window_size} and {right_window_size}; expected -1 or more"
        )
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        raise ModelError("past_key and past_value must come together, and not with nonpad_kv_seqlen")
    _check_ranks(q, k, v, 3, 4)
    packed = q.rank == 3
    q = _heads_first(q, q_num_heads, "q_num_heads")
    k, v = (_heads_first(x, kv_num_heads, "kv_num_heads") for x in (k, v))
    _check_shapes(q, k, v)
    past: Size = 0
    if past_key is not None and past_value is not None:
        k, v = tn.concat([past_key, k], 2), tn.concat([past_value, v], 2)
        past = tn.agreed("the lengths of past_key and past_value", past_key.shape[2], past_value.shape[2])

    band = _band(q, past, lengths, left_window_size, 0 if is_causal else right_window_size)

    def finished(y: Tensor) -> Tensor:
        """From [batch, queries, heads, width]."""
        y = tn.cast_lazily(y, q.dtype)
        return tn.reshape(y, [*y.shape[:2], y.shape[2] * y.shape[3]]) if packed else tn.move_axis(y, 2, 1)

    wide = tn.widen(q)
    if mask is None and outputs < 4 and _softmax_type(softmax_precision, wide) == wide.dtype:
        return finished(attend(q, k, v, band, scale=scale, softcap=softcap)), k, v
    raw = raw_scores(q, k, scale)
    limited = capped(raw, softcap)
    biased = banded(limited if mask is None else _masked(limited, mask), band)
    weights = weights_of(tn.cast_lazily(biased, _softmax_type(softmax_precision, biased)))
    y = finished(tn.move_axis(grouped_product(tn.cast_lazily(weights, raw.dtype), v), 1, 2))
    return y, k, v, tn.cast_lazily((raw, limited, biased, weights)[qk_matmul_output_mode], q.dtype)


@op("Attention", since=23)
def attention_with_whole_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """A mask's last axis broadcasts here. Later opsets pad it."""
    if mask is not None:
        keys = sum(x.shape[tn.normal_axis(-2, x.rank)] for x in (k, past_key) if x is not None)
        mask = tn.broadcast_to(mask, [*mask.shape[:-1], keys])
    return attention(q, k, v, mask, past_key, past_value, outputs=outputs, **attributes)


def _modified(x: Tensor, body: Body | None, attribute: str) -> Tensor:
    if body is None:
        return x
    if (body.input_count, body.output_count) != (1, 1):
        raise ModelError(f"{attribute} must have one input and one output")
    (y,) = body(x)
    if not isinstance(y, Tensor) or y.dtype != x.dtype:
        raise OperandError(f"{attribute} must give a {dtypes.describe(x.dtype)}, as it is given")
    same = y.rank == x.rank and dims.all_of(*map(dims.eq, x.shape, y.shape))
    tn.require(same, attribute + " must keep the shape {}, but it gives {}", x.shape, y.shape)
    return tn.reshape(y, x.shape)


@op("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    _check_ranks(q, k, v, 4)
    _check_shapes(q, k, v)
    raw = raw_scores(q, k, scale)
    scores = _modified(tn.cast_lazily(raw, _softmax_type(softmax_precision, raw)), score_mod, "score_mod")
    weights = _modified(tn.cast_lazily(softmax(tn.widen(scores)), scores.dtype), prob_mod, "prob_mod")
    return tn.cast_lazily(grouped_product(tn.cast_lazily(weights, raw.dtype), v), q.dtype)


def _per_token(cache: Tensor, positions: Tensor | None, shape: tuple[Size, Size, Size]) -> Tensor:
    """Cosines or sines as [batch, length, pairs]."""
    rank = 3 if positions is None else 2
    fits = cache.rank == rank and dims.eq(cache.shape[-1], shape[2])
    tn.require(
        fits, "a cache has shape {}; expected {} axes, the last of length {}", cache.shape, rank, shape[2]
    )
    if positions is not None:
        tn.require_all(positions >= 0, "a position is negative")
        cache = tn.gather(cache, [positions])
    return tn.broadcast_to(cache, shape)


@op("RotaryEmbedding", since=23, widen=True)
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if x.rank == 4:
        heads, head_axis = _heads_first(x, num_heads or None, "num_heads"), 1
    else:
        heads, head_axis = split_heads(x, num_heads, "num_heads"), 2
    turned = rotary_embedding_dim or heads.shape[3]
    fits = dims.all_of(dims.ge(turned, 0), dims.le(turned, heads.shape[3]), dims.eq(turned % 2, 0))
    tn.require(fits, _UNTURNABLE, turned, heads.shape[3])
    shape = (x.shape[0], x.shape[-2], turned // 2)
    cos, sin = (_per_token(cache, positions, shape) for cache in (cos_cache, sin_cache))
    return tn.reshape(rotated(heads, head_axis, cos, sin, interleaved), x.shape)


def rotated(heads: Tensor, head_axis: int, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn the first elements of each head, in pairs. `cos` and `sin` are [batch or 1, length, pairs]."""
    (*outer, width), half, pair_axis = heads.shape, cos.shape[2], 4 if interleaved else 3
    tn.require(dims.le(2 * half, width), _UNTURNABLE, 2 * half, width)
    cos, sin = (tn.unsqueeze(table, head_axis, pair_axis) for table in (cos, sin))
    front, rest = tn.split(heads, 3, [2 * half, width - 2 * half])
    pairs = tn.reshape(front, [*outer, half, 2] if interleaved else [*outer, 2, half])
    signs = tn.along(tn.constant([-1, 1], heads.dtype), pair_axis, 5)
    turned = pairs * cos + tn.flip(pairs, pair_axis) * (sin * signs)
    return tn.concat([tn.reshape(turned, front.shape), rest], 3)
