import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto as T
from single import CORNERS, check_op, run_op
from support import by_reference, check, ints, model, node

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.errors import ModelError, OperandError

CODES = [code for code, dtype in dtypes.BY_CODE.items() if dtypes.is_numeric(dtype) and code != T.FLOAT8E8M0]


@given(st.sampled_from(CODES), st.sampled_from(CODES))
def test_small_numbers_pass_between_any_types(source, target):
    x, like = (np.float32([0, 1, 1]).astype(dtypes.BY_CODE[code]) for code in (source, target))
    check_op("Cast", x, gives=like, opset=28, to=target)


@pytest.mark.parametrize("saturate", [0, 1])
def test_eight_bit_floats_saturate_on_request(saturate):
    codes = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ]
    nodes = [node("Cast", "x", f"y{code}", to=code, saturate=saturate) for code in codes]
    feeds = {"x": np.float32([*CORNERS, 247, 460, 470, 61000, -1e6])}
    check(model(nodes, feeds, " ".join(n.output[0] for n in nodes), opset=24), feeds, by_reference, 0, 0)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, [0, 0, 127, 128, 128, 254, 254, 255]),
        ({"round_mode": "down"}, [0, 0, 127, 127, 127, 254, 254, 255]),
        ({"round_mode": "nearest", "saturate": 0}, [255, 0, 127, 127, 128, 255, 255, 255]),
    ],
)
def test_bare_exponents_round_as_asked(attributes, expected):
    x = np.float32([0, 2.0**-127, 1, 1.25, 1.5, 3e38, np.inf, np.nan])
    powers = np.uint8(expected).view(ml_dtypes.float8_e8m0fnu)
    check_op("Cast", x, gives=powers, opset=24, atol=0, to=T.FLOAT8E8M0, **attributes)


def test_float64_rounds_once_on_its_way_to_a_narrow_float():
    tie = 1 + 2.0**-8
    x = np.float64([tie, tie + 1e-12, tie - 1e-12, 1e300, -np.inf, np.nan])
    expected = np.float32([1, 1 + 2.0**-7, 1, np.inf, -np.inf, np.nan]).astype(ml_dtypes.bfloat16)
    check_op("Cast", x, gives=expected, to=T.BFLOAT16)


def test_integers_lose_their_high_bits():
    check_op("Cast", ints(200, -9, 7), gives=np.array([-8, 7, 7], ml_dtypes.int4), to=T.INT4)


def test_the_first_opsets_name_the_type():
    check_op("Cast", np.float32([-1.7, 2.7]), gives=np.int32([-1, 2]), opset=1, to="INT32")


@pytest.mark.parametrize(
    ("numbers", "texts"),
    [
        (np.float32([0.1, -3, np.inf, -np.inf, np.nan]), ["0.1", "-3", "INF", "-INF", "NaN"]),
        (np.uint64([2**64 - 1]), ["18446744073709551615"]),
        (np.array([True, False]), ["1", "0"]),
    ],
)
def test_numbers_survive_being_strings(numbers, texts):
    strings = np.array(texts, object)
    check_op("CastLike", numbers, strings, gives=strings)
    check_op("CastLike", strings, numbers, gives=numbers)


@pytest.mark.parametrize(("text", "to"), [("one", T.FLOAT), ("", T.INT32), ("inf", T.INT64)])
def test_a_string_that_is_no_number_is_refused(text, to):
    with pytest.raises(OperandError, match="number"):
        run_op("Cast", np.array([text], object), to=to)


@pytest.mark.parametrize("attributes", [{"to": 99}, {"to": T.FLOAT, "round_mode": "even"}])
def test_unknown_attribute_values_are_refused(attributes):
    with pytest.raises(ModelError):
        run_op("Cast", ints(1), opset=24, **attributes)


def test_bit_cast_keeps_the_bits():
    check_op("BitCast", CORNERS, gives=CORNERS.view(np.int32), opset=26, to=T.INT32)


@pytest.mark.parametrize("to", [T.INT4, T.FLOAT4E2M1, T.INT16, T.STRING])
def test_bit_cast_refuses_another_width(to):
    with pytest.raises(OperandError, match="bits"):
        run_op("BitCast", np.uint8([1]), opset=26, to=to)


def test_floats_beyond_a_sub_byte_integer_give_zero():
    (y,) = run_op("Cast", np.float32([-9, -8.5, 7.4, 7.5, 8, np.nan]), to=T.INT4)
    assert y.tolist() == [0, -8, 7, 0, 0, 0]


@pytest.mark.parametrize(
    ("source", "dtype", "numbers", "expected"),
    [
        (np.float32, ml_dtypes.int4, [0.6, 2.5, 3.5, -2.5, -3.5, -7.75], [1, 2, 4, -2, -4, -8]),
        (np.float64, ml_dtypes.uint4, [-0.4, 0.5, 1.5, 14.75], [0, 0, 2, 15]),
        (np.float16, ml_dtypes.int2, [-1.5, -0.6, 0.5, 0.6], [-2, -1, 0, 1]),
        (ml_dtypes.bfloat16, ml_dtypes.uint2, [0.4, 1.5, 2.5, 2.75], [0, 2, 2, 3]),
    ],
)
def test_floats_round_to_the_nearest_even_sub_byte_integer(source, dtype, numbers, expected):
    check_op(
        "CastLike", np.array(numbers, source), np.zeros(1, dtype), gives=np.array(expected, dtype), opset=25
    )


def test_a_plain_cast_to_a_bare_exponent_takes_the_nearest():
    x = tn.constant(np.float32([1.25 * 2.0**-127, 1.5 * 2.0**-127, 1.4, 1.5, 3e38, 0, -1, np.inf]))
    codes = tn.cast(x, dtypes.BY_NAME["float8e8m0"]).numpy().view(np.uint8)
    assert codes.tolist() == [0, 1, 127, 128, 255, 255, 255, 255]
