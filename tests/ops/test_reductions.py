import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from single import SHAPES, check_each, check_op, fixed, run_op
from support import by_reference, check, ints, model, node, normal

from onnxkiln.errors import OperandError

WHOLE = "ReduceSum ReduceProd ReduceMax ReduceMin ReduceSumSquare ReduceL1 ReduceL2"
ALL = WHOLE + " ReduceMean ReduceLogSum ReduceLogSumExp"


@given(SHAPES, st.booleans(), st.data())
def test_any_axes_can_be_reduced(shape, keepdims, data):
    axes = data.draw(st.lists(st.integers(-len(shape), -1), unique=True))
    check_each(ALL, {"x": np.exp(normal(*shape) / 4)}, constants={"axes": ints(*axes)}, keepdims=keepdims)


def test_axes_were_an_attribute():
    check_each(ALL, {"x": np.exp(normal(2, 3, 4))}, opset=11, axes=[0, -1], keepdims=0)


def test_axes_can_be_fed():
    check_op("ReduceSum", normal(2, 3, 4), ints(0, 2))


def test_without_axes_the_elementwise_steps_remain():
    x = np.float32([0.5, 2])
    check_each(ALL, {"x": x}, [x, x, x, x, x * x, x, x, x, np.log(x), x], noop_with_empty_axes=1)


def test_an_empty_axis_gives_the_identity():
    values = [0, 1, -np.inf, np.inf, 0, 0, 0, 0, -np.inf, -np.inf]
    check_each(ALL, {"x": normal(0, 2)}, [np.float32([[value]]) for value in values])


def test_integers_keep_their_type():
    check_each(WHOLE + " ReduceMean", {"x": np.int32([[3, -4, -9], [1, 2, 2]])}, constants={"axes": ints(1)})


def test_half_precision_accumulates_in_single():
    x = np.full(4096, 300, np.float16)
    check_each("ReduceMean ReduceL2", {"x": x}, [np.float16([300]), np.float16([19200])])


def test_log_sum_exp_survives_extremes():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-1000, -np.inf]])
    expected = np.float32([1000 + np.log(2), -np.inf, np.inf, np.nan, -1000])
    check_op("ReduceLogSumExp", x, fixed([1]), gives=expected, keepdims=0)


@pytest.mark.parametrize("axes", [[2], [0, -3]])
def test_bad_axes_are_refused(axes):
    with pytest.raises(OperandError, match="ax"):
        run_op("ReduceSum", normal(2, 3), fixed(axes))


@pytest.mark.parametrize("last", [0, 1])
def test_ties_go_to_the_first_or_last_index(last):
    check_each("ArgMax ArgMin", {"x": np.round(normal(9, 4))}, keepdims=last, select_last_index=last)


def test_an_empty_axis_has_no_largest_element():
    with pytest.raises(OperandError, match="empty"):
        run_op("ArgMax", normal(0, 2))


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_results_go_either_way(exclusive, reverse):
    feeds, constants = {"x": normal(2, 5, 3)}, {"axis": np.int32(-2)}
    check_each(
        "CumSum CumProd", feeds, by_reference, 26, constants=constants, exclusive=exclusive, reverse=reverse
    )


def test_an_exclusive_sum_of_nothing_is_empty():
    check_op("CumSum", normal(0, 2), ints(0), gives=normal(0, 2), exclusive=1)


@pytest.mark.parametrize("length", [0, 1, 2, 37])
def test_each_prefix_of_log_cum_sum_exp_is_stable(length):
    x = normal(3, length, dtype=np.float64) * np.float64([[1], [30], [3000]])
    check_op("LogCumSumExp", x, gives=np.logaddexp.accumulate(x, 1), opset=29, rtol=1e-13, atol=1e-14, axis=1)


def test_log_cum_sum_exp_orders_its_special_values():
    x = np.float32([-np.inf, -np.inf, 2, np.inf, np.inf, 0, np.nan, np.inf])
    expected = np.float32([-np.inf, -np.inf, 2, np.inf, np.inf, np.inf, np.nan, np.nan])
    check_op("LogCumSumExp", x, gives=expected, opset=29)


def test_the_mean_of_int64_is_exact_though_its_sum_overflows():
    rows = [
        [2**63 - 1] * 3,
        [-(2**63)] * 3,
        [2**62, 2**62, 3],
        [-7, 0, 0],
        [-6, 1, 1],
        [6, -1, -1],
        [-3, 1, 1],
    ]
    means = [abs(sum(row)) // 3 * (-1 if sum(row) < 0 else 1) for row in rows]
    check_op("ReduceMean", np.int64(rows), gives=np.int64(means), opset=13, axes=[1], keepdims=0)
    assert run_op("ReduceMean", np.uint64([2**64 - 1, 2**64 - 2]))[0].tolist() == [2**64 - 2]


def test_an_axis_may_be_named_twice():
    check_each(ALL, {"x": np.exp(normal(2, 3, 4))}, constants={"axes": ints(2, 0, -1)}, keepdims=0)
    check_op("Squeeze", normal(1, 3, 1), fixed([0, -3]))
    check_op("MeanVarianceNormalization", normal(2, 5), axes=[1, 1], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("shape", [(2, 6, 3), (3, 7, 21), (2, 4, 2051), (2, 1, 300), (2, 0, 300)])
def test_running_results_along_an_outer_axis(shape, dtype):
    x = (normal(*shape) * 4).astype(dtype)
    wide = np.float64 if x.dtype.kind == "f" else dtype
    for kind, running in [("CumSum", np.cumsum), ("CumProd", np.cumprod)]:
        check_op(kind, x, np.array(1), gives=running(x, 1, wide).astype(dtype), opset=26, rtol=0, atol=0)


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("shape", [(5, 3, 1), (5, 37, 1), (5, 37, 3), (2, 37, 19), (2, 3, 19)])
def test_the_position_of_an_extreme_counts_ties_and_nan(shape, last):
    x = normal(*shape).round()
    x[0, 1:3, 0], x[1, -1, 0], x[1, 1, 0] = np.nan, np.inf, -np.inf
    nodes = [
        node(kind, "x", kind, axis=1, keepdims=0, select_last_index=last) for kind in ("ArgMax", "ArgMin")
    ]
    expected = [shape[1] - 1 - find(x[:, ::-1], 1) if last else find(x, 1) for find in (np.argmax, np.argmin)]
    check(model(nodes, {"x": x}, "ArgMax ArgMin", shapes={"x": ["n", *shape[1:]]}), {"x": x}, expected)


def test_a_position_that_float32_cannot_hold_is_exact():
    x = np.zeros(2**24 + 3, np.float32)
    x[2**24 + 1] = 1
    check(model([node("ArgMax", "x")], {"x": x}, shapes={"x": ["n"]}), {"x": x}, [ints(2**24 + 1)])
