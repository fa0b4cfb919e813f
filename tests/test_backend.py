"""ONNX's own node suite, through the standard backend interface."""

import re
import warnings
import zlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.case.model import collect_testcases
from onnx.backend.test.loader import load_model_tests
from support import assert_same, model, node, normal

import onnxkiln
from onnxkiln import backend

EXCLUDED = {
    r"test_bernoulli": "it expects the draws of NumPy's generator",
    r"test_training_dropout(_default)?(_mask)?$": "it expects the draws of NumPy's generator",
    r"small_log_probability.*expanded": "it expects more precision than the expanded graph's arithmetic has",
    r"test_dft_inverse(_opset19)?$": "it expects NumPy's rounding error, 1.9e-7, where the exact result is 0",
    r"large_count_include_pad_is_1_ceil_mode_is_True": "it counts what ceil_mode adds as padding",
    r"test_attention_4d_causal_fp16_expanded": "2 of 192 float16 results are two units in the last place off",
}
if tuple(map(int, ml_dtypes.__version__.split(".")[:2])) < (0, 7):
    EXCLUDED[r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]"] = "it expects this ml_dtypes' result, out of range"

with warnings.catch_warnings(action="ignore"):  # the cases overflow on purpose
    CASES = {case.name: case for case in load_model_tests(kind="node")}


def reason_to_exclude(name):
    return next((reason for pattern, reason in EXCLUDED.items() if re.search(pattern, name)), None)


# By a hash of the name, so that new cases in onnx displace few of these.
SAMPLE = sorted((n for n in CASES if not reason_to_exclude(n)), key=lambda n: zlib.crc32(n.encode()))[:80]


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [plain(item) for item in value] if isinstance(value, list) else value


def run_case(case, engine):
    prepared = backend.prepare(case.model, engine=engine)
    for inputs, expected in case.data_sets:
        outputs = prepared.run(plain(list(inputs)))
        for pair in zip(plain(list(expected)), outputs, strict=True):
            # ONNX's comparison fails on a sequence of scalars, so a sequence goes in as a list of outputs.
            lists = (value if isinstance(value, list) else [value] for value in pair)
            BackendTest.assert_similar_outputs(*lists, case.rtol, case.atol)


@pytest.mark.parametrize("name", CASES)
def test_node_case_with_numpy(name):
    if reason := reason_to_exclude(name):
        pytest.skip(reason)
    run_case(CASES[name], "numpy")


@pytest.mark.parametrize("name", SAMPLE)
def test_node_case_natively(name):
    run_case(CASES[name], "native")


@pytest.mark.parametrize("engine", ["numpy", "native"])
@pytest.mark.parametrize("name", ["test_gradient_of_add", "test_gradient_of_add_and_mul"])
def test_gradient_case(name, engine):
    run_case(next(case for case in collect_testcases() if case.name == name), engine)


def test_every_value_of_every_node_case_has_a_type():
    untyped = {}
    for name, case in CASES.items():
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        declared = {}
        for value in proto.graph.output:
            if value.type.HasField("tensor_type"):
                declared[value.name] = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            value.ClearField("type")
        for value in proto.graph.input:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for version in (case.model, proto):
            types = onnxkiln.infer_types(version)
            if wrong := [n for n, kind in types.items() if kind is None or kind != declared.get(n, kind)]:
                untyped[name, version is proto] = wrong
    assert untyped == {}


def test_every_exclusion_excludes_something():
    assert all(any(re.search(pattern, name) for name in CASES) for pattern in EXCLUDED)


def test_inputs_go_by_name_in_order_or_alone_and_outputs_by_name_or_position():
    x = normal(3)
    proto = model([node("Neg", "x")], {"x": x})
    for inputs in ({"x": x}, [x], x):
        outputs = backend.run_model(proto, inputs, engine="numpy")
        assert_same([outputs[0], outputs["y"]], [-x, -x])
    with pytest.raises(onnxkiln.InputError, match="found 2 inputs; expected 1"):
        backend.run_model(proto, [x, x], engine="numpy")


def test_one_node_runs_at_the_newest_opset_or_at_the_one_given():
    x = normal(2, 3)
    assert_same(backend.run_node(node("Clip", "x _ high"), [x, np.float32(0)]), [np.minimum(x, 0)])
    assert_same(backend.run_node(node("Unsqueeze", "x", axes=[0]), [x], opset_version=11), [x[None]])


def test_one_node_takes_either_byte_order_and_refuses_what_is_no_tensor():
    x = normal(2, 3)
    assert_same(backend.run_node(node("Neg", "x"), [x.astype(">f4")]), [-x])
    for value in (np.zeros(2, "M8[s]"), [[1], [1, 2]]):
        with pytest.raises(onnxkiln.InputError, match="'x' cannot be read as a tensor"):
            backend.run_node(node("Neg", "x"), [value])


def test_only_the_cpu_and_known_operators_are_compatible():
    known, unknown = (model([node(op, "x")], {"x": normal(3)}) for op in ("Neg", "Nonsense"))
    assert backend.is_compatible(known)
    assert not backend.is_compatible(unknown)
    assert not backend.supports_device("CUDA:0")
    with pytest.raises(onnxkiln.UnsupportedError, match="CUDA"):
        backend.prepare(known, "CUDA")
