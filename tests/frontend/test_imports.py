"""What a first start imports. `onnx` and `ml_dtypes` take most of a second."""

import subprocess
import sys

import numpy as np
import pytest
from support import ints, model, node, normal

START = """
import sys, numpy, onnxkiln
session = onnxkiln.InferenceSession(sys.argv[1], engine="native")
session.run(None, {"x": numpy.ones((2, 4), "f4")})
"""


@pytest.fixture
def printed_by(tmp_path, monkeypatch):
    nodes = [
        node("Gemm", "x w", "a", alpha=2.0),
        node("Cast", "a", "b", to=10),
        node("Softmax", "b", "c"),
        node("ArgMax", "c", "d"),
        node("Reshape", "d shape"),
    ]
    proto = model(nodes, {"x": normal(2, 4)}, constants={"w": normal(4, 3), "shape": ints(-1)})
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    return lambda code: subprocess.run(
        [sys.executable, "-c", code, tmp_path / "m.onnx"], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.split()


def test_a_first_start_imports_neither_onnx_nor_ml_dtypes_nor_what_the_model_does_not_use(printed_by):
    modules = set(printed_by(START + "print(*sys.modules)"))
    assert "onnxkiln.compiler.pipeline" in modules
    assert not {name for name in modules if name.partition(".")[0] in ("onnx", "ml_dtypes")}
    unused = "ops.attention ops.ml.trees ops.microsoft ops.re2 frontend.functions tools tables"
    assert not modules & {f"onnxkiln.{name}" for name in unused.split()}


@pytest.mark.parametrize("implementation", ["upb", "python"])
@pytest.mark.parametrize("first", ["", "import onnx"], ids=["afterwards", "before"])
def test_onnx_works_and_has_the_same_classes_whenever_it_is_imported(
    printed_by, monkeypatch, first, implementation
):
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", implementation)
    last = """
import onnx
from onnxkiln.frontend import messages
proto = onnx.load(sys.argv[1])
print(onnx.onnx_ml_pb2.NodeProto is messages.NodeProto is type(proto.graph.node[0]))
print(onnxkiln.infer_types(onnx.shape_inference.infer_shapes(proto))["y"])
"""
    assert printed_by(first + START + last) == ["True", np.dtype(np.int64).name]
