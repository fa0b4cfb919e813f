import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from single import CORNERS, check_each, check_op, fixed, run_op
from support import by_reference, check, ints, model, node, normal

from onnxkiln.errors import ModelError, OperandError

UNARY = (
    "Neg Abs Reciprocal Floor Ceil Round Sqrt Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float16, 2e-3), (np.float32, 1e-5), (np.float64, 1e-13)])
def test_unary_functions_keep_precision_and_special_values(dtype, rtol):
    ops = UNARY + " Sign Expm1 Log1p"
    check_each(ops, {"x": CORNERS.astype(dtype)}, by_reference, opset=29, rtol=rtol, atol=1e-37)


@given(mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=4))
def test_binary_operators_broadcast(shapes):
    a, b = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    expected = [a + b, a - b, a * b, a / b, np.minimum(a, b), np.maximum(a, b), a + b, (a + b) / 2]
    check_each("Add Sub Mul Div Min Max Sum Mean", {"a": a, "b": b}, expected)


@pytest.mark.parametrize(("shape", "attributes"), [((3, 4), {"axis": 1}), ((5,), {}), ((1, 1), {"axis": 3})])
def test_old_opsets_broadcast_from_an_axis(shape, attributes):
    a, b = normal(2, 3, 4, 5), normal(*shape)
    laid = b[..., None] if attributes else b
    check_op("Sub", a, b, gives=a - laid, opset=6, broadcast=1, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"broadcast": 1, "axis": 0}, {"broadcast": 1, "axis": 2}])
def test_old_opsets_refuse_what_their_attributes_do_not_allow(attributes):
    with pytest.raises(OperandError):
        run_op("Add", normal(2, 3), normal(3), opset=6, **attributes)


def test_integers_wrap_and_divide_toward_zero():
    feeds = {"a": np.int8([-128, 127, -7, 7, 5]), "b": np.int8([-1, 2, 2, -2, 6])}
    expected = [[127, -127, -5, 5, 11], [-128, 63, -3, -3, 0], [0, 1, 1, -1, 5]]
    check_each("Add Div Mod", feeds, list(np.int8(expected)))


@pytest.mark.parametrize("fmod", [0, 1])
def test_float_remainders_follow_the_special_cases(fmod):
    check_op("Mod", CORNERS[:, None], CORNERS, gives=by_reference, opset=28, fmod=fmod)


def test_mod_refuses_an_unknown_mode():
    with pytest.raises(ModelError, match="fmod"):
        run_op("Mod", ints(1), ints(1), fmod=2)


@pytest.mark.parametrize("x", [np.int8([-128, 0, 127]), np.uint64([0, 1, 2**64 - 1])])
def test_sign_of_integers(x):
    check_op("Sign", x, gives=np.sign(x))


def test_constant_exponents_give_what_pow_gives():
    exponents = {f"p{i}": np.float32([[p]]) for i, p in enumerate([1, 2, 3, 0.5, -1, 0, 2.5])}
    nodes = [node("Pow", f"x {name}", f"y{name}") for name in exponents]
    feeds = {"x": CORNERS}
    with np.errstate(all="ignore"):
        expected = [np.power(CORNERS, np.repeat(p, CORNERS.size, 1)) for p in exponents.values()]
    check(model(nodes, feeds, " ".join(n.output[0] for n in nodes), exponents), feeds, expected)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (ints(3, -1, 2), np.int32([39, -3, -1]), ints(3**39, -1, 0)),
        (np.int32([9, 2]), np.float32([0.5, 30]), np.int32([3, 2**30])),
        (np.float32([-1, 2]), ints(2**24 + 1, -2), np.float32([-1, 0.25])),
    ],
)
def test_pow_mixes_types_without_losing_digits(x, y, expected):
    check_op("Pow", x, y, gives=expected)


def test_min_and_max_pass_nan_on():
    check_each("Min Max", {"a": CORNERS, "b": CORNERS[:, None]}, by_reference)


def test_half_precision_sums_round_once():
    x = np.float16([60000])
    check_op("Mean", x, x, x, gives=x)


@pytest.mark.parametrize("bounds", [(), (-1,), (None, 1), (2, -2)])
def test_clip_bounds_are_optional_and_may_cross(bounds):
    check_op("Clip", CORNERS, *(None if b is None else fixed(b, np.float32) for b in bounds))


def test_clip_took_attributes():
    check_op("Clip", CORNERS, opset=6, min=-1.0)


def test_clip_refuses_a_bound_that_is_not_one_number():
    with pytest.raises(OperandError):
        run_op("Clip", normal(3), normal(3))
