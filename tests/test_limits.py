"""Models that ask for too much are refused quickly, in a process whose memory and time are capped."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import ENGINES, assert_same, graph, ints, model, node, normal, port

import onnxkiln

X = {"x": normal(2)}
STATES = [port("i", np.int64, []), port("go", bool, []), port("s")]


def functions(depth, calls):
    proto, opsets = (
        model([node("F0", "x", domain="own")], X),
        [helper.make_opsetid("", 22), helper.make_opsetid("own", 1)],
    )
    for level in range(depth):
        names = [f"v{k}" for k in range(calls)] + ["y"]
        body = [node(f"F{level + 1}", x, y, domain="own") for x, y in pairwise(names)]
        proto.functions.append(helper.make_function("own", f"F{level}", ["v0"], ["y"], body, opsets))
    return proto


def sparse():
    proto, values = model([node("Add", "x w")], X), numpy_helper.from_array(np.float32([1]), "w")
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(ints(0)), [2**39, 2])
    )
    return proto


def nested(depth):
    """Built in place, since protobuf would not copy it either."""
    proto = model([], X)
    inner = proto.graph
    for _ in range(depth):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch").g
    return proto


def filled(*shape):
    return model(
        [node("ConstantOfShape", "shape", "c"), node("Add", "c x")], X, constants={"shape": ints(*shape)}
    )


def doubling():
    nodes = [node("Concat", f"c{i} c{i}", f"c{i + 1}", axis=0) for i in range(45)]
    return model([*nodes, node("Add", "c45 x")], X, constants={"c0": normal(4, 2)})


def endless(outputs, *nodes):
    loop = node(
        "Loop", "n _ wide", "y stack"[: 7 if "row" in outputs else 1], body=graph(nodes, STATES, outputs)
    )
    constants = {"n": np.int64(2**62), "shape": ints(10_000, 2)}
    nodes = [
        node("Expand", "x shape", "wide"),
        node("Less", "x x", "no"),
        node("ReduceMax", "no", "never", keepdims=0),
        node("Not", "never", "ever"),
        loop,
    ]
    loop.input[1] = "ever"
    return model(nodes, X, " ".join(loop.output), constants)


GREEDY = {
    "functions that multiply": (lambda: functions(40, 2), "expand to more than 500,000 nodes"),
    "deep nesting": (lambda: nested(40), "nests its subgraphs"),
    "a sparse constant": (sparse, "with its zeros"),
    "a product that overflows": (lambda: filled(2**40, 2**40, 2), "too many elements"),
    "a huge constant": (lambda: filled(2**30, 2), "memory_limit is 100000000"),
    "a constant that doubles": (doubling, "memory_limit is 100000000"),
    "a state that doubles": (lambda: endless("go t", node("Concat", "s s", "t", axis=0)), "memory_limit"),
    "a stack with no end": (lambda: endless("go s row", node("Neg", "s", "row")), "memory_limit"),
}


def refusal(name, engine):
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    options = onnxkiln.SessionOptions(memory_limit=10**8, intra_op_num_threads=1)
    with pytest.raises(onnxkiln.OnnxkilnError) as raised:
        onnxkiln.InferenceSession(GREEDY[name][0](), options, engine=engine).run(None, X)
    return str(raised.value)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_model_is_refused(name, engine):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert GREEDY[name][1] in pool.submit(refusal, name, engine).result()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_past_the_limit_leaves_the_session_usable(engine):
    proto = model(
        [node("Add", "x z")], {"x": normal(2, 1), "z": normal(2)}, shapes={"x": ["n", 1], "z": ["m"]}
    )
    session = onnxkiln.InferenceSession(proto, onnxkiln.SessionOptions(memory_limit=4000), engine=engine)
    for use in (partial(session.run, None), session.profile, lambda feeds: list(session.trace(feeds))):
        with pytest.raises(onnxkiln.OperandError, match=r"4004 bytes.*memory_limit is 4000"):
            use({"x": normal(7, 1), "z": normal(143)})
    assert_same(session.run(None, {"x": normal(10, 1), "z": normal(100)}), [normal(10, 1) + normal(100)])


def test_thousands_of_views_in_a_row_run_in_numpy():
    nodes = [
        node("Slice", f"v{i} back far back back", f"v{i + 1}")
        if i % 2
        else node("Transpose", f"v{i}", f"v{i + 1}")
        for i in range(1600)
    ]
    feeds = {"v0": normal(3, 3)}
    proto = model(nodes, feeds, "v1600", {"back": ints(-1), "far": ints(-99)})
    with pytest.raises(onnxkiln.UnsupportedError, match="too deep"):
        onnxkiln.InferenceSession(proto, engine="native")
    with pytest.warns(onnxkiln.FallbackWarning):
        assert_same(onnxkiln.InferenceSession(proto).run(None, feeds), [feeds["v0"]])  # 800 quarter turns


@pytest.fixture
def snapshot(tmp_path):
    """A model as Hugging Face's cache holds it."""
    w = np.array([1, -2, 3], ml_dtypes.int4)
    (blobs := tmp_path / "blobs").mkdir()
    proto = model([node("Cast", "w", to=1)], {}, constants={"w": w})
    onnx.save(
        proto, blobs / "1", format="protobuf", save_as_external_data=True, location="data", size_threshold=0
    )
    (blobs / "data").rename(blobs / "2")
    (folder := tmp_path / "snapshots" / "main" / "onnx").mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/1")
    (folder / "data").symlink_to("../../../blobs/2")
    return folder


def test_the_links_of_a_hugging_face_cache_load(snapshot):
    assert_same(onnxkiln.InferenceSession(snapshot / "model.onnx").run(None, {}), [np.float32([1, -2, 3])])


@pytest.mark.parametrize("target", ["../../../elsewhere", "data", "absent"])
def test_other_links_are_refused(snapshot, tmp_path, target):
    (tmp_path / "elsewhere").write_bytes(bytes(2))
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to(target)
    with pytest.raises(onnxkiln.ModelError, match="external data 'data'"):
        onnxkiln.InferenceSession(snapshot / "model.onnx", engine="numpy")
