import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from single import check_op, run_op
from support import ENGINES, check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import OperandError

engines = pytest.mark.parametrize("engine", ENGINES)


def session(engine, op, feeds, outputs="y", opset=22, **attributes):
    proto = model([node(op, " ".join(feeds), outputs, **attributes)], feeds, outputs, opset=opset)
    opened = onnxkiln.InferenceSession(proto, engine=engine)
    return lambda: opened.run(None, feeds)


def bounds(dtype, *values):
    return {name: np.array(value, dtype) for name, value in zip(("start", "limit", "delta"), values)}


@given(
    st.sampled_from([np.int16, np.int64, np.float32, np.float64]),
    st.integers(-9, 9),
    st.integers(-9, 9),
    st.sampled_from([-3, -1, 1, 2.5]),
)
def test_range_agrees_with_onnxruntime(dtype, start, limit, delta):
    feeds = bounds(dtype, start, limit, delta)
    check(model([node("Range", "start limit delta")], feeds), feeds)


def test_a_range_over_a_length_has_an_exact_length():
    nodes = [node("Size", "x", "n"), node("Range", "one n two")]
    constants = {"one": np.int64(1), "two": np.int64(2)}
    proto = model(nodes, {"x": normal(6)}, constants=constants, shapes={"x": ["n"]})
    (length,) = onnxkiln.infer_shapes(proto)["y"]
    assert [length.evaluate({"n": n}) for n in range(6)] == [len(range(1, n, 2)) for n in range(6)]
    check(proto, {"x": normal(6)})


def test_a_constant_float_range_has_a_known_length():
    proto = model([node("Range", "start limit delta")], {}, constants=bounds(np.float32, 0, 0.3, 0.1))
    assert onnxkiln.infer_shapes(proto)["y"] == check(proto, {})[0].shape


@engines
@pytest.mark.parametrize("feeds", [bounds(np.int64, 0, 3, 0), bounds(np.float32, 0, np.nan, 1)])
def test_a_range_without_end_is_refused(engine, feeds):
    with pytest.raises(OperandError, match="delta"):
        session(engine, "Range", feeds)()


@pytest.mark.parametrize(("upper", "k"), [(1, 1), (0, -1), (0, 2**63 - 1)])
def test_trilu_clears_even_nan(upper, k):
    feeds = {"x": np.full((2, 3, 4), np.nan, np.float32), "k": np.array(k)}
    expected = (np.triu if upper else np.tril)(feeds["x"], min(k, 9))
    check(model([node("Trilu", "x k", upper=upper)], feeds, shapes=symbolic(feeds)), feeds, [expected])


def test_eye_like_shifts_its_diagonal():
    feeds = {"x": normal(3, 4)}
    check(model([node("EyeLike", "x", k=-1, dtype=7)], feeds, shapes=symbolic(feeds)), feeds)


@pytest.mark.parametrize("opset", [9, 11])
def test_one_hot_counts_from_the_end(opset):
    feeds = {"i": np.float32([0.9, -1, 2, -3]), "depth": np.float32([2.5]), "values": ints(5, 8)}
    expected = np.array([[8, 5, 5, 5], [5, 8, 5, 5]])
    check(model([node("OneHot", "i depth values", axis=0)], feeds, opset=opset), feeds, [expected])


@engines
@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("RandomNormal", {"mean": 3.0, "scale": 2.0, "shape": [200, 100], "dtype": 10}, 3, 2),
        ("RandomUniform", {"low": -1.0, "high": 5.0, "shape": [200, 100], "dtype": 10}, 2, 3**0.5),
        ("RandomNormalLike", {}, 0, 1),
        ("RandomUniformLike", {}, 0.5, 12**-0.5),
        ("Bernoulli", {}, 0.2, 0.4),
    ],
)
def test_random_numbers_have_the_moments_asked_for(engine, op, attributes, mean, deviation):
    feeds = {} if "shape" in attributes else {"x": np.full((200, 100), 0.2, np.float16)}
    (y,) = session(engine, op, feeds, seed=1.0, **attributes)()
    assert (y.shape, y.dtype) == ((200, 100), np.float16)
    assert (y.mean(dtype=float), y.std(dtype=float)) == pytest.approx((mean, deviation), abs=deviation / 30)


@engines
@pytest.mark.parametrize("attributes", [{}, {"seed": 0.0}])
def test_sessions_repeat_only_with_a_seed(engine, attributes):
    first, second = (session(engine, "RandomUniform", {}, shape=[16], **attributes) for _ in range(2))
    assert np.array_equal(first(), second()) == bool(attributes)
    assert not np.array_equal(first(), first())


@engines
def test_multinomial_draws_by_unnormalised_log_probabilities(engine):
    logits = np.float32([[1000, -np.inf, 1000 + np.log(3)], [-np.inf, 0, -np.inf]])
    (y,) = session(engine, "Multinomial", {"x": logits}, sample_size=4000, seed=2.0)()
    assert (y.dtype, set(y[0]), set(y[1])) == (np.int32, {0, 2}, {1})
    assert np.mean(y[0] == 2) == pytest.approx(0.75, abs=0.03)


@engines
def test_dropout_in_training_scales_what_it_keeps(engine):
    feeds = {"x": normal(4000), "ratio": np.array(0.75), "training": np.array(True)}
    y, mask = session(engine, "Dropout", feeds, "y mask", seed=3)()
    np.testing.assert_allclose(y, 4 * feeds["x"] * mask)
    assert mask.mean() == pytest.approx(0.25, abs=0.03)


@engines
def test_dropout_refuses_to_drop_everything(engine):
    with pytest.raises(OperandError, match="ratio"):
        session(engine, "Dropout", {"x": normal(4), "ratio": np.array(1.0), "training": np.array(True)})()


@pytest.mark.parametrize(
    ("opset", "attributes", "mask"), [(6, {"is_test": 1}, np.float32), (7, {}, np.float32), (10, {}, bool)]
)
def test_old_dropouts_copy_their_input(opset, attributes, mask):
    feeds = {"x": normal(3)}
    proto = model([node("Dropout", "x", "y mask", ratio=0.3, **attributes)], feeds, "y mask", opset=opset)
    check(proto, feeds, [feeds["x"], np.ones(3, mask)])


def test_a_range_may_span_more_than_int64_holds():
    low, high = -(2**63), 2**63 - 1
    for bounds in [(low, high, 2**62), (high, low, -(2**62)), (high, low, 2**62), (-7, 8, 5), (8, -8, -5)]:
        check_op("Range", *map(np.array, bounds), gives=np.array(list(range(*bounds)), np.int64))


def test_one_hot_does_not_take_a_huge_unsigned_index_for_a_negative_one():
    (y,) = run_op("OneHot", np.uint64([2**64 - 1, 1]), np.array(2), np.float32([0, 1]))
    assert y.tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("numbers", [(0.1, 0.4, 0.1), (0.4, 0.1, -0.1)])
def test_rounding_the_distance_adds_no_element_to_a_range(numbers):
    (y,) = check_op("Range", *(np.array(number, np.float32) for number in numbers))
    assert len(y) == 3
