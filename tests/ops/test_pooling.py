import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from single import run_op
from support import ENGINES, by_reference, check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import ModelError, OperandError


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))
    numbers = st.lists(st.integers(1, 3), min_size=rank, max_size=rank)
    taps, dilations = draw(numbers), draw(numbers)
    shape = [2, 2, *((k - 1) * d + draw(st.integers(1, 5)) for k, d in zip(taps, dilations))]
    pads = [draw(st.integers(0, k - 1)) for k in taps * 2]
    attributes = {"kernel_shape": taps, "strides": draw(numbers), "dilations": dilations, "pads": pads}
    return {"x": normal(*shape)}, attributes | {"ceil_mode": draw(st.integers(0, 1))}


@given(pools(), st.integers(0, 1), st.booleans())
def test_max_pool_and_its_indices_agree_with_onnxruntime(pool, order, named):
    feeds, attributes = pool
    nodes = [node("MaxPool", "x", "y i", storage_order=order, **attributes)]
    check(model(nodes, feeds, "y i", shapes=symbolic(feeds) if named else None), feeds)


@given(pools(), st.booleans())
def test_average_and_lp_pools_agree_with_onnxruntime(pool, named):
    feeds, attributes = pool
    nodes = [node("AveragePool", "x", f"a{i}", count_include_pad=i, **attributes) for i in (0, 1)]
    nodes += [node("LpPool", "x", f"p{p}", p=p, **attributes) for p in (1, 2, 3)]
    check(model(nodes, feeds, "a0 a1 p1 p2 p3", shapes=symbolic(feeds) if named else None), feeds)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding_follows_symbolic_lengths(auto_pad):
    feeds = {"x": normal(1, 2, 7, 6)}
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": auto_pad}
    nodes = [node("MaxPool", "x", "m", **window), node("AveragePool", "x", "a", **window)]
    check(model(nodes, feeds, "m a", opset=7, shapes=symbolic(feeds)), feeds)


@pytest.mark.parametrize(
    ("values", "dtype", "indices"),
    [
        ([-128, -128, -128], np.int8, [0, 0, 1, 2]),
        ([-np.inf, -np.inf, 1], np.float16, [0, 0, 2, 2]),
        ([1, np.nan, 2], np.float64, [0, 1, 1, 2]),
    ],
)
def test_max_pool_names_the_first_maximum_and_never_the_padding(values, dtype, indices):
    feeds = {"x": np.array([[values]], dtype)}
    proto = model([node("MaxPool", "x", "y i", kernel_shape=[2], pads=[1, 1])], feeds, "y i")
    check(proto, feeds, [feeds["x"][..., indices], np.array([[indices]])])


@pytest.mark.parametrize("shape", [(2, 3, 5), (0, 2, 3, 3), (1, 2, 1, 1, 4)])
def test_global_pools_reduce_every_spatial_axis(shape):
    x, axes = normal(*shape, dtype=np.float64), tuple(range(2, len(shape)))
    nodes = [node(f"Global{name}Pool", "x", name) for name in ("Average", "Max")]
    nodes.append(node("GlobalLpPool", "x", "Lp", p=1.5))
    norm = (abs(x) ** 1.5).sum(axes, keepdims=True) ** (1 / 1.5)
    expected = [x.mean(axes, keepdims=True), x.max(axes, keepdims=True), norm]
    check(model(nodes, {"x": x}, "Average Max Lp", opset=1), {"x": x}, expected, rtol=1e-12, atol=1e-14)


def test_max_unpool_puts_the_maxima_back():
    feeds, window = {"x": normal(2, 3, 4, 6)}, {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [node("MaxPool", "x", "m i", **window), node("MaxUnpool", "m i", **window)]
    check(model(nodes, feeds, shapes=symbolic(feeds)), feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_col2im_adds_up_overlapping_blocks(dtype):
    feeds = {"x": (normal(2, 12, 15) * 9).astype(dtype), "image": ints(5, 6), "block": ints(2, 3)}
    nodes = [node("Col2Im", "x image block", pads=[1, 0, 1, 2], strides=[1, 2], dilations=[2, 1])]
    check(model(nodes, feeds), feeds, by_reference, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.uint8, np.bool_])
@pytest.mark.parametrize(
    ("image", "block", "strides", "dilations", "pads"),
    [
        ([37], [5], [1], [2], [3, 9]),
        ([2, 21], [4, 3], [1, 1], [1, 1], [5, 0, 4, 1]),
        ([7, 150], [3, 5], [2, 2], [1, 1], [1, 2, 0, 3]),
        ([9, 67], [2, 3], [3, 2], [2, 2], [0, 1, 0, 0]),
        ([5, 4, 75], [2, 2, 4], [1, 2, 2], [1, 1, 3], [0, 1, 0, 1, 0, 2]),
        ([3, 3, 41], [2, 2, 2], [1, 1, 1], [1, 1, 1], [0] * 6),
        ([3, 50], [2, 48], [1, 1], [1, 1], [0] * 4),
        ([4, 5, 19], [2, 1, 3], [3, 2, 4], [1, 1, 3], [1, 0, 5, 0, 2, 1]),
    ],
)
def test_col2im_adds_each_tap_at_its_place(image, block, strides, dilations, pads, dtype):
    rank = len(image)
    padded = np.add(image, pads[:rank]) + pads[rank:]
    counts = (padded - (np.array(block) - 1) * dilations - 1) // strides + 1
    x = np.rint(abs(normal(2, 3, *block, *counts)) * (0.4 if dtype == np.bool_ else 40)).astype(dtype)
    taps, windows = np.split(np.indices(x.shape[2:]), 2)
    places = [t * d + i * s for t, d, i, s in zip(taps, dilations, windows, strides)]
    total = np.zeros((2, 3, *padded), dtype)
    np.add.at(total, np.s_[:, :, *places], x)
    expected = total[:, :, *(slice(low, low + n) for low, n in zip(pads, image))]
    feeds, constants = {"x": x.reshape(2, -1, counts.prod())}, {"image": image, "block": block}
    nodes = [node("Col2Im", "x image block", pads=pads, strides=strides, dilations=dilations)]
    check(model(nodes, feeds, "y", constants, shapes=symbolic(feeds)), feeds, [expected])


@pytest.mark.parametrize(
    ("each", "error", "message"),
    [
        (node("MaxPool", "x", kernel_shape=[0]), ModelError, "positive lengths"),
        (node("MaxPool", "x", kernel_shape=[9]), OperandError, "does not fit a padded axis"),
        (node("MaxPool", "x", kernel_shape=[2], strides=[2**63 - 1]), ModelError, "none may be over"),
        (node("AveragePool", "x", kernel_shape=[2, 2]), OperandError, "2 axes"),
        (node("LpPool", "x", kernel_shape=[2], p=0), ModelError, "'p' is 0"),
        (node("MaxUnpool", "x below", kernel_shape=[2]), OperandError, "negative"),
        (node("MaxUnpool", "x above", kernel_shape=[2]), OperandError, "out of range"),
        (node("Col2Im", "x two two"), OperandError, "does not hold"),
    ],
)
def test_bad_pools_are_refused(each, error, message):
    feeds = {"x": normal(1, 1, 3)}
    constants = {"below": [[[0, -1, 2]]], "above": [[[0, 1, 4]]], "two": [2]}
    with pytest.raises(error, match=message):
        onnxkiln.InferenceSession(model([each], feeds, "y", constants), engine="numpy").run(None, feeds)


@pytest.mark.parametrize("stride", [1, 2])
def test_col2im_keeps_a_nan_out_of_neighbouring_rows(stride):
    count = 36 // stride + 1
    x = normal(1, 2 * 9, 5, count)
    x[:, :, 2] = np.nan
    feeds, constants = {"x": x.reshape(1, 18, -1)}, {"image": ints(15, 39), "block": ints(3, 3)}
    check(model([node("Col2Im", "x image block", strides=[3, stride])], feeds, "y", constants), feeds)


def test_col2im_refuses_to_add_strings():
    with pytest.raises(OperandError, match="strings"):
        run_op("Col2Im", np.full((1, 2, 2), "a", object), np.array([1, 3]), np.array([1, 2]))


@pytest.mark.parametrize("opset", [18, 22])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [2, 4], "strides": [2, 2]},
        {"kernel_shape": [5, 3], "strides": [3, 1], "pads": [1, 0, 0, 1]},
        {"kernel_shape": [3, 3], "strides": [2, 3], "auto_pad": "VALID", "ceil_mode": 1},
    ],
)
def test_an_axis_shorter_than_the_window_is_pooled_as_in_onnxruntime(opset, window):
    nodes = [node("AveragePool", "x", f"a{i}", count_include_pad=i, **window) for i in (0, 1)]
    nodes += [node("MaxPool", "x", "m i", **window), node("LpPool", "x", "p", **window)]
    runs = [{"x": normal(1, 2, *lengths)} for lengths in [(2, 3), (1, 3), (3, 1), (2, 2), (6, 7)]]
    free = model(nodes, runs[0], "a0 a1 m i p", opset=opset, shapes={"x": [1, 2, "h", "w"]})
    for feeds in runs:
        check(free, feeds)
    check(model(nodes, runs[0], "a0 a1 m i p", opset=opset), runs[0])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("length", "message"), [(0, "empty axis"), (1, "spans 5")])
def test_an_axis_that_is_far_too_short_is_refused(engine, length, message):
    nodes = [node("MaxPool", "x", kernel_shape=[5], strides=[2])]
    proto = model(nodes, {"x": normal(1, 1, 1)}, shapes={"x": [1, 1, "n"]})
    with pytest.raises(OperandError, match=message):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, {"x": normal(1, 1, length)})
