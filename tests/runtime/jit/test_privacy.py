"""Nothing that is made from a model is open to more people, or lasts longer, than the model itself."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_same, model, node, normal

import onnxkiln
from onnxkiln import InferenceSession

X, W, SCALE = normal(4, 30), normal(30, 20), np.float32(1.2345678)
FEEDS = {"x": X}


def secret():
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h scale")]
    return model(nodes, FEEDS, constants={"w": W, "scale": SCALE})


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Lists the files in the cache and the temporary folder, but for the bridge, which is no model's."""
    InferenceSession(model([node("Neg", "x")], FEEDS), engine="native")
    (temporary := tmp_path / "written" / "tmp").mkdir(parents=True)
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "written" / "cache"))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return lambda: [Path(top, name) for top, _, names in os.walk(tmp_path / "written") for name in names]


def unpickled(folder):
    onnx.save(secret(), folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXKILN_CACHE_DIR", str(folder / "the sender's cache"))
        stored = pickle.dumps(InferenceSession(folder / "m.onnx"))
    return pickle.loads(stored)


def from_a_nameless_file(folder):
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(secret().SerializeToString())
        file.flush()
        return InferenceSession(f"/dev/fd/{file.fileno()}")


def with_an_initializer(folder):
    (proto := secret()).graph.initializer[0].raw_data = bytes(W.nbytes)
    onnx.save(proto, folder / "m.onnx")
    (options := onnxkiln.SessionOptions()).add_initializer("w", W)
    return InferenceSession(folder / "m.onnx", options)


@pytest.mark.parametrize(
    "opened",
    [
        lambda _: InferenceSession(secret().SerializeToString()),
        lambda _: InferenceSession(secret()),
        unpickled,
        from_a_nameless_file,
        with_an_initializer,
    ],
)
def test_weights_from_memory_leave_no_file(written, tmp_path, opened):
    session = opened(tmp_path)
    assert_same(session.run(None, FEEDS), [X @ W * SCALE], atol=1e-5)
    assert_same(session.run(["h"], FEEDS), [X @ W], atol=1e-5)
    assert session.profile(FEEDS).timings
    assert session.explain() == "native: every node runs as compiled C"
    assert written() == []


def test_the_tools_leave_no_file_either(written, tmp_path):
    assert onnxkiln.compare(secret(), FEEDS)
    onnxkiln.inspect(secret(), feeds=FEEDS).to_dict()
    onnxkiln.export(secret(), tmp_path / "out", verify=True, library="static")
    assert SCALE.tobytes() in (tmp_path / "out" / "libmodel.a").read_bytes()
    assert not [path for path in written() if SCALE.tobytes() in path.read_bytes()]


def test_a_kill_while_compiling_leaves_no_source(written):
    def holding_the_scale():
        found = []
        for path in written():
            with suppress(FileNotFoundError):
                contents = path.read_bytes()
                found += [path] if str(SCALE).encode() in contents or SCALE.tobytes() in contents else []
        return found

    script = "import sys, onnxkiln; onnxkiln.InferenceSession(sys.stdin.buffer.read())"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, start_new_session=True
    ) as process:
        process.stdin.write(secret().SerializeToString())
        process.stdin.close()
        while not holding_the_scale():
            assert process.poll() is None
            time.sleep(0.002)
        os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while holding_the_scale() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert holding_the_scale() == []


@pytest.mark.parametrize("private", [None, "m.onnx", "w.bin", "."])
def test_the_cache_is_readable_by_others_only_if_the_model_is(written, private):
    before = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as name:  # pytest's own folders are private
            (folder := Path(name)).chmod(0o755)
            onnx.save(secret(), folder / "m.onnx", save_as_external_data=True, location="w.bin")
            (folder / "w.bin").chmod(0o644)
            if private:
                (folder / private).chmod(0o700)
            InferenceSession(folder / "m.onnx", engine="native")
    finally:
        os.umask(before)
    readable = {path.suffix: bool(path.stat().st_mode & 0o077) for path in written() if path.stat().st_size}
    assert readable == dict.fromkeys([".bin", ".c", ".entry", ".so", ".sum"], private is None)
