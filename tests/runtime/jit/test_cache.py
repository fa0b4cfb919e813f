import json
import os
import pickle
import platform
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_same, model, node, normal

from onnxkiln import FallbackWarning, InferenceSession, ToolchainError
from onnxkiln.cli import main
from onnxkiln.runtime.jit import toolchain

FEEDS, W = {"x": normal(4, 30)}, normal(30, 20)
PROTO = model([node("MatMul", "x w")], FEEDS, constants={"w": W})
# In a process of its own, no library is loaded already.
SCRIPT = """
import sys, numpy, onnxkiln
y, = onnxkiln.InferenceSession(sys.argv[1], engine="native").run(None, {"x": numpy.ones((4, 30), "f")})
print("onnxkiln.frontend.reader" in sys.modules, y.sum())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(PROTO, "model.onnx")


def check_runs(engine):
    session = InferenceSession("model.onnx", engine=engine)
    assert_same(session.run(None, FEEDS), [FEEDS["x"] @ W], atol=1e-5)
    return session


def reads_the_model_in_a_new_process(folder):
    (path := folder.parent / "model.onnx").write_bytes(PROTO.SerializeToString())
    imported, total = subprocess.check_output([sys.executable, "-c", SCRIPT, path], text=True).split()
    assert float(total) == pytest.approx(4 * W.sum(), abs=1e-3)
    return imported == "True"


def test_a_hit_reads_no_model_and_damaged_libraries_are_built_again(folder):
    assert reads_the_model_in_a_new_process(folder)
    for path in [*folder.glob("*.so"), *folder.glob("*.entry")]:
        path.write_bytes(path.read_bytes()[:2000])
    assert reads_the_model_in_a_new_process(folder)
    assert not reads_the_model_in_a_new_process(folder)


def test_a_damaged_entry_is_replaced(folder):
    check_runs("native")
    for pattern, damage in [
        ("*.entry", lambda data: data[:20]),
        ("*.entry", lambda data: b""),
        ("*.entry", lambda data: data.replace(b"x", b"z")),
        ("*.bin", lambda data: data[:20]),
        ("*.bin", lambda data: bytes(len(data))),
    ]:
        for path in folder.glob(pattern):
            path.write_bytes(damage(path.read_bytes()))
        check_runs("native")
        assert not reads_the_model_in_a_new_process(folder)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("command", ["gcc", "nice gcc -O1"])
def test_another_compiler_gets_its_own_library(folder, monkeypatch, command):
    check_runs("native")
    before = set(folder.glob("*.so"))
    monkeypatch.setenv("ONNXKILN_CC", command)
    check_runs("native")
    assert len(set(folder.glob("*.so")) - before) == 1


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ONNXKILN_CC", "{}/absent", "cannot find the C compiler"),
        ("ONNXKILN_CC", "false", "failed"),
        ("ONNXKILN_CC", '"gcc', "closing quotation"),
    ],
)
def test_only_native_needs_a_compiler(tmp_path, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value.format(tmp_path))
    check_runs("numpy")
    with pytest.warns(FallbackWarning):
        assert message in check_runs("auto").explain()
    with pytest.raises(ToolchainError, match=message):
        check_runs("native")


def test_a_compilers_error_on_the_generated_code_is_a_bug_and_no_reason_to_fall_back(folder, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CC", "gcc -Dpitch=pitch+")
    with pytest.raises(ToolchainError, match="bug in onnxkiln"):
        InferenceSession("model.onnx", engine="auto")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lost", ["cache", "temporary folder", "files in memory"])
def test_a_session_stays_native_without_one_of_the_places_for_its_code(folder, tmp_path, monkeypatch, lost):
    session = check_runs("auto")
    (tmp_path / "file").touch()
    if lost == "cache":
        monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    elif lost == "temporary folder":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    else:
        monkeypatch.delattr(os, "memfd_create")
    assert_same(session.run(["x", "y"], FEEDS), [FEEDS["x"], FEEDS["x"] @ W], atol=1e-5)
    assert session.explain() == check_runs("auto").explain() == "native: every node runs as compiled C"


def test_no_code_is_run_from_the_cache_folder(folder):
    """So it may be mounted `noexec`."""
    sessions = [check_runs("native"), check_runs("native")]
    assert sessions and str(folder) not in Path("/proc/self/maps").read_text()


def started(folder, **options):
    (path := folder.parent / "model.onnx").write_bytes(PROTO.SerializeToString())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda: subprocess.Popen([sys.executable, "-c", SCRIPT, path], **pipes, **options)


def aged(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_several_processes_compile_one_model_at_once(folder):
    start = started(folder)
    totals = [float(process.communicate()[0].split()[1]) for process in [start() for _ in range(3)]]
    assert totals == pytest.approx([4 * W.sum()] * 3, abs=1e-3)
    assert len(list(folder.glob("*.bin"))) == 1


def test_a_scratch_folder_that_a_killed_process_left_is_removed_in_time(folder):
    (folder / "onnxkiln-scratch-abcd1234").mkdir(parents=True)
    (folder / "onnxkiln-scratch-abcd1234" / "half.bin").write_bytes(b"half")
    aged(folder, 10**6)
    check_runs("native")
    assert not list(folder.glob("onnxkiln-scratch-*"))


def test_a_full_disk_is_an_error_that_passes(folder):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    assert "ToolchainError: cannot write to the cache" in started(folder, preexec_fn=fill)().communicate()[1]
    check_runs("native")


def test_what_was_used_longest_ago_makes_room(folder, monkeypatch):
    def open_one(seed):
        w = normal(30, 4000, seed=seed)  # half a megabyte
        onnx.save(model([node("MatMul", "x w")], FEEDS, constants={"w": w}), "wide.onnx")
        session = InferenceSession("wide.onnx", engine="native")
        assert_same(session.run(None, FEEDS), [FEEDS["x"] @ w], atol=1e-4)
        return set(folder.glob("*.bin"))

    monkeypatch.setenv("ONNXKILN_CACHE_MB", "1")
    first = open_one(0)
    second = open_one(1) - first
    aged(folder, 100)
    open_one(0)
    left = open_one(2)
    assert first <= left
    assert second.isdisjoint(left)


def test_clearing_spares_other_files_and_open_sessions(folder, capsys):
    session = check_runs("native")
    (folder / "notes.c").write_text("mine")
    main(["cache", "info", "--json"])
    assert json.loads(capsys.readouterr().out)["bytes"] > W.nbytes
    main(["cache", "clear"])
    assert {path.name for path in folder.iterdir()} == {"notes.c", "last-trimmed"}
    assert_same(session.run(None, FEEDS), [FEEDS["x"] @ W], atol=1e-5)
    assert_same(session.run(["x", "y"], FEEDS)[1], FEEDS["x"] @ W, atol=1e-5)


def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(folder):
    folder.mkdir()
    folder.chmod(0o777)
    check_runs("native")
    (private,) = folder.iterdir()
    assert private.stat().st_mode & 0o777 == 0o700
    private.chmod(0o777)
    for path in private.iterdir():
        path.write_bytes(b"planted")
    check_runs("native")
    assert {path.read_bytes() for path in private.iterdir()} == {b"planted"}


def test_a_folder_of_the_users_is_no_scratch_folder(folder):
    (mine := folder / "scratch-projects").mkdir(parents=True)
    aged(folder, 3 * 24 * 3600)
    check_runs("native")
    assert mine.exists()


def test_a_new_compiler_behind_a_wrapper_is_noticed(tmp_path, monkeypatch):
    (compiler := tmp_path / "cc").write_text("#!/bin/sh")
    compiler.chmod(0o755)
    monkeypatch.setenv("ONNXKILN_CC", f"nice {compiler} -O1")
    before = toolchain.identity()
    compiler.write_text("#!/bin/sh\n# upgraded")
    assert toolchain.identity() != before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's rounding mode")
def test_constants_that_were_folded_in_another_rounding_mode_are_not_reused(folder):
    nodes = [node("Add", "one tiny", "sum"), node("Ceil", "sum", "factor"), node("Mul", "x factor")]
    constants = {"one": np.float32(1), "tiny": np.float32(1e-10)}
    onnx.save(model(nodes, FEEDS, constants=constants), "model.onnx")
    upwards = "import ctypes, numpy; ctypes.CDLL('libm.so.6').fesetround(0x800)"
    subprocess.run([sys.executable, "-c", upwards + SCRIPT, "model.onnx"], check=True)
    assert_same(InferenceSession("model.onnx").run(None, FEEDS), [FEEDS["x"]])


@pytest.mark.parametrize("is_cached", [False, True])
def test_small_external_data_may_be_deleted(folder, is_cached):
    proto = model([node("MatMul", "x w", "inner"), node("Neg", "inner")], FEEDS, constants={"w": W})
    onnx.save(proto, "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    if is_cached:
        InferenceSession("model.onnx")
    session = InferenceSession("model.onnx")
    os.remove("w.bin")
    assert_same(session.run(["inner"], FEEDS), [FEEDS["x"] @ W], atol=1e-5)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), [-FEEDS["x"] @ W], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_does_not_hold_up_a_compiler_that_is_starting(tmp_path, monkeypatch):
    piped, pipe = threading.Event(), os.pipe

    def slow_pipe():
        ends = pipe()
        piped.set()
        time.sleep(0.1)
        return ends

    monkeypatch.setattr(os, "pipe", slow_pipe)
    (compiling := threading.Thread(target=toolchain.run, args=(["true"], str(tmp_path)))).start()
    piped.wait()
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    compiling.join(30)
    is_stuck = compiling.is_alive()
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert not is_stuck
