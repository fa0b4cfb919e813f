import json

import numpy as np
import onnx
import pytest
from support import graph, model, node, normal, port

import onnxkiln
from onnxkiln import cli

FEEDS = {"x": normal(7, 16)}


def looping():
    inputs = [port("i", np.int64, []), port("go", bool, []), port("state")]
    body = graph([node("MatMul", "state w", "h", name="dense"), node("Tanh", "h", "next")], inputs, "go next")
    nodes = [node("Loop", "trips _ x", body=body)]
    return model(nodes, FEEDS, constants={"w": normal(16, 16), "trips": np.array(5)}, shapes={"x": ["n", 16]})


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_a_profile_counts_each_call_of_a_named_node(engine):
    profile = onnxkiln.InferenceSession(looping(), engine=engine).profile(FEEDS)
    (dense,) = (timing for timing in profile.timings if "node 'dense' (MatMul)" in timing.nodes)
    assert dense.calls == 5
    assert dense.flops == (5 * 2 * 7 * 16 * 16 if engine == "native" else None)
    assert "node 'dense' (MatMul)" in str(profile)
    assert len(json.loads(profile.chrome_trace())["traceEvents"]) == len(profile.timings)


def test_the_commands_print_their_tables(tmp_path, capsys):
    onnx.save(looping(), path := tmp_path / "net.onnx")
    cli.main(["profile", str(path), "--random", "--trace", str(tmp_path / "trace.json")])
    assert "gemm_tanh" in capsys.readouterr().out
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    cli.main(["bench", str(path), "--random", "--seconds", "0"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "p50,",
        "onnxkiln",
        "onnxruntime",
    ]
