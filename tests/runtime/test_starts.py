"""Once a session is open its usual calls compile nothing, and whatever else is compiled is cached whole."""

import numpy as np
import onnx
import pytest
from support import ML, assert_same, graph, ints, model, node, normal, port

from onnxkiln import InferenceSession, OperandError
from onnxkiln.frontend import reader
from onnxkiln.runtime import building, interpreter

W, X = normal(40, 40), normal(3, 40)


@pytest.fixture
def reopened(tmp_path, monkeypatch):
    """A session from a warm cache, in which reading the model or compiling it is a failure."""
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))

    def reopen(proto, *earlier_runs):
        onnx.save(proto, tmp_path / "model.onnx")
        first = InferenceSession(tmp_path / "model.onnx", engine="native")
        for run in earlier_runs:
            first.run(*run)
        monkeypatch.delattr(reader, "read")
        monkeypatch.delattr(building, "compile_region")
        return InferenceSession(tmp_path / "model.onnx", engine="native")

    return reopen


def layers():
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h", "a"), node("MatMul", "a w", "b")]
    return model(nodes, {"x": X}, "a b", {"w": W}, shapes={"x": ["n", 40]})


def test_any_choice_of_the_declared_outputs(reopened):
    session, a = reopened(layers()), np.maximum(X @ W, 0)
    assert_same(session.run(["b"], {"x": X}), [a @ W], atol=1e-4)
    assert_same(results := session.run(["b", "a", "b"], {"x": X}), [a @ W, a, a @ W], atol=1e-4)
    assert not np.shares_memory(results[0], results[2])


def test_an_empty_batch(reopened):
    assert_same(reopened(layers()).run(None, {"x": X[:0]}), [X[:0], X[:0]])


def test_an_empty_batch_with_an_output_that_is_not_empty(monkeypatch):
    proto = model([node("ReduceSum", "x")], {"x": X}, shapes={"x": ["n", 40]})
    session = InferenceSession(proto, engine="native")
    monkeypatch.delattr(building, "compile_region")
    assert_same(session.run(None, {"x": X[:0]}), [np.zeros((1, 1), np.float32)])


def test_an_empty_batch_does_not_hide_a_bad_index():
    feeds = {"x": X, "at": ints(1)}
    proto = model([node("Gather", "x at", axis=1)], feeds, shapes={"x": ["n", 40]})
    with pytest.raises(OperandError, match="index 40"):
        InferenceSession(proto, engine="native").run(None, {"x": X[:0], "at": ints(40)})


def test_an_input_that_is_too_long_for_its_positions_or_unlike_its_twin(reopened):
    nodes = [
        node("Shape", "x", "length", end=1),
        node("Slice", "positions zero length", "used"),
        node("Add", "x used", "placed", name="embed"),
        node("Mul", "placed mask", name="hide"),
    ]
    constants, shapes = {"positions": normal(8, 40), "zero": ints(0)}, dict.fromkeys(["x", "mask"], ("n", 40))
    session = reopened(model(nodes, {"x": X, "mask": X}, constants=constants, shapes=shapes))
    with pytest.raises(OperandError, match=r"'embed'.*\[9, 40\] and \[8, 40\]"):
        session.run(None, {"x": normal(9, 40), "mask": normal(9, 40)})
    with pytest.raises(OperandError, match=r"'hide'.*\[3, 40\] and \[4, 40\]"):
        session.run(None, {"x": X, "mask": normal(4, 40)})


def test_a_decoders_empty_first_cache(reopened, monkeypatch):
    nodes = [
        node("MatMul", "x w", "new"),
        node("Concat", "past new", "present", axis=0),
        node("Transpose", "present", "keys"),
        node("MatMul", "x keys"),
    ]
    shapes = {"x": ["n", 40], "past": ["earlier", 40]}
    session = reopened(model(nodes, {"x": X, "past": X}, "y present", {"w": W}, shapes=shapes))
    monkeypatch.delattr(interpreter, "Interpreter")
    for past in (X[:0], X):
        present = np.concatenate([past, X @ W])
        assert_same(session.run(None, {"x": X, "past": past}), [X @ present.T, present], atol=1e-4)


def test_another_trip_count(reopened):
    ports = [port("i", np.int64, []), port("go", bool, []), port("s", np.float32, [3, 40])]
    loop = node("Loop", "trips _ x", body=graph([node("Add", "s x", "t")], ports, "go t"))
    session = reopened(model([loop], {"x": X, "trips": np.array(1)}))
    for trips in (0, 3):
        assert_same(session.run(None, {"x": X, "trips": np.array(trips)}), [(trips + 1) * X])


def test_a_pipeline_with_strings_and_a_zipmap(reopened):
    nodes = [
        node("StringConcat", "text text", "twice"),
        node("LabelEncoder", "twice", "score", domain=ML, keys_strings=["aa"], values_floats=[2.0]),
        node("Exp", "score", "e"),
        node("ZipMap", "e", domain=ML, classlabels_strings=["only"]),
    ]
    feeds = {"text": np.array([["a"], ["b"]], object)}
    session = reopened(model(nodes, feeds, "y twice", shapes={"text": ["n", 1]}))
    twice = np.array([["aa"], ["bb"]], object)
    assert_same(session.run(None, feeds), [[{"only": np.e**2}, {"only": 1}], twice])
    assert_same(session.run(["twice"], feeds), [twice])
    assert_same(session.run(None, {"text": feeds["text"][:0]}), [[], twice[:0]])


def test_inner_values_specialisations_and_the_general_program(reopened):
    feeds = {"x": X, "other": X, "axes": ints(0)}
    nodes = [node("Add", "x other", "sum"), node("ReduceSum", "sum axes", keepdims=0)]
    proto = model(nodes, feeds, shapes=dict.fromkeys(["x", "other"], ("n", 40)))
    runs = [
        (None, feeds),
        (None, feeds | {"other": X[:1]}),
        (None, feeds | {"axes": ints(1)}),
        (["sum"], feeds),
    ]
    session = reopened(proto, *runs)
    for run, expected in zip(runs, [(X + X).sum(0), (X + X[:1]).sum(0), (X + X).sum(1), X + X]):
        assert_same(session.run(*run), [expected], atol=1e-5)


def test_the_programs_of_a_model_share_its_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(layers(), tmp_path / "model.onnx")
    for names in (["h"], ["h", "b"]):  # the second time, the first program comes from the cache
        session = InferenceSession(tmp_path / "model.onnx", engine="native")
        assert_same(session.run(names, {"x": X})[0], X @ W, atol=1e-5)
    (stored,) = (tmp_path / "cache").glob("*.bin")
    assert W.nbytes <= stored.stat().st_size < 2 * W.nbytes


def test_a_regular_expression_is_cached(reopened):
    feeds = {"x": np.array([["ab", "b"]], object)}
    session = reopened(model([node("RegexFullMatch", "x", pattern="a.")], feeds))
    assert_same(session.run(None, feeds), [np.array([[True, False]])])


def test_the_outputs_of_a_host_program_share_no_memory(reopened):
    feeds = {"x": np.array(["a", "b"], object)}
    nodes = [node("OneHotEncoder", "x", domain=ML, cats_strings=["b", "a"]), node("Identity", "y", "z")]
    y, z = reopened(model(nodes, feeds, "y z")).run(None, feeds)
    assert y.tolist() == z.tolist() == [[0, 1], [1, 0]]
    assert not np.shares_memory(y, z)
