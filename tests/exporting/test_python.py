import ast
import io
import json
import pdb
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import ML, assert_same, by_onnxruntime, graph, ints, model, node, normal, port, symbolic

import onnxkiln
from onnxkiln import eager
from onnxkiln.cli import main

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
X = {"x": normal(3, 4)}


@pytest.fixture
def exported(tmp_path):
    def load(proto):
        onnxkiln.export(proto, tmp_path, name="net", to="python")
        return runpy.run_path(tmp_path / "net.py")["run"]

    return load


@pytest.fixture
def check(exported, tmp_path):
    """The module gives exactly what the NumPy engine does. Returns its source."""

    def compare(proto, feeds):
        expected = onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)
        found = exported(proto)(*feeds.values())
        assert_same(found if len(expected) > 1 else [found], expected, 0, 0)
        return (tmp_path / "net.py").read_text()

    return compare


@pytest.mark.parametrize("name", ["cnn", "gan2d", "gnn", "loop_if", "lstm", "mlp", "set_transformer", "unet"])
def test_real_models_agree_with_onnxruntime(exported, name):
    proto, feeds = onnx.load(MODELS / f"{name}.onnx"), {}
    for x in onnxkiln.InferenceSession(proto, engine="numpy").get_inputs():
        shape = [n if isinstance(n, int) else 8 if axis else 2 for axis, n in enumerate(x.shape)]
        feeds[x.name] = normal(*shape) if x.type == "tensor(float)" else np.full(shape, 1 if shape else 5)
    found, expected = exported(proto)(*feeds.values()), by_onnxruntime(proto, feeds)
    assert_same(found if len(expected) > 1 else [found], expected, 1e-3, 1e-4)


def test_a_node_is_a_line_and_only_two_modules_are_imported(check):
    feeds = {"x": normal(1, 2, 5, 5)}
    nodes = [node("Conv", "x w", "h", pads=[1, 1, 1, 1]), node("LeakyRelu", "h", alpha=0.1)]
    source = check(model(nodes, feeds, constants={"w": normal(3, 2, 3, 3)}), feeds)
    assert "    h = op.Conv(x, w, pads=[1, 1, 1, 1])\n    y = op.LeakyRelu(h, alpha=0.1)\n" in source
    imports = [
        ast.unparse(n) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    assert imports == ["import numpy as np", "from onnxkiln import eager"]


def swapping_body():
    nodes = [
        node("Add", "a b", "sum"),
        node("Less", "i two", "again"),
        node("RandomUniformLike", "a", "noise", seed=1.0),
    ]
    ports = [port("i", np.int64, []), port("go", bool, []), port("a"), port("b")]
    return graph(nodes, ports, "again sum a noise", {"two": np.int64(2)})


@pytest.mark.parametrize("inputs", ["n c", "n _", "_ c", "_ _"])
@pytest.mark.parametrize(("n", "c"), [(5, True), (0, True), (2, False)])
def test_a_loop_is_a_python_loop(check, inputs, n, c):
    feeds = X | {"n": np.array(n), "c": np.array(c)}
    loop = node("Loop", f"{inputs} x x", "p q rows", body=swapping_body())
    assert " in eager.trips(" in check(model([loop], feeds, "p q rows", shapes=symbolic(feeds)), feeds)


@pytest.mark.parametrize("c", [True, False])
def test_branches_may_reuse_names_and_return_outer_values(check, c):
    feeds = X | {"c": np.array([c])}
    then = graph([node("Neg", "x", "t")], outputs="t t")
    otherwise = graph([node("Abs", "x", "t")], outputs="x t")
    proto = model([node("If", "c", "a b", then_branch=then, else_branch=otherwise)], feeds, "a b")
    assert "    if c:\n" in check(proto, feeds)


@pytest.mark.parametrize("length", [4, 0])
def test_a_scan_follows_its_axes_and_directions(check, length):
    feeds = {"s0": normal(3), "x": normal(3, length), "u": normal(length)}
    nodes = [node("Mul", "row k", "scaled"), node("Add", "s scaled", "next")]
    scan = node(
        "Scan",
        "s0 x u",
        "last y",
        body=graph(nodes, [port("s"), port("row"), port("k")], "next next"),
        num_scan_inputs=2,
        scan_input_axes=[-1, 0],
        scan_input_directions=[1, 0],
        scan_output_axes=[1],
        scan_output_directions=[1],
    )
    assert " in eager.slices(" in check(model([scan], feeds, "last y"), feeds)


def test_other_graphs_become_functions(check):
    body = graph([node("Add", "row x", "sum")], [port("row")], "sum")
    nodes = [node("SplitToSequence", "x", "rows"), node("SequenceMap", "rows", body=body)]
    assert "def body(row):" in check(model(nodes, X), X)


def test_omitted_inputs_and_outputs_and_function_bodies(check):
    nodes = [
        node("Clip", "x _ top", "low"),
        node("Split", "low", "_ right", axis=1, num_outputs=2),
        node("MeanVarianceNormalization", "right", "normal", axes=[0]),
        node("Optional", "", "nothing", type=helper.make_tensor_type_proto(TensorProto.FLOAT, None)),
    ]
    check(model(nodes, X, "normal nothing", {"top": np.float32(0.5)}), X)


def test_large_attributes_go_to_the_weights_file(check):
    count = 50
    trees = node(
        "TreeEnsembleRegressor",
        "x",
        "scores",
        domain=ML,
        n_targets=1,
        nodes_treeids=np.repeat(range(count), 3).tolist(),
        nodes_nodeids=[0, 1, 2] * count,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * count,
        nodes_featureids=[1, 0, 0] * count,
        nodes_values=normal(3 * count).tolist(),
        nodes_truenodeids=[1, 0, 0] * count,
        nodes_falsenodeids=[2, 0, 0] * count,
        target_treeids=np.repeat(range(count), 2).tolist(),
        target_nodeids=[1, 2] * count,
        target_ids=[0] * 2 * count,
        target_weights=normal(2 * count).tolist(),
    )
    maps = [node("ZipMap", "scores", "maps", domain=ML, classlabels_strings=["a"]), node("Identity", "maps")]
    assert len(check(model([trees, *maps], X), X)) < 1500


def test_a_map_input_keeps_its_declared_type(check):
    proto = model([node("DictVectorizer", "x", domain=ML, string_vocabulary=["a", "b"])], {})
    kind = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    proto.graph.input.append(helper.make_value_info("x", kind))
    check(proto, {"x": {"b": 0.1}})


def test_constants_of_every_kind_survive_without_pickles(check, tmp_path):
    constants = {
        "file": np.array(["a\0", "é\n", ""] * 4, object),
        "few": np.array(["'\"\\"], object),
        "brain": normal(3).astype(ml_dtypes.bfloat16),
        "nibble": np.array(-3, ml_dtypes.int4),
        "odd": np.array([np.nan, -np.inf, -0.0, 1e-45, 0.1], np.float32),
        "third": np.array(1 / 3),
        "huge": np.array([2**64 - 1], np.uint64),
        "empty": np.zeros((0, 2), np.float16),
    }
    check(model([], {}, " ".join(constants), constants), {})
    with np.load(tmp_path / "net.npz", allow_pickle=False) as archive:
        assert all(archive[name].dtype != object for name in archive)


def test_an_initializer_that_may_be_overridden_is_a_keyword(exported):
    run = exported(model([node("Add", "x b")], X | {"b": normal(4)}, constants={"b": normal(4)}))
    assert_same(run(X["x"]), X["x"] + normal(4))
    assert_same(run(X["x"], b=np.zeros(4, np.float32)), X["x"])


def test_hostile_names_stay_text(check):
    names = [
        '"""\nraise SystemExit #\\',
        "op",
        "np",
        "lambda",
        "a.b",
        "a_b",
        "a_b_1",
        "1",
        "\ufb01",
        "fi",
        "\0",
    ]
    nodes = [helper.make_node("Neg", [a], [b], name=a) for a, b in zip(names, [*names[1:], "float"])]
    nodes.append(helper.make_node("Constant", [], ["eager"], value_string=names[0]))
    nodes.append(helper.make_node("Constant", [], ["run"], value_float=np.inf))
    feeds = {names[0]: normal(2)}
    outputs = [port(name) for name in (*names, "eager", "run")]
    check(model(nodes, feeds, outputs, shapes={names[0]: [names[0]]}), feeds)


def test_custom_operators_are_called_by_their_own_names(check):
    @onnxkiln.register_op("Times-N", domain="test.python")
    def times(x, **attributes):
        return x * attributes["lambda"]

    check(model([node("Times-N", "x", domain="test.python", **{"lambda": 0.1})], X), X)


def test_a_debugger_steps_from_node_to_node(exported):
    run, screen = exported(model([node("Abs", "x", "a"), node("Neg", "a")], X)), io.StringIO()
    commands = io.StringIO("next\np type(a), a.shape\ncontinue\n")
    result = pdb.Pdb(stdin=commands, stdout=screen, nosigint=True, readrc=False).runcall(run, X["x"])
    assert (
        "-> y = op.Neg(a)" in screen.getvalue() and "(<class 'numpy.ndarray'>, (3, 4))" in screen.getvalue()
    )
    assert_same(result, -abs(X["x"]))


def test_weights_that_are_lost_damaged_or_newer_are_refused(tmp_path):
    main(["compile", str(MODELS / "mlp.onnx"), "--to", "python", "-o", str(tmp_path)])
    weights = tmp_path / "mlp.npz"
    whole = weights.read_bytes()
    np.savez(weights, **{".index": np.frombuffer(json.dumps({"version": 2}).encode(), np.uint8)})
    with pytest.raises(onnxkiln.UnsupportedError, match="format 2"):
        runpy.run_path(tmp_path / "mlp.py")
    for damage in (lambda: weights.write_bytes(whole[:999]), weights.unlink):
        damage()
        with pytest.raises(onnxkiln.ModelError, match=r"mlp\.npz"):
            runpy.run_path(tmp_path / "mlp.py")


@pytest.mark.parametrize("name", ["lambda", "numpy", "random"])
def test_a_name_that_cannot_be_imported_is_refused(tmp_path, name):
    with pytest.raises(onnxkiln.InputError, match=name):
        onnxkiln.export(model([node("Neg", "x")], X), tmp_path, name=name, to="python")


def test_calls_by_hand_are_checked_like_nodes():
    op = eager.Opset(17)
    assert_same(op.Elu(np.float32([-50, 1]), alpha=2), np.float32([-2, 1]))
    with pytest.raises(onnxkiln.ModelError, match="Relu: it has the unknown attribute 'alpha'"):
        op.Relu(X["x"], alpha=1.0)
    with pytest.raises(onnxkiln.InputError, match="'axis' cannot be"):
        op.Softmax(X["x"], axis="last")
    with pytest.raises(onnxkiln.OperandError, match="Add: the input '#1' is tensor"):
        op.Add(X["x"], ints(1))
    with pytest.raises(onnxkiln.UnsupportedError, match="Gelu"):
        op.Gelu(X["x"])


@pytest.mark.parametrize("shapes", [["n", "m"], [None, None]])
def test_a_loop_of_no_iterations_has_rows_of_the_computed_shape(check, shapes):
    nodes = [node("Concat", "x x", "twice", axis=0), node("Slice", "twice start stop axis step", "row")]
    constants = {"start": [1], "stop": [9], "axis": [1], "step": [2]}
    ports = [port("i", np.int64, []), port("go", bool, [])]
    body = graph(nodes, ports, "go row", {name: np.array(value) for name, value in constants.items()})
    feeds = X | {"n": np.array(0)}
    check(model([node("Loop", "n _", body=body)], feeds, shapes={"x": shapes}), feeds)


@pytest.mark.parametrize("shape", [[], [1]], ids=str)
def test_a_loop_body_gets_the_declared_shapes_and_may_break(check, shape):
    nodes = [node("Less", "i two", "again"), node("Identity", "i", "count"), node("Not", "going", "stop")]
    body = graph(nodes, [port("i", np.int64, shape), port("going", bool, shape)], "again count stop")
    feeds = {"n": np.array(10)}
    check(model([node("Loop", "n _", "y z", body=body)], feeds, "y z", {"two": np.int64(2)}), feeds)
