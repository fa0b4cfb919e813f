"""Build small models, and compare the engines and shape inference with an outside oracle."""

import importlib.util
import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxkiln

ENGINES = os.environ.get("ONNXKILN_TEST_ENGINES", "numpy,native").split(",")
ML = "ai.onnx.ml"


def _missing(what):
    """Tests that need more than the `dev` extra are skipped without it, except in CI."""
    (pytest.fail if os.environ.get("ONNXKILN_TEST_EVERYTHING") else pytest.skip)(f"{what} is not installed")


def program(name):
    return shutil.which(name) or _missing(name)


def package(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else _missing(name)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` is an omitted one."""
    inputs, outputs = (["" if name == "_" else name for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, **attributes)


def port(name, dtype=None, shape=None):
    if dtype is None:
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def graph(nodes, inputs=(), outputs="y", constants=None):
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    outputs = [port(name) for name in outputs.split()] if isinstance(outputs, str) else outputs
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def model(nodes, feeds, outputs="y", constants=None, opset=22, ml_opset=3, shapes=None):
    """A model with the feeds' types and shapes. `shapes` replaces some, for symbolic lengths."""
    inputs = [port(name, array.dtype, (shapes or {}).get(name, array.shape)) for name, array in feeds.items()]
    opsets = {"": opset, ML: ml_opset}
    opsets |= {each.domain: 1 for each in nodes if each.domain not in opsets}
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph(nodes, inputs, outputs, constants), opset_imports=imports, ir_version=10)


def symbolic(feeds, *names):
    """`shapes` for `model`: each axis longer than 1 of these feeds is named after its length."""
    return {name: [f"d{n}" if n > 1 else n for n in feeds[name].shape] for name in names or feeds}


def by_onnxruntime(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def by_reference(proto, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(proto).run(None, feeds)


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, rtol, atol)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        np.testing.assert_allclose(list(actual.values()), list(expected.values()), rtol, atol)
    elif expected is None:
        assert actual is None
    else:
        expected = np.asarray(expected)
        assert actual.shape == expected.shape
        assert actual.dtype == (object if expected.dtype.kind in "SU" else expected.dtype)
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)
        else:
            assert actual.tolist() == expected.tolist()


def assert_inferred(proto, feeds, results):
    """Whatever inference claims about the outputs is true of this run."""
    sizes = {
        dim.dim_param: length
        for value in proto.graph.input
        for dim, length in zip(value.type.tensor_type.shape.dim, getattr(feeds.get(value.name), "shape", ()))
    }
    shapes, types = onnxkiln.infer_shapes(proto), onnxkiln.infer_types(proto)
    for value, result in zip(proto.graph.output, results):
        if isinstance(result, np.ndarray) and not value.type.HasField("optional_type"):
            assert types[value.name] == result.dtype
            if (shape := shapes[value.name]) is not None:
                lengths = [n if isinstance(n, int) else n.evaluate(sizes) for n in shape]
                assert len(lengths) == result.ndim
                assert all(n in (None, real) for n, real in zip(lengths, result.shape)), (shape, result.shape)


def check(proto: onnx.ModelProto, feeds, expected=by_onnxruntime, rtol=1e-5, atol=1e-6, engines=ENGINES):
    """Every engine gives what is expected (a list of outputs, or an oracle), and inference agrees."""
    expected = expected(proto, feeds) if callable(expected) else expected
    for engine in engines:
        results = onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)
        assert_same(results, expected, rtol, atol)
    assert_inferred(proto, feeds, results)
    return results
