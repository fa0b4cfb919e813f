import numpy as np
import pytest
from single import build, check_op, fixed, run_op
from support import by_onnxruntime, check, normal, port

from onnxkiln.errors import ModelError, OperandError, UnsupportedError

HEADS = {"domain": "com.microsoft", "num_heads": 2}
X, WEIGHTS, BIAS = normal(3, 5, 6), fixed(normal(6, 24) / 2), normal(24)
Q, K, V = normal(3, 5, 8), normal(3, 7, 8), normal(3, 7, 8, seed=1)
PAST = normal(2, 3, 2, 2, 4)


def bits(*shape):
    mask = np.int32(normal(*shape) > 0)
    mask[..., 1] = 1
    return mask


def oracle(name, *inputs, **attributes):
    """onnxruntime's answer to an equivalent node, for the forms that it has only on a GPU."""
    return by_onnxruntime(*build(name, inputs, 22, "y", HEADS | attributes))


def check_heads(name, *inputs, atol=1e-5, **attributes):
    check_op(name, *inputs, atol=atol, **HEADS, **attributes)


@pytest.mark.parametrize(
    "mask",
    [
        None,
        np.int32([5, 2, 9]),
        np.int32([5, 3, 4, 0, 1, 3]),
        np.int32([5, 2, 4, 0, 5, 10, 15, 0, 5, 10, 15]),
        bits(3, 5),
        np.int32([[1]]),
        bits(3, 5, 5),
    ],
    ids=["none", "ends", "ends and starts", "ends and offsets", "keys", "broadcast", "queries and keys"],
)
def test_attention_takes_each_form_of_mask(mask):
    check_heads("Attention", X, WEIGHTS, BIAS, mask)


def test_a_square_mask_is_cut_to_the_current_positions():
    mask = bits(3, 1, 9, 9)
    inputs = X, WEIGHTS, BIAS, mask[:, 0, 2:7, :7], PAST
    expected = by_onnxruntime(*build("Attention", inputs, 22, "y present", HEADS))
    check_heads("Attention", X, WEIGHTS, BIAS, mask, PAST, outputs="y present", gives=expected)


def test_masking_adds_the_filter_value_and_never_reveals_the_future():
    mask = np.int32([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 1, 1, 0, 0]])
    check_heads("Attention", X, WEIGHTS, BIAS, mask, mask_filter_value=-2.0, unidirectional=1)


@pytest.mark.parametrize(("length", "past"), [(5, 2), (1, 2), (5, 0)])
def test_unidirectional_attention_extends_its_past(length, past):
    inputs = X[:, :length], WEIGHTS, BIAS, np.int32([past + length] * 3), PAST[:, :, :, :past]
    check_heads("Attention", *inputs, outputs="y present", unidirectional=1)


def test_attention_with_narrower_values_a_scale_and_a_bias_on_scores():
    inputs = X, fixed(normal(6, 20)), normal(20), bits(3, 5), None, normal(1, 2, 5, 5)
    check_heads("Attention", *inputs, qkv_hidden_sizes=[8, 8, 4], scale=0.2)


def test_attention_needs_no_bias():
    check_heads("Attention", X, WEIGHTS, gives=oracle("Attention", X, WEIGHTS, 0 * BIAS))


@pytest.mark.parametrize("mask", [np.int32([7, 2, 4]), bits(3, 7), bits(3, 5, 7)], ids=np.ndim)
def test_cross_attention_with_biases_and_a_mask(mask):
    check_heads("MultiHeadAttention", Q, K, V[..., :4], BIAS[:20], mask, normal(3, 1, 5, 7), scale=0.3)


@pytest.mark.parametrize("length", [1, 5])
def test_multi_head_attention_extends_its_past(length):
    inputs = *(x[:, :length] for x in (Q, K, V)), BIAS, bits(3, length + 2), None, *PAST
    check_heads("MultiHeadAttention", *inputs, outputs="y keys values", unidirectional=1)


def test_multi_head_attention_gives_its_scores():
    proto, feeds = build("MultiHeadAttention", (Q, K, V, BIAS, bits(3, 7)), 22, "y keys values scores", HEADS)
    proto.graph.output[3].CopyFrom(port("scores", np.float32))  # onnxruntime cannot infer its type
    check(proto, feeds, atol=1e-5)


def test_cached_keys_and_values_get_no_second_bias():
    check_heads("MultiHeadAttention", Q, *PAST, BIAS)


def test_packed_operands_are_the_separate_ones_interleaved():
    parts = Q, K[:, :5], V[:, :5]
    packed = np.stack([x.reshape(3, 5, 2, 4) for x in parts], 3)
    expected = oracle("MultiHeadAttention", *parts, BIAS)
    check_heads("MultiHeadAttention", packed, None, None, BIAS, gives=expected)
    check_heads("MultiHeadAttention", Q, packed[:, :, :, 1:], None, BIAS, gives=expected)


@pytest.mark.parametrize(
    ("inputs", "attributes", "error", "message"),
    [
        ([], {"do_rotary": 1}, UnsupportedError, "'do_rotary' is not supported"),
        ([], {"past_present_share_buffer": 1}, UnsupportedError, "'past_present_share_buffer'"),
        ([None, PAST, None, np.int32([2])], {}, UnsupportedError, "'past_sequence_length'"),
        ([], {"num_heads": None}, ModelError, "'num_heads' is missing"),
        ([], {"num_heads": 3}, OperandError, "into 3 heads"),
        ([], {"qkv_hidden_sizes": [8.0, 8.0, 8.0]}, ModelError, r"expected list\[int\]"),
        ([], {"qkv_hidden_sizes": [8, 4, 12]}, ModelError, "the first two equal"),
        ([], {"qkv_hidden_sizes": [8, 8, 4]}, OperandError, "24 columns"),
        ([np.int32([1, 2])], {}, OperandError, r"the mask has shape \[2\]"),
        ([np.int64([1, 2, 3])], {}, OperandError, "'mask_index' is int64; expected int32"),
        ([None, PAST[0]], {}, OperandError, "past has shape"),
        ([None, None, normal(3, 2, 1, 5)], {}, OperandError, "attention_bias has shape"),
    ],
)
def test_attention_refuses_by_name(inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op("Attention", X, WEIGHTS, BIAS, *inputs, **HEADS | attributes)


@pytest.mark.parametrize(
    ("inputs", "attributes", "error", "message"),
    [
        ([K, V, *[None] * 6, bits(3, 1, 7)], {}, UnsupportedError, "'cache_indirection'"),
        ([K, V, None, None, None, PAST[0]], {}, ModelError, "come together"),
        ([K, V], {"unidirectional": 1}, OperandError, "found 5 for 7"),
        ([K[:1], V[:1]], {}, OperandError, "key has shape"),
        ([K], {}, OperandError, "packed"),
    ],
)
def test_multi_head_attention_refuses_by_name(inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op("MultiHeadAttention", Q, *inputs, **HEADS | attributes)
