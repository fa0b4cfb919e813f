"""The native engine on Windows. On Linux, `make test-windows` runs this under Wine."""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from exporting import test_toolchains
from support import assert_same, by_onnxruntime, check, graph, model, node, normal, port

import onnxkiln
from onnxkiln import InferenceSession, OperandError, RunOptions, SessionOptions, TerminatedError
from onnxkiln.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

ROOT = Path(__file__).parents[3]
DIGITS, SILERO = ROOT / "examples" / "digits.onnx", ROOT / "build" / "models" / "silero-vad-6.3.onnx"
FEEDS = {"x": normal(2, 8)}
FUNCTIONS = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor Gelu IsInf IsNaN Log Round
    Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"""


def native(path, threads=0):
    return InferenceSession(path, SessionOptions(intra_op_num_threads=threads), engine="native")


def thread_count():
    system, of_threads, count = ctypes.WinDLL("kernel32"), 4, 0
    snapshot = ctypes.c_void_p(system.CreateToolhelp32Snapshot(of_threads, 0))
    entry = (ctypes.c_uint32 * 7)(28)  # a THREADENTRY32, whose fourth field is the process
    found = system.Thread32First(snapshot, entry)
    while found:
        count += entry[3] == os.getpid()
        found = system.Thread32Next(snapshot, entry)
    system.CloseHandle(snapshot)
    return count


def test_the_digits_model_agrees_with_onnxruntime():
    feeds = {"images": np.abs(normal(500, 8, 8))}
    assert_same(native(DIGITS).run(None, feeds), by_onnxruntime(onnx.load(DIGITS), feeds), atol=1e-5)


@pytest.mark.skipif(not SILERO.exists(), reason="scripts/wine.py downloads the model")
@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_silero_agrees_with_onnxruntime_from_block_to_block(rate, samples):
    session, proto = native(SILERO), onnx.load(SILERO)
    ours = theirs = [None, np.zeros((2, 1, 128), np.float32)]
    for block in normal(5, 1, samples) / 10:
        ours = session.run(None, {"input": block, "state": ours[1], "sr": np.array(rate)})
        theirs = by_onnxruntime(proto, {"input": block, "state": theirs[1], "sr": np.array(rate)})
        assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
    assert "NumPy" not in session.explain()


def test_every_kind_of_kernel_runs():
    proto, expected = test_toolchains.everything()
    assert_same(native(proto, 3).run(None, test_toolchains.FEEDS), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (19,)])
def test_the_c_library_has_every_function(dtype, shape):
    feeds = {"x": np.full(shape, 0.7, dtype)}
    nodes = [node(name, "x", name) for name in FUNCTIONS.split()]
    nodes += [node("Pow", "x Exp", "Pow"), node("Mod", "Exp x", "Mod", fmod=1)]
    nodes += [node("Mul", "Sin Cos", "both"), node("Cast", "x", "half", to=10)]
    proto = model(nodes, feeds, f"{FUNCTIONS} Pow Mod both half")
    check(proto, feeds, InferenceSession(proto, engine="numpy").run(None, feeds), engines=["native"])


def test_a_fourier_transform_of_any_length_runs():
    feeds = {"x": normal(2, 74, 2)}
    check(model([node("DFT", "x")], feeds, shapes={"x": [2, "n", 2]}), feeds, atol=1e-3, engines=["native"])


def test_workers_start_and_give_the_bits_of_one_thread_also_after_a_sleep():
    feeds = {"images": np.abs(normal(4000, 8, 8))}
    expected, session = native(DIGITS, 1).run(None, feeds), native(DIGITS, 64)
    before = thread_count()
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, feeds), expected)
        time.sleep(0.1)
    assert thread_count() > before


def test_a_message_from_c_has_its_numbers():
    feeds = {"x": normal(3), "i": np.array([-(2**40)])}
    with pytest.raises(OperandError, match=f"index {-(2**40)}"):
        native(model([node("Gather", "x i")], feeds)).run(None, feeds)


def test_a_loop_can_be_stopped():
    ports = [port("i", np.int64, []), port("go", bool, []), port("s", np.float32)]
    loop = node("Loop", "trips _ x", body=graph([node("Sin", "s", "next")], ports, "go next"))
    session, options = native(model([loop], FEEDS, constants={"trips": np.int64(2**60)})), RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(TerminatedError):
        session.run(None, FEEDS, options)


def test_kernels_are_timed():
    assert native(model([node("Neg", "x")], FEEDS)).profile(FEEDS).timings


@pytest.mark.parametrize("options", [["--threads", "2"], ["--single-header"]])
def test_an_export_is_verified(tmp_path, options):
    assert not main(["compile", str(DIGITS), "-o", str(tmp_path), "--verify", *options])
    assert (tmp_path / "digits.h").exists()


def test_the_cache_copes_with_weights_that_are_mapped(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(folder := tmp_path / "a caché"))
    w = normal(8, 140_000)
    onnx.save(model([node("MatMul", "x w")], FEEDS, constants={"w": w}), path := tmp_path / "m.onnx")
    native(path)
    mapping = native(path)
    for entry in folder.glob("*.entry"):
        entry.unlink()
    sessions = [mapping, native(path)]  # which writes the weights again
    assert len(list(folder.glob("*.entry"))) == 2
    main(["cache", "clear"])
    assert "are in use" in capsys.readouterr().out
    for session in [*sessions, native(path)]:
        assert_same(session.run(None, FEEDS), [FEEDS["x"] @ w], atol=1e-4)


def test_a_librarys_file_goes_with_its_last_session():
    def files():
        gc.collect()
        return set(Path(tempfile.gettempdir()).glob("onnxkiln-scratch-*/*.dll"))

    native(DIGITS)
    before, session = files(), native(model([node("Abs", "x")], FEEDS))
    assert len(files() - before) == 1
    del session
    assert files() == before


@pytest.mark.parametrize("end", ["pass", "os._exit(0)"])
def test_no_library_outlasts_its_process(tmp_path, end):
    (temporary := tmp_path / "it's 100% temporäry").mkdir()
    script = f"""import os, sys, onnxkiln
session = onnxkiln.InferenceSession(sys.argv[1], engine="native")
assert os.listdir(os.environ["TMPDIR"])
{end}"""
    environment = os.environ | {
        "TMPDIR": str(temporary),
        "PYTHONPATH": str(Path(onnxkiln.__file__).parents[1]),
    }
    subprocess.run([sys.executable, "-c", script, DIGITS], env=environment, check=True)
    deadline = time.monotonic() + 60
    while os.listdir(temporary) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert os.listdir(temporary) == []
