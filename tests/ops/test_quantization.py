import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from support import by_reference, check, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import ModelError, OperandError

f32, i8, u8 = np.float32, np.int8, np.uint8


def single(op, feeds, opset=21, shapes=None, outputs="y", **attributes):
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    nodes = [node(op, " ".join(feeds), outputs, **attributes)]
    return model(nodes, feeds, outputs, opset=opset, shapes=shapes), feeds


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape):
    return abs(normal(*shape)) / 8 + f32(0.01)


@pytest.mark.parametrize("opset", [10, 21])
def test_ties_round_to_even_before_the_zero_point_and_extremes_saturate(opset):
    x = f32([0.5, 1.5, 2.5, -0.5, 1e30, -1e30, np.inf, -np.inf])
    feeds = {"x": x, "s": f32(1), "z": i8(1)}
    check(*single("QuantizeLinear", feeds, opset), [i8([1, 3, 3, 1, 127, -128, 127, -128])])


@pytest.mark.parametrize(("dtype", "expected"), [(ml_dtypes.int4, [-8, 2, 7]), (ml_dtypes.uint2, [0, 2, 3])])
def test_sub_byte_integers_saturate(dtype, expected):
    feeds = {"x": f32([-20, 1, 20]), "s": f32(1), "z": np.array(1, dtype)}
    check(*single("QuantizeLinear", feeds, 25), [np.array(expected, dtype)])


@pytest.mark.parametrize(("saturate", "largest"), [(1, 448), (0, np.nan)])
def test_float8_saturates_on_request(saturate, largest):
    feeds = {"x": f32([3, 1e6]), "s": f32(2)}
    case = single("QuantizeLinear", feeds, saturate=saturate, output_dtype=TensorProto.FLOAT8E4M3FN)
    check(*case, [np.array([1.5, largest], ml_dtypes.float8_e4m3fn)])


@pytest.mark.parametrize(("precision", "expected"), [(0, 2048), (TensorProto.FLOAT, 2049)])
def test_division_has_the_scales_precision_unless_told_otherwise(precision, expected):
    feeds = {"x": f32([2049]), "s": np.float16(1), "z": np.int16(0)}
    check(*single("QuantizeLinear", feeds, 23, precision=precision), [np.int16([expected])])


def test_an_integer_scale_rounds_and_does_not_truncate():
    check(*single("QuantizeLinear", {"x": np.int32([7, 10, 14]), "s": np.int32(4)}), [u8([2, 2, 4])])


def test_a_power_of_two_scale_dequantizes_to_output_dtype():
    feeds = {"x": np.array([1.5, -6], ml_dtypes.float4_e2m1fn), "s": np.array(4, ml_dtypes.float8_e8m0fnu)}
    check(*single("DequantizeLinear", feeds, 24, output_dtype=TensorProto.FLOAT16), [np.float16([6, -24])])


@given(st.lists(st.integers(1, 7), min_size=2, max_size=3), st.sampled_from([i8, np.uint16]), st.data())
def test_round_trips_match_the_reference_per_axis_and_per_block(shape, dtype, data):
    axis, block = data.draw(st.integers(-2, 1)), data.draw(st.integers(0, 4))
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // max(block, 1))
    parameters = blocked if block else [shape[axis]]
    feeds = {"x": normal(*shape), "s": scales(*parameters), "z": codes(dtype, *parameters)}
    nodes = [
        node("QuantizeLinear", "x s z", "q", axis=axis, block_size=block),
        node("DequantizeLinear", "q s z", axis=axis, block_size=block),
    ]
    check(model(nodes, feeds, "q y", shapes=symbolic(feeds)), feeds, by_reference)


@pytest.mark.parametrize("x", [normal(3, 5), abs(normal(4)), -abs(normal(4)), np.zeros(3, f32)])
def test_dynamic_quantization_includes_zero_in_its_range(x):
    check(*single("DynamicQuantizeLinear", {"x": x}, outputs="y s z"), by_reference)


def test_dynamic_quantization_of_nothing_has_scale_one():
    check(*single("DynamicQuantizeLinear", {"x": f32([])}, outputs="y s z"), [u8([]), f32(1), u8(0)])


@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((3,), (3,)), ((2, 3, 1), (2, 1, 3))])
def test_integer_products_take_zero_points_per_row_and_column(rows, columns):
    a, b, az, bz = codes(u8, 2, 3, 3), codes(i8, 2, 3, 3), codes(u8, *rows), codes(i8, *columns)
    expected = (a.astype(np.int32) - (az[:, None] if az.ndim == 1 else az)) @ (b.astype(np.int32) - bz)
    check(*single("MatMulInteger", {"a": a, "b": b, "az": az, "bz": bz}), [expected])


def test_integer_sums_are_exact_beyond_float32():
    a = np.full((1, 1001), 255, u8)
    check(*single("MatMulInteger", {"a": a, "b": a.T}), [np.int32([[255 * 255 * 1001]])])


@pytest.mark.parametrize("shape", [(2, 4, 5), (5,)])
def test_quantized_products_scale_per_column(shape):
    feeds = {"a": codes(u8, *shape), "as": f32(0.02), "az": u8(120), "b": codes(i8, 5, 3), "bs": scales(3)}
    feeds |= {"bz": i8([0, 0, 0]), "ys": f32(0.5), "yz": u8(101)}
    check(*single("QLinearMatMul", feeds), by_reference)


def test_quantized_products_take_float8():
    a, b, zero = (np.array(x, ml_dtypes.float8_e4m3fn) for x in ([[1.5, 2]], [[2, 448], [0.5, 448]], 0))
    one = f32(1)
    feeds = {"a": a, "as": one, "az": zero, "b": b, "bs": one, "bz": zero, "ys": f32(2), "yz": zero}
    check(*single("QLinearMatMul", feeds), [np.array([[2, 448]], a.dtype)])


WINDOWS = [{"pads": [1, 2, 0, 1]}, {"auto_pad": "SAME_LOWER", "strides": [2, 1]}, {"dilations": [2, 1]}]


@pytest.mark.parametrize("window", WINDOWS)
def test_integer_convolution_pads_with_the_zero_point(window):
    feeds = {"x": codes(u8, 2, 4, 7, 6), "w": codes(u8, 6, 2, 3, 2), "xz": u8(77), "wz": codes(u8, 6)}
    check(*single("ConvInteger", feeds, shapes=symbolic(feeds, "x"), group=2, **window), by_reference)


@pytest.mark.parametrize("window", WINDOWS)
def test_quantized_convolution_scales_per_channel(window):
    feeds = {"x": codes(u8, 2, 4, 7, 6), "xs": f32(0.03), "xz": u8(77), "w": codes(u8, 6, 4, 3, 2)}
    feeds |= {
        "ws": scales(6),
        "wz": u8(128),
        "ys": f32(2),
        "yz": u8(99),
        "b": np.arange(6, dtype=np.int32) * 900,
    }
    check(*single("QLinearConv", feeds, **window))


@pytest.mark.parametrize(
    ("parameters", "attributes", "error", "message"),
    [
        ({"s": scales(4)}, {}, OperandError, "does not fit axis 1"),
        ({"s": scales(3)}, {"axis": 2}, OperandError, "out of range"),
        ({"s": scales(3), "z": u8([1, 2])}, {}, OperandError, "zero point has shape"),
        ({"s": scales(2, 3)}, {"block_size": 2}, OperandError, r"needs shape \[2, 2\]"),
        ({"s": f32(1)}, {"block_size": -1}, ModelError, "block_size"),
        ({"s": f32(1), "z": u8(0)}, {"output_dtype": TensorProto.INT8}, OperandError, "output_dtype"),
        ({"s": f32(1)}, {"output_dtype": TensorProto.FLOAT}, ModelError, "output_dtype"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(parameters, attributes, error, message):
    proto, feeds = single("QuantizeLinear", {"x": normal(2, 3), **parameters}, **attributes)
    with pytest.raises(error, match=message):
        onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)


def test_two_halves_are_divided_in_float32():
    feeds = {"x": np.arange(-1000, 1000).astype(np.float16) / 16, "s": np.float16(0.7), "z": np.int8(0)}
    check(*single("QuantizeLinear", feeds, 21))
