import numpy as np
import pytest
from compiler.stages import printed
from support import assert_same, by_onnxruntime, check, model, node, normal

from onnxkiln import InferenceSession
from onnxkiln.errors import ModelError, OperandError, UnsupportedError

INPUTS = ["query", "key", "value", "past_key", "past_value", "seqlens_k", "total", "cos", "sin"]
INPUTS += ["position_ids", "bias", "sink", "k_scale"]
HEADS, SHARED, WIDTH = 6, 2, 32


def tables(pairs):
    angles = normal(40, pairs) * 3
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def step(length, past, counts=None, total=None, batch=2, packed=False):
    counts = counts or [past + length] * batch
    batch = len(counts)
    feeds = {"query": normal(batch, length, (HEADS + 2 * SHARED * packed) * WIDTH)}
    if not packed:
        feeds |= {name: normal(batch, length, SHARED * WIDTH, seed=i) for i, name in enumerate(INPUTS[1:3])}
    feeds |= {name: normal(batch, SHARED, past, WIDTH, seed=i) for i, name in enumerate(INPUTS[3:5], 2)}
    return feeds | {"seqlens_k": np.int32(counts) - 1, "total": np.array(total or max(counts), np.int32)}


def grouped(feeds, **attributes):
    names = " ".join(name if name in feeds else "_" for name in INPUTS).rstrip("_ ")
    attributes = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": int("cos" in feeds)} | attributes
    layer = node("GroupQueryAttention", names, "y keys values", domain="com.microsoft", **attributes)
    shapes = {name: ["batch", "new", feeds[name].shape[2]] for name in INPUTS[:3] if name in feeds}
    shapes |= {name: ["batch", SHARED, "past", "width"] for name in INPUTS[3:5]} | {"seqlens_k": ["batch"]}
    return model([layer], feeds, "y keys values", shapes=shapes)


def check_steps(steps, **attributes):
    proto = grouped(steps[0], **attributes)
    sessions = [InferenceSession(proto, engine=engine) for engine in ("numpy", "native")]
    for feeds in steps:
        expected = by_onnxruntime(proto, feeds)
        for session in sessions:
            assert_same(session.run(None, feeds), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("packed", "extra", "attributes"),
    [
        (True, tables(16), {}),
        (False, tables(8), {"rotary_interleaved": 1, "local_window_size": 3, "softcap": 1.5, "scale": 0.3}),
        (False, {"sink": normal(HEADS)}, {}),
        (True, {}, {"smooth_softmax": 1, "causal": 0}),
    ],
    ids=["rotary", "window", "sink", "smooth and bidirectional"],
)
def test_prompts_and_steps_match_onnxruntime(packed, extra, attributes):
    usual = [(7, 0), (1, 7), (1, 0), (5, 9, [14])]
    padded = [(7, 0, [7, 5]), (1, 7, [8, 3]), (1, 12, [4, 6]), (4, 12, [4, 4]), (3, 12, [8])]
    check_steps([step(*sizes, packed=packed) | extra for sizes in usual + padded], **attributes)


@pytest.mark.parametrize(("length", "past", "counts"), [(4, 0, None), (1, 5, None), (1, 9, [6, 3])])
def test_positions_and_a_bias_may_be_given(length, past, counts):
    feeds = step(length, past, counts) | tables(16)
    feeds["position_ids"] = np.arange(2 * length).reshape(2, length) * 3 + 2
    feeds["bias"] = normal(2, 1, length, int(feeds["total"]))
    check(grouped(feeds, softcap=2.0), feeds, atol=1e-5)


@pytest.mark.parametrize("capacity", [4, 7])
def test_a_cache_of_one_window_drops_what_it_no_longer_needs(capacity):
    feeds, total = step(1, capacity, batch=1) | tables(16), 0
    proto = grouped(feeds, sliding_window_cache=1, local_window_size=4)
    sessions = [InferenceSession(proto, engine=engine) for engine in ("numpy", "native")]
    for length in (3, 1, 1, 1, 1, 1, 11, 2, 1):
        total += length
        feeds |= {name: x for name, x in step(length, 0, [total]).items() if not name.startswith("past")}
        y, *present = by_onnxruntime(proto, feeds)
        held = total if total <= capacity else 4 + (total - 4) % (capacity - 3)
        for session in sessions:
            own, *caches = session.run(None, feeds)
            assert_same(own, y, atol=1e-5)
            assert [x.shape for x in caches] == [x.shape for x in present]
            assert_same([x[:, :, :held] for x in caches], [x[:, :, :held] for x in present], atol=1e-5)
        feeds["past_key"], feeds["past_value"] = present


def test_the_past_may_be_left_out():
    feeds = {name: x for name, x in step(5, 0).items() if not name.startswith("past")}
    check(grouped(feeds), feeds, atol=1e-5)


def test_a_float16_cache_stays_float16():
    feeds = {n: np.float16(x) if x.dtype == np.float32 else x for n, x in (step(1, 5) | tables(16)).items()}
    check(grouped(feeds), feeds, rtol=1e-2, atol=1e-2)


def test_the_usual_step_appends_to_its_inputs():
    text = printed("batch", grouped(step(1, 5) | tables(16)))
    assert "Concat<axis=2>(%3, " in text
    assert "Concat<axis=2>(%4, " in text
    assert "Scatter" not in text


@pytest.mark.parametrize(
    ("changes", "attributes", "error", "message"),
    [
        ({}, {"qk_output": 1}, UnsupportedError, "'qk_output'"),
        ({}, {"sliding_window_cache": 1}, ModelError, "positive local_window_size"),
        ({}, {"sliding_window_cache": 1, "local_window_size": 6}, OperandError, "its length is 5"),
        ({"k_scale": normal(1)}, {}, UnsupportedError, "'k_scale'"),
        ({}, {"kv_num_heads": 4}, ModelError, "multiple of kv_num_heads"),
        ({}, {"local_window_size": 0}, ModelError, "local_window_size is 0"),
        ({}, {"do_rotary": 1}, ModelError, "needs cos_cache"),
        ({"seqlens_k": np.int32([5, 9])}, {}, OperandError, "seqlens_k does not fit"),
        ({"seqlens_k": np.int32([5, -1])}, {}, OperandError, "seqlens_k does not fit"),
        ({"cos": normal(5, 16), "sin": normal(5, 16)}, {}, OperandError, "5 rows of cos_cache"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, attributes, error, message):
    feeds = step(1, 5) | changes
    with pytest.raises(error, match=message):
        InferenceSession(grouped(feeds, **attributes), engine="numpy").run(None, feeds)


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 3, 32), [[4, 0, 9], [1, 2, 3]], 4, {}),
        ((2, 4, 3, 8), [5], 4, {"interleaved": 1}),
        ((2, 3, 32), [5], 2, {"num_heads": 4, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding_takes_positions_or_the_first_of_them(shape, positions, pairs, attributes):
    feeds = {"x": normal(*shape), "positions": np.int64(positions)} | tables(pairs)
    check(
        model([node("RotaryEmbedding", " ".join(feeds), domain="com.microsoft", **attributes)], feeds), feeds
    )
