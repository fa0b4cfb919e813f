import ctypes
import tracemalloc

import numpy as np
import pytest
from support import graph, model, node, normal, port

from onnxkiln import InferenceSession, infer_shapes, infer_sizes
from onnxkiln.frontend.source import Source, read_graph
from onnxkiln.inference.sizes import sizes
from onnxkiln.runtime.jit import entries
from onnxkiln.runtime.jit.weights import WeightStore


def declared(nodes, constants=None, **shapes):
    return model(nodes, {name: normal(1) for name in shapes}, constants=constants, shapes=shapes)


def convolutions():
    nodes = [
        node("Conv", "x w1", "a", pads=[1] * 4, name="first"),
        node("Relu", "a", "b", name="relu"),
        node("Conv", "b w2", "c", strides=[2, 2]),
        node("ConvTranspose", "c w3", strides=[2, 2]),
    ]
    weights = {"w1": normal(24, 3, 3, 3), "w2": normal(40, 24, 3, 3), "w3": normal(40, 20, 4, 4)}
    return declared(nodes, weights, x=["n", 3, "h", "w"])


def attention():
    """Its weights have to be folded, and one of its operands is packed on each run."""
    nodes = [
        node("DequantizeLinear", "packed scale", "weights"),
        node("MatMul", "x weights", "q"),
        node("Transpose", "q", "k", perm=[0, 2, 1]),
        node("MatMul", "q k", "scores"),
        node("Softmax", "scores", "p"),
        node("MatMul", "p x"),
    ]
    weights = {"packed": (normal(96, 70) * 20).astype(np.int8), "scale": np.float32(0.1)}
    return declared(nodes, weights, x=["n", "h", 96])


def decayed():
    """A channel's weights are subnormal once they are folded, so the input is scaled into a buffer."""
    nodes = [node("Mul", "stored gain", "w"), node("MatMul", "x w")]
    weights = {"stored": normal(96, 70), "gain": normal(96, 1)}
    for array in weights.values():
        array[3] *= 1e-20
    return declared(nodes, weights, x=["n", "h", 96])


def looping(condition="_"):
    ports = [port("i", np.int64, []), port("go", bool, []), port("state", np.float32)]
    steps = [node("MatMul", "state w", "product"), node("Tanh", "product", "next")]
    loop = node("Loop", f"count {condition} x", body=graph(steps, ports, "go next"))
    proto = declared([loop], {"count": np.array(5), "w": normal(8, 8)}, x=["n", 8])
    proto.graph.input.extend([port(condition, bool, [])] if condition != "_" else [])
    return proto


class Tensor(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 16)]


def workspace_asked_for(path, shape):
    names = tuple(y.name for y in InferenceSession(path, engine="native").get_outputs())
    (library,) = entries.load(Source.of(path), (names, ()), WeightStore()).libraries()
    x, y, size = Tensor(None, tuple(shape)), Tensor(), ctypes.c_size_t()
    context = ctypes.create_string_buffer(4096)
    assert library.load().kiln_model(context, *map(ctypes.byref, (x, y, size))) == 0
    return size.value


@pytest.mark.parametrize("build", [convolutions, attention, decayed, looping])
def test_the_predicted_peak_is_the_workspace_that_a_native_run_asks_for(build, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes((proto := build()).SerializeToString())
    peak, shape = infer_sizes(proto).peak_bytes, infer_shapes(proto)["x"]
    for given in ({"n": 1, "h": 5, "w": 7}, {"n": 3, "h": 33, "w": 16}, {"n": 50, "h": 200, "w": 301}):
        lengths = [n if isinstance(n, int) else n.evaluate(given) for n in shape]
        assert peak.evaluate(given) == workspace_asked_for(path, lengths)


def test_bytes_and_flops_are_expressions_over_the_model_s_names():
    proto = convolutions()
    found, (n, _, h, w) = infer_sizes(proto), infer_shapes(proto)["x"]
    assert found.weight_bytes == 4 * (24 * 3 * 9 + 40 * 24 * 9 + 40 * 20 * 16)
    assert found.value_bytes["a"] == 4 * 24 * n * h * w
    assert found.node_flops["node 'first' (Conv)"] == 2 * 27 * 24 * n * h * w
    assert found.node_flops["node 'relu' (Relu)"] == 24 * n * h * w
    assert found.flops == sum(found.node_flops.values())


def test_a_padded_copy_is_its_convolution_s_scratch():
    scratch = infer_sizes(convolutions(), {"x": [1, 3, 8, 8]}).scratch_bytes
    assert (scratch["node 'first' (Conv)"], scratch["node 'relu' (Relu)"]) == (4 * 3 * 10 * 10, 0)


def test_work_on_weights_alone_is_not_counted():
    assert infer_sizes(attention()).node_flops["node for 'weights' (DequantizeLinear)"] == 0


def test_a_loop_multiplies_by_its_trip_count_if_that_is_known():
    assert infer_sizes(looping(), {"x": [3, 8]}).flops == 5 * (2 * 3 * 8 * 8 + 3 * 8)
    assert infer_sizes(looping("more")).flops is None


def test_a_branch_takes_the_larger_count():
    cheap = graph([node("Neg", "x", "a")], outputs="a")
    costly = graph([node("MatMul", "x x", "b")], outputs="b")
    proto = model(
        [node("If", "c", then_branch=cheap, else_branch=costly)], {"x": normal(4, 4), "c": np.array(True)}
    )
    assert infer_sizes(proto).flops == 2 * 4**3


def test_what_depends_on_data_or_on_an_unnamed_axis_is_none():
    nodes = [node("NonZero", "x", "found"), node("Cast", "found", "real", to=1), node("Exp", "real")]
    found = infer_sizes(declared(nodes, x=[6]))
    assert (found.value_bytes["x"], found.value_bytes["y"], found.flops, found.peak_bytes) == (
        24,
        None,
        None,
        None,
    )
    assert infer_sizes(convolutions(), {"x": [None, 3, 8, 8]}).peak_bytes is None
    assert infer_sizes(convolutions(), {"x": ["rows", 3, 8, 8]}).peak_bytes.evaluate({"rows": 2}) > 0


def test_an_unknown_rank_leaves_only_the_weights():
    found = infer_sizes(declared([node("Add", "x b")], {"b": normal(3)}, x=None))
    assert (found.weight_bytes, found.peak_bytes, found.flops) == (12, None, None)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_no_compiler_is_needed_and_no_weight_is_packed(monkeypatch, dtype):
    monkeypatch.setenv("ONNXKILN_CC", "no-such-compiler")
    scaling = "DequantizeLinear" if dtype == np.int8 else "Mul"
    nodes = [node(scaling, "packed scale", "w"), node("Gemm", "x w", transB=1)]
    weights = {"packed": np.ones((2001, 2000), dtype), "scale": np.float32(2)}
    parsed = read_graph(declared(nodes, weights, x=[10**6, 2000]))
    tracemalloc.start()
    found = sizes(parsed, None)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found.peak_bytes is not None
    assert most < found.weight_bytes / 4
