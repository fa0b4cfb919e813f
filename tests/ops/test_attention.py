import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from support import by_reference, check, graph, ints, model, node, normal, port, symbolic

import onnxkiln
from onnxkiln.errors import ModelError, OperandError

PREVIEW = "ai.onnx.preview"


def qkv(batch=2, heads=4, shared=2, queries=3, keys=5, dtype=np.float32):
    shapes = {"q": (heads, queries, 6), "k": (shared, keys, 6), "v": (shared, keys, 7)}
    return {name: normal(batch, *shape, dtype=dtype, seed=ord(name)) for name, shape in shapes.items()}


def attend(feeds, inputs=None, outputs="y", opset=25, **attributes):
    nodes = [node("Attention", inputs or " ".join(feeds), outputs, **attributes)]
    return model(nodes, feeds, outputs.replace("_", ""), opset=opset, shapes=symbolic(feeds)), feeds


@given(
    st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    st.sampled_from(["none", "past", "padded"]),
    st.sampled_from([None, bool, np.float32]),
    st.fixed_dictionaries(
        {
            "is_causal": st.integers(0, 1),
            "left_window_size": st.integers(-1, 2),
            "right_window_size": st.integers(-1, 2),
            "softcap": st.sampled_from([0.0, 1.5]),
            "qk_matmul_output_mode": st.integers(1, 3),
        }
    ),
)
def test_masks_windows_and_caches_compose(heads, cache, mask, attributes):
    feeds = qkv(2, *heads)
    if mask is not None:
        feeds["mask"] = (normal(heads[0], 3, 4) + 0.5).clip(0).astype(mask)
    if cache == "past":
        feeds |= {"pk": normal(2, heads[1], 2, 6), "pv": normal(2, heads[1], 2, 7)}
    if cache == "padded":
        feeds["n"] = ints(2, 4)
    inputs = " ".join(name if name in feeds else "_" for name in ("q", "k", "v", "mask", "pk", "pv", "n"))
    check(*attend(feeds, inputs, "y keys values scores", **attributes), by_reference, atol=1e-5)


@pytest.mark.parametrize("opset", [23, 24])
def test_packed_heads_match_onnxruntime(opset):
    feeds = {"q": normal(2, 3, 24), "k": normal(2, 5, 12), "v": normal(2, 5, 14)}
    check(*attend(feeds, opset=opset, q_num_heads=4, kv_num_heads=2, scale=0.3), atol=1e-5)


@pytest.mark.parametrize(("opset", "visible"), [(23, 5), (24, 1)])
def test_a_mask_of_one_key_broadcasts_at_first_and_is_later_padded(opset, visible):
    feeds = qkv(1, 1, 1, 1)
    expected = by_reference(*attend({name: x[:, :, :visible] for name, x in feeds.items()}))
    check(*attend(feeds | {"mask": np.ones((1, 1), bool)}, opset=opset), expected)


def test_the_first_score_output_comes_before_the_softcap():
    feeds = qkv(1, 1, 1)
    (y,) = by_reference(*attend(feeds, scale=1.0, softcap=0.5))
    raw = feeds["q"] @ feeds["k"].swapaxes(2, 3)
    check(*attend(feeds, outputs="y _ _ scores", scale=1.0, softcap=0.5), [y, raw], atol=1e-5)


def test_padding_keys_are_ignored_even_if_they_are_nan():
    feeds = qkv(1) | {"n": ints(3)}
    expected = by_reference(*attend(feeds, "q k v _ _ _ n"))
    feeds["k"][:, :, 3:] = np.nan
    check(*attend(feeds, "q k v _ _ _ n"), expected)


@pytest.mark.parametrize("feeds", [qkv(keys=0), qkv() | {"mask": np.full(5, -np.inf, np.float32)}])
def test_a_query_with_no_key_gives_zeros(feeds):
    check(*attend(feeds), [np.zeros((2, 4, 3, 7), np.float32)])


def test_float64_keeps_its_precision():
    check(*attend(qkv(dtype=np.float64)), by_reference, rtol=1e-12, atol=1e-14)


def test_flex_attention_modifies_scores_and_probabilities_with_outer_values():
    feeds = qkv() | {"bias": normal(3, 5)}
    score_mod = graph([node("Add", "s bias", "t")], [port("s", np.float32)], "t")
    prob_mod = graph([node("Mul", "p p", "r")], [port("p", np.float32)], "r")
    flex = node("FlexAttention", "q k v", domain=PREVIEW, score_mod=score_mod, prob_mod=prob_mod, scale=1.0)
    k, v = (feeds[name].repeat(2, 1) for name in "kv")
    powers = np.exp(feeds["q"] @ k.swapaxes(2, 3) + feeds["bias"])
    expected = (powers / powers.sum(-1, keepdims=True)) ** 2 @ v
    check(model([flex], feeds, shapes=symbolic(feeds)), feeds, [expected], atol=1e-5)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "turned", "lookup"), [((2, 3, 5, 8), 0, True), ((2, 5, 24), 4, False)])
def test_rotary_embedding_turns_pairs(shape, turned, lookup, interleaved):
    angles = normal(*((9,) if lookup else (2, 5)), (turned or 8) // 2)
    feeds = {"x": normal(*shape), "cos": np.cos(angles), "sin": np.sin(angles)}
    feeds |= {"at": np.arange(10).reshape(2, 5) % 9} if lookup else {}
    rotary = node(
        "RotaryEmbedding", " ".join(feeds), interleaved=interleaved, num_heads=3, rotary_embedding_dim=turned
    )
    check(model([rotary], feeds, opset=23, shapes=symbolic(feeds)), feeds, by_reference)


SUMMED = graph([node("ReduceSum", "s", "t")], [port("s", np.float32)], "t")


@pytest.mark.parametrize(
    ("refused", "changes", "error", "message"),
    [
        (node("Attention", "q k v"), qkv(heads=3), OperandError, "do not fit together"),
        (node("Attention", "q k v"), {"v": normal(2, 5, 14)}, OperandError, "ranks"),
        (node("Attention", "q q q"), {"q": normal(2, 5, 14)}, ModelError, "q_num_heads"),
        (node("Attention", "q k v", q_num_heads=2), {}, OperandError, "q_num_heads is 2"),
        (node("Attention", "q k v m"), {"m": normal(3, 6)}, OperandError, "too long"),
        (node("Attention", "q k v m"), {"m": normal(2, 5)}, OperandError, "broadcast"),
        (node("Attention", "q k v _ k"), {}, ModelError, "together"),
        (node("Attention", "q k v", left_window_size=-2), {}, ModelError, "window"),
        (
            node("Attention", "q k v", softmax_precision=TensorProto.INT32),
            {},
            ModelError,
            "softmax_precision",
        ),
        (
            node("FlexAttention", "q k v", domain=PREVIEW, score_mod=SUMMED),
            {},
            OperandError,
            "keep the shape",
        ),
        (node("RotaryEmbedding", "q c c"), {"c": normal(2, 3, 2)}, OperandError, "cache"),
        (node("RotaryEmbedding", "v c c"), {"c": normal(2, 5, 3)}, OperandError, "pairs"),
    ],
)
def test_operands_that_do_not_fit_are_refused(refused, changes, error, message):
    feeds = qkv() | changes
    with pytest.raises(error, match=message):
        onnxkiln.InferenceSession(model([refused], feeds, opset=25), engine="numpy").run(None, feeds)


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_keys_with_no_heads_are_refused(engine):
    feeds = {"q": normal(1, 2, 3, 4), "k": normal(1, 0, 3, 4)}
    with pytest.raises(onnxkiln.OperandError, match=r"\(Attention\).*length of 0"):
        onnxkiln.InferenceSession(model([node("Attention", "q k k")], feeds, opset=23), engine=engine).run(
            None, feeds
        )
