"""Quantised layers become integer kernels, which are exact on every kind of CPU."""

import numpy as np
import pytest
from compiler.stages import after, steps_after
from onnxruntime_tools import made
from support import check, model, node, normal

import onnxkiln
from onnxkiln.compiler import summary, target
from onnxkiln.compiler.kernels import Gemm
from onnxkiln.compiler.program import Launch, buffers_of
from onnxkiln.runtime import building


@pytest.fixture(params=["AVX2", "AVX2_VNNI", "AVX512_VNNI", "NEON_DOT"])
def every_dot_product(request, monkeypatch, tmp_path):
    monkeypatch.setattr(building, "this_machine", lambda: getattr(target, request.param))
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))


def extremes(dtype, *shape):
    limits = np.iinfo(dtype)
    return (
        np.random.default_rng(shape).choice([limits.min, 3, limits.max - 1, limits.max], shape).astype(dtype)
    )


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_convolutions_are_exact_at_the_extremes(every_dot_product, left, right):
    forms = {"dense": (20, 18, 1), "odd": (12, 3, 6), "depthwise": (18, 1, 18), "doubled": (36, 1, 18)}
    feeds = {"x": extremes(left, 2, 18, 7, 9), "zero": np.array(77, left)}
    constants, nodes = {}, []
    for name, (features, channels, groups) in forms.items():
        constants[f"w_{name}"] = extremes(right, features, channels, 3, 3)
        constants[f"z_{name}"] = extremes(right, features) * (right == np.uint8)
        inputs = f"x w_{name} zero z_{name}"
        nodes.append(node("ConvInteger", inputs, name, group=groups, pads=[1, 2, 1, 0], strides=[1, 2]))
    proto = model(nodes, feeds, " ".join(forms), constants)
    wanted = onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)
    check(proto, feeds, wanted, engines=["native"])


@pytest.mark.parametrize("recipe", ["qdq_int8_per_channel", "qoperator"])
def test_a_network_s_activations_stay_bytes(recipe):
    proto = made("convolutional", recipe).proto
    products = [
        x for x in steps_after("kernels", proto, Gemm, target.AVX512_VNNI) if x.sums.dtype == np.int32
    ]
    assert len(products) >= 4
    assert all(x.b.buffer.dtype == np.int8 and x.a.buffer.dtype.itemsize <= 2 for x in products)
    in_integers = " ".join(summary.integer_nodes(after("memory", proto)))
    assert "Conv)" in in_integers and "Pool)" in in_integers


def quantised(layers, x, constants):
    """Between each layer and the next are a QuantizeLinear and a DequantizeLinear, of the scale `s{i}`."""
    nodes = [node("DequantizeLinear", "x s0 zero", "d0")]
    for i, (op, inputs, attributes) in enumerate(layers, 1):
        nodes.append(node(op, inputs, f"f{i}", name=op.lower(), **attributes))
        nodes.append(node("QuantizeLinear", f"f{i} s{i} zero", f"q{i}"))
        nodes.append(node("DequantizeLinear", f"q{i} s{i} zero", f"d{i}"))
    return model(nodes[:-1], {"x": x}, f"q{len(layers)}", {"zero": np.uint8(120), **constants})


def test_an_activation_of_several_nodes_is_one_table():
    x = np.arange(256, dtype=np.uint8).reshape(2, 128)
    scales = {"s0": np.float32(0.05), "s1": np.float32(1 / 128), "s2": np.float32(0.047)}
    proto = quantised([("Sigmoid", "d0", {}), ("Mul", "d0 d1", {})], x, scales)
    assert [step.kernel.name for step in steps_after("schedule", proto, Launch)] == ["cast_gather"]
    check(proto, {"x": x})


def test_codes_of_one_scale_are_pooled_and_joined_as_they_are():
    x, scales = extremes(np.uint8, 1, 16, 6, 6), dict.fromkeys(["s0", "s1", "s2"], np.float32(0.1))
    pool = ("MaxPool", "d0", {"kernel_shape": [3, 3], "pads": [1] * 4})
    proto = quantised([pool, ("Concat", "d0 d1", {"axis": 1})], x, scales)
    launches = steps_after("schedule", proto, Launch)
    assert {x.dtype for step in launches for x in buffers_of(step)} == {np.dtype(np.uint8)}
    assert not any("quantize" in step.kernel.name for step in launches)
    check(proto, {"x": x})


def test_explain_and_inspect_name_the_integer_nodes_and_count_the_weights():
    x, constants = extremes(np.uint8, 3, 64), {"s0": np.float32(0.1), "s1": np.float32(9)}
    proto = quantised([("MatMul", "d0 w", {})], x, constants | {"q": extremes(np.int8, 64, 64)})
    proto.graph.node.insert(0, node("DequantizeLinear", "q s0", "w"))
    lines = onnxkiln.InferenceSession(proto).explain().splitlines()
    assert lines[2:] == ["in integers:", "  node 'matmul' (MatMul)"]
    assert 4096 <= int(lines[1].split()[1].replace(",", "")) < 4500
    text = str(onnxkiln.inspect(proto))
    assert "native, integers" in text and "once compiled" in text


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_quantize_rounds_ties_to_even_and_saturates(dtype):
    x = np.float32([*np.arange(-300, 300) / 2, 1e9, -1e30, np.inf, -np.inf, np.nan, *normal(30) * 1e5])
    limits = np.iinfo(dtype)
    proto = model([node("QuantizeLinear", "x s z")], {"x": x}, constants={"s": np.float32(1), "z": dtype(7)})
    wanted = np.clip(np.rint(np.nan_to_num(x, nan=-np.inf)) + 7, limits.min, limits.max)
    check(proto, {"x": x}, [wanted.astype(dtype)])


def test_an_activation_by_table_with_a_dynamic_last_axis():
    nodes = [
        node("DequantizeLinear", "x scale", "f"),
        node("Tanh", "f", "t"),
        node("QuantizeLinear", "t scale"),
    ]
    feeds = {"x": np.arange(256, dtype=np.uint8).reshape(2, 128)}
    check(model(nodes, feeds, constants={"scale": np.float32(0.02)}, shapes={"x": [2, "n"]}), feeds)
