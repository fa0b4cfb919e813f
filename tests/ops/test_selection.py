import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import ENGINES, check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import OperandError


def unique(x, **attributes):
    feeds = {"x": x}
    nodes = [node("Unique", "x", "y i j n", **attributes)]
    return model(nodes, feeds, "y i j n", shapes=symbolic(feeds)), feeds


@given(
    arrays(np.int64, array_shapes(max_dims=3, max_side=4), elements=st.integers(-1, 1), fill=st.nothing()),
    st.sampled_from([None, 0, -1]),
    st.integers(0, 1),
)
def test_unique_agrees_with_onnxruntime(x, axis, ordered):
    check(*unique(x, axis=axis, sorted=ordered))


@pytest.mark.parametrize(
    "x", [np.float32([np.nan, 1, np.nan, -np.inf]), np.float32([]), np.array([*"bab"], object)]
)
def test_unique_takes_nan_nothing_and_strings(x):
    check(*unique(x), np.unique(x, return_index=True, return_inverse=True, return_counts=True))


@pytest.mark.parametrize("x", [np.float32([[[0, np.nan], [-0.0, 1e-30]]] * 3), np.zeros((2, 0), bool)])
def test_non_zero_gives_coordinates_in_row_major_order(x):
    feeds = {"x": x}
    check(model([node("NonZero", "x")], feeds, shapes=symbolic(feeds)), feeds, [np.array(x.nonzero())])


def test_non_zero_of_a_scalar_has_no_coordinates():
    feeds = {"x": np.array(3)}
    check(model([node("NonZero", "x")], feeds), feeds, [np.zeros((0, 1), np.int64)])


@pytest.mark.parametrize("axis", [None, -1])
def test_compress_takes_a_short_condition(axis):
    feeds = {"x": normal(2, 4), "keep": np.array([True, False, True])}
    check(model([node("Compress", "x keep", axis=axis)], feeds, shapes=symbolic(feeds)), feeds)


@pytest.mark.parametrize(("largest", "k"), [(0, 3), (1, 3), (1, 0)])
def test_top_k_breaks_ties_by_position(largest, k):
    feeds = {"x": np.array([[1, -(2**63)], [2, 0], [1, 2**63 - 1], [2, 0]]), "k": ints(k)}
    nodes = [node("TopK", "x k", "y i", axis=0, largest=largest)]
    check(model(nodes, feeds, "y i", shapes=symbolic(feeds)), feeds)


def test_top_k_of_opset_1_takes_k_as_an_attribute():
    feeds = {"x": normal(2, 5)}
    proto = model([node("TopK", "x", "y i", k=2)], feeds, "y i", opset=9, shapes=symbolic(feeds))
    check(proto, feeds)
    assert onnxkiln.infer_shapes(proto)["y"][1] == 2


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("k", [-1, 4])
def test_top_k_refuses_a_k_outside_the_axis(engine, k):
    feeds = {"x": normal(3), "k": ints(k)}
    proto = model([node("TopK", "x k", "y i")], feeds, "y i")
    with pytest.raises(OperandError, match=f"k is {k}"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)


def awkward(dtype, *shape):
    """Many ties, values that differ in their last bits, and the ends of the type."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        ends = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, info.max, info.min], dtype)
        plain = rng.integers(-9, 9, shape) * (1 + rng.integers(0, 99, shape) * float(info.eps))
    else:
        info = np.iinfo(dtype)
        ends, plain = np.array([info.min, info.max, info.max - 1], dtype), rng.integers(0, 120, shape)
    return np.where(rng.random(shape) < 0.01, rng.choice(ends, shape), plain.astype(dtype))


def stable_order(x, axis, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "int8", "uint16", "int32", "int64", "uint64"]
)
def test_top_k_is_the_start_of_the_stable_order(dtype, largest, engine):
    feeds = {"x": awkward(dtype, 2, 3, 4), "k": ints(1)}
    nodes = [node("TopK", "x k", "y i", axis=1, largest=largest)]
    session = onnxkiln.InferenceSession(model(nodes, feeds, "y i", shapes=symbolic(feeds)), engine=engine)
    for shape in [(1, 3000, 1), (21, 300, 1), (7, 70, 3), (2, 40, 19), (1, 1500, 9), (3, 1, 2), (0, 9, 2)]:
        x = awkward(dtype, *shape)
        for data in (x, np.sort(x, 1), np.full_like(x, x.max(initial=0))):
            order = stable_order(data, 1, largest)
            for k in {min(k, shape[1]) for k in (0, 1, 5, 32, 33, 200, 3000)}:
                values, positions = session.run(None, {"x": data, "k": ints(k)})
                np.testing.assert_array_equal(positions, order[:, :k])
                assert values.tobytes() == np.take_along_axis(data, positions, 1).tobytes()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("axis", "k"), [(0, 3), (1, 40), (2, 40), (2, 310)])
def test_threads_share_the_lines_of_top_k(axis, k, threads):
    feeds, options = {"x": awkward(np.float32, 13, 70, 310)}, onnxkiln.SessionOptions()
    options.intra_op_num_threads = threads
    proto = model([node("TopK", "x k", "y i", axis=axis)], feeds, "i", {"k": ints(k)})
    (positions,) = onnxkiln.InferenceSession(proto, options).run(None, feeds)
    np.testing.assert_array_equal(positions, stable_order(feeds["x"], axis, True).take(range(k), axis))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_unique_of_many_elements(dtype):
    x = awkward(dtype, 5000)
    check(*unique(x), np.unique(x, return_index=True, return_inverse=True, return_counts=True), 0, 0)


def test_positions_that_are_several_outputs_and_are_read_again():
    feeds = {"x": normal(5, 40)}
    nodes = [node("TopK", "x k", "y i"), node("Identity", "i", "j"), node("Neg", "i", "n")]
    check(model(nodes, feeds, "n i j y", {"k": ints(4)}, shapes=symbolic(feeds)), feeds)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("length", [3, 4])
def test_compress_reads_only_within_its_axis(engine, length):
    feeds = {"x": normal(3, 2), "keep": np.arange(length) > 0}
    proto = model([node("Compress", "x keep", axis=0)], feeds)
    if length == 3:
        check(proto, feeds, [feeds["x"][1:]], engines=[engine])
        return
    with pytest.raises(OperandError, match="out of range"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)
