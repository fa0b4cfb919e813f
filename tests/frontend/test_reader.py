import numpy as np
import onnx
import pytest
from onnx import helper
from support import ENGINES, assert_same, check, ints, model, node, normal

from onnxkiln import InferenceSession, ModelError, OnnxkilnError

FEEDS, W = {"x": normal(3)}, normal(3, seed=1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Frobnicate", "x", name="odd")], "'odd'.*Frobnicate.*not supported"),
        ([node("Relu", "x", domain="com.example")], "com.example"),
        ([node("Relu", "x", slope=2)], "unknown attribute 'slope'"),
        ([node("Softmax", "x", axis=0.5)], "'axis' is FLOAT; expected INT"),
        ([node("Cast", "x")], "'to' is missing"),
        ([node("Add", "x")], "1 inputs"),
        ([node("Add", "x _")], "'B' is missing"),
        ([node("Add", "x ghost")], "'ghost', which nothing defines"),
        ([node("Neg", "x", "z")], "'y', which nothing defines"),
        ([node("Neg", "x"), node("Abs", "x")], "'y' a second time"),
        ([node("Add", "x z"), node("Neg", "y", "z")], "cycle"),
        ([node("Add", "x counts")], "'counts' is tensor.int64.; expected float"),
        ([node("SequenceConstruct", "x", "s"), node("Neg", "s")], "'s' is seq.*expected a tensor"),
    ],
)
def test_a_malformed_graph_is_refused_with_the_reason(engine, nodes, message):
    proto = model(nodes, FEEDS, constants={"counts": ints(1)})
    with pytest.raises(OnnxkilnError, match=message):
        InferenceSession(proto, engine=engine).run(None, FEEDS)


def test_an_input_declared_twice_is_refused():
    proto = model([node("Neg", "x")], FEEDS)
    proto.graph.input.append(proto.graph.input[0])
    with pytest.raises(ModelError, match="'x' is declared 2 times"):
        InferenceSession(proto)


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(OnnxkilnError, match="opset 999"):
        InferenceSession(model([node("Neg", "x")], FEEDS, opset=999))


def test_an_initializer_that_is_cut_short_is_refused():
    proto = model([node("Add", "x w")], FEEDS, constants={"w": W})
    proto.graph.initializer[0].raw_data = W[:2].tobytes()
    with pytest.raises(ModelError, match="'w'"):
        InferenceSession(proto)


def test_nodes_may_come_out_of_order():
    check(model([node("Neg", "z"), node("Abs", "x", "z")], FEEDS), FEEDS, [-abs(FEEDS["x"])])


def with_functions(**bodies):
    proto = model([node("Outer", "x", domain="local", slope=0.25)], FEEDS)
    for name, nodes in bodies.items():
        proto.functions.append(
            helper.make_function("local", name, ["a"], ["b"], nodes, proto.opset_import, ["slope"])
        )
    return proto


def passing_slope(each, name):
    each.attribute.add(name=name, ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    return each


def test_local_functions_nest_and_pass_attributes_on():
    outer = [passing_slope(node("Inner", "a", "x", domain="local"), "slope"), node("Neg", "x", "b")]
    check(with_functions(Outer=outer, Inner=[passing_slope(node("LeakyRelu", "a", "b"), "alpha")]), FEEDS)


def test_a_recursive_function_is_refused():
    with pytest.raises(ModelError, match="recursive"):
        InferenceSession(with_functions(Outer=[node("Outer", "a", "b", domain="local")]))


def save_with_external_data(folder, location="w.bin", **entries):
    proto = model([node("Add", "x w")], FEEDS, constants={"w": W})
    (tensor,) = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("engine", ENGINES)
def test_external_data_is_read_anew_by_each_session_and_kept_by_it(engine, tmp_path):
    path, sessions = save_with_external_data(tmp_path, offset=4, length=12), []
    for weights in (W, -W):
        (tmp_path / "w.bin").write_bytes(b"skip" + weights.tobytes())
        sessions.append(InferenceSession(path, engine=engine))
    assert_same([each.run(None, FEEDS) for each in sessions], [[FEEDS["x"] + W], [FEEDS["x"] - W]])
    with pytest.raises(ModelError, match="by its path"):
        InferenceSession(path.read_bytes(), engine=engine)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(ModelError, match=r"w\.bin"):
        InferenceSession(path, engine=engine)


def test_a_session_from_the_cache_never_mixes_old_and_new_external_data(tmp_path):
    path = save_with_external_data(tmp_path)
    W.tofile(tmp_path / "w.bin")
    _, cached = (InferenceSession(path, engine="native") for _ in range(2))
    np.negative(W).tofile(tmp_path / "w.bin")
    assert_same(cached.run(None, FEEDS), [FEEDS["x"] + W])
    with pytest.raises(ModelError, match=r"w\.bin.*changed"):
        cached.run(["w"], FEEDS)


@pytest.mark.parametrize("entries", [{"offset": 8}, {"offset": -4}, {"offset": "far"}, {"location": ""}])
def test_external_data_that_is_not_all_there_is_refused(tmp_path, entries):
    W.tofile(tmp_path / "w.bin")
    with pytest.raises(ModelError, match="'w'"):
        InferenceSession(save_with_external_data(tmp_path, **entries))


@pytest.mark.parametrize("location", ["../w.bin", "{}/w.bin", "link.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    W.tofile(tmp_path / "w.bin")
    path = save_with_external_data(tmp_path / "model", location.format(tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(ModelError, match="'w'"):
        InferenceSession(path)
