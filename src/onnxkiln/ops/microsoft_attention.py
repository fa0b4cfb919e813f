"""The attention operators of `com.microsoft`. Heads are [batch, heads, length, width] here."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT64
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.activations import softmax
from onnxkiln.ops.attention import split_heads
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.microsoft_layers import biased, matmul_integer_to_float
from onnxkiln.ops.microsoft_signatures import microsoft_op, refuse
from onnxkiln.ops.scales import one_number, one_or_each
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.attention import Band, attend, scaled


def _heads(x: Tensor, count: int) -> Tensor:
    return tn.move_axis(split_heads(x, count, "num_heads"), 2, 1)


def _after(name: str, past: Tensor, x: Tensor) -> Tensor:
    tn.require(past.rank == 4, name + " has shape {}; expected [batch, heads, length, width]", past.shape)
    return tn.concat([exactly(name, past, (*x.shape[:2], past.shape[2], x.shape[3])), x], 2)


def _spans(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """Where each row's keys end, then either where they start, or offsets that only a GPU kernel needs."""
    forms = (dims.eq(mask.size, size) for size in (batch, 2 * batch, 3 * batch + 2))
    message = "the mask has shape {}; for a batch of B = {}, expected [B], [2 * B] or [3 * B + 2]"
    tn.require(dims.any_of(*forms), message, mask.shape, batch)
    ends, last = (
        tn.unsqueeze(tn.cast(tn.narrow(mask, 0, start, batch), INT64), 1, 2, 3)
        for start in (0, mask.size - batch)
    )
    starts = last * tn.scalar(dims.eq(mask.size, 2 * batch), INT64)
    return (tn.iota(keys) >= starts) & (tn.iota(keys) < ends)


def _visible(mask: Tensor, batch: Size, queries: Size, keys: Size) -> Tensor:
    match mask.rank:
        case 1:
            return _spans(mask, batch, keys)
        case 2:
            return tn.unsqueeze(exactly("the mask", mask, (batch, keys)), 1, 2) > 0
        case 3:
            return tn.unsqueeze(exactly("the mask", mask, (batch, queries, keys)), 1) > 0
        case 4:
            square = exactly("the mask", mask, (batch, 1, mask.shape[3], mask.shape[3]))
            return tn.narrow(tn.narrow(square, 2, keys - queries, queries), 3, 0, keys) > 0
    raise OperandError(f"the mask has shape {list(mask.shape)}; expected rank 1 to 4")


def _scores(
    q: Tensor, k: Tensor, mask: Tensor | None, bias: Tensor | None, scale: float, penalty: float, causal: int
) -> Tensor:
    """A masked key is only penalised, so a row that masks them all still attends to them."""
    scores = tn.matmul(scaled(q, scale or None), tn.move_axis(k, 2, 3))
    batch, _, queries, keys = scores.shape
    if bias is not None:
        tn.require(bias.rank == 4, "attention_bias has shape {}; expected rank 4", bias.shape)
        scores += fitted(exactly("attention_bias", bias, (*bias.shape[:2], queries, keys)), scores.shape)
    if mask is not None:
        scores += tn.where(_visible(mask, batch, queries, keys), 0, tn.scalar(penalty, scores.dtype))
    if causal:
        earlier = tn.iota(keys) <= tn.unsqueeze(tn.iota(queries), 1) + (keys - queries)
        scores = tn.where(earlier, scores, -math.inf)
    return scores


def _mixed(scores: Tensor, v: Tensor) -> Tensor:
    return _joined(tn.move_axis(tn.matmul(softmax(scores), v), 1, 2))


def _joined(y: Tensor) -> Tensor:
    return tn.reshape(y, [*y.shape[:2], y.shape[2] * y.shape[3]])


def _widths(total: Size, given: Sequence[int] | None) -> Sequence[Size]:
    if given is None:
        tn.require(dims.eq(total % 3, 0), "weights has {} columns; expected a multiple of 3", total)
        return [total // 3] * 3
    if len(given) != 3 or given[0] != given[1] or min(given) < 1:
        raise ModelError(f"qkv_hidden_sizes is {given}; expected three positive sizes, the first two equal")
    tn.require(dims.eq(sum(given), total), "qkv_hidden_sizes is {}, but weights has {} columns", given, total)
    return given


@microsoft_op("Attention", "FFFIFFI")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    refuse(do_rotary=do_rotary, rotary_embedding_dim=rotary_embedding_dim)
    refuse(past_present_share_buffer=past_present_share_buffer, past_sequence_length=past_sequence_length)
    _check_projection(x, weights)
    q, k, v = _projected_heads(biased(tn.matmul(x, weights), bias), num_heads, qkv_hidden_sizes)
    scores_of = partial(
        _scores, bias=attention_bias, scale=scale, penalty=mask_filter_value, causal=unidirectional
    )
    return _attended(q, k, v, mask_index, past, scores_of, outputs)


@microsoft_op("QAttention", "ABFFFIABF", widen=False)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    """Only the projection is in integers."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    _check_projection(x, weights)
    columns = weights.shape[1]
    projected = matmul_integer_to_float(
        x,
        weights,
        one_number("input_scale", input_scale),
        one_or_each("weight_scale", weight_scale, columns),
        None if input_zero_point is None else one_number("input_zero_point", input_zero_point),
        None if weight_zero_point is None else one_or_each("weight_zero_point", weight_zero_point, columns),
        bias,
    )
    q, k, v = _projected_heads(tn.widen(projected), num_heads, None)
    scores_of = partial(_scores, bias=None, scale=scale, penalty=mask_filter_value, causal=unidirectional)
    results = _attended(q, k, v, mask_index, None if past is None else tn.widen(past), scores_of, outputs)
    return tuple(tn.cast_lazily(y, bias.dtype) for y in results)


def _check_projection(x: Tensor, weights: Tensor) -> None:
    message = "the input and weights have shapes {} and {}; expected ranks 3 and 2"
    tn.require((x.rank, weights.rank) == (3, 2), message, x.shape, weights.shape)


def _projected_heads(projected: Tensor, heads: int, widths: Sequence[int] | None) -> list[Tensor]:
    return [_heads(part, heads) for part in tn.split(projected, 2, _widths(projected.shape[2], widths))]


def _attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_index: Tensor | None,
    past: Tensor | None,
    scores_of: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    outputs: int,
) -> tuple[Tensor, ...]:
    if past is not None:
        pair = past.rank == 5 and dims.eq(past.shape[0], 2)
        tn.require(pair, "past has shape {}; expected [2, batch, heads, length, width]", past.shape)
        k, v = _after("past[0]", tn.at(past, 0, 0), k), _after("past[1]", tn.at(past, 0, 1), v)
    if mask_index is not None and mask_index.rank == 2:
        mask_index = tn.broadcast_to(mask_index, [k.shape[0], k.shape[2]])
    y = _mixed(scores_of(q, k, mask_index), v)
    return (y, tn.stack([k, v], 0)) if outputs > 1 else (y,)


def _unpacked(name: str, x: Tensor, heads: int, count: int) -> list[Tensor]:
    """[batch, length, heads, count, width] becomes `count` of [batch, length, heads * width]."""
    message = name + " has shape {}; packed, expected [batch, length, {}, {}, width]"
    tn.require(x.rank == 5, message, x.shape, heads, count)
    x = exactly(name, x, (*x.shape[:2], heads, count, x.shape[4]))
    return [tn.reshape(tn.at(x, 3, i), [*x.shape[:2], heads * x.shape[4]]) for i in range(count)]


def _operands(
    query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    if key is None and value is not None:
        raise ModelError("the input 'value' is given without 'key'")
    if key is None:
        query, key, value = _unpacked("query", query, heads, 3)
    elif value is None:
        key, value = _unpacked("key", key, heads, 2)
    ranks = query.rank == 3 and key.rank == value.rank in (3, 4)
    message = "query, key and value have shapes {}, {} and {}; expected ranks 3, 3, 3 or 3, 4, 4"
    tn.require(ranks, message, query.shape, key.shape, value.shape)
    cached = key.rank == 4
    q, k, v = _heads(query, heads), *(x if cached else _heads(x, heads) for x in (key, value))
    k = exactly("as heads, key", k, (*q.shape[:2], k.shape[2], q.shape[3]))
    v = exactly("as heads, value", v, (*k.shape[:3], v.shape[3]))
    if bias is None:
        return q, k, v
    widths = [heads * x.shape[3] for x in (q, k, v)]
    parts = tn.split(exactly("bias", bias, (sum(widths),)), 0, widths)
    q_bias, k_bias, v_bias = (tn.reshape(part, [heads, 1, part.size // heads]) for part in parts)
    # Keys and values that come as heads are an earlier step's outputs, and have had their bias.
    return (q + q_bias, k, v) if cached else (q + q_bias, k + k_bias, v + v_bias)


@microsoft_op("MultiHeadAttention", "FFFFIFFFII")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must come together")
    q, k, v = _operands(query, key, value, bias, num_heads)
    if unidirectional:  # otherwise nothing says which key is a query's own
        aligned = dims.any_of(dims.eq(q.shape[2], k.shape[2]), dims.eq(q.shape[2], 1))
        message = "unidirectional needs one query, or one for each new key; found {} for {}"
        tn.require(aligned, message, q.shape[2], k.shape[2])
    if past_key is not None and past_value is not None:
        k, v = _after("past_key", past_key, k), _after("past_value", past_value, v)
        v = exactly("with its past, value", v, (*k.shape[:3], v.shape[3]))
    if key_padding_mask is None and attention_bias is None and outputs < 4:
        band = Band(k.shape[2] - q.shape[2], right=0) if unidirectional else Band()
        return _joined(attend(q, k, v, band, scale=scale or None)), k, v
    scores = _scores(q, k, key_padding_mask, attention_bias, scale, mask_filter_value, unidirectional)
    return _mixed(scores, v), k, v, scores
