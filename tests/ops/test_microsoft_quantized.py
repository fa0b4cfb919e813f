import ml_dtypes
import numpy as np
import pytest
from exact_peer import by_exact_onnxruntime
from single import check_op, fixed, run_op
from support import by_onnxruntime, check, model, node, normal, symbolic

from onnxkiln.errors import ModelError, OperandError, UnsupportedError

MS = {"domain": "com.microsoft"}
BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
ONE, ZERO = np.float32(1), np.uint8(0)


def codes(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def parameters(dtype):
    """Scales and zero points for two inputs and for a result. No quotient of the scales makes a tie."""
    middle = 128 if dtype == np.uint8 else 0
    scales = {"sa": 0.02137, "sb": 0.01319, "sy": 0.03071}
    zeros = {"za": middle - 9, "zb": middle + 20, "zy": middle + 3}
    return {name: np.float32(x) for name, x in scales.items()} | {name: dtype(x) for name, x in zeros.items()}


def check_nodes(nodes, feeds, constants, oracle=by_onnxruntime, tolerance=1e-5):
    outputs = " ".join(name for each in nodes for name in each.output)
    proto = model(nodes, feeds, outputs, constants, shapes=symbolic(feeds))
    return check(proto, feeds, oracle, tolerance, tolerance)


def test_conversions_take_every_width_and_an_axis():
    constants, nodes = {"s": np.float32(0.0213), "each": np.float32([0.1, 0.03, 0.002])}, []
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8, np.int16, np.uint16):
        z = np.dtype(dtype).name
        constants |= {z: np.array(3, dtype), f"{z}s": np.array([1, 0, 5], dtype)}
        for operands, axis in ((f"s {z}", {}), (f"each {z}s", {"axis": 0})):
            y = f"y{len(nodes)}"
            nodes.append(node("QuantizeLinear", f"x {operands}", f"{y}q", **axis, **MS))
            nodes.append(node("DequantizeLinear", f"{y}q {operands}", y, **axis, **MS))
    nodes.append(node("DequantizeLinear", "sums s", "from_int32", **MS))
    feeds = {"x": normal(3, 5) * 3, "sums": np.int32([-70000, 5])}
    outputs = " ".join(each.output[0] for each in nodes if each.op_type == "DequantizeLinear")
    check(model(nodes, feeds, outputs, constants), feeds)


def test_float16_is_divided_in_float32():
    inputs = np.float16(normal(40)), fixed(0.000123, np.float16), fixed(7, np.int16)
    check_op("QuantizeLinear", *inputs, **MS)


@BYTES
def test_elementwise_operators_broadcast_and_default_their_zero_points(dtype):
    nodes = [
        node("QLinearAdd", "a sa za b sb zb sy zy", "add", **MS),
        node("QLinearMul", "a sa za b sb zb sy zy", "mul", **MS),
        node("QLinearSigmoid", "a sa za sb zy", "sigmoid", **MS),
        node("QLinearLeakyRelu", "a sa za sy zy", "leaky", alpha=0.3, **MS),
        node("QLinearLeakyRelu", "a sa _ sy zy", "default", **MS),
        node("QLinearWhere", "c a sa za b sb zb sy zy", "where", **MS),
        node("QLinearConcat", "sy zy a sa za a sy zy a sb zb", "concat", axis=-2, **MS),
    ]
    feeds = {"a": codes(2, 3, 7, dtype=dtype), "b": codes(3, 1, dtype=dtype), "c": normal(7) > 0}
    check_nodes(nodes, feeds, parameters(dtype))


@BYTES
def test_pools_take_either_layout(dtype):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], **MS}
    forms = [{}, {"pads": [1, 0, 1, 1]}, {"pads": [1, 1, 1, 0], "count_include_pad": 1}, {"ceil_mode": 1}]
    forms += [{"auto_pad": "SAME_UPPER", "channels_last": 1}]
    nodes = [
        node("QLinearAveragePool", "x sa za sy zy", f"y{i}", **window, **form) for i, form in enumerate(forms)
    ]
    nodes += [
        node("QLinearGlobalAveragePool", "x sa za sb zy", f"global{last}", channels_last=last, **MS)
        for last in (0, 1)
    ]
    nodes.append(node("NhwcMaxPool", "x", "largest", pads=[1, 0, 1, 1], **window))
    check_nodes(nodes, {"x": codes(2, 4, 6, 5, dtype=dtype)}, parameters(dtype))


def test_a_sum_without_zero_points_keeps_its_sign():
    inputs = np.int8([-100, 3]), fixed(ONE), None, np.int8([-100, -5]), fixed(ONE), None, fixed(ONE)
    check_op("QLinearAdd", *inputs, gives=np.int8([-128, -2]), **MS)


def test_an_average_never_counts_what_overhangs_the_padding():
    """As AveragePool, which it stands for."""
    x, unit = np.uint8([[[10, 20, 40]]]), [fixed(ONE), fixed(ZERO)] * 2
    window = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    check_op("QLinearAveragePool", x, *unit, gives=np.uint8([[[15, 40]]]), **window, **MS)


@BYTES
def test_softmax_takes_the_axes_of_its_opset(dtype):
    nodes = [node("QLinearSoftmax", "x sa za sy zy", f"y{n}", axis=1, opset=n, **MS) for n in (12, 13)]
    constants = parameters(dtype) | {"sy": np.float32(1 / 256), "zy": dtype(np.iinfo(dtype).min)}
    check_nodes(nodes, {"x": codes(2, 3, 4, dtype=dtype)}, constants)


def test_softmax_takes_any_scale():
    """onnxruntime rounds the scale's reciprocal down, and gives 100."""
    feeds, constants = {"x": np.uint8([[0, 200]])}, {"one": ONE, "zero": ZERO, "scale": np.float32(1 / 100.9)}
    nodes = [node("QLinearSoftmax", "x one zero scale zero", opset=13, **MS)]
    check_nodes(nodes, feeds, constants, [np.uint8([[0, 101]])])


def test_reduce_mean_is_the_float_one():
    """onnxruntime has a schema for it, and no kernel."""
    x, p = codes(2, 3, 5), parameters(np.uint8)
    means = ((x.astype(int) - p["za"]) * p["sa"]).mean((0, 2), keepdims=True)
    expected = np.uint8(np.rint(means / p["sy"]) + p["zy"])
    nodes = [
        node("QLinearReduceMean", "x sa za sy zy", f"y{k}", axes=[0, -1], keepdims=k, **MS) for k in (0, 1)
    ]
    check_nodes(nodes, {"x": x}, p, [expected.ravel(), expected])


@BYTES
def test_products_scale_by_tensor_or_by_column(dtype):
    constants = parameters(dtype) | {
        "sy": np.float32(0.1371),
        "w": codes(4, 3, 2, 2, dtype=np.int8),
        "b": codes(4, 9, dtype=np.int8),
        "c": np.int32([900, -4000, 0, 77]),
        "each": np.float32([0.0113, 0.0207, 0.0051, 0.0172]),
        "zw": np.int8(5),
        "zeros": np.int8([0, 3, -7, 1]),
    }
    conv = {"group": 2, "pads": [1, 0, 0, 1], "strides": [1, 2], **MS}
    nodes = [
        node("QGemm", "a sa za b each zeros c sy zy", "bytes", alpha=0.7, transB=1, **MS),
        node("QGemm", "a sa za b sb zw c", "floats", alpha=0.7, transB=1, **MS),
        node("QGemm", "t sa za b each zeros", "turned", transA=1, transB=1, **MS),
        node("QLinearConv", "x sa za w each zw sy zy c", "last", channels_last=1, **conv),
        node("QLinearConv", "x sa za w sb zw sy zy", "first", **conv),
    ]
    feeds = {
        "a": codes(3, 9, dtype=dtype),
        "t": codes(9, 2, dtype=dtype),
        "x": codes(2, 6, 5, 6, dtype=dtype),
    }
    check_nodes(nodes, feeds, constants, by_exact_onnxruntime)


def test_sums_do_not_saturate():
    a, b = np.full((1, 64), 255, np.uint8), fixed(np.full((64, 1), 127, np.int8))
    inputs = a, fixed(ONE), fixed(ZERO), b, fixed(ONE), fixed(0, np.int8)
    check_op("QGemm", *inputs, gives=np.float32([[64 * 255 * 127]]), **MS)


def test_attention_projects_in_integers():
    constants = parameters(np.uint8) | {
        "w": codes(8, 24, dtype=np.int8),
        "bias": normal(24),
        "sw": np.float32(0.003),
        "zw": np.int8(4),
        "each": abs(normal(24)) / 200,
        "zeros": codes(24, dtype=np.int8) // 16,
    }
    nodes = [
        node("QAttention", "x w bias sa sw mask za zw", "masked", num_heads=2, mask_filter_value=-3.0, **MS),
        node(
            "QAttention", "x w bias sa each _ za zeros past", "y present", num_heads=2, unidirectional=1, **MS
        ),
        node("QAttention", "x w bias sa sw _ za zw", "scaled", num_heads=4, scale=0.2, **MS),
    ]
    feeds = {"x": codes(2, 3, 8), "mask": np.int32([[1, 1, 0], [1, 0, 0]]), "past": normal(2, 2, 2, 5, 4)}
    check_nodes(nodes, feeds, constants, by_exact_onnxruntime, 1e-4)


@BYTES
def test_embeddings_are_dequantized_and_normalized(dtype):
    shapes = {"words": (7, 8), "places": (5, 8), "kinds": (2, 8), "gamma": (8,), "beta": (8,)}
    constants = {name: codes(*shape, dtype=dtype, seed=len(name)) for name, shape in shapes.items()}
    full = "ids segments words places kinds gamma beta mask sa sb sy sb sa za zb zy zb za"
    bare = "ids _ words places _ gamma beta _ sa sb _ sb sa za zb _ zb za"
    nodes = [
        node("QEmbedLayerNormalization", full, "y lengths", epsilon=0.1, **MS),
        node("QEmbedLayerNormalization", bare, "plain none", **MS),
    ]
    ids, mask = np.int32([[1, 6, 0], [4, 4, 2]]), np.int32([[1, 1, 0], [1, 0, 0]])
    check_nodes(nodes, {"ids": ids, "segments": 1 - mask, "mask": mask}, constants | parameters(dtype))


def lstm_constants(sides, *columns):
    return {
        "w": codes(sides, 5, 16, dtype=np.int8),
        "r": codes(sides, 4, 16, dtype=np.int8),
        "b": normal(sides, 32),
        "p": normal(sides, 12),
        "sw": abs(normal(sides, *columns)) / 200,
        "sr": abs(normal(sides, *columns, seed=1)) / 200,
        "z": np.zeros((sides, *columns), np.int8),
    }


@pytest.mark.parametrize(
    ("sides", "columns", "attributes"),
    [
        (2, [16], {"direction": "bidirectional"}),
        (1, [], {"direction": "reverse", "clip": 0.9, "input_forget": 1, "activations": ["Sigmoid"] * 3}),
    ],
)
def test_an_lstm_quantizes_its_input_and_each_state(sides, columns, attributes):
    nodes = [
        node("DynamicQuantizeLSTM", "x w r b _ h c p sw z sr z", "y yh yc", hidden_size=4, **attributes, **MS)
    ]
    feeds = {"x": normal(6, 3, 5), "h": normal(sides, 3, 4), "c": normal(sides, 3, 4, seed=1)}
    check_nodes(nodes, feeds, lstm_constants(sides, *columns), by_exact_onnxruntime)


def test_an_lstm_stops_each_row_at_its_length():
    """Rows that have ended still count towards the state's scale, so the rounding may differ."""
    nodes = [node("DynamicQuantizeLSTM", "x w r b n _ _ _ sw z sr z", "y yh yc", hidden_size=4, **MS)]
    feeds = {"x": normal(6, 3, 5), "n": np.int32([2, 6, 4])}
    check_nodes(nodes, feeds, lstm_constants(1), by_exact_onnxruntime, 5e-3)


X, PAIR, ZEROS = codes(2, 2), np.float32([1, 2]), np.uint8([1, 2])
S, Z = np.array(ONE), np.array(ZERO)
W = codes(1, 2, 8)
LSTM = [normal(3, 1, 2), W, W, *[None] * 5]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "error", "message"),
    [
        ("QLinearAdd", [X, S, Z, X, PAIR, Z, S], {}, OperandError, r"b_scale has shape \[2\]; expected one"),
        ("QLinearMul", [X, S, Z, X, S, Z, S, ZEROS], {}, OperandError, r"c_zero_point has shape \[2\]"),
        ("QLinearAdd", [X, S, Z, np.int8(X), S, None, S], {}, OperandError, "'b' is int8; expected uint8"),
        ("QLinearSigmoid", [X, Z, Z, S], {}, OperandError, "'x_scale' is uint8"),
        ("QLinearSoftmax", [X, S, Z, S, Z], {}, ModelError, "'opset' is missing"),
        ("QLinearConcat", [S, Z, X, S], {"axis": 0}, ModelError, "a tensor, a scale and a zero point"),
        ("QLinearConcat", [S, Z, X, Z, Z], {"axis": 0}, OperandError, "position 3 is uint8; expected float"),
        ("QLinearConcat", [S, Z, X, PAIR, Z], {"axis": 0}, OperandError, "part0_scale has shape"),
        (
            "QLinearGlobalAveragePool",
            [W, S, Z, S, Z],
            {"channels_last": 2},
            ModelError,
            "'channels_last' is 2",
        ),
        ("NhwcMaxPool", [W], {"kernel_shape": [1], "storage_order": 1}, UnsupportedError, "'storage_order'"),
        ("NhwcMaxPool", [W], {"kernel_shape": 1}, ModelError, "'kernel_shape' is 1"),
        (
            "QGemm",
            [X, S, Z, X, normal(3), Z],
            {},
            OperandError,
            r"b_scale has shape \[3\]; expected one .* \[2\]",
        ),
        ("QGemm", [X, PAIR, Z, X, S, Z], {}, OperandError, "a_scale has shape"),
        ("QGemm", [X, S, Z, X, S, Z, None, S], {}, ModelError, "must come together"),
        ("QGemm", [X, S, Z, X, S, Z], {"beta": 2.0}, UnsupportedError, "'beta'"),
        ("QuantizeLinear", [normal(2, 3), PAIR], {}, OperandError, "does not fit axis 1"),
        (
            "QAttention",
            [W, codes(8, 6), normal(6), S, PAIR],
            {"num_heads": 1},
            OperandError,
            "weight_scale has",
        ),
        ("DynamicQuantizeLSTM", [*LSTM, PAIR, ZEROS, PAIR, ZEROS], {}, OperandError, "w_scale has shape"),
    ],
)
def test_malformed_nodes_are_refused_by_name(op, inputs, attributes, error, message):
    with pytest.raises(error, match=rf"\({op}\): .*{message}"):
        run_op(op, *inputs, **attributes, **MS)
