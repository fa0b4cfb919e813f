"""The session of a wheel's model."""

from __future__ import annotations

import copy
import itertools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from onnxkiln.base import feeds, runs, stopping
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.exporting.wheel.runtime.contents import RUN, STREAM
from onnxkiln.exporting.wheel.runtime.package import Function, Package
from onnxkiln.ort.dropin import NodeArg, SessionBase, check_providers
from onnxkiln.ort.options import (
    SessionOptions,
    adopted,
    allows_fallback,
    is_foreign,
    memory_limit,
    thread_count,
)

if TYPE_CHECKING:
    from onnxkiln.streams.stream import Stream


class Session(SessionBase):
    """Each wheel has a subclass, which names its package."""

    _package: ClassVar[Package]

    def __init__(self, sess_options: SessionOptions | None = None, providers: Any = None) -> None:
        if isinstance(sess_options, str | bytes | os.PathLike):
            raise InputError(
                "the model is in the wheel, so the first argument is its SessionOptions, or None"
            )
        if is_foreign(sess_options):  # they may hold weights, which cannot be seen
            raise InputError("a wheel cannot read onnxruntime's SessionOptions; use the wheel's own")
        self._options = options = adopted(sess_options)
        if options._lengths or options._initializers or options._files:
            raise InputError("a wheel's dimensions and weights are compiled in; options cannot change them")
        if options.enable_profiling:
            warnings.warn("sess_options.enable_profiling has no effect: a wheel has no timers", stacklevel=2)
        check_providers(providers, self._may_fall_back and allows_fallback(options))
        self._threads, self._memory = thread_count(options), memory_limit(options)
        self._signature = signature = self._package.contents.signature
        self._output_names = [port.name for port in signature.outputs]
        self._positions = {name: position for position, name in enumerate(self._output_names)}
        self._run_numbers = itertools.count()
        self._functions: dict[str, Function] = {}
        self._shortcut: Callable[[Any], Any] | None = None
        # Each export has weights of its own in memory, and most users of a stream never call `run`.
        self._function(RUN if signature.stream is None else STREAM)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options,)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the named outputs, or all for None."""
        if run_options is not None:
            with stopping.watching(run_options):
                return Session.run(self, output_names, input_feed)
        if self._shortcut is not None and (
            output_names is None or (type(output_names) is list and output_names == self._output_names)
        ):
            outputs = self._shortcut(input_feed) if type(input_feed) is dict else None
            if type(outputs) is list:
                return outputs
        return self._run_with_checks(output_names, input_feed)

    def _run_with_checks(self, names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        positions, function = self._positions_of(names), self._function(RUN)
        inputs = list(feeds.checked(input_feed, self._signature.inputs, ()).values())
        if self._signature.is_seeded:
            with runs.numbered(next(self._run_numbers)):
                results = function(inputs, positions)
        else:
            results = function(inputs, positions)
        picked = [results[position] for position in positions]
        return picked if len(set(positions)) == len(positions) else list(map(copy.deepcopy, picked))

    def _positions_of(self, names: Sequence[str] | None) -> list[int]:
        if names is not None and not (
            isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        ):
            raise InputError(f"the output names must be a list of strings, or None; found {names!r}")
        for name in names or ():
            if name not in self._positions:
                raise InputError(f"the wheel has no output {name!r}; its outputs are {self._output_names}")
        return [self._positions[name] for name in names or self._output_names]

    def _function(self, export: str) -> Function:
        if export not in self._functions:
            function = Function(self._package, export, self._threads, self._memory)
            self._functions[export] = function
            if export == RUN and not self._signature.is_seeded:
                self._shortcut = function.shortcut  # which does not count its runs
        return self._functions[export]

    def stream(
        self,
        carried: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        along: Mapping[str, int] | None = None,
    ) -> Stream:
        """The stream that the wheel was built with. `carried` and `along`, if given, must be its own."""
        if (own := self._signature.stream) is None:
            raise UnsupportedError("the wheel has no stream; build it with --carry or --along")
        from onnxkiln.streams.stream import Runner, Stream

        if (carried, along) != (None, None) and (carried or {}, along or {}) != (own.carried, own.along):
            raise InputError(f"the wheel's stream has carried={own.carried} and along={own.along}")
        if initial is not None and not isinstance(initial, Mapping):
            raise InputError(
                f"`initial` must map input names to values, but it is a {type(initial).__name__}"
            )
        runner = Runner(own.plan, self._function(STREAM), self._memory, self._run_numbers)
        return Stream(runner, {**own.initial, **(initial or {})})

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg._of(port) for port in self._signature.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg._of(port) for port in self._signature.outputs]

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)
