import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from single import CORNERS, SHAPES, check_each, check_op, run_op
from support import by_reference, normal

from onnxkiln.errors import ModelError, OperandError

ALL = "Relu LeakyRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign Gelu Mish Shrink"


def test_activations_survive_large_inputs():
    check_each(ALL + " ThresholdedRelu", {"x": CORNERS[1:-2]})


def test_activations_pass_nan_on():
    ops, x = ALL.removesuffix(" Shrink"), np.float32([np.nan])
    check_each(ops, {"x": x}, [x] * len(ops.split()))


def test_alpha_reaches_each_activation():
    check_each(
        "LeakyRelu Elu Selu Celu HardSigmoid ThresholdedRelu Swish", {"x": normal(40)}, opset=24, alpha=0.7
    )


def test_float64_keeps_its_precision_in_the_tails():
    x = np.float64([-200, -30, -1e-12, 0.3, 19, 25, 800])
    softplus = np.logaddexp(x, 0)
    expected = [softplus, x * np.tanh(softplus), np.where(x < 0, np.expm1(np.minimum(x, 0)), x)]
    check_each("Softplus Mish Elu", {"x": x}, expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize(
    ("op", "attributes"), [("GeGLU", {"approximate": "tanh"}), ("SwiGLU", {"alpha": 2.0})]
)
def test_gated_units_multiply_equal_shapes_only(op, attributes):
    check_op(op, normal(3, 5) * 3, normal(3, 5, seed=1), gives=by_reference, opset=29, **attributes)
    with pytest.raises(OperandError, match="B has shape"):
        run_op(op, normal(3, 5), normal(1, 5), opset=29)


def test_gelu_refuses_an_unknown_approximation():
    with pytest.raises(ModelError, match="approximate"):
        run_op("Gelu", normal(2), approximate="fast")


@pytest.mark.parametrize(("opset", "laid"), [(6, (3, 1)), (16, (3,))])
def test_a_vector_of_slopes_moved_from_the_channels_to_the_last_axis(opset, laid):
    x, slope = normal(2, 3, 3), normal(3)
    check_op("PRelu", x, slope, gives=np.where(x < 0, x * slope.reshape(laid), x), opset=opset)


def test_slopes_cannot_enlarge_the_input():
    with pytest.raises(OperandError, match="cannot broadcast"):
        run_op("PRelu", normal(1, 3), normal(2, 3))


def test_shrink_takes_integers():
    check_op("Shrink", np.int32([-5, -1, 0, 2, 7]), bias=1.5, lambd=1.5)


@given(SHAPES, st.sampled_from([11, 13]), st.data())
def test_the_softmax_family_follows_its_opset(shape, opset, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = np.round(normal(*shape) * 2) + 1000
    check_each("Softmax LogSoftmax Hardmax", {"x": x}, opset=opset, axis=axis)


def test_the_softmax_family_takes_an_empty_axis():
    x = normal(2, 0)
    check_each("Softmax LogSoftmax Hardmax", {"x": x}, [x] * 3)


def test_log_softmax_resolves_probabilities_near_one():
    x = np.float32([0, -30, -np.inf])
    check_op("LogSoftmax", x, gives=np.float32([-np.exp(-30), -30, -np.inf]), atol=0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(2, 3, 1), (2, 2100, 1), (2, 2100, 19)])
def test_hardmax_marks_the_first_extreme_however_far_along(shape, dtype):
    x = normal(*shape).round().astype(dtype)
    x[0, -1, 0], x[1, -2:, -1] = 9, np.nan
    first = np.arange(shape[1])[:, None] == x.argmax(1, keepdims=True)
    check_op("Hardmax", x, gives=first.astype(dtype), axis=1)
