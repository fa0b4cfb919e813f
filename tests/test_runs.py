"""A random operator with a seed draws by the number of the run, wherever the model runs."""

import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from exporting.building import run_source
from support import ENGINES, graph, model, node, port

import onnxkiln
from onnxkiln import InferenceSession, SessionOptions

NOISE = node("RandomUniform", "", "noise", shape=[4], seed=7.0)
X = {"x": np.zeros(4, np.float32)}
NOISY = model([NOISE, node("Add", "x noise")], X, shapes={"x": ["n"]})


def draws(session, feeds=X, count=4):
    return [session.run(None, feeds)[0].tolist() for _ in range(count)]


@pytest.fixture(scope="module")
def expected():
    rows = draws(InferenceSession(NOISY, engine="numpy"), count=32)
    assert np.unique(rows).size == 4 * 32
    return rows


@pytest.mark.parametrize("engine", ENGINES)
def test_every_new_session_starts_again(engine, expected, tmp_path):
    onnx.save(NOISY, path := tmp_path / "noisy.onnx")
    for _ in range(2):  # the second starts from the cache
        assert draws(session := InferenceSession(path, engine=engine)) == expected[:4]
    assert draws(pickle.loads(pickle.dumps(session))) == expected[:4]


@pytest.mark.parametrize("threads", [1, 3])
def test_monte_carlo_dropout_has_the_spread_of_its_ratio(threads):
    feeds, constants = {"x": np.ones(200_000, np.float32)}, {"r": np.float32(0.5), "t": np.array(True)}
    proto = model([node("Dropout", "x r t", seed=1)], feeds, constants=constants)
    found = draws(InferenceSession(proto, SessionOptions(intra_op_num_threads=threads)), feeds)
    assert found == draws(InferenceSession(proto, engine="numpy"), feeds)
    assert np.var(found, axis=0, ddof=1).mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_retries_other_outputs_and_traces_each_take_one_number(engine, expected):
    session, broadcast = InferenceSession(NOISY, engine=engine), {"x": X["x"][:1]}
    found = [*session.run(None, broadcast), *session.run(["noise"], X), *session.run(None, {"x": [0.0] * 4})]
    with pytest.raises(onnxkiln.InputError):
        session.run(None, {})
    session.profile(X)
    found += [list(session.trace(X))[-1].outputs["y"], *session.run(None, broadcast)]
    assert np.array_equal(found, expected[:5])


def test_all_stages_of_a_run_share_its_number(expected):
    onnxkiln.register_op("Same", domain="test.runs", rule=lambda x: (x.dtype, x.shape))(lambda x: x)
    again = node("RandomUniformLike", "same", "again", seed=7.0)
    nodes = [NOISE, node("Same", "noise", "same", domain="test.runs"), again, node("Min", "same again")]
    (proto := model(nodes, {})).opset_import.append(onnx.helper.make_opsetid("test.runs", 1))
    assert draws(InferenceSession(proto, engine="native"), {}) == expected[:4]


def test_each_iteration_of_each_run_draws_its_own():
    body = graph([NOISE], [port("i", np.int64, []), port("go", bool, [])], "go noise")
    proto = model([node("Loop", "n _", body=body)], feeds := {"n": np.array(3)})
    native, interpreted = (draws(InferenceSession(proto, engine=e), feeds) for e in ("native", "numpy"))
    assert native == interpreted
    assert np.unique(native).size == 4 * 3 * 4


@pytest.mark.parametrize("engine", ENGINES)
def test_concurrent_runs_share_out_the_numbers(engine, expected):
    session = InferenceSession(NOISY, engine=engine)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: draws(session, count=1)[0], expected))
    assert sorted(found) == sorted(expected)


def test_a_python_module_draws_what_a_session_does(expected, tmp_path):
    onnxkiln.export(NOISY, tmp_path, to="python")
    run = runpy.run_path(tmp_path / "model.py")["run"]
    assert [run(**X).tolist() for _ in range(4)] == expected[:4]


def test_each_exported_context_draws_what_a_session_does(expected, tmp_path):
    onnxkiln.export(NOISY, tmp_path, verify=True)
    program = """
        #include <stdio.h>
        #include "model.h"
        int main(void) {
          kiln_context contexts[2];
          float x[4] = {0}, y[4];
          if (model_init(&contexts[0], NULL, 0) || model_init(&contexts[1], NULL, 0)) return 1;
          for (int i = 0; i < 6; i++) {
            kiln_tensor in = {x, {i / 2 == 1 ? 1 : 4}}, out = {y, {4}}; /* 1 needs the second program */
            if (model_run(&contexts[i % 2], &in, &out)) return 1;
            printf("%a\\n", y[3]);
          }
        }
    """
    assert list(map(float.fromhex, run_source(tmp_path, program))) == [expected[i // 2][3] for i in range(6)]


def test_both_sides_of_a_comparison_draw_alike():
    assert onnxkiln.compare(NOISY, X, tolerance=0)
