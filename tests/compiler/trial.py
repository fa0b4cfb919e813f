"""One random graph through every engine, inference, onnxruntime and, for some, a sanitized export."""

import faulthandler
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext, suppress
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
from compiler import gradients, judge, long_sums, peer
from compiler.bounds import Undecided
from compiler.feeds import KINDS, offset, one_value, roughened
from compiler.graphs import Grower
from compiler.shrinking import all_work_shared, tiny_tiles, tuned_for
from exporting.building import SANITIZED, assert_refused, attempt, build, run
from onnxruntime.capi import onnxruntime_pybind11_state as states
from support import assert_inferred, by_onnxruntime

import onnxkiln
from onnxkiln.base import limits
from onnxkiln.compiler import target
from onnxkiln.frontend.source import read_graph

_REFUSALS = (
    states.Fail,
    states.InvalidArgument,
    states.InvalidGraph,
    states.NotImplemented,
    states.RuntimeException,
)
_SANITIZED_EVERY = 20
_LONG_SUM_EVERY = 17
_GRADIENT_EVERY = 4
_MOST_BYTES = 1 << 25
_CPUS = (*[target.this_machine(), target.AVX2] * 2, target.AVX512, target.NEON_DOT, target.BASELINE)
_CPUS += (target.WASM, target.CORTEX_M)


class Case(NamedTuple):
    name: str
    feeds: dict
    bounds: list

    def judge(self, who, results):
        judge.assert_within(f"{who} on {self.name}", results, self.bounds)


def grown(seed):
    grower = Grower(seed)
    return grower, grower.grow(6 + seed % 13)


def trial(seed, folder):
    """Raises at a wrong result. Otherwise counts who was judged, and why no more were."""
    grower, proto = grown(seed)
    graph, first = read_graph(proto), grower.feed_sets[0]
    tame = _cases(graph, {f"set {i} of tame feeds": feeds for i, feeds in enumerate(grower.feed_sets)})
    cases = tame + _cases(graph, _rough(first, KINDS, seed))
    eager = onnxkiln.InferenceSession(proto, engine="numpy")
    for case in cases:
        case.judge("the NumPy engine", eager.run(None, case.feeds))
    for feeds in grower.feed_sets:
        assert_inferred(proto, feeds, eager.run(None, feeds))
    hostile, notes = grower.hostile_feeds(0), {"NumPy", "inference", "native"}
    with tiny_tiles() if grower.style in ("layered", "image") else nullcontext(), all_work_shared():
        _natively(proto, cases, [first, hostile], seed)
        if seed % _SANITIZED_EVERY == 0:
            notes.add(_exported(proto, cases, hostile, folder))
    if seed % _GRADIENT_EVERY == 1:
        notes.add(gradients.trial(grower, proto))
    if seed % _LONG_SUM_EVERY == _LONG_SUM_EVERY - 1:
        long_trial(long_sums.CASES[seed % len(long_sums.CASES)], seed)
        notes.add("a long sum besides")
    if len(cases) < len(grower.feed_sets) + len(KINDS):
        notes.add("no verdict on some feeds")
    peers = set(_by_peer_apart(proto, grower.feed_sets))
    return Counter(notes | ({"onnxruntime"} & peers or {min(peers)}))


def long_trial(summing, seed):
    proto, feeds = long_sums.long_sum(summing, seed)
    cases = _cases(read_graph(proto), _rough(feeds, [offset, one_value], seed))
    eager = onnxkiln.InferenceSession(proto, engine="numpy")
    for case in cases:
        case.judge(f"{summing.__name__} in the NumPy engine", eager.run(None, case.feeds))
    _natively(proto, cases, [cases[0].feeds], seed, f"{summing.__name__} in the native engine")


def _rough(feeds, kinds, seed):
    rng = np.random.default_rng(seed)
    return {f"feeds with {kind.__name__}": roughened(feeds, kind, rng) for kind in kinds}


def _cases(graph, feed_sets):
    """Rough feeds may put an element on a step that decides a shape, or make a shape or a divisor invalid."""
    cases = []
    for name, feeds in feed_sets.items():
        with suppress(Undecided, onnxkiln.OperandError), limits.memory(_MOST_BYTES):
            cases.append(Case(name, feeds, judge.output_bounds(graph, feeds.values())))
    return cases


def _natively(proto, cases, repeated, seed, who="the native engine"):
    """The `repeated` feeds must give the same bits on one thread and on three."""
    with tuned_for(_CPUS[seed % len(_CPUS)]):
        one, three = (
            onnxkiln.InferenceSession(proto, onnxkiln.SessionOptions(intra_op_num_threads=n), engine="native")
            for n in (1, 3)
        )
        for case in cases:
            case.judge(who, three.run(None, case.feeds))
        for feeds in repeated:
            assert _bits(one, feeds) == _bits(three, feeds), "the result depends on the number of threads"


def _bits(session, feeds):
    """Less those inside a NaN, which follow the order in which the C compiler puts operands."""
    try:
        return [(y.shape, (y != y).tobytes(), y[y == y].tobytes()) for y in session.run(None, feeds)]
    except onnxkiln.OperandError as error:
        return str(error)


def _exported(proto, cases, hostile, folder):
    _, feeds, expected = cases[0]
    if any(x.dtype.kind == "V" for x in [*feeds.values(), *expected]):
        return "no export: .npy files lack the type"
    program = build(proto, folder, "-march=native", *SANITIZED, "-O0")
    for case in cases:
        case.judge("the export", run(program, *case.feeds.values(), outputs=len(expected)))
    done, _ = attempt(program, *hostile.values(), outputs=len(expected))
    if done.returncode:  # a refusal is one line, and names a node; a sanitizer's report does not
        assert_refused(done, "node")
    return "sanitized export"


def _by_peer_apart(proto, feed_sets):
    """Empty tensors in a Scan, among others, end onnxruntime's process."""
    with ProcessPoolExecutor(1, get_context("fork"), initializer=faulthandler.disable) as process:
        try:
            for feeds in feed_sets:
                yield process.submit(_by_peer, proto, feeds).result()
        except BrokenProcessPool:
            yield "no onnxruntime: it crashes"


def _by_peer(proto, feeds):
    """It checks the operators' definitions, which the judge shares with the engines."""
    graph = read_graph(proto)
    try:
        expected = judge.output_bounds(graph, feeds.values(), judge.PEER_SLACK)
    except Undecided:
        return "no onnxruntime: its rounding may change a shape or an index"
    if any(x.dtype.kind == "V" for x in [*feeds.values(), *expected]):
        return "no onnxruntime: its arrays lack the type"
    if objections := peer.objections(graph, feeds):
        return f"no onnxruntime: {objections[0].replace('_', ' ')}"
    try:
        results = by_onnxruntime(proto, feeds)
    except _REFUSALS as error:
        return f"no onnxruntime: it raises {type(error).__name__}"
    judge.assert_within("onnxruntime", [np.asarray(y) for y in results], expected)
    return "onnxruntime"
