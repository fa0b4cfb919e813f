"""Large tensors stay in the model's file until they are needed."""

import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import ENGINES, assert_same, check, graph, model, node, normal, port

import onnxkiln
from onnxkiln import InferenceSession, ModelError
from onnxkiln.frontend import contents
from onnxkiln.frontend.source import Source, read_graph
from onnxkiln.ir.constants import Stored

W, FEEDS = normal(1100, 1000) / 32, {"x": normal(2, 1100)}
H = FEEDS["x"] @ W
placements = pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])


def layer():
    return model([node("MatMul", "x w", "h"), node("Relu", "h")], FEEDS, constants={"w": W})


def saved(proto, folder, external=False, **options):
    onnx.save(proto, folder / "m.onnx", save_as_external_data=external, location="m.data", **options)
    return folder / "m.onnx"


def constant(array, name="w"):
    return node("Constant", "", name, value=numpy_helper.from_array(array))


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = [], contents.File.read
    monkeypatch.setattr(contents.File, "read", lambda self, at, n: counts.append(n) or read(self, at, n))
    return counts


@placements
def test_inferring_shapes_reads_no_weights(tmp_path, external, bytes_read):
    assert onnxkiln.infer_shapes(saved(layer(), tmp_path, external))["y"] == (2, 1000)
    assert sum(bytes_read) < W.nbytes / 10


@placements
def test_the_numpy_engine_reads_the_weights_when_it_opens_and_never_again(tmp_path, external, bytes_read):
    session = InferenceSession(saved(layer(), tmp_path, external), engine="numpy")
    bytes_read.clear()
    assert_same(session.run(["h"], FEEDS), [H], atol=1e-4)
    assert not bytes_read


def test_the_weights_of_bytes_are_views_of_them():
    data = layer().SerializeToString()
    assert np.shares_memory(read_graph(data).initializers["w"].compute(), np.frombuffer(data, np.uint8))


@placements
def test_the_files_may_be_deleted_once_the_session_is_open(tmp_path, external):
    path = saved(layer(), tmp_path, external)
    sessions = [InferenceSession(path, engine="native") for _ in ("compiled", "cached")]
    for file in tmp_path.iterdir():
        file.unlink()
    for session in (*sessions, pickle.loads(pickle.dumps(sessions[1]))):
        assert_same(session.run(["h"], FEEDS), [H], atol=1e-4)


@placements
@pytest.mark.parametrize("change", ["overwritten", "cut"])
def test_weights_that_change_under_a_session_are_refused_whatever_the_files_time(tmp_path, external, change):
    session = InferenceSession(saved(layer(), tmp_path, external), engine="native")
    status = (path := tmp_path / ("m.data" if external else "m.onnx")).stat()
    with path.open("r+b") as file:
        file.seek(W.nbytes // 2)
        file.write(b"news") if change == "overwritten" else file.truncate()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(session.run(None, FEEDS), [np.maximum(H, 0)], atol=1e-4)
    with pytest.raises(ModelError, match="has changed"):
        session.run(["w"], FEEDS)


def test_a_file_for_each_tensor_does_not_use_up_the_handles(tmp_path, monkeypatch):
    weights = {f"w{n}": normal(20000, seed=n) for n in range(6)}
    proto = model([node("Sum", " ".join(weights))], {}, constants=weights)
    path = saved(proto, tmp_path, True, all_tensors_to_one_file=False)
    monkeypatch.setattr(contents, "_HELD", type(contents._HELD)())
    monkeypatch.setattr(os, "sysconf", lambda name: 8)
    found = Source.of(path).graph.initializers
    for file in tmp_path.iterdir():
        file.unlink()
    assert sum(isinstance(x, Stored) for x in found.values()) == 2
    assert_same(list(map(np.asarray, found.values())), list(weights.values()))


def test_constant_nodes_and_subgraphs_keep_their_tensors_in_the_file():
    branches = {
        "then_branch": graph([constant(W), node("MatMul", "x w", "t")], outputs="t"),
        "else_branch": graph([node("MatMul", "x v", "e")], outputs="e", constants={"v": -W}),
    }
    proto = model([node("If", "c", **branches)], FEEDS | {"c": np.array(True)})
    inner = read_graph(proto.SerializeToString()).nodes[0].attributes
    assert isinstance(inner["then_branch"].nodes[0].attributes["value"], Stored)
    assert isinstance(inner["else_branch"].initializers["v"], Stored)
    for sign in (1, -1):
        check(proto, FEEDS | {"c": np.array(sign > 0)}, [sign * H], atol=1e-4)


def test_a_body_that_a_schemas_function_takes_over_finds_its_weights():
    body = graph([node("MatMul", "a w", "b")], [port("a", np.float32)], [port("b", np.float32)], {"w": W})
    nodes = [node("SequenceConstruct", "x", "s"), node("SequenceMap", "s", "t", body=body)]
    check(model([*nodes, node("ConcatFromSequence", "t", axis=0)], FEEDS), FEEDS, [H], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("raw", [True, False])
def test_each_way_to_store_a_large_tensor_gives_its_values(dtype, raw):
    array = (normal(333, 401) * 2).clip(-7, 7).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = numpy_helper.from_array(array, "v") if raw else helper.make_tensor("v", code, array.shape, array)
    (proto := layer()).graph.initializer.append(tensor)
    found = read_graph(proto.SerializeToString()).initializers["v"]
    assert_same(np.asarray(found), array, 0, 0)
    if raw:
        assert_same(found.read(13, 1000), array.ravel()[13:1000], 0, 0)


@pytest.mark.parametrize("rows", [1099, 1101, -1100])
def test_a_large_tensor_that_does_not_fit_its_shape_is_refused(rows):
    (proto := layer()).graph.initializer[0].dims[0] = rows
    with pytest.raises(ModelError, match="tensor 'w' of shape"):
        InferenceSession(proto)


@pytest.mark.parametrize("end", [-1, -30, -100_000])
def test_a_large_file_that_is_cut_short_is_refused(tmp_path, end):
    (path := tmp_path / "m.onnx").write_bytes(layer().SerializeToString()[:end])
    with pytest.raises(ModelError, match="cut short"):
        InferenceSession(path)


def test_the_tools_work_on_weights_that_are_in_the_file(tmp_path):
    nodes = [node("MatMul", "x w", "h"), constant(W.T, "v"), node("MatMul", "h v")]
    path = saved(model(nodes, FEEDS, constants={"w": W}), tmp_path)
    assert onnxkiln.infer_sizes(path).weight_bytes == 2 * W.nbytes
    assert "float32 [1000, 1100]" in onnxkiln.inspect(path)._repr_html_()
    for engine in ENGINES:
        first, *_ = InferenceSession(path, engine=engine).trace(FEEDS)
        assert_same(first.inputs["w"], W)


MEASURE = """
import sys, numpy, onnxkiln
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
session = onnxkiln.InferenceSession(sys.argv[1], engine="native")
(x,) = session.get_inputs()
feeds = {"x": numpy.ones(x.shape, "f4" if x.type == "tensor(float)" else "i8")}
(y,) = session.run(None, feeds)
first = peak()
session.run(["h"], feeds)
print(first, peak(), y.sum(dtype=float))
"""


def many_layers():
    weights = {f"w{n}": np.full((2000, 2000), (n + 1) / 64, np.float32) for n in range(19)}
    nodes = [node("MatMul", f"x {name}", f"{name}x") for name in weights]
    nodes.append(node("Sum", " ".join(f"{name}x" for name in weights), "h"))
    return nodes, weights, np.ones((1, 2000), np.float32), sum(w.sum(dtype=float) for w in weights.values())


def one_table():
    table = np.arange(75_000, dtype=np.float32).repeat(1000).reshape(-1, 1000)
    return [node("Gather", "w x", "h")], {"w": table}, np.ones(3, np.int64), 3000


def one_matrix():
    matrix = (np.arange(25_001, dtype=np.float32) % 7).repeat(3001).reshape(-1, 3001)
    x = np.ones((1, 3001), np.float32)
    return [node("Gemm", "x w", "h", transB=1)], {"w": matrix}, x, matrix.sum(dtype=float)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("make", "external"), [(many_layers, False), (one_table, True), (one_matrix, False)])
def test_a_first_start_and_a_second_program_hold_the_weights_once(tmp_path, monkeypatch, make, external):
    nodes, weights, x, total = make()
    path = saved(model([*nodes, node("Relu", "h")], {"x": x}, constants=weights), tmp_path, external)
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    printed = subprocess.run([sys.executable, "-c", MEASURE, path], capture_output=True, check=True).stdout
    first, second, found = map(float, printed.split())
    nbytes = sum(w.nbytes for w in weights.values())
    assert found == pytest.approx(total)
    assert first < nbytes + 150e6
    assert second - first < nbytes / 4
    for file in [*tmp_path.glob("m.*"), *tmp_path.rglob("*.bin")]:
        file.unlink()  # pytest keeps its folders
