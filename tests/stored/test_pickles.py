import copy
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_same, model, node, normal

import onnxkiln

X, W = normal(2, 3), np.arange(12, dtype=np.float32).reshape(3, 4)


def with_external_data(folder):
    (folder / "data").mkdir(parents=True)
    proto = model([node("MatMul", "x w")], {"x": X}, constants={"w": W}, shapes={"x": ["batch", 3]})
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="data/w.bin", size_threshold=0)
    options = onnxkiln.SessionOptions(intra_op_num_threads=3)
    options.add_free_dimension_override_by_name("batch", 2)
    return folder / "m.onnx", options


def assert_whole(session):
    assert_same(session.run(None, {"x": X}), [X @ W])
    assert session.get_inputs()[0].shape == [2, 3]
    assert session.get_session_options().intra_op_num_threads == 3


@pytest.mark.parametrize("engine", ["native", "native", "numpy"])  # the second starts from the cache
def test_a_pickle_needs_none_of_the_models_files(tmp_path, engine):
    stored = pickle.dumps(onnxkiln.InferenceSession(*with_external_data(tmp_path / "m"), engine=engine))
    shutil.rmtree(tmp_path / "m")
    assert_whole(session := pickle.loads(stored))
    assert_whole(copy.deepcopy(session))
    assert session.explain().startswith(engine)


def test_another_process_compiles_for_itself(tmp_path, monkeypatch):
    stored = pickle.dumps((onnxkiln.InferenceSession(*with_external_data(tmp_path / "m")), X))
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    code = "import pickle, sys; s, x = pickle.load(sys.stdin.buffer); print(s.run(None, {'x': x})[0].sum())"
    printed = subprocess.run(
        [sys.executable, "-c", code], input=stored, capture_output=True, check=True
    ).stdout
    assert float(printed) == pytest.approx((X @ W).sum(), abs=1e-4)


def test_external_data_that_has_changed_is_not_pickled(tmp_path):
    path, options = with_external_data(tmp_path)
    (data := tmp_path / "data" / "w.bin").write_bytes(W.tobytes() + bytes(1 << 16))  # too large to be copied
    session = onnxkiln.InferenceSession(path, options)
    data.write_bytes(bytes(W.nbytes + (1 << 16)))
    with pytest.raises(onnxkiln.ModelError, match="has changed"):
        pickle.dumps(session)


def test_format_1_opens():
    assert_whole(pickle.loads(Path(__file__).with_name("session-1.pickle").read_bytes()))


def test_a_newer_format_is_refused():
    with pytest.raises(onnxkiln.ModelError, match="needs a newer onnxkiln"):
        onnxkiln.InferenceSession.__new__(onnxkiln.InferenceSession).__setstate__({"format": 2})
