import pickle

import numpy as np
import pytest
from support import ENGINES, assert_same, ints, model, node, normal, port

from onnxkiln import InferenceSession, InputError, ModelError, OperandError, SessionOptions

X, W = normal(4, 3), normal(3, 2)
Y = np.maximum(X @ W, 0)


def layer():
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h")]
    return model(nodes, {"x": X}, [port("y", np.float32, ["batch", 2])], {"w": W}, shapes={"x": ["batch", 3]})


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def session(engine):
    return InferenceSession(layer(), engine=engine)


def test_a_model_is_a_path_or_bytes_or_a_proto(engine, tmp_path):
    (path := tmp_path / "layer.onnx").write_bytes(data := layer().SerializeToString())
    for given in (path, str(path), data, bytearray(data), layer()):
        assert_same(InferenceSession(given, engine=engine).run(None, {"x": X}), [Y])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("absent.onnx", ModelError, "absent.onnx"),
        ("not\0a path", ModelError, "cannot read"),
        (b"", ModelError, "not an ONNX model"),
        (b"<html>Not found</html>", ModelError, "not an ONNX model"),
        (layer().SerializeToString()[:60], ModelError, "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", ModelError, "git lfs pull"),
        (42, InputError, "found int"),
    ],
)
def test_what_is_no_model_is_refused(engine, given, error, message):
    with pytest.raises(error, match=message):
        InferenceSession(given, engine=engine)


def test_a_session_describes_itself(session, engine):
    ports = [(p.name, p.type, p.shape) for p in (*session.get_inputs(), *session.get_outputs())]
    assert ports == [("x", "tensor(float)", ["batch", 3]), ("y", "tensor(float)", ["batch", 2])]
    assert session.explain().startswith(f"{engine}: every node")


def test_any_value_can_be_asked_for_by_name(session):
    assert_same(session.run(["h", "y", "x", "w", "h"], {"x": X}), [X @ W, Y, X, W, X @ W])
    assert_same(session.run(("y",), {"x": X}), [Y])


def test_an_initializer_that_is_an_input_can_be_overridden(engine):
    proto = layer()
    proto.graph.input.append(port("w", np.float32, [3, 2]))
    session = InferenceSession(proto, engine=engine)
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert_same(session.run(None, {"w": -W, "x": X}), [np.maximum(X @ -W, 0)])
    assert_same(session.run(None, {"x": X}), [Y])


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, "'x' is missing"),
        (None, {"x": X, "z": X}, "no input 'z'"),
        (None, {"x": X, "w": W}, "no input 'w'"),
        (None, {"x": X.astype(float)}, "'x' is of type float64; expected float32"),
        (None, {"x": X.view(np.int32)}, "'x' is of type int32"),
        (None, {"x": None}, "'x' is None"),
        (None, {"x": "text"}, "'x'"),
        (None, {"x": [[1, 2, 3], [4]]}, "'x' cannot be read"),
        (None, {"x": X[0]}, r"'x' has shape \[3\]; expected \[batch, 3\]"),
        (None, {"x": normal(4, 5)}, r"'x' has shape \[4, 5\]"),
        (None, [X], "must map input names"),
        (["nothing"], {"x": X}, "no value 'nothing'"),
        ("y", {"x": X}, "list of strings"),
        (0, {"x": X}, "list of strings"),
        (np.array(["h", "y"]), {"x": X}, "list of strings"),
    ],
)
def test_a_bad_call_is_named_and_leaves_the_session_usable(session, names, feeds, message):
    with pytest.raises(InputError, match=message):
        session.run(names, feeds)
    assert_same(session.run(None, {"x": X}), [Y])


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_is_named_and_leaves_the_session_usable(engine, index):
    feeds = {"x": X, "i": ints(0, -1)}
    session = InferenceSession(model([node("Gather", "x i", name="pick")], feeds), engine=engine)
    with pytest.raises(OperandError, match=f"'pick'.*index {index} "):
        session.run(None, feeds | {"i": ints(0, index)})
    assert_same(session.run(None, feeds), [X[[0, -1]]])


LAYOUTS = {
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "subclass": np.ma.array,
    "list": np.ndarray.tolist,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_feed_may_have_any_layout_and_is_not_modified(session, layout):
    x = LAYOUTS[layout](X.copy())
    assert_same(session.run(None, {"x": x}), [Y])
    assert np.array_equal(x, X)


def test_any_byte_but_zero_is_true(engine):
    feeds = {"x": np.array([0, 1, 2, 255], np.uint8).view(bool)}
    session = InferenceSession(model([node("Cast", "x", to=6)], feeds), engine=engine)
    assert session.run(None, feeds)[0].tolist() == [0, 1, 1, 1]


def test_outputs_belong_to_the_caller(engine):
    x, nodes = X.copy(), [node("Identity", "x", "same"), node("Neg", "x"), node("Identity", "y", "twin")]
    session = InferenceSession(model(nodes, {"x": x}, "x same w y twin", {"w": W}), engine=engine)
    first, kept = session.run(None, {"x": x}), session.run(None, {"x": x})
    for output, expected in zip(first, [X, X, W, -X, -X]):
        assert np.array_equal(output, expected)
        output[...] = 7
    assert_same(session.run(None, {"x": x}), [X, X, W, -X, -X])
    session.run(None, {"x": x + 1})
    del session
    assert_same(kept, [X, X, W, -X, -X])


def test_a_bad_engine_or_thread_count_is_refused():
    with pytest.raises(InputError, match="'gpu'"):
        InferenceSession(layer(), engine="gpu")
    with pytest.raises(InputError, match="intra_op_num_threads"):
        InferenceSession(layer(), SessionOptions(intra_op_num_threads=-1))


def test_asking_for_an_optimised_model_warns():
    with pytest.warns(UserWarning, match="optimized_model_filepath has no effect") as caught:
        InferenceSession(layer(), SessionOptions(optimized_model_filepath="o.onnx"), engine="numpy")
    assert caught[0].filename == __file__


def test_a_large_model_may_be_deleted_but_not_changed_under_a_cached_session(tmp_path):
    x, w = normal(2, 1100), normal(1100, 1000)
    proto = model([node("MatMul", "x w", "h"), node("Relu", "h")], {"x": x}, constants={"w": w})
    path = tmp_path / "large.onnx"
    path.write_bytes(proto.SerializeToString())
    _, first, second = (InferenceSession(path, engine="native") for _ in range(3))
    with path.open("r+b") as file:
        start = file.read(1)
        file.seek(0), file.write(b"\0"), file.flush()
        with pytest.raises(ModelError, match="has changed"):
            first.run(["h"], {"x": x})
        file.seek(0), file.write(start)
    path.unlink()
    np.testing.assert_allclose(second.run(["h"], {"x": x})[0], x @ w, atol=1e-3)
