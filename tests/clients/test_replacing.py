"""`replace_onnxruntime` changes a process for good, so each test has one of its own."""

import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from support import assert_same, by_onnxruntime, model, node, normal

REPLACING = "import sys, onnxkiln; onnxkiln.replace_onnxruntime()\n"
FEEDS = {"x": normal(4, 6)}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def path(tmp_path):
    proto = model([node("MatMul", "x w")], FEEDS, constants={"w": normal(6, 5)}, opset=19)
    onnx.save(onnx.shape_inference.infer_shapes(proto), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("is_installed", [True, False])
def test_every_way_to_ask_for_onnxruntime_finds_onnxkiln(is_installed, python_without_onnxruntime):
    code = """
        import importlib.metadata, importlib.util, sys, onnxkiln
        print(importlib.util.find_spec("onnxruntime") is not None)
        onnxkiln.replace_onnxruntime()
        path = list(sys.path)
        onnxkiln.replace_onnxruntime()
        assert sys.path == path
        import onnxruntime
        from onnxruntime.capi import _pybind_state, onnxruntime_inference_collection as classes
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        assert onnxruntime.InferenceSession is classes.InferenceSession is onnxkiln.InferenceSession
        assert _pybind_state.SessionOptions is onnxkiln.SessionOptions
        assert importlib.util.find_spec("onnxruntime").origin == onnxruntime.__file__
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
        assert importlib.util.find_spec("onnxruntime.training") is None
        print(TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__)
        print(TypeHelper.ort_type_to_onnx_type("tensor(int64)"))
    """
    printed = (python if is_installed else python_without_onnxruntime)("-c", textwrap.dedent(code))
    assert printed.split() == [str(is_installed), "float64", "7"]


def test_it_is_too_late_once_onnxruntime_has_been_imported():
    code = """
        import sys, onnxkiln, onnxruntime
        before = sys.modules["onnxruntime"], list(sys.path)
        try:
            onnxkiln.replace_onnxruntime()
        except onnxkiln.OnnxkilnError as error:
            print(error)
        assert (sys.modules["onnxruntime"], sys.path) == before
    """
    assert "too late" in python("-c", textwrap.dedent(code))


def test_handlers_of_onnxruntime_s_exceptions_catch_the_same_faults(tmp_path):
    feeds = FEEDS | {"shape": np.array([5])}
    onnx.save(model([node("Reshape", "x shape")], feeds), tmp_path / "m.onnx")
    code = """
        import sys, numpy as np, onnxruntime as ort
        from onnxruntime.capi import onnxruntime_pybind11_state as state
        (options := ort.SessionOptions()).log_severity_level = 4
        session, x, shape = ort.InferenceSession(sys.argv[1], options), np.zeros((4, 6), "f"), np.array([5])
        for name, fault in {
            "NoSuchFile": lambda: ort.InferenceSession(sys.argv[1] + ".absent"),
            "InvalidProtobuf": lambda: ort.InferenceSession(b"no model"),
            "InvalidArgument": lambda: session.run(None, {"x": x[0], "shape": shape}),
            "Fail": lambda: session.run(None, {"x": x, "shape": shape}),
        }.items():
            try:
                fault()
            except getattr(state, name):
                print(name)
    """
    theirs, ours = (python("-c", way + textwrap.dedent(code), tmp_path / "m.onnx") for way in ("", REPLACING))
    assert ours.split() == theirs.split() == ["NoSuchFile", "InvalidProtobuf", "InvalidArgument", "Fail"]


def test_onnxruntime_s_quantiser_calibrates_on_onnxkiln(path):
    code = """
        import sys, numpy as np
        from onnxruntime.quantization import CalibrationDataReader, quantize_static
        class Reader(CalibrationDataReader):
            batches = [{"x": np.linspace(-3, 3, 24, dtype="f").reshape(4, 6)}]
            def get_next(self):
                return self.batches.pop() if self.batches else None
        quantize_static(*sys.argv[1:], Reader())
        print(sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"].__file__.endswith(".py"))
    """
    results = []
    for way in ("", REPLACING):
        printed = python("-c", way + textwrap.dedent(code), path, quantised := path.with_name("q.onnx"))
        assert printed.split() == [str(way == REPLACING)]
        assert "QuantizeLinear" in {each.op_type for each in onnx.load(quantised).graph.node}
        results.append(by_onnxruntime(onnx.load(quantised), FEEDS))
    assert_same(*results)


def test_onnxkiln_is_not_compared_with_itself_under_another_name(path):
    code = """
        from onnxkiln.cli import main
        main(["bench", sys.argv[1], "--random", "--engine", "numpy", "--seconds", "0"])
    """
    assert "has replaced onnxruntime" in python("-c", REPLACING + textwrap.dedent(code), path)
