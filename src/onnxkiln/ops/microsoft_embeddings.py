"""A transformer's embeddings with their normalization, as onnxruntime fuses and quantizes them."""

from collections.abc import Callable

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT32
from onnxkiln.errors import ModelError
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.microsoft_layers import EPSILON, normalized
from onnxkiln.ops.microsoft_signatures import microsoft_op
from onnxkiln.ops.registry import choice
from onnxkiln.ops.scales import dequantize_tensor
from onnxkiln.tensor import Tensor


def _rows(kind: str, table: Tensor, ids: Tensor, width: dims.Size) -> Tensor:
    fits = table.rank == 2 and dims.eq(table.shape[1], width)
    tn.require(fits, kind + "_embedding has shape {}; expected [rows, {}]", table.shape, width)
    tn.require_all(ids >= 0, f"a {kind} id is negative")
    return tn.gather(tn.reshape(table, [table.shape[0], width]), [ids])


def _embedded(
    input_ids: Tensor,
    position_ids: Tensor | None,
    segment_ids: Tensor | None,
    tables: tuple[Tensor, Tensor, Tensor | None],
    width: dims.Size,
    to_float: Callable[[str, Tensor], Tensor],
) -> Tensor:
    """The sum of the rows of the three tables. `to_float` takes a table's kind and its gathered rows."""
    shape, (words, positions, segments) = input_ids.shape, tables
    tn.require(input_ids.rank == 2, "input_ids has shape {}; expected [batch, length]", shape)
    if (segment_ids is None) != (segments is None):
        raise ModelError("segment_ids and segment_embedding must come together")
    if position_ids is None:
        places = tn.iota(shape[1])
    else:
        places = fitted(exactly("position_ids", position_ids, (*position_ids.shape[:1], shape[1])), shape)
    total = to_float("word", _rows("word", words, input_ids, width))
    total += to_float("position", _rows("position", positions, places, width))
    if segment_ids is not None and segments is not None:
        total += to_float(
            "segment", _rows("segment", segments, exactly("segment_ids", segment_ids, shape), width)
        )
    return total


def _lengths(mask: Tensor | None, shape: dims.Shape) -> Tensor:
    kept = tn.full(shape, 0, INT32) if mask is None else exactly("mask", mask, shape)
    return tn.reduce_sum(tn.cast(tn.equal(kept, 1), INT32), 1)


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
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    choice("mask_index_type", mask_index_type, 0, 1)  # it only tells whether the second output is used
    tables = word_embedding, position_embedding, segment_embedding
    total = _embedded(
        input_ids, position_ids, segment_ids, tables, gamma.size, lambda _, rows: tn.widen(rows)
    )
    y = normalized(total, gamma, beta, epsilon)[0]
    return y, _lengths(mask, input_ids.shape), tn.cast_lazily(total, gamma.dtype)


@microsoft_op("QEmbedLayerNormalization", "IIAAAAAI" + "FFFFF" + "AAAAA", widen=False)
def quantized_embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_embedding_scale: Tensor,
    position_embedding_scale: Tensor,
    segment_embedding_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_embedding_zero_point: Tensor,
    position_embedding_zero_point: Tensor,
    segment_embedding_zero_point: Tensor | None,
    gamma_zero_point: Tensor,
    beta_zero_point: Tensor,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor]:
    choice("mask_index_type", mask_index_type, 0, 1)
    parameters = {
        "word": (word_embedding_scale, word_embedding_zero_point),
        "position": (position_embedding_scale, position_embedding_zero_point),
        "segment": (segment_embedding_scale, segment_embedding_zero_point),
    }

    def to_float(kind: str, rows: Tensor) -> Tensor:
        scale, zero = parameters[kind]
        if scale is None:
            raise ModelError(f"the input '{kind}_embedding_scale' is missing")
        return dequantize_tensor(f"{kind}_embedding", rows, scale, zero)

    tables = word_embedding, position_embedding, segment_embedding
    total = _embedded(input_ids, None, segment_ids, tables, gamma.size, to_float)
    gamma = dequantize_tensor("gamma", gamma, gamma_scale, gamma_zero_point)
    beta = dequantize_tensor("beta", beta, beta_scale, beta_zero_point)
    y = normalized(total, gamma, beta, epsilon)[0]
    return tn.cast_lazily(y, gamma_scale.dtype), _lengths(mask, input_ids.shape)
