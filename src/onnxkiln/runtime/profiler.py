"""Profile a graph in either engine. The native one gets a second build, so that normal runs pay nothing."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.compiler.c.definitions import Call
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.walker import Scope, Walker
from onnxkiln.runtime.native import NativeEngine
from onnxkiln.runtime.profiles import Profile, Timing
from onnxkiln.tensor import Item

_SECONDS = 0.25
_RUNS = range(3, 200)


def native_profile(graph: Graph, inputs: Sequence[Any], timed: NativeEngine) -> Profile:
    run = timed.dispatcher(lambda: graph)
    run(inputs)
    libraries: list[tuple[list[Call], Array]] = []
    for library, calls in timed.builder.timed_calls.items():
        timers = (ctypes.c_double * (4 * len(calls))).in_dll(library.load(), "kiln_timers")
        libraries.append((calls, np.ctypeslib.as_array(timers).reshape(-1, 4)))

    def measure() -> Iterator[Timing]:
        for _, timers in libraries:
            timers[:] = 0
        run(inputs)
        for calls, timers in libraries:
            for call, (count, seconds, flops, nbytes) in zip(calls, timers.tolist()):
                if count:
                    yield Timing(call.function, call.origins, int(count), seconds, int(flops), int(nbytes))

    return _medians(measure)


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


def eager_profile(graph: Graph, inputs: Sequence[Any]) -> Profile:
    def measure() -> Iterator[Timing]:
        stopwatch = _Stopwatch()
        stopwatch.run_on(graph, inputs)
        yield from stopwatch.timings.values()

    return _medians(measure)


def _medians(measure: Callable[[], Iterator[Timing]]) -> Profile:
    runs: list[list[Timing]] = []
    end = time.perf_counter() + _SECONDS
    while len(runs) < _RUNS.start or (len(runs) < _RUNS.stop and time.perf_counter() < end):
        runs.append(list(measure()))
    # Random numbers may steer a run elsewhere, so only those that went the last one's way are compared.
    alike = [run for run in runs if [t.nodes for t in run] == [t.nodes for t in runs[-1]]]
    return Profile(tuple(sorted(same, key=lambda t: t.seconds)[len(same) // 2] for same in zip(*alike)))
