import io
import pickle

import numpy as np
import pytest
from support import assert_same, model, node, normal, package

from onnxkiln import InputError, UnsupportedError
from onnxkiln.compat import OnnxInference

X, W = normal(3, 4), normal(4, 2)
MODEL = model(
    [node("MatMul", "X W", "H", name="product"), node("Relu", "H", "Y")],
    {"X": X},
    "Y",
    {"W": W},
    shapes={"X": ["N", 4]},
)
Y = np.maximum(X @ W, 0)


@pytest.mark.parametrize("runtime", [None, "python", "python_compiled", "onnxruntime1", "onnxruntime2"])
def test_every_runtime_gives_a_dictionary(runtime):
    inference = OnnxInference(MODEL, runtime=runtime, inplace=False)
    assert (inference.input_names, inference.output_names) == (["X"], ["Y"])
    assert list(inference.run({"X": X})) == ["Y"]
    assert_same(inference.run({"X": X})["Y"], Y)
    everything = inference.run({"X": X}, intermediate=True)
    assert list(everything) == ["W", "X", "H", "Y"]
    assert_same(list(everything.values()), [W, X, X @ W, Y])


def test_a_stream_loads_and_the_object_pickles():
    inference = OnnxInference(io.BytesIO(MODEL.SerializeToString()), new_outputs=["H"])
    assert_same(pickle.loads(pickle.dumps(inference)).run({"X": X})["H"], X @ W)


def test_float64_feeds_are_cast_and_integers_are_not():
    assert_same(OnnxInference(MODEL).run({"X": X.astype(float)})["Y"], Y)
    with pytest.raises(InputError, match="int64"):
        OnnxInference(MODEL).run({"X": X.astype(np.int64)})


def test_a_data_frame_feeds_a_column_to_each_input():
    frame = package("pandas").DataFrame({"b": [1.0, 2.0], "a": [5.0, 9.0]})
    proto = model([node("Sub", "a b")], {"a": normal(2, 1), "b": normal(2, 1)})
    assert_same(OnnxInference(proto).run(frame)["y"], np.float32([[4], [7]]))


def test_node_time_adds_a_record_for_each_node():
    results, times = OnnxInference(MODEL).run({"X": X}, node_time=True)
    assert_same(results["Y"], Y)
    assert all(record.pop("time") > 0 for record in times)
    assert times == [
        {"i": 0, "name": "product", "op_type": "MatMul"},
        {"i": 1, "name": "", "op_type": "Relu"},
    ]


def test_verbose_logs_each_value():
    lines = []
    assert list(OnnxInference(MODEL).run({"X": X}, verbose=1, fLOG=lines.append)) == ["Y"]
    assert "'H': float32 (3, 2)" in lines


def test_inference_and_the_drawing():
    inference = OnnxInference(MODEL)
    assert [str(n) for n in inference.infer_shapes()["H"]] == ["N", "2"]
    assert inference.infer_types()["Y"] == np.float32
    sizes = inference.infer_sizes({"X": X})
    assert list(sizes) == ["#product", "#Y"] and sizes["#Y"] == {"temp": 0}
    assert inference.to_dot().startswith("digraph") and "MatMul" in inference.to_dot(recursive=True)


def test_what_cannot_be_honoured_is_refused():
    inference = OnnxInference(MODEL, target_opset=None, inside_loop=False)
    with pytest.raises(InputError, match="onnxruntime1-cuda"):
        OnnxInference(MODEL, runtime="onnxruntime1-cuda")
    with pytest.raises(UnsupportedError, match="target_opset=12"):
        OnnxInference(MODEL, target_opset=12)
    with pytest.raises(UnsupportedError, match="yield_ops"):
        inference.run({"X": X}, yield_ops={"H": X})
    with pytest.raises(UnsupportedError, match="rankdir"):
        inference.to_dot(rankdir="LR")
    with pytest.raises(UnsupportedError, match="fuses nodes"):
        OnnxInference(MODEL, runtime="onnxruntime1").run({"X": X}, node_time=True)
