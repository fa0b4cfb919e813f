"""Profile a graph in either engine. The native one gets a second build, so that normal runs pay nothing."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.compiler.c.definitions import Call
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.walker import Scope, Walker
from onnxkiln.runtime.interpreter import Interpreter
from onnxkiln.runtime.native import NativeEngine
from onnxkiln.runtime.profiles import Profile, Timing
from onnxkiln.tensor import Item

_SECONDS = 0.25
_RUNS = range(3, 200)

TimedRun: TypeAlias = Callable[[Sequence[Any]], tuple[list[Any], list[Timing]]]
"""From a graph's inputs to its outputs, and where the time went. It serves one thread at a time."""


def timed_natively(graph: Graph, timed: NativeEngine) -> TimedRun:
    dispatcher = timed.dispatcher(lambda: graph)

    def run(inputs: Sequence[Any]) -> tuple[list[Any], list[Timing]]:
        for _, timers in _timers(timed):
            timers[:] = 0
        outputs = dispatcher(inputs)
        return outputs, [
            Timing(call.function, call.origins, int(count), seconds, int(flops), int(nbytes))
            for calls, timers in _timers(timed)
            for call, (count, seconds, flops, nbytes) in zip(calls, timers.tolist())
            if count
        ]

    return run


def _timers(timed: NativeEngine) -> Iterator[tuple[list[Call], Array]]:
    """Each library's calls, and its row of counters for each. Any run may add a library."""
    for library, calls in timed.builder.timed_calls.items():
        timers = (ctypes.c_double * (4 * len(calls))).in_dll(library.load(), "kiln_timers")
        yield calls, np.ctypeslib.as_array(timers).reshape(-1, 4)


@dataclass
class _Stopwatch(Walker):
    timings: dict[Node, Timing] = field(default_factory=dict)
    accounted: float = 0

    def step(self, node: Node, scope: Scope) -> Sequence[Item]:
        """A node's time leaves out that of the nodes inside it."""
        start, before = time.perf_counter(), self.accounted
        results = super().step(node, scope)
        own = time.perf_counter() - start - (self.accounted - before)
        self.accounted += own
        so_far = self.timings.get(node, Timing("", (node.label,), 0, 0))
        self.timings[node] = replace(so_far, calls=so_far.calls + 1, seconds=so_far.seconds + own)
        return results


def timed_in_numpy(graph: Graph) -> TimedRun:
    interpreter = Interpreter(graph)

    def run(inputs: Sequence[Any]) -> tuple[list[Any], list[Timing]]:
        outputs = interpreter(inputs, stopwatch := _Stopwatch())
        return outputs, list(stopwatch.timings.values())

    return run


def median_profile(timed_run: TimedRun, inputs: Sequence[Any]) -> Profile:
    timed_run(inputs)  # it may compile
    runs: list[list[Timing]] = []
    end = time.perf_counter() + _SECONDS
    while len(runs) < _RUNS.start or (len(runs) < _RUNS.stop and time.perf_counter() < end):
        runs.append(timed_run(inputs)[1])
    # Random numbers may steer a run elsewhere, so only those that went the last one's way are compared.
    alike = [run for run in runs if [t.nodes for t in run] == [t.nodes for t in runs[-1]]]
    return Profile(tuple(sorted(same, key=lambda t: t.seconds)[len(same) // 2] for same in zip(*alike)))
