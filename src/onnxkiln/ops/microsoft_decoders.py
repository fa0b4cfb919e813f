"""The operators of `com.microsoft` for language models: grouped attention with a cache, and its rotation."""

from collections.abc import Sequence
from dataclasses import replace

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, INT64
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.attention import rotated, split_heads
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.microsoft_signatures import microsoft_op, refuse
from onnxkiln.ops.registry import choice
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.attention import Band, attend


def _angles(cos_cache: Tensor, sin_cache: Tensor, positions: Size | Tensor, length: Size) -> list[Tensor]:
    """Cosines and sines as [batch or 1, length, pairs]. One number stands for the positions from there on."""
    tn.require(cos_cache.rank == 2, "cos_cache has shape {}; expected [positions, pairs]", cos_cache.shape)
    caches = cos_cache, exactly("sin_cache", sin_cache, cos_cache.shape)
    if isinstance(positions, Tensor):
        tn.require_all(positions >= 0, "a position is negative")
        return [tn.widen(tn.gather(cache, [positions])) for cache in caches]
    rows = cos_cache.shape[0]
    fits = dims.all_of(dims.ge(positions, 0), dims.le(positions + length, rows))
    tn.require(fits, "{} positions from {} on do not fit the {} rows of cos_cache", length, positions, rows)
    return [tn.widen(tn.unsqueeze(tn.narrow(cache, 0, positions, length), 0)) for cache in caches]


@microsoft_op("RotaryEmbedding", "FNFF")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim and not num_heads:
        raise ModelError("rotary_embedding_dim needs the attribute 'num_heads'")
    tn.require(x.rank in (3, 4), "the input has shape {}; expected rank 3 or 4", x.shape)
    length = x.shape[-2]
    if position_ids.rank < 2:
        cos, sin = _angles(cos_cache, sin_cache, position_ids.as_size(), length)
    else:
        positions = exactly("position_ids", position_ids, (x.shape[0], length))
        cos, sin = _angles(cos_cache, sin_cache, positions, length)
    turned = 2 * cos.shape[2]
    if x.rank == 4:
        heads = x
    elif rotary_embedding_dim:
        heads = split_heads(x, num_heads, "num_heads")
    else:
        fits = dims.all_of(dims.gt(turned, 0), dims.eq(x.shape[2] % dims.maximum(turned, 1), 0))
        tn.require(fits, "cannot split shape {} into heads of {}", x.shape, turned)
        heads = tn.reshape(x, [*x.shape[:2], x.shape[2] // dims.maximum(turned, 1), turned])
    wanted = rotary_embedding_dim or heads.shape[3]
    fits = dims.any_of(dims.eq(turned, wanted), dims.eq(turned, heads.shape[3]))
    tn.require(fits, "cos_cache has shape {}, but {} elements are to be rotated", cos_cache.shape, wanted)
    tn.require(dims.eq(wanted % 2, 0), "cannot rotate {} elements in pairs", wanted)
    cos, sin = (tn.narrow(table, 2, 0, wanted // 2) for table in (cos, sin))
    return tn.reshape(rotated(heads, 1 if x.rank == 4 else 2, cos, sin, interleaved), x.shape)


def _projections(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, shared: int
) -> Sequence[Tensor]:
    """Each as [batch, length, heads, width]."""
    if shared < 1 or heads < 1 or heads % shared:
        raise ModelError(f"num_heads is {heads}; expected a positive multiple of kv_num_heads, {shared}")
    if key is None and value is None:
        return tn.split(split_heads(query, heads + 2 * shared, "num_heads"), 2, [heads, shared, shared])
    if key is None or value is None:
        raise ModelError("key and value must come together")
    q = split_heads(query, heads, "num_heads")
    batch, length, _, width = q.shape
    named = (
        exactly(name, x, (batch, length, shared * width)) for name, x in (("key", key), ("value", value))
    )
    return [q, *(tn.reshape(x, [batch, length, shared, width]) for x in named)]


def _past_length(pasts: Sequence[Tensor], k: Tensor) -> Size:
    batch, _, shared, width = k.shape
    for name, past in zip(("past_key", "past_value"), pasts):
        if past.dtype != k.dtype:
            raise OperandError(f"{name} is {dtypes.NAMES[past.dtype]}; expected {dtypes.NAMES[k.dtype]}")
        sizes = (*past.shape[:2], *past.shape[3:])
        fits = past.rank == 4 and dims.all_of(*map(dims.eq, sizes, (batch, shared, width)))
        tn.require(
            fits, name + " has shape {}; expected [{}, {}, length, {}]", past.shape, batch, shared, width
        )
    if not pasts:
        return 0
    return tn.agreed("the lengths of past_key and past_value", *(past.shape[2] for past in pasts))


def _band(counts: Tensor, total: Size, past: Size, length: Size) -> Band:
    """Where the new keys go. Usually that is right after the past, which every row fills."""
    are_full = tn.reduce_min(tn.cast(tn.equal(counts, past + length), BOOL))
    if tn.assume(dims.eq(total, past + length)) and tn.assume(are_full.as_size()):
        return Band(past)
    return _ragged_band(counts, total, past, length)


def _ragged_band(counts: Tensor, total: Size, past: Size, length: Size) -> Band:
    tn.require(dims.ge(total, length), "total_sequence_length is {}, but there are {} queries", total, length)
    # A first prompt is padded on the right, and starts at 0 whatever the past holds.
    starts = (counts - length) * tn.scalar(dims.ne(total, length), INT64)
    fits = (counts > 0) & (counts <= dims.maximum(total, past)) & (starts >= 0) & (starts <= past)
    tn.require_all(fits, "seqlens_k does not fit total_sequence_length, the past and the number of queries")
    return Band(starts, counts=counts)


def _evictions(band: Band, capacity: Size, window: int) -> tuple[Band, Tensor]:
    """For a cache that only holds a window: the band within it, and how many positions this step drops.

    When it is full, it drops all that the window no longer needs.
    """
    message = "sliding_window_cache needs a past of at least local_window_size, {}; its length is {}"
    tn.require(dims.ge(capacity, window), message, window, capacity)
    assert isinstance(band.offset, Tensor)
    assert band.counts is not None
    step = dims.maximum(capacity - window + 1, 1)
    before, after = (tn.maximum(n - window, 0) / step * step for n in (band.offset, band.counts))
    return Band(band.offset - before, counts=band.counts - before), after - before


def _moved_up(staged: Tensor, dropped: Tensor, capacity: Size) -> Tensor:
    batch, heads, length, _ = staged.shape
    places = tn.minimum(tn.unsqueeze(dropped, 1, 2) + tn.iota(capacity), length - 1)
    return tn.gather(staged, [tn.along(tn.iota(batch), 0, 3), tn.along(tn.iota(heads), 1, 3), places])


def _positions(ids: Tensor | None, band: Band, batch: Size, length: Size, total: Size) -> Size | Tensor:
    if ids is None:
        is_ragged = isinstance(band.offset, Tensor)
        return tn.unsqueeze(tn.scalar(band.offset, INT64), 1) + tn.iota(length) if is_ragged else band.offset
    ids = tn.cast(exactly("position_ids", ids, (batch, length)), INT64)
    # Of a first prompt's positions, onnxruntime reads one and counts on from there.
    counted = tn.slice_axis(tn.slice_axis(ids, 0, 0, 1), 1, 0, 1) + tn.iota(length)
    return tn.where(tn.scalar(dims.eq(total, length), BOOL), counted, ids)


def _present(past: Tensor | None, new: Tensor, start: Size | Tensor, total: Size) -> Tensor:
    """Each row's own past, then what is new, then zeros."""
    new = Tensor(tn.move_axis(new, 2, 1).value)  # rounded, as the next step will find it
    if not isinstance(start, Tensor):
        return new if past is None else tn.concat([past, new], 2)
    batch, heads, length, width = new.shape
    if past is None:
        kept = tn.full([batch, heads, total, width], 0, new.dtype)
    else:
        past = tn.reshape(past, [batch, heads, past.shape[2], width])
        past = tn.pad(past, [(0, dims.maximum(total - past.shape[2], 0)), (0, 0)])
        kept = tn.where(tn.unsqueeze(tn.iota(past.shape[2]), 1) < tn.unsqueeze(start, 1, 2, 3), past, 0)
    places = tn.unsqueeze(start, 1, 2) + tn.iota(length)
    return tn.scatter(kept, [tn.along(tn.iota(batch), 0, 3), tn.along(tn.iota(heads), 1, 3), places], new)


def _bias(bias: Tensor, q: Tensor, total: Size, keys: Size) -> Tensor:
    tn.require(bias.rank == 4, "attention_bias has shape {}; expected rank 4", bias.shape)
    bias = exactly("attention_bias", bias, (*bias.shape[:2], q.shape[2], total))
    bias = tn.slice_axis(tn.pad(bias, [(0, dims.maximum(keys - total, 0))]), 3, 0, keys)
    return fitted(tn.reshape(bias, [*bias.shape[:3], keys]), (*q.shape[:3], keys))


@microsoft_op("GroupQueryAttention", "FFFKKIIFFNFFSSFFI", widen=False)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE", qk_output=qk_output)
    refuse(k_scale=k_scale, v_scale=v_scale, kv_cache_bit_width=kv_cache_bit_width)
    refuse(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    refuse(query_seqlens=query_seqlens)
    choice("sliding_window_cache", sliding_window_cache, 0, 1)
    if sliding_window_cache:
        refuse(attention_bias=attention_bias)
        if local_window_size < 1:
            raise ModelError("sliding_window_cache needs a positive local_window_size")
    choice("causal", causal, 0, 1)
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise ModelError(f"local_window_size is {local_window_size}; expected -1 or, if causal, 1 or more")
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must come together")
    q, k, v = _projections(query, key, value, num_heads, kv_num_heads)
    (batch, length, _, width), total = q.shape, total_sequence_length.as_size()
    past = _past_length([x for x in (past_key, past_value) if x is not None], k)
    message = "seqlens_k has shape {}, but the batch is {}"
    tn.require(dims.eq(seqlens_k.size, batch), message, seqlens_k.shape, batch)
    counts = tn.cast(tn.reshape(seqlens_k, [batch]), INT64) + 1
    band = (
        _ragged_band(counts, total, total, length)
        if sliding_window_cache
        else _band(counts, total, past, length)
    )
    if band.counts is None:
        total = past + length
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        cos, sin = _angles(cos_cache, sin_cache, _positions(position_ids, band, batch, length, total), length)
        q, k = (rotated(tn.widen(x), 2, cos, sin, rotary_interleaved) for x in (q, k))
    dropped = None
    if sliding_window_cache:
        (band, dropped), total = _evictions(band, past, local_window_size), past + length
    keys = _present(past_key, tn.cast_lazily(k, query.dtype), band.offset, total)
    values = _present(past_value, v, band.offset, total)
    q = tn.move_axis(q, 2, 1)
    if head_sink is None and smooth_softmax == 1:
        head_sink = tn.full([num_heads], 0, query.dtype)
    y = attend(
        q,
        keys,
        values,
        replace(band, left=max(local_window_size - 1, -1), right=0 if causal else -1),
        scale=scale or None,
        softcap=max(softcap, 0.0),
        bias=None if attention_bias is None else _bias(attention_bias, q, total, keys.shape[2]),
        sinks=None if head_sink is None else exactly("head_sink", head_sink, [num_heads]),
    )
    if dropped is not None:
        keys, values = (_moved_up(x, dropped, past) for x in (keys, values))
    return tn.cast_lazily(tn.reshape(y, [batch, length, num_heads * width]), query.dtype), keys, values
