"""The judge of the random graphs rejects small wrong results, and accepts any honest rounding."""

import numpy as np
import pytest
from compiler.bounds import Undecided
from compiler.judge import assert_within, output_bounds
from onnx import TensorProto
from support import ints, model, node, normal

import onnxkiln
from onnxkiln.frontend.source import read_graph


def floats(*values):
    return np.array(values, np.float32)


def bounds_of(nodes, **feeds):
    (bounds,) = output_bounds(read_graph(model(nodes, feeds)), feeds.values())
    return bounds


def filtered(signal, taps):
    return bounds_of([node("Conv", "x w")], x=signal[None, None], w=taps[None, None]).moved(np.ravel)


def test_a_window_of_zeros_must_give_zero():
    bounds = filtered(floats(0, 0, 0, 0.7), normal(3))
    assert_within("an engine", [floats(0, 0.7 * normal(3)[2])], [bounds])
    with pytest.raises(AssertionError, match=r"1 wrong elements: .* at \(0,\)"):
        assert_within("an engine", [floats(1e-30, 0.7 * normal(3)[2])], [bounds])


@pytest.mark.parametrize("outlier", [-9999, np.nan, np.inf])
def test_an_outlier_loosens_no_output_that_does_not_see_it(outlier):
    signal, taps = floats(0.1, 0.2, 0.3, outlier), floats(0.3, 0.3, 0.3)
    bounds, right = filtered(signal, taps), np.correlate(signal, taps)
    assert bounds.holds(right).all()
    assert not bounds.holds(floats(0.18001, 0)).any()
    assert not bounds.holds(floats(np.nan, -np.inf)).any()


def test_a_filter_of_whole_numbers_on_whole_numbers_must_be_exact():
    bounds = filtered(floats(200, 13, 255, 90), floats(1, -2, 1))
    assert bounds.low.tolist() == bounds.high.tolist() == [429, -407]


def test_a_long_sum_may_be_taken_in_blocks_but_not_plainly():
    x = np.full(2**20, 0.1, np.float32)
    bounds = bounds_of([node("ReduceSum", "x")], x=x)
    assert bounds.holds(x.reshape(-1, 1024).cumsum(1)[:, -1].cumsum()[-1:]).all()
    assert not bounds.holds(x.cumsum()[-1:]).any()


def test_only_an_element_at_a_step_may_fall_on_either_side():
    bounds = bounds_of([node("Mul", "x z", "p"), node("Floor", "p")], x=floats(0.1, 0.15), z=floats(10))
    assert (bounds.low.tolist(), bounds.high.tolist()) == ([0, 1], [1, 1])


def test_only_a_row_with_a_near_tie_may_have_either_winner():
    x = floats([1, 1 + 1e-7, 0], [1, 2, 0])
    bounds = bounds_of([node("Exp", "x", "e"), node("ArgMax", "e", axis=1, keepdims=0)], x=x)
    assert bounds.holds(np.array([0, 0])).tolist() == [True, False]
    assert bounds.holds(np.array([1, 1])).all()


def test_a_shape_that_rounding_decides_has_no_verdict():
    nodes = [node("Exp", "x", "e"), node("Sub", "e z", "d"), node("NonZero", "d")]
    with pytest.raises(Undecided):
        bounds_of(nodes, x=floats(1), z=floats(np.e))


def test_float16_is_rounded_at_a_cast_and_not_between_nodes():
    x, back = np.array([2048], np.float16), node("Sub", "s x")
    assert bounds_of([node("Add", "x z", "s"), back], x=x, z=np.ones_like(x)).low == 1
    assert bounds_of([node("Cast", "z", "s", to=TensorProto.FLOAT16), back], x=x, z=floats(2049)).high == 0


@pytest.mark.parametrize(
    ("each", "feeds"),
    [
        (node("DFT", "x", inverse=1), {"x": normal(3, 101, 2)}),
        (node("STFT", "x step w"), {"x": normal(2, 400, 1), "step": np.array(50), "w": normal(160)}),
        (node("Det", "x"), {"x": normal(3, 6, 6)}),
        (node("Col2Im", "x image block"), {"x": normal(2, 6, 9), "image": ints(11), "block": ints(3)}),
    ],
)
def test_spectra_determinants_and_overlapping_sums_may_only_be_rounded(each, feeds):
    bounds = bounds_of([each], **feeds)
    (result,) = onnxkiln.InferenceSession(model([each], feeds), engine="native").run(None, feeds)
    assert bounds.holds(result).all()
    assert not bounds.holds(result + 0.01).any()
