"""Runs fit the small stacks that threads get from musl, audio hosts and coroutine libraries."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import ML, model, node, normal, program

import onnxkiln

MOST_BYTES = 32 * 1024
ON_A_SMALL_STACK = """
import sys, threading, numpy, onnxkiln
options = onnxkiln.SessionOptions(intra_op_num_threads=int(sys.argv[1]))
session = onnxkiln.InferenceSession("net.onnx", options, engine="native")
threading.stack_size(128 * 1024)
feeds = dict(numpy.load("feeds.npz"))
threading.Thread(target=lambda: numpy.save("y", *session.run(None, feeds))).start()
"""


def forest(dtype, trees=40, depth=7):
    rng, splits = np.random.default_rng(0), 2**depth - 1
    tree, split = np.divmod(np.arange(trees * splits), splits)
    links = {}
    for side, child in (("true", 2 * split + 1), ("false", 2 * split + 2)):
        is_leaf = child >= splits
        links[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        links[f"nodes_{side}nodeids"] = (child + tree * splits + is_leaf * (tree - splits)).tolist()
    leaves = trees * (splits + 1)
    ensemble = node(
        "TreeEnsemble",
        "x",
        domain=ML,
        n_targets=1,
        tree_roots=list(range(0, trees * splits, splits)),
        nodes_featureids=rng.integers(8, size=tree.size).tolist(),
        nodes_modes=numpy_helper.from_array(np.zeros(tree.size, np.uint8)),
        nodes_splits=numpy_helper.from_array(normal(tree.size, dtype=dtype)),
        leaf_targetids=[0] * leaves,
        leaf_weights=numpy_helper.from_array(normal(leaves, dtype=dtype)),
        **links,
    )
    x = normal(5000, 8, dtype=dtype)
    return model([ensemble], {"x": x}, ml_opset=5, shapes={"x": ["rows", 8]}), x


def many_steps(dtype, count=40):
    """Each layer has a length of its own, which the main function works out."""
    nodes, x = [], normal(1, 8, dtype=dtype)
    for i in range(count):
        nodes.append(node("Concat", f"{f'h{i - 1}' if i else 'x'} x", f"c{i}", axis=0))
        nodes.append(node("CumSum", f"c{i} one", f"h{i}"))
    return model(nodes, {"x": x}, f"h{i}", {"one": np.array(1)}, shapes={"x": ["rows", 8]}), x


def many_functions(dtype, count=60):
    """They all fuse into one kernel."""
    ops = [("Sin", ""), ("Pow", " h0"), ("Asinh", "")] * (count // 3)
    nodes = [node(op, f"h{i}{more}", f"h{i + 1}") for i, (op, more) in enumerate(ops)]
    x = normal(9, dtype=dtype)
    return model(nodes, {"h0": x}, f"h{count}", shapes={"h0": ["n"]}), x


def on_a_small_stack(folder, proto, feeds, threads=1):
    onnx.save(proto, folder / "net.onnx")
    np.savez(folder / "feeds.npz", **feeds)
    subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK, str(threads)], cwd=folder, check=True)
    return np.load(folder / "y.npy")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_forest_runs_on_a_small_stack(tmp_path, dtype, threads):
    proto, x = forest(dtype)
    (expected,) = onnxkiln.InferenceSession(proto, engine="numpy").run(None, {"x": x})
    np.testing.assert_allclose(on_a_small_stack(tmp_path, proto, {"x": x}, threads), expected, atol=1e-4)


def test_a_thousand_inputs_run_on_a_small_stack(tmp_path):
    feeds = {f"x{i}": np.array(i) for i in range(1200)}
    assert on_a_small_stack(tmp_path, model([node("Add", "x1 x1199")], feeds), feeds) == 1200


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("make", [forest, many_steps, many_functions])
def test_the_compiler_reports_small_frames_for_the_widest_vectors(tmp_path, make, compiler):
    onnxkiln.export(make(np.float64)[0], tmp_path, name="net", target="avx512", threads=2)
    flags = ["-O2", "-fstack-usage", *["-march=skylake-avx512"] * (platform.machine() == "x86_64")]
    subprocess.run([program(compiler), *flags, "-c", "net.c"], cwd=tmp_path, check=True)
    frames = [line.split("\t") for line in Path(tmp_path, "net.su").read_text().splitlines()]
    assert "dynamic" not in [kind for *_, kind in frames]
    # No function calls itself, so all the frames together bound the deepest call.
    assert 0 < sum(int(nbytes) for _, nbytes, _ in frames) <= MOST_BYTES, frames
