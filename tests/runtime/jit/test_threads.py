import ctypes
import multiprocessing
import os
import platform
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import model, node, normal

from onnxkiln import InferenceSession, SessionOptions
from onnxkiln.runtime.jit import library

X = normal(6, 16, 40, 40)


def open_session(threads):
    nodes = [
        node("Conv", "x w", "c", pads=[1] * 4),
        node("ConvTranspose", "c w", "t", strides=[2, 2]),
        node("Softmax", "t"),
        node("ReduceSum", "t", "total"),
    ]
    constants, shapes = {"w": normal(16, 16, 3, 3)}, {"x": ["batch", *X.shape[1:]]}
    proto = model(nodes, {"x": X}, "y total", constants, shapes=shapes)
    return InferenceSession(proto, SessionOptions(intra_op_num_threads=threads), engine="native")


def bits(session, batch=6):
    return [y.tobytes() for y in session.run(None, {"x": X[:batch]})]


def test_results_are_bit_identical_for_any_number_of_threads():
    one, two, three = (bits(open_session(threads)) for threads in (1, 2, 3))
    assert one == two == three


def test_python_threads_share_a_session():
    session, batches = open_session(2), [1, 6, 3, 2] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: bits(session, batch), batches))
    assert results == [bits(session, batch) for batch in batches]


def holds_in_a_fork(claim):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not claim()), daemon=True)
    child.start()
    child.join(60)
    return child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_session_survives_a_fork():
    session = open_session(3)
    expected = bits(session)
    assert holds_in_a_fork(lambda: bits(session) == expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_leave_signals_to_the_programs_own_threads():
    """In a fork, no other library has threads."""
    session = open_session(3)

    def claim():
        bits(session)
        workers = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
        masks = [int(re.search(r"SigBlk:\s*(\w+)", (w / "status").read_text())[1], 16) for w in workers]
        blocked = [mask >> (signal.SIGTERM - 1) & 1 for mask in masks]
        return blocked == [1, 1] and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])

    assert holds_in_a_fork(claim)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_second_thread_that_loads_the_bridge_leaves_the_pool_alone():
    session = open_session(3)

    def claim():
        before = bits(session), sorted(os.listdir("/proc/self/task"))
        library._start_bridge()  # as a thread does that found it not started yet
        return (bits(session), sorted(os.listdir("/proc/self/task"))) == before

    assert holds_in_a_fork(claim)


def test_workers_round_as_the_calling_thread_does():
    one, three = open_session(1), open_session(3)
    nearest, libm = bits(three), ctypes.CDLL("libm.so.6")
    libm.fesetround({"x86_64": 0xC00, "aarch64": 0xC00000}[platform.machine()])  # towards zero
    try:
        expected, found = bits(one), [bits(three) for _ in range(3)]
    finally:
        libm.fesetround(0)
    assert expected != nearest
    assert found == [expected] * 3
    assert bits(three) == nearest


def test_other_python_threads_run_during_a_call():
    """With a switch interval this long, the waiting thread gets its turn only if the call gives it one."""
    session, feeds = open_session(1), {"x": X}
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(session.run(None, feeds) and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
