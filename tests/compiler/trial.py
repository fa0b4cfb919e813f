"""One random graph through every engine, inference, onnxruntime and, for some, a sanitized export."""

import faulthandler
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from multiprocessing import get_context

import numpy as np
from compiler import peer
from compiler.graphs import Grower
from compiler.shrinking import all_work_shared, tiny_blocks, tuned_for
from exporting.building import SANITIZED, assert_refused, attempt, build, run
from onnxruntime.capi import onnxruntime_pybind11_state as states
from support import assert_inferred, assert_same, by_onnxruntime

import onnxkiln
from onnxkiln import target
from onnxkiln.source import read_graph

_REFUSALS = (
    states.Fail,
    states.InvalidArgument,
    states.InvalidGraph,
    states.NotImplemented,
    states.RuntimeException,
)
_SANITIZED_EVERY = 20
_CPUS = (*[target.this_machine(), target.AVX2] * 2, target.AVX512, target.NEON_DOT, target.BASELINE)


def grown(seed):
    grower = Grower(seed)
    return grower, grower.grow(6 + seed % 13)


def trial(seed, folder):
    """Raises at a disagreement. Otherwise counts what the graph was compared with, and why not with more."""
    grower, proto = grown(seed)
    eager = onnxkiln.InferenceSession(proto, engine="numpy")
    cases = [
        (feeds, eager.run(None, feeds), grower.tolerances(i)) for i, feeds in enumerate(grower.feed_sets)
    ]
    for feeds, expected, _ in cases:
        assert_inferred(proto, feeds, expected)
    hostile = grower.hostile_feeds(0)
    with tiny_blocks() if grower.style == "layered" else nullcontext(), all_work_shared():
        with tuned_for(_CPUS[seed % len(_CPUS)]):
            notes = {"inference", _natively(proto, cases, hostile)}
        if seed % _SANITIZED_EVERY == 0:
            notes.add(_exported(proto, cases, hostile, folder))
    peers = set(_by_peer_apart(proto, cases))
    return Counter(notes | ({"onnxruntime"} & peers or {min(peers)}))


def _assert_close(who, actual, expected, tolerances):
    for position, (found, wanted, tolerance) in enumerate(zip(actual, expected, tolerances, strict=True)):
        try:
            assert_same(found, wanted, rtol=0, atol=tolerance)
        except AssertionError as error:
            shapes = f"{found.dtype}{found.shape} for {wanted.dtype}{wanted.shape}"
            raise AssertionError(f"{who} differs from NumPy in output {position}, {shapes}{error}") from error


def _natively(proto, cases, hostile):
    one, three = (
        onnxkiln.InferenceSession(proto, onnxkiln.SessionOptions(intra_op_num_threads=n), engine="native")
        for n in (1, 3)
    )
    for feeds, *wanted in cases:
        _assert_close("the native engine", three.run(None, feeds), *wanted)
    for feeds in (cases[0][0], hostile):
        assert _bits(one, feeds) == _bits(three, feeds), "the result depends on the number of threads"
    return "native"


def _bits(session, feeds):
    try:
        return [(y.shape, y.tobytes()) for y in session.run(None, feeds)]
    except onnxkiln.OperandError as error:
        return str(error)


def _exported(proto, cases, hostile, folder):
    feeds, expected, _ = cases[0]
    if any(x.dtype.kind == "V" for x in [*feeds.values(), *expected]):
        return "no export: .npy files lack the type"
    program = build(proto, folder, "-march=native", *SANITIZED, "-O0")
    for feeds, *wanted in cases:
        _assert_close("the export", run(program, *feeds.values(), outputs=len(expected)), *wanted)
    done, _ = attempt(program, *hostile.values(), outputs=len(expected))
    if done.returncode:  # a refusal is one line, and names a node; a sanitizer's report does not
        assert_refused(done, "node")
    return "sanitized export"


def _by_peer_apart(proto, cases):
    """Empty tensors in a Scan, among others, end onnxruntime's process."""
    with ProcessPoolExecutor(1, get_context("fork"), initializer=faulthandler.disable) as process:
        try:
            for case in cases:
                yield process.submit(_by_peer, proto, *case).result()
        except BrokenProcessPool:
            yield "no onnxruntime: it crashes"


def _by_peer(proto, feeds, expected, tolerances):
    if any(x.dtype.kind == "V" for x in [*feeds.values(), *expected]):
        return "no onnxruntime: its arrays lack the type"
    if objections := peer.objections(read_graph(proto), feeds):
        return f"no onnxruntime: {objections[0].replace('_', ' ')}"
    try:
        results = by_onnxruntime(proto, feeds)
    except _REFUSALS as error:
        return f"no onnxruntime: it raises {type(error).__name__}"
    _assert_close("onnxruntime", [np.asarray(y) for y in results], expected, tolerances)
    return "onnxruntime"
