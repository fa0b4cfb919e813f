import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import ENGINES, ML, assert_same, check, graph, ints, model, node, normal

from onnxkiln import InferenceSession, InputError, ModelError, OnnxkilnError, UnsupportedError
from onnxkiln.frontend.source import Source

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


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ([{"f": 0.1}, {"f": 0.2}], "'alpha' twice"),
        ([{"i": 2}], "'alpha' is FLOAT, but its value is in the field 'i'"),
        ([{"ref_attr_name": "slope"}], "not in a function"),
    ],
)
def test_an_attribute_with_no_single_value_is_refused(attributes, message):
    relu = node("LeakyRelu", "x")
    for fields in attributes:
        relu.attribute.add(name="alpha", type=onnx.AttributeProto.FLOAT, **fields)
    with pytest.raises(ModelError, match=message):
        InferenceSession(model([relu], FEEDS))


def test_an_initializer_with_no_name_is_refused():
    with pytest.raises(ModelError, match="has no name"):
        InferenceSession(model([node("Clip", "x _")], FEEDS, constants={"": np.float32(0)}))


def test_a_name_that_is_read_before_it_is_shadowed_is_refused():
    branch = graph([node("Neg", "x", "u"), node("Abs", "w", "x")], outputs="u")
    nodes = [node("If", "c", then_branch=branch, else_branch=branch)]
    with pytest.raises(ModelError, match="'x', which an outer graph and a later node both define"):
        InferenceSession(model(nodes, FEEDS, constants={"c": True, "w": W}))


def test_an_opset_that_onnx_cannot_look_up_is_refused():
    with pytest.raises(ModelError, match="cannot have the opset"):
        InferenceSession(model([node("Binarizer", "x", domain="ai.onnx.ml")], FEEDS, ml_opset=2**40))


def sparse_result(values, indices, shape):
    values, indices = numpy_helper.from_array(np.float32(values)), numpy_helper.from_array(np.array(indices))
    constant = node("Constant", "", sparse_value=helper.make_sparse_tensor(values, indices, shape))
    return InferenceSession(model([constant], {}), engine="numpy").run(None, {})[0].tolist()


def test_sparse_indices_are_flat_or_coordinates():
    expected = [[0, 5, 0], [0, 0, 6]]
    assert sparse_result([5, 6], [1, 5], [2, 3]) == expected
    assert sparse_result([5, 6], [[0, 1], [1, 2]], [2, 3]) == expected
    assert sparse_result([5], [0], []) == 5


@pytest.mark.parametrize("indices", [[0, 1], [1.0], 1, [[1]], [[[0], [1]]], [-1], [6], [[0, 3]]], ids=str)
def test_sparse_indices_that_do_not_fit_are_refused(indices):
    with pytest.raises(ModelError, match="sparse tensor"):
        sparse_result([5], indices, [2, 3])


def test_python_integers_are_fed_exactly_or_not_at_all():
    session = InferenceSession(model([node("Identity", "x")], {"x": np.uint64([0, 0])}), engine="numpy")
    for numbers in ([2**63 + 1, 1], [2**64 - 1, 0], [2**53 + 1, 1.0]):
        assert session.run(None, {"x": numbers})[0].tolist() == numbers
    for numbers in ([2**63, -1], [1, 0.5], [1, np.nan], [1, np.inf]):
        with pytest.raises(InputError, match="expected uint64"):
            session.run(None, {"x": numbers})


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(OnnxkilnError, match="opset 999"):
        InferenceSession(model([node("Neg", "x")], FEEDS, opset=999))


def test_an_initializer_that_is_cut_short_is_refused():
    proto = model([node("Add", "x w")], FEEDS, constants={"w": W})
    proto.graph.initializer[0].raw_data = W[:2].tobytes()
    with pytest.raises(ModelError, match="'w'"):
        InferenceSession(proto)


@pytest.mark.parametrize("engine", ENGINES)
def test_text_that_is_not_utf8_is_escaped(engine):
    nodes = [node("Neg", "caf#", "caf$", name="caf#"), node("Add", "caf# caf$", "caf%")]
    proto = model(nodes, {"caf#": W}, "caf$ caf%", shapes={"caf#": ["caf#"]})
    proto.producer_name = "caf#"
    data = proto.SerializeToString().replace(b"caf#", b"caf\xe9").replace(b"caf$", b"caf\xe8")
    for _ in ("compiled", "cached"):
        session = InferenceSession(data, engine=engine)
        assert session.get_inputs()[0].shape == [session.get_modelmeta().producer_name] == [r"caf\xe9"]
        assert_same(session.run([r"caf\xe8", "caf%"], {r"caf\xe9": W}), [-W, W - W])
    with pytest.raises(OnnxkilnError, match=r"operator N\\xe9g .* not supported"):
        InferenceSession(data.replace(b"Neg", b"N\xe9g"), engine=engine)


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


def save_large(folder, weights):
    """A file of this size is read when it is needed, and a smaller one at once."""
    (folder / "w.bin").write_bytes(weights.tobytes() + bytes(1 << 16))


def test_a_session_from_the_cache_never_mixes_old_and_new_external_data(tmp_path):
    path = save_with_external_data(tmp_path, length=W.nbytes)
    save_large(tmp_path, W)
    _, cached = (InferenceSession(path, engine="native") for _ in range(2))
    save_large(tmp_path, -W)
    assert_same(cached.run(None, FEEDS), [FEEDS["x"] + W])
    with pytest.raises(ModelError, match=r"w\.bin.*changed"):
        cached.run(["w"], FEEDS)


def test_external_data_that_changes_between_hashing_and_reading_is_refused(tmp_path):
    path = save_with_external_data(tmp_path, length=W.nbytes)
    save_large(tmp_path, W)
    (source := Source.of(path)).digests(["w.bin"])
    save_large(tmp_path, -W)
    with pytest.raises(ModelError, match=r"w\.bin has changed"):
        InferenceSession(source, engine="numpy")


def test_a_session_keeps_the_small_external_data_that_it_began_with(tmp_path):
    path = save_with_external_data(tmp_path)
    W.tofile(tmp_path / "w.bin")
    _, cached = (InferenceSession(path, engine="native") for _ in range(2))
    np.negative(W).tofile(tmp_path / "w.bin")
    assert_same(cached.run(["y", "w"], FEEDS), [FEEDS["x"] + W, W])


def save_with_external_default(folder, location, *, called):
    proto = onnx.load(path := save_with_external_data(folder, location), load_external_data=False)
    constant = node("Constant", "", "b")
    constant.attribute.add(name="value", ref_attr_name="t", type=onnx.AttributeProto.TENSOR)
    default = helper.make_attribute("t", proto.graph.initializer[0])
    proto = model([node("F", "", domain="local") if called else node("Neg", "x")], FEEDS)
    proto.functions.append(
        helper.make_function("local", "F", [], ["b"], [constant], proto.opset_import, [], [default])
    )
    path.write_bytes(proto.SerializeToString())
    return path


def test_a_functions_default_in_a_changed_file_gets_no_stale_code(tmp_path):
    path = save_with_external_default(tmp_path, "w.bin", called=True)
    for weights in (W, -W):
        weights.tofile(tmp_path / "w.bin")
        assert_same(InferenceSession(path, engine="native").run(None, FEEDS), [weights])


def test_not_even_an_unused_function_may_name_a_file_outside_the_folder(tmp_path):
    """A pickle would take the file along."""
    W.tofile(tmp_path / "w.bin")
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession(save_with_external_default(tmp_path / "model", "../w.bin", called=False))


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


@pytest.mark.parametrize("engine", ENGINES)
def test_a_model_and_its_data_may_both_be_links_into_one_folder(engine, tmp_path):
    real, links = save_with_external_data(tmp_path / "store"), tmp_path / "links"
    links.mkdir()
    (links / "net.onnx").symlink_to(real)
    W.tofile(real.with_name("1234"))
    (links / "w.bin").symlink_to(real.with_name("1234"))
    for _ in ("compiled", "cached"):
        assert_same(InferenceSession(links / "net.onnx", engine=engine).run(None, FEEDS), [FEEDS["x"] + W])
    W.tofile(tmp_path / "elsewhere")
    (links / "w.bin").unlink()
    (links / "w.bin").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession(links / "net.onnx", engine=engine)


@pytest.mark.parametrize(
    "imports", [[("", 13), ("", 11)], [("", 11), ("", 13)], [("", 13), ("ai.onnx", 11)], [(ML, 1)]], ids=str
)
def test_the_last_import_of_a_domain_counts_and_a_missing_one_means_the_newest(imports):
    nodes = [node("Softmax", "x", "s", axis=1), node("Gelu", "s", "g", domain="com.microsoft")]
    feeds = {"x": normal(2, 3, 2)}
    proto = model([*nodes, node("Binarizer", "x", domain=ML)], feeds, "g y")
    proto.ClearField("opset_import")
    proto.opset_import.extend(helper.make_opsetid(*pair) for pair in imports)
    check(proto, feeds)


def constant_w(array):
    return node("Constant", "", "w", value=numpy_helper.from_array(array))


@pytest.mark.parametrize("constants", [None, {"w": W}], ids=["node", "initializer"])
def test_a_constant_may_be_repeated_with_the_same_value(constants):
    nodes = [constant_w(W), node("Add", "x w", "a"), node("Constant", "", "w", value_floats=W.tolist())]
    check(model([*nodes, node("Mul", "a w")], FEEDS, constants=constants), FEEDS, [(FEEDS["x"] + W) * W])


@pytest.mark.parametrize("other", [-W, W[None], W.view(np.int32)], ids=["value", "shape", "type"])
def test_a_constant_that_is_repeated_with_another_value_is_refused(other):
    with pytest.raises(ModelError, match="'w' a second time"):
        InferenceSession(model([constant_w(W), constant_w(other), node("Add", "x w")], FEEDS))


def test_a_refusal_lists_each_missing_operator_once():
    branch = graph([node("Twist", "x", "t", domain="com.example")], outputs="t")
    nodes = [node("Bend", "x", "a"), node("Bend", "a", "b"), node("Fold", "b", "c")]
    with pytest.raises(UnsupportedError, match=r"'a'.*operator Bend.*Fold.*Twist \('com.example'") as caught:
        InferenceSession(model([*nodes, node("If", "c", then_branch=branch, else_branch=branch)], FEEDS))
    assert str(caught.value).count("Twist") == 1


def test_an_ort_file_is_called_what_it_is(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "net.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(model([node("Neg", "x")], FEEDS).SerializeToString(), options)
    for given in (tmp_path / "net.ort", (tmp_path / "net.ort").read_bytes()):
        with pytest.raises(ModelError, match=r"onnxruntime's own \.ort format"):
            InferenceSession(given)
