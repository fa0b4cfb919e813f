"""`Stream`: one model, called again and again, with values carried from each call to the next."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxkiln.base import dtypes, feeds, limits, runs, stopping
from onnxkiln.errors import InputError, OperandError
from onnxkiln.streams.carries import Carry, FedAxis, StreamPlan, shape_at_first, steps_wanted
from onnxkiln.streams.state import State


@dataclass(frozen=True)
class Runner:
    """What the streams of one session, and of one kind, share."""

    plan: StreamPlan
    run: Callable[[Sequence[Any]], list[Any]]
    memory_limit: int
    run_numbers: Iterator[int]


class Stream:
    """From `session.stream`. Streams are independent, and `copy.copy` gives one that goes on from here."""

    def __init__(self, runner: Runner, initial: Mapping[str, Any]) -> None:
        self._runner, self._lock = runner, threading.Lock()
        carries = runner.plan.carries
        self._initial = checked_initial(carries, initial)
        self._varies_in_size = any(carry.store is None and not _is_fixed(carry) for carry in carries)
        self._plain = {name: position for position, name in enumerate(runner.plan.plain)}
        self._carried = {carry.output: i for i, carry in enumerate(carries)}
        self._state: State | None = None
        """None until the first call, whose feeds may decide the length of the batch."""
        self._was_cut_short = False
        """Whether the last call failed, and so may have left anything in the mirrors."""
        self._first_state({})

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As `session.run`, without the carried inputs. A call that fails leaves the state as it was.

        A carried output that is asked for is copied, as they all are for None.
        """
        if run_options is not None:
            with stopping.watching(run_options):
                return self.run(output_names, input_feed)
        names, given = self._checked_names(output_names), self._checked_feeds(input_feed)
        with self._lock:
            state = self._state or self._first_state(given)
            if self._was_cut_short:
                state = state.with_new_mirrors()
            self._was_cut_short = True
            results, state = self._advance(state, list(given.values()))
            outputs = self._picked(names, results, state)
            self._state, self._was_cut_short = state, False
        return outputs

    def state(self) -> dict[str, Any]:
        """Copies of the carried values, by the names of the inputs that they feed."""
        with self._lock:
            state = self._state or self._first_state({})
            copies = state.copies(range(len(state.carries)))
        return {carry.port.name: dtypes.unboxed(value) for carry, value in zip(state.carries, copies)}

    def reset(self) -> None:
        """Go back to the first values."""
        with self._lock:
            self._state = None

    def copy(self) -> Self:
        other = object.__new__(type(self))
        with self._lock:
            state = self._state and self._state.copy(self._runner.memory_limit)
        vars(other).update(vars(self), _lock=threading.Lock(), _state=state)
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled; keep its state(), and pass that as `initial`")

    def _advance(self, state: State, fed: list[Any]) -> tuple[list[Any], State]:
        runner = self._runner
        numbered = runs.numbered(next(runner.run_numbers)) if runner.plan.is_seeded else nullcontext()
        with numbered, limits.memory(runner.memory_limit):
            while True:
                try:
                    results = runner.run([*fed, *state.values, *state.buffers, *state.mirrors])
                    break
                except OperandError as error:
                    if (steps := steps_wanted(error)) is None:
                        raise
                state = state.with_room(steps, runner.memory_limit)
        state = state.advanced(results[len(self._plain) :])
        if self._varies_in_size:
            state.check_size(runner.memory_limit)
        return results, state

    def _picked(self, names: Sequence[str], results: list[Any], state: State) -> list[Any]:
        carried = [self._carried[name] for name in names if name not in self._plain]
        copies = iter(state.copies(carried) if carried else ())
        picked = (results[self._plain[name]] if name in self._plain else next(copies) for name in names)
        outputs = list(map(dtypes.unboxed, picked))
        return outputs if len(set(names)) == len(names) else [deepcopy(each) for each in outputs]

    def _first_state(self, given: Mapping[str, Any]) -> State:
        carries = self._runner.plan.carries
        values = [
            self._initial[name] if (name := carry.port.name) in self._initial else _first_value(carry, given)
            for carry in carries
        ]
        return State.of(carries, values, self._runner.memory_limit)

    def _checked_names(self, names: Sequence[str] | None) -> Sequence[str]:
        outputs = self._runner.plan.outputs
        if names is not None and not isinstance(names, list | tuple):
            raise InputError(f"the output names must be a list of strings, or None; found {names!r}")
        for name in names or ():
            if name not in outputs:
                raise InputError(f"the stream has no output {name!r}; its outputs are {list(outputs)}")
        return names or outputs

    def _checked_feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        plan = self._runner.plan
        try:
            return feeds.checked(given, plan.fed, ())
        except InputError:
            for name in (carry.port.name for carry in plan.carries):
                if isinstance(given, Mapping) and name in given:
                    raise InputError(
                        f"the input '{name}' is carried; give its first value in `initial`"
                    ) from None
            raise


def _is_fixed(carry: Carry) -> bool:
    return carry.port.shape is not None and all(isinstance(length, int) for length in carry.port.shape)


def checked_initial(carries: Sequence[Carry], initial: Mapping[str, Any]) -> dict[str, Any]:
    names = [carry.port.name for carry in carries]
    for name in initial:
        if name not in names:
            raise InputError(f"`initial` has {name!r}, which is not carried; the carried inputs are {names}")
    for name, carry in zip(names, carries):
        is_open = carry.first is None and (carry.first_shape is None or None in carry.first_shape)
        if is_open and name not in initial:
            raise InputError(
                f"the model does not decide the first shape of '{name}'; give its value in `initial`"
            )
    return deepcopy(
        feeds.checked(initial, [carry.port for carry in carries if carry.port.name in initial], ())
    )


def _first_value(carry: Carry, given: Mapping[str, Any]) -> Any:
    if carry.first is None:
        assert isinstance(carry.port.type, np.dtype)
        return np.full(shape_at_first(carry, given), "" if carry.port.type.hasobject else 0, carry.port.type)
    shape = list(carry.first.shape)
    for axis, length in enumerate(carry.first_shape or ()):
        if isinstance(length, FedAxis) and shape[axis] == 1 and length.name in given:
            shape[axis] = given[length.name].shape[length.axis]
    return np.ascontiguousarray(np.broadcast_to(carry.first, shape)).reshape(shape)
