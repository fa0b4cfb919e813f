import gc
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import ENGINES, assert_same, graph, model, node

import onnxkiln
from onnxkiln import InferenceSession, InputError, ModelError, UnsupportedError

FEEDS, OLD, NEW = {"x": np.float32([[10, 20]])}, np.float32([1, 2]), np.float32([5, 6])


def adding():
    return model([node("Add", "x w")], FEEDS, constants={"w": OLD}, shapes={"x": ["batch", 2]})


@pytest.fixture
def path(tmp_path):
    onnx.save(adding(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return tmp_path / "m.onnx"


def replacing(ort, how):
    """The options, and the value that onnxruntime needs to be kept alive."""
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(NEW)
    options.log_severity_level = 4
    if how == "initializer":
        options.add_initializer("w", value)
    elif how == "external":
        options.add_external_initializers(["w"], [value])
    else:
        options.add_external_initializers_from_files_in_memory(["w.bin"], [value := NEW.tobytes()], [8])
    return options, value


hows = pytest.mark.parametrize("how", ["initializer", "external", "files"])


@hows
@pytest.mark.parametrize("engine", ENGINES)
def test_weights_in_the_options_replace_the_model_s(path, how, engine):
    assert_same(InferenceSession(path, engine=engine).run(None, FEEDS), [FEEDS["x"] + OLD])
    theirs, _kept = replacing(onnxruntime, how)
    assert_same(expected := onnxruntime.InferenceSession(path, theirs).run(None, FEEDS), [FEEDS["x"] + NEW])
    for given in (path, path.read_bytes()):
        session = InferenceSession(given, replacing(onnxkiln, how)[0], engine=engine)
        assert_same(session.run(None, FEEDS), expected)
        assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), expected)
    assert_same(InferenceSession(path, engine=engine).run(None, FEEDS), [FEEDS["x"] + OLD])


def test_constants_and_initializers_of_subgraphs_are_replaced_too():
    branch = graph([node("Add", "k w", "t")], outputs="t", constants={"w": OLD})
    nodes = [
        node("Constant", "", "k", value=numpy_helper.from_array(OLD)),
        node("If", "c", then_branch=branch, else_branch=branch),
    ]
    (options := onnxkiln.SessionOptions()).add_external_initializers(["k", "w"], [NEW, 2 * NEW])
    feeds = {"c": np.array(True)}
    assert_same(InferenceSession(model(nodes, feeds), options, engine="numpy").run(None, feeds), [3 * NEW])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("v", NEW, "no such initializer"),
        ("w", NEW[:1], r"expected float32 \[2\]"),
        ("w", NEW.astype(float), "has float64"),
    ],
)
def test_a_value_that_fits_no_initializer_is_refused(name, value, message):
    (options := onnxkiln.SessionOptions()).add_initializer(name, value)
    with pytest.raises(InputError, match=message):
        InferenceSession(adding(), options)
    with pytest.raises(InputError, match="already"):
        options.add_initializer(name, value)


@pytest.mark.parametrize(
    ("name", "length", "error", "message"),
    [("v.bin", 8, InputError, "external files are"), ("./w.bin", 4, ModelError, "which has 4")],
)
def test_a_file_in_memory_must_be_the_model_s_and_whole(path, name, length, error, message):
    options = onnxkiln.SessionOptions()
    options.add_external_initializers_from_files_in_memory([name], [NEW], [length])
    with pytest.raises(error, match=message):
        InferenceSession(path, options)


@hows
def test_weights_in_onnxruntime_s_own_options_are_refused(path, how):
    InferenceSession(path)  # a start from the cache must not overlook them
    options, _kept = replacing(onnxruntime, how)
    with pytest.raises(UnsupportedError, match=r"use onnxkiln\.SessionOptions"):
        InferenceSession(path, options)


@pytest.mark.parametrize(("how", "label"), [("name", "batch"), ("denotation", "data_batch")])
def test_lengths_and_threads_in_onnxruntime_s_own_options_count(how, label):
    (proto := adding()).graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    getattr(options, f"add_free_dimension_override_by_{how}")(label, 1)
    session = InferenceSession(proto, options, engine="numpy")
    assert (session.get_inputs()[0].shape, session.get_session_options().intra_op_num_threads) == ([1, 2], 3)


def test_reading_onnxruntime_s_own_options_changes_nothing(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.optimized_model_filepath = True, "optimised.onnx"
    for _ in range(2):
        with pytest.warns(UserWarning, match="has no effect"):
            session = InferenceSession(path, options, engine="numpy")
        assert session.get_inputs()[0].shape == ["batch", 2]
        Path(session.end_profiling()).unlink()
    assert (options.enable_profiling, options.optimized_model_filepath) == (True, "optimised.onnx")
    assert {file.name for file in path.parent.iterdir()} == {"m.onnx", "w.bin"}


def with_data_in(ort, folder):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return options


@pytest.mark.parametrize("engine", ENGINES)
def test_the_options_may_name_the_folder_of_the_external_data(path, engine):
    assert_same(InferenceSession(path, engine=engine).run(None, FEEDS), [FEEDS["x"] + OLD])
    (other := path.with_name("other")).mkdir()
    NEW.tofile(other / "w.bin")
    for given in (path.read_bytes(), path):
        expected = onnxruntime.InferenceSession(given, with_data_in(onnxruntime, other)).run(None, FEEDS)
        assert_same(expected, [FEEDS["x"] + NEW])
        for ort in (onnxkiln, onnxruntime):
            session = InferenceSession(given, with_data_in(ort, other), engine=engine)
            assert_same(session.run(None, FEEDS), expected)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), expected)
    assert_same(InferenceSession(path, engine=engine).run(None, FEEDS), [FEEDS["x"] + OLD])


@pytest.mark.parametrize(("location", "message"), [("w.bin", "is missing"), ("../w.bin", "outside")])
def test_external_data_must_be_in_the_folder_that_is_named(path, location, message):
    (other := path.with_name("other")).mkdir()
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    with pytest.raises(ModelError, match=message):
        InferenceSession(proto, with_data_in(onnxkiln, other))


def profiling(ort, folder):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return options


@pytest.mark.parametrize(("ort", "engine"), [(onnxkiln, "native"), (onnxruntime, "numpy")])
def test_a_profile_has_each_run_until_it_is_ended(tmp_path, ort, engine):
    session = InferenceSession(adding(), profiling(ort, tmp_path), engine=engine)
    for _ in range(3):
        assert_same(session.run(None, FEEDS), [FEEDS["x"] + OLD])
    with pytest.raises(InputError):
        session.run(None, {})
    file = Path(session.end_profiling())
    assert_same(session.run(None, FEEDS), [FEEDS["x"] + OLD])
    assert (list(tmp_path.iterdir()), session.end_profiling()) == ([file], "")
    _, *events = json.loads(file.read_text())
    assert [event["cat"] for event in events] == ["Session", "Node"] * 3
    for run, kernel in zip(events[::2], events[1::2]):
        assert (run["name"], kernel["ts"], kernel["args"]["calls"]) == ("model_run", run["ts"], 1)
        assert "(Add)" in kernel["args"]["nodes"][0]


def test_a_profile_is_finished_when_its_session_goes(tmp_path):
    InferenceSession(adding(), profiling(onnxkiln, tmp_path), engine="numpy").run(None, FEEDS)
    gc.collect()
    (file,) = tmp_path.iterdir()
    assert "model_run" in {event["name"] for event in json.loads(file.read_text())}


def test_a_profile_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="cannot write a profile"):
        InferenceSession(adding(), profiling(onnxkiln, tmp_path / "absent"), engine="numpy")


def test_a_library_of_onnxruntime_s_operators_is_refused():
    with pytest.raises(UnsupportedError, match="register_op"):
        onnxkiln.SessionOptions().register_custom_ops_library("ops.so")
