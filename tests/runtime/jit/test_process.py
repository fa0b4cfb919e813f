"""What a long-lived service needs: nothing leaks, and size is no limit."""

import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import ints, model, node, normal

import onnxkiln

FEEDS = {"x": normal(1, 8)}


def held():
    """Resident megabytes, threads, open files and mappings."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return pages * os.sysconf("SC_PAGE_SIZE") >> 20, *counts, Path("/proc/self/maps").read_text().count("\n")


def assert_no_growth(before):
    megabytes, threads, files, mappings = (new - old for new, old in zip(held(), before))
    assert megabytes < 8
    assert threads <= 0
    assert files <= 0
    assert mappings < 29  # allocators add a few


def test_a_million_runs_leak_nothing():
    proto = model([node("MatMul", "x w", "h"), node("NonZero", "h")], FEEDS, "h y", {"w": normal(8, 8)})
    session = onnxkiln.InferenceSession(proto, engine="native")
    first, before = session.run(None, FEEDS), held()
    for _ in range(1_000_000):
        last = session.run(None, FEEDS)
    np.testing.assert_array_equal(last[0], first[0])
    assert_no_growth(before)


def test_no_kind_of_run_keeps_a_reference_to_a_feed():
    x, i, wrong = normal(3), ints(0), ints(7)
    session = onnxkiln.InferenceSession(model([node("Gather", "x i")], {"x": x, "i": i}), engine="native")
    before = sys.getrefcount(x), sys.getrefcount(i), sys.getrefcount(wrong)
    session.run(None, {"x": x, "i": i})
    session.run(None, {"x": x, "i": [0]})
    for other in ({"i": wrong}, {"j": i}, {"i": x}):
        with pytest.raises(onnxkiln.OnnxkilnError):
            session.run(None, {"x": x, **other})
    del other
    gc.collect()
    assert (sys.getrefcount(x), sys.getrefcount(i), sys.getrefcount(wrong)) == before


def test_failing_runs_leak_nothing():
    proto = model([node("Gather", "w x")], {"x": ints(0)}, constants={"w": normal(2, 10_000)})
    session, before = onnxkiln.InferenceSession(proto, engine="native"), held()
    for _ in range(5_000):
        with pytest.raises(onnxkiln.OperandError):
            session.run(None, {"x": ints(2)})
    assert_no_growth(before)


@pytest.mark.parametrize(("count", "width"), [(1_000, 2_000), (30, 135_000)])
def test_sessions_leak_nothing(tmp_path, count, width):
    """The larger weights are mapped, and their model's file is held open."""
    proto = model([node("MatMul", "x w")], FEEDS, constants={"w": normal(8, width)})
    (path := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())

    def use():
        return onnxkiln.InferenceSession(path, engine="native").run(None, FEEDS)[0].sum()

    assert use() == use()
    before = held()
    for _ in range(count):
        use()
    assert_no_growth(before)


def test_a_library_is_unloaded_with_its_last_session():
    def libraries():
        gc.collect()
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:onnxkiln" in line}  # by their inodes

    onnxkiln.InferenceSession(model([node("Neg", "x")], FEEDS))
    before, proto = libraries(), model([node("Softsign", "x", "h"), node("Atan", "h")], FEEDS)
    first, second = onnxkiln.InferenceSession(proto), onnxkiln.InferenceSession(proto)
    expected = first.run(None, FEEDS)
    del first
    assert len(libraries() - before) == 1
    np.testing.assert_array_equal(second.run(None, FEEDS), expected)
    del second
    assert libraries() == before


def test_eight_threads_on_one_session_get_the_bits_of_one():
    feeds = [{"x": normal(100 + 37 * i, 64, seed=i)} for i in range(8)]
    nodes = [node("MatMul", "x w", "h"), node("Softmax", "h", "p"), node("MatMul", "p w")]
    proto = model(nodes, feeds[0], constants={"w": normal(64, 64)}, shapes={"x": ["n", 64]})
    alone, shared = (
        onnxkiln.InferenceSession(proto, onnxkiln.SessionOptions(intra_op_num_threads=n)) for n in (1, 4)
    )
    expected, same = [alone.run(None, each)[0] for each in feeds], []

    def work(i):
        same.extend(np.array_equal(shared.run(None, feeds[i])[0], expected[i]) for _ in range(50))

    threads = [threading.Thread(target=work, args=[i]) for i in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert same == [True] * 400


def test_elements_past_two_to_the_31_are_found():
    """The array is never written, so its pages take no memory."""
    x = np.zeros((2**21 + 9, 1024), np.uint8)
    x[-1, 5], x[-3, 1000] = 7, 9
    nodes = [
        node("Reshape", "x flat", "all"),
        node("Gather", "all at", "picked"),
        node("ReduceMax", "x last", "rows", keepdims=0),
        node("Transpose", "x", "t"),
        node("Slice", "t tail end last", "corner"),
    ]
    feeds = {"x": x, "at": ints(x.size - 1019, -2 * 1024 - 24, 2**31)}
    constants = {"flat": ints(-1), "last": ints(-1), "tail": ints(-3), "end": ints(2**62)}
    proto = model(nodes, feeds, "picked rows corner", constants, shapes={"x": ["n", "m"]})
    picked, rows, corner = onnxkiln.InferenceSession(proto, engine="native").run(None, feeds)
    assert picked.tolist() == [7, 9, 0]
    assert rows[-3:].tolist() == [9, 0, 7]
    assert rows.sum() == 16
    np.testing.assert_array_equal(corner, x[-3:].T)
