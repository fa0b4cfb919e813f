"""`onnxkiln.gradient` and the Gradient operator: what they name, refuse and cost."""

import runpy

import numpy as np
import onnx
import pytest
from exporting.building import build, run
from onnx import helper
from support import ENGINES, ML, assert_same, check, graph, ints, model, node, normal, port, symbolic

import onnxkiln
from onnxkiln import InputError, ModelError, UnsupportedError
from onnxkiln.cli import main

TRAINING = "ai.onnx.preview.training"
X, W = normal(3, 4), normal(4, 2)
H = np.tanh(X @ W)
SLOPE = 2 * H * (1 - H * H)


def network():
    nodes = [node("MatMul", "x w", "p"), node("Tanh", "p", "h"), node("Mul", "h h")]
    return model(nodes, {"x": X}, [port("y", np.float32, ["n", 2])], {"w": W}, shapes={"x": ["n", 4]})


def test_variables_may_be_inputs_weights_and_inner_values_at_once():
    proto = onnxkiln.gradient(network(), of="y", wrt=["h", "x", "w", "p"])
    onnx.checker.check_model(proto)
    check(proto, {"x": X}, [H * H, 2 * H, SLOPE @ W.T, X.T @ SLOPE, SLOPE])
    outputs = onnxkiln.InferenceSession(proto).get_outputs()[1:3]
    assert [(y.name, y.shape) for y in outputs] == [("h_grad", ["n", 2]), ("x_grad", ["n", 4])]


def test_an_empty_batch_gives_zeros_for_the_weights():
    proto = onnxkiln.gradient(network(), of="y", wrt=["x", "w"])
    check(proto, {"x": X[:0]}, [H[:0], X[:0], 0 * W])


def test_a_variable_that_the_value_does_not_read_gets_zeros():
    proto = onnxkiln.gradient(network(), of="p", wrt=["h", "p"])
    check(proto, {"x": X}, [H * H, 0 * H, np.ones_like(H)])


def test_an_axis_that_is_broadcast_only_at_run_time_is_summed():
    feeds = {"x": normal(1), "z": normal(5)}
    proto = model([node("Mul", "x z")], feeds, shapes={"x": ["n"], "z": ["m"]})
    expected = [feeds["x"] * feeds["z"], feeds["z"].sum(keepdims=True), feeds["x"].repeat(5)]
    check(onnxkiln.gradient(proto, of="y", wrt=["x", "z"]), feeds, expected)


def test_a_third_derivative():
    proto, name = model([node("Sin", "x")], {"x": X}), "y"
    for _ in range(3):
        proto = onnxkiln.gradient(proto, of=name, wrt="x")
        name = proto.graph.output[-1].name
    assert name == "x_grad_grad_grad"
    check(proto, {"x": X}, [np.sin(X), np.cos(X), -np.sin(X), -np.cos(X)])


def test_a_value_inside_an_earlier_gradient_is_refused():
    with pytest.raises(UnsupportedError, match="cannot vary 'h'"):
        onnxkiln.gradient(onnxkiln.gradient(network(), of="y", wrt="x"), of="x_grad", wrt="h")


def test_a_second_derivative_where_only_a_run_tells_the_ranks():
    feeds = {"x": X, "axes": ints(1)}
    proto = model(
        [node("Sin", "x", "s"), node("ReduceSum", "s axes", keepdims=0)], feeds, shapes={"axes": [None]}
    )
    proto = onnxkiln.gradient(onnxkiln.gradient(proto, of="y", wrt="x"), of="x_grad", wrt="x")
    check(proto, feeds, [np.sin(X).sum(1), np.cos(X), -np.sin(X)])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cotangent_is_not_broadcast(engine):
    session = onnxkiln.InferenceSession(
        onnxkiln.gradient(network(), of="y", wrt="x", cotangent="u"), engine=engine
    )
    with pytest.raises(onnxkiln.OperandError, match="cannot reshape"):
        session.run(None, {"x": X[:1], "u": H})


def test_the_padding_of_a_sequence_does_not_reach_the_gradient():
    feeds = {"x": normal(3, 2, 4), "lengths": np.int32([3, 1])}
    proto = model(
        [node("RNN", "x w r _ lengths", hidden_size=2)], feeds, "y", {"w": W.T[None], "r": normal(1, 2, 2)}
    )
    proto = onnxkiln.gradient(proto, of="y", wrt=["x", "w", "r"])
    expected = onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)
    feeds["x"][1:, 1] = np.nan
    check(proto, feeds, expected)


def test_half_precision_gives_half_precision():
    x = X.astype(np.float16)
    proto = onnxkiln.gradient(model([node("Exp", "x", "e"), node("Mul", "e x")], {"x": x}), of="y", wrt="x")
    wide = x.astype(np.float32)
    expected = [np.exp(wide) * wide, np.exp(wide) * (1 + wide)]
    check(proto, {"x": x}, [y.astype(np.float16) for y in expected], 2e-3, 1e-3)


@pytest.mark.parametrize(
    ("nodes", "x", "expected"),
    [
        ([node("Elu", "x", alpha=2.0)], [0, 200, -200], [2, 1, 0]),
        ([node("Selu", "x", alpha=2.0, gamma=3.0)], [0, 200], [6, 3]),
        ([node("Celu", "x", alpha=2.0)], [0, 900], [1, 1]),
        ([node("PRelu", "x half")], [0, 1], [0.5, 1]),
        ([node("Mish", "x")], [200, -200], [1, 0]),
        ([node("ReduceL2", "x")], [0, 0], [0, 0]),
        ([node("LpNormalization", "x")], [0, 0], [0, 0]),
        ([node("Pow", "x half")], [0, 4], [np.inf, 0.25]),
        ([node("ReduceLogSumExp", "x")], [-np.inf, 1e30], [0, 1]),
        ([node("ArgMax", "x", "i"), node("Gather", "x i")], [1, 5, 2], [0, 1, 0]),
        ([node("Cast", "x", "i", to=7), node("Gather", "x i")], [2.5, 0.5, 0.1], [2, 0, 1]),
        ([node("Floor", "x", "f"), node("Cast", "f", "i", to=7), node("Cast", "i", to=1)], [1.5], [0]),
    ],
)
def test_kinks_extremes_and_flat_paths(nodes, x, expected):
    feeds = {"x": np.array(x, np.float32)}
    proto = onnxkiln.gradient(model(nodes, feeds, constants={"half": np.float32(0.5)}), of="y", wrt="x")
    for engine in ENGINES:
        results = onnxkiln.InferenceSession(proto, engine=engine).run(["x_grad"], feeds)
        assert_same(results, [np.array(expected, np.float32)])


def test_sampling_on_a_pixel_takes_the_slope_to_its_right():
    feeds = {"x": np.float32([[[[1, 2, 7]]]]), "grid": np.zeros((1, 1, 1, 2), np.float32)}
    proto = onnxkiln.gradient(
        model([node("GridSample", "x grid", align_corners=1)], feeds), of="y", wrt="grid"
    )
    check(proto, feeds, [np.float32([[[[2]]]]), np.float32([[[[5, 0]]]])])


STUMP = {
    **{f"nodes_{name}": [0, 0, 0] for name in ("treeids", "featureids")},
    "nodes_nodeids": [0, 1, 2],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "n_targets": 1,
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Cast", "x", "i", to=6, name="at fault"), node("Cast", "i", to=1)], "a conversion"),
        ([node("TreeEnsembleRegressor", "x", domain=ML, name="at fault", **STUMP)], "a decision tree"),
        (
            [node("QuantizeLinear", "x half", "q", name="at fault"), node("DequantizeLinear", "q half")],
            "a conversion",
        ),
        ([node("Cast", "x", "i", to=22, name="at fault"), node("Cast", "i", to=1)], "a conversion"),
        (
            [
                node("QuantizeLinear", "x half", "q", output_dtype=17, name="at fault"),
                node("Cast", "q", to=1),
            ],
            "a conversion",
        ),
        ([node("Dropout", "x half yes", name="at fault")], "it needs a seed"),
    ],
)
def test_a_path_with_no_derivative_is_refused_by_name(nodes, message):
    proto = model(nodes, {"x": X}, constants={"half": np.float32(0.5), "yes": True})
    with pytest.raises(UnsupportedError, match=f"node 'at fault' .*{message}"):
        onnxkiln.gradient(proto, of="y", wrt="x")


def test_a_numpy_function_is_refused_only_on_the_path():
    onnxkiln.register_op("Twice", domain="test.gradients", rule=lambda x: (x.dtype, x.shape))(lambda x: 2 * x)
    nodes = [node("Twice", "z", "t", domain="test.gradients", name="user's"), node("Mul", "x t")]
    proto = model(nodes, feeds := {"x": X, "z": X + 1})
    check(onnxkiln.gradient(proto, of="y", wrt="x"), feeds, [2 * X * (X + 1), 2 * (X + 1)], engines=["auto"])
    with pytest.raises(UnsupportedError, match=r"node 'user's' .* runs in Python"):
        onnxkiln.gradient(proto, of="y", wrt="z")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "nodes",
    [
        [node("RandomNormalLike", "x", "noise"), node("Mul", "x noise")],
        [node("Dropout", "x half yes", seed=3)],
    ],
)
def test_the_gradient_sees_the_random_numbers_of_the_value(nodes, engine):
    proto = model(nodes, {"x": X}, constants={"half": np.float32(0.5), "yes": True})
    session = onnxkiln.InferenceSession(onnxkiln.gradient(proto, of="y", wrt="x"), engine=engine)
    for _ in range(2):
        y, slope = session.run(None, {"x": X})
        assert_same(y, X * slope)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"of": "q", "wrt": "x"}, "has no value 'q'"),
        ({"of": "y", "wrt": None}, "has no value None"),
        ({"of": "y", "wrt": []}, "one value or more"),
        ({"of": "y", "wrt": ["x", "x"]}, "each once"),
        ({"of": "y", "wrt": "i"}, r"'i' is tensor\(int64\)"),
        ({"of": "y", "wrt": "x", "cotangent": "i"}, "a name that the model does not have"),
    ],
)
def test_wrong_names_are_refused(names, message):
    with pytest.raises(InputError, match=message):
        onnxkiln.gradient(model([node("Gather", "x i")], {"x": X, "i": ints(0)}), **names)


def test_a_node_may_take_other_values_than_it_names_and_may_come_first():
    nodes = [node("Gradient", "a b", "d", domain=TRAINING, xs=["x"], zs=["z"], y="y"), node("Mul", "x z")]
    feeds = {name: normal(3, seed=seed) for seed, name in enumerate("xzab")}
    check(model(nodes, feeds, "y d"), feeds, [feeds["x"] * feeds["z"], feeds["b"]])


def test_a_node_in_a_function():
    nodes = [node("Sin", "a", "s"), node("Gradient", "a", "b", domain=TRAINING, xs=["a"], y="s")]
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid(TRAINING, 1)]
    proto = model([node("Slope", "x", "s", domain="own"), node("Slope", "s", domain="own")], {"x": X})
    proto.functions.append(helper.make_function("own", "Slope", ["a"], ["b"], nodes, opsets))
    check(proto, {"x": X}, [np.cos(np.cos(X))])


@pytest.mark.parametrize(
    ("inputs", "names", "error", "message"),
    [
        ("x x", {"xs": ["x"], "y": "y"}, ModelError, "has 2 inputs"),
        ("x x", {"xs": ["x"], "zs": ["x"], "y": "y"}, ModelError, "names 'x' twice"),
        ("x", {"xs": ["q"], "y": "y"}, UnsupportedError, "names 'q'"),
    ],
)
def test_a_malformed_node_is_refused(inputs, names, error, message):
    nodes = [node("Sin", "x"), node("Gradient", inputs, "d", domain=TRAINING, **names)]
    with pytest.raises(error, match=message):
        onnxkiln.InferenceSession(model(nodes, {"x": X}, "d"))


def running_product():
    body = graph([node("Mul", "a b", "c")], [port("a"), port("b")], "c")
    feeds = {"s": np.ones(4, np.float32), "x": X}
    proto = model([node("Scan", "s x", body=body, num_scan_inputs=1)], feeds, shapes=symbolic(feeds, "x"))
    return onnxkiln.gradient(proto, of="y", wrt="x"), feeds, [X.prod(0), X.prod(0) / X]


def test_the_way_back_through_a_scan_has_linear_cost():
    flops = onnxkiln.infer_sizes(running_product()[0], {"x": ["steps", 4]}).flops
    assert flops.evaluate({"steps": 10_000}) < 11 * flops.evaluate({"steps": 1_000})


def test_exports_take_a_gradient(tmp_path):
    proto, feeds, expected = running_product()
    assert_same(run(build(proto, tmp_path / "c"), *feeds.values(), outputs=2), expected)
    onnxkiln.export(proto, tmp_path, name="product", to="python")
    assert_same(runpy.run_path(str(tmp_path / "product.py"))["run"](*feeds.values()), expected)


def test_the_tools_take_a_gradient():
    proto = onnxkiln.gradient(network(), of="y", wrt="x")
    assert "Gradient" in str(onnxkiln.inspect(proto))
    assert onnxkiln.compare(proto, {"x": X}, against="float64").agree


def test_the_command_writes_one_file_with_the_external_weights(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    onnx.save(network(), tmp_path / "in/net.onnx", save_as_external_data=True, size_threshold=0)
    written = tmp_path / "out.onnx"
    options = ["--of", "y", "--wrt", "x", "--cotangent", "u", "-o", str(written)]
    main(["gradient", str(tmp_path / "in/net.onnx"), *options])
    assert capsys.readouterr().out == "x_grad\n"
    u = normal(3, 2)
    check(onnx.load(written), {"x": X, "u": u}, [H * H, (u * SLOPE) @ W.T])
