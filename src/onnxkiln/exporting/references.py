"""The NumPy engine as the reference for an export: calls that the model accepts, and what they give."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import InputError, OperandError
from onnxkiln.exporting.state import ExportedStream
from onnxkiln.exporting.state_bounds import LEAST_SPARE
from onnxkiln.frontend.graph import Graph
from onnxkiln.runtime.interpreter import Interpreter
from onnxkiln.streams.stream import Runner, Stream

_LEAST_CALLS = 2
_USUAL_CALLS = 4
_MOST_CALLS = 64
_NO_LIMIT = 2**62

Calls: TypeAlias = list[list[Any]]
"""For each call, its inputs or its outputs."""
Maker: TypeAlias = Callable[[int], dict[str, Any]]
"""From a seed to the inputs that are not given."""


class ReferenceModel:
    def __init__(self, graph: Graph) -> None:
        self.inputs, self._engine = graph.inputs, Interpreter(graph)

    def __call__(self, calls: Calls) -> Calls:
        return [self._engine(inputs) for inputs in calls]

    def example(self, given: Mapping[str, Any], made: Maker) -> tuple[Calls, Calls]:
        feeds = {**given, **made(0)}
        calls = [[feeds[port.name] for port in self.inputs]]
        return calls, self(calls)


class ReferenceStream:
    """It feeds whole values back, so it shares no store and no window with the export."""

    def __init__(self, exported: ExportedStream) -> None:
        self._exported, streaming = exported, replace(exported.streaming, in_place=False)
        self._plan = streaming.plan()
        self.inputs, self._engine = self._plan.fed, Interpreter(streaming.graph(self._plan))

    def __call__(self, calls: Calls) -> Calls:
        stream, names = self._open(), [port.name for port in self.inputs]
        return [stream.run(self._exported.shown, dict(zip(names, inputs))) for inputs in calls]

    def example(self, given: Mapping[str, Any], made: Maker) -> tuple[Calls, Calls]:
        """Several calls, or as many of them as the model and the capacity allow."""
        stream, calls, results = self._open(), Calls(), Calls()
        for number in range(self._call_count({**given, **made(0)})):
            failures = []
            for feeds in _variants(self._plan.fed, {**given, **made(number)}, number + 1):
                try:
                    outputs = (attempt := stream.copy()).run(self._exported.shown, feeds)
                    self._check_capacity(attempt, feeds)
                except (InputError, OperandError) as error:
                    failures.append(error)
                    continue
                stream = attempt
                calls.append([feeds[port.name] for port in self.inputs])
                results.append(outputs)
                break
            else:
                if len(calls) < _LEAST_CALLS:
                    raise OperandError(f"in call {number + 1}: {failures[0]}")
                break
        return calls, results

    def _open(self) -> Stream:
        return Stream(Runner(self._plan, self._engine, _NO_LIMIT, itertools.count()), self._exported.initial)

    def _block(self, feeds: Mapping[str, Array]) -> int:
        return max(
            (feeds[name].shape[axis] for name, axis in self._exported.streaming.request.along), default=0
        )

    def _call_count(self, feeds: Mapping[str, Array]) -> int:
        """Enough to move each history back in its store, within reason."""
        lengths = ((x.port.shape or ())[x.store.axis] for x in self._exported.stored if x.store)
        steps = max((n + LEAST_SPARE for n in lengths if isinstance(n, int)), default=0)
        return min(_USUAL_CALLS + steps // max(self._block(feeds), 1), _MOST_CALLS)

    def _check_capacity(self, stream: Stream, feeds: Mapping[str, Array]) -> None:
        if (capacity := self._exported.capacity) is None:
            return
        values = stream.state()
        growing = (x for x in self._exported.stored if x.grows)
        lengths = [values[x.port.name].shape[x.store.axis] for x in growing if x.store]
        if max([self._block(feeds), *lengths]) > capacity:
            raise OperandError(f"the capacity of {capacity} steps is used up")


def _variants(ports: Sequence[Port], feeds: dict[str, Array], times: int) -> Iterator[dict[str, Array]]:
    """The feeds, and then with one free axis so many times as long, as a mask over all the calls has."""
    yield feeds
    for port in ports if times > 1 else ():
        for axis, length in enumerate(port.shape or ()):
            if not isinstance(length, int):
                yield feeds | {port.name: np.concatenate([feeds[port.name]] * times, axis)}
