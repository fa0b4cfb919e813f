"""Kernels that run a tile at a time give the same results, in less memory."""

import numpy as np
import pytest
from compiler.stages import steps_after
from support import by_onnxruntime, check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln.compiler.program import TileLoop


def tile_groups(proto):
    """The types of the nodes in each."""
    loops = steps_after("kernels", proto, TileLoop)
    return [{label.rpartition("(")[2].rstrip(")") for label in loop.origins} for loop in loops]


def spelt_out_attention():
    return [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "p"),
        node("MatMul", "p v"),
    ]


def attention_feeds(batch, heads, queries, keys):
    shapes = {"q": (heads, queries, 8), "k": (heads, keys, 8), "v": (heads, keys, 9), "mask": (1, 1, keys)}
    return {name: normal(batch, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize("dynamic", [False, True])
def test_spelt_out_attention_is_one_tile_group(tiny_tiles, dynamic):
    feeds = attention_feeds(2, 3, 23, 19)
    proto = model(spelt_out_attention(), feeds, shapes=symbolic(feeds) if dynamic else None)
    assert tile_groups(proto) == [{"MatMul", "Add", "Softmax"}]
    check(proto, feeds, atol=1e-5)
    for sizes in [(1, 3, 1, 19), (3, 2, 0, 7), (2, 2, 40, 1)] * dynamic:
        other = attention_feeds(*sizes)
        exponentials = np.exp(other["q"] @ other["k"].swapaxes(2, 3) + other["mask"])
        check(proto, other, [exponentials / exponentials.sum(-1, keepdims=True) @ other["v"]], atol=1e-5)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("shared_heads", [2, 4])
def test_the_attention_operator_with_a_mask_is_one_tile_group(tiny_tiles, causal, shared_heads):
    feeds = {"q": normal(2, 4, 21, 8), "k": normal(2, shared_heads, 21, 8, seed=1)}
    feeds["v"] = normal(2, shared_heads, 21, 8, seed=2)
    shapes = {name: ["batch", x.shape[1], "length", 8] for name, x in feeds.items()}
    feeds["mask"], shapes["mask"] = normal(21, 21), ["length", "length"]
    proto = model([node("Attention", "q k v mask", is_causal=causal)], feeds, opset=23, shapes=shapes)
    assert tile_groups(proto) == [{"Attention"}]
    check(proto, feeds, atol=1e-5)


def test_memory_for_attention_grows_in_step_with_the_sequence():
    feeds = attention_feeds(1, 4, 5, 5)
    proto = model(spelt_out_attention(), feeds, shapes=symbolic(feeds))
    peak = onnxkiln.infer_sizes(proto).peak_bytes
    short, long = (peak.evaluate({"d4": 4, "d8": 8, "d9": 9, "d5": length}) for length in (2_000, 20_000))
    assert long < 11 * short
    assert long < 20_000**2 // 10


def convolution_with_pooling(taps, pool, **attributes):
    nodes = [
        node("Conv", "x w b", "c", pads=[taps // 2] * 4),
        node("Relu", "c", "r"),
        node(pool, "r", **attributes),
    ]
    return nodes, {"w": np.rint(normal(31, 16, taps, taps) * 4) / 32, "b": normal(31)}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("taps", "pool"), [(1, "MaxPool"), (3, "MaxPool"), (5, "AveragePool")])
def test_pooling_joins_the_convolution(tiny_tiles, dynamic, taps, pool):
    feeds = {"x": normal(3, 16, 21, 27)}
    nodes, constants = convolution_with_pooling(taps, pool, kernel_shape=[2, 2], strides=[2, 2])
    proto = model(nodes, feeds, constants=constants, shapes={"x": ["n", 16, "h", "w"]} if dynamic else None)
    assert tile_groups(proto) == [{"Conv", "Relu", pool}]
    for x in [feeds["x"], *[normal(1, 16, 2, 3), normal(2, 16, 40, 8)] * dynamic]:
        check(proto, {"x": x}, atol=1e-4)


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (3, 3), (2, 5), (2, 1)])
def test_windows_that_straddle_blocks_are_right(tiny_tiles, size, stride):
    feeds = {"x": normal(2, 16, 23, 29)}
    for taps in (1, 3):
        nodes, weights = convolution_with_pooling(
            taps, "MaxPool", kernel_shape=[size] * 2, strides=[stride] * 2
        )
        check(model(nodes, feeds, constants=weights, shapes={"x": ["n", 16, "h", "w"]}), feeds, atol=1e-4)


def test_a_value_wanted_elsewhere_ends_the_chain(tiny_tiles):
    feeds, w = {"x": normal(31, 12)}, {"w": normal(12, 12) * 0.3, "axes": ints(0)}
    nodes = [
        node("MatMul", "x w", "a"),
        node("Tanh", "a", "b"),
        node("MatMul", "b w", "c"),
        node("Add", "c x", "d"),
        node("MatMul", "d w", "e"),
        node("ReduceMax", "d axes", "top"),
        node("Sub", "e top"),
    ]
    proto = model(nodes, feeds, constants=w, shapes={"x": ["n", 12]})
    assert tile_groups(proto) == [{"MatMul", "Tanh", "Add"}]
    check(proto, feeds, atol=1e-5)
    check(model(nodes, feeds, "y b", w, shapes={"x": ["n", 12]}), feeds, atol=1e-5)


@pytest.mark.parametrize("shape", [[2, 40, 12], ["batch", "length", 12]])
def test_taking_the_first_token_ends_the_chain(tiny_tiles, shape):
    feeds, constants = {"x": normal(2, 40, 12)}, {"w": normal(12, 12) * 0.3, "first": np.int64(0)}
    nodes = [
        node("MatMul", "x w", "a"),
        node("MatMul", "a w", "b"),
        node("Gather", "b first", "c", axis=1),
        node("Tanh", "c"),
    ]
    check(model(nodes, feeds, constants=constants, shapes={"x": shape}), feeds, atol=1e-5)


def test_a_product_that_reads_only_some_rows_ends_the_chain(tiny_tiles):
    feeds, constants = {"x": normal(1, 4, 20, 6)}, {"w": normal(16, 4, 1, 1), "up": normal(4, 3, 2, 2)}
    nodes = [
        node("Conv", "x w", "c"),
        node("DepthToSpace", "c", "d", blocksize=2),
        node("ConvTranspose", "d up", strides=[2, 2], pads=[0, 0, 8, 0]),
    ]
    proto = model(nodes, feeds, constants=constants)
    assert tile_groups(proto) == []
    check(proto, feeds, atol=1e-4)


@pytest.mark.parametrize("positions", [(0, 9), (9, 0), (0, 0)])
def test_a_product_without_rows_starts_no_chain(tiny_tiles, positions):
    feeds = {"x": normal(2, 4, positions[0] + 1, positions[1] + 1)}
    nodes = [node("MaxPool", "x", "p", kernel_shape=[2, 2]), node("Transpose", "p", "t", perm=[0, 2, 3, 1])]
    nodes += [node("MatMul", "t w", "a"), node("Relu", "a", "b"), node("MatMul", "b v")]
    weights = {"w": normal(4, 16), "v": normal(16, 5)}
    proto = model(nodes, feeds, constants=weights, shapes={"x": ["n", *feeds["x"].shape[1:]]})
    assert tile_groups(proto) == []
    check(proto, feeds, [np.zeros((2, *positions, 5), np.float32)])


def test_blocks_give_the_same_bits_on_any_number_of_threads():
    feeds = attention_feeds(2, 5, 300, 700)
    proto = model(spelt_out_attention(), feeds, shapes=symbolic(feeds))
    sessions = (
        onnxkiln.InferenceSession(proto, onnxkiln.SessionOptions(intra_op_num_threads=n)) for n in (1, 3, 64)
    )
    alone, *others = (session.run(None, feeds)[0] for session in sessions)
    np.testing.assert_allclose(alone, by_onnxruntime(proto, feeds)[0], atol=1e-5)
    for shared in others:
        np.testing.assert_array_equal(shared, alone)
