"""`InferenceSession`. The engines are imported when needed, so that a start from the cache is quick."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from onnxkiln.base import dtypes, feeds, limits, runs, stopping
from onnxkiln.errors import InputError, ModelError
from onnxkiln.frontend.source import Model, Source
from onnxkiln.inference.outputs import completed_outputs, have_gaps
from onnxkiln.ort import seeding
from onnxkiln.ort.dropin import ModelMetadata, NodeArg, SessionBase, check_providers
from onnxkiln.ort.options import (
    SessionOptions,
    adopted,
    allows_fallback,
    data_folder,
    is_foreign,
    memory_limit,
    thread_count,
)
from onnxkiln.runtime.dispatch import Dispatcher, Key
from onnxkiln.runtime.jit import entries
from onnxkiln.runtime.jit.entries import Signature
from onnxkiln.runtime.jit.library import compiling_bridge
from onnxkiln.runtime.native import NativeEngine
from onnxkiln.streams.carries import StreamPlan
from onnxkiln.streams.opening import Request, Streaming
from onnxkiln.streams.stream import Runner, Stream

if TYPE_CHECKING:
    from onnxkiln.base.dtypes import Port
    from onnxkiln.frontend.graph import Graph
    from onnxkiln.runtime.interpreter import Interpreter
    from onnxkiln.runtime.profiler import TimedRun
    from onnxkiln.runtime.profiles import Profile
    from onnxkiln.runtime.recording import Recorder
    from onnxkiln.runtime.stepping import Step

ENGINES = ("auto", "native", "numpy")
_PICKLE_FORMAT = 1


class InferenceSession(SessionBase):
    """A model, ready to run. Threads may share one, and it pickles.

    `engine="native"` runs all numeric work as compiled C, or raises `UnsupportedError`. `"numpy"`
    interprets, and needs no compiler. `"auto"` is native wherever it can be and NumPy for the rest.

    A `torch.nn.Module` needs `example_inputs`: a tensor, or a tuple or dictionary of its arguments.
    `dynamic_shapes` is passed on to `torch.onnx.export`.

    The other arguments are for onnxruntime's sake. `path_or_bytes` is its name for the model. Everything runs
    on the CPU, so other `providers` give a warning, or without `enable_fallback` an error.
    """

    def __init__(
        self,
        model: Model = None,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        engine: str = "auto",
        *,
        example_inputs: Any = None,
        dynamic_shapes: Any = None,
        path_or_bytes: Model = None,
        provider_options: Sequence[Any] | None = None,
        disabled_optimizers: Any = None,
        enable_fallback: bool = True,
    ) -> None:
        if isinstance(engine, list | tuple | None):  # onnxruntime has provider_options in this place
            engine = "auto"
        if engine not in ENGINES:
            raise InputError(f"the engine is {engine!r}; expected one of {', '.join(map(repr, ENGINES))}")
        options = adopted(sess_options)
        self._may_fall_back = bool(enable_fallback) and allows_fallback(options)
        check_providers(providers, self._may_fall_back)
        source = Source.of(path_or_bytes if model is None else model, example_inputs, dynamic_shapes)
        if folder := data_folder(options):
            source = replace(source, data_folder=folder)
        if is_foreign(sess_options):
            options._lengths = source.overrides_in(sess_options)
        if options._initializers or options._files:
            source = source.with_weights(dict(options._initializers), dict(options._files))
        if options._lengths:
            source = replace(source, overrides=options._lengths)
        self._open(source, options, engine)

    def _open(self, source: Source, options: SessionOptions, engine: str) -> None:
        if (seed := seeding.current()) is not None:
            source = source.with_seed(seed)
        self._source, self._options, self._engine = source, options, engine
        self._threads, self._memory = thread_count(options), memory_limit(options)
        self._native = NativeEngine(
            source, self._threads, engine == "native", self._memory, caches_plans=True, warns=True
        )
        self._runs: dict[tuple[tuple[str, ...], tuple[str, ...]], Interpreter | Dispatcher] = {}
        self._runners: dict[Request, Runner] = {}
        self._run_numbers = itertools.count()
        stored = None if engine == "numpy" else entries.load(source, "signature", self._native.weights)
        with compiling_bridge() if engine != "numpy" and stored is None else nullcontext():
            self._signature = stored if isinstance(stored, Signature) else _signature_in(source)
            self._output_names = [port.name for port in self._signature.outputs]
            run = self._run_for(tuple(self._output_names), ())
        if engine != "numpy" and stored is None:
            entries.store(source, "signature", self._signature, self._native.weights)
        # It does not count its runs, as operators with a seed need.
        self._untimed_shortcut = (
            run.shortcut if isinstance(run, Dispatcher) and not self._signature.is_seeded else None
        )
        self._recorder = self._new_recorder() if options.enable_profiling else None
        self._shortcut = None if self._recorder else self._untimed_shortcut

    @property
    def _model_path(self) -> str | None:
        """onnxruntime's is private too, but optimum reads it."""
        return None if self._source.path is None else str(self._source.path)

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, and no code: the process that loads it compiles for its own CPU."""
        return {
            "format": _PICKLE_FORMAT,
            "model": self._source.data,
            "external": self._source.external_data(),
            "overrides": self._source.overrides,
            "engine": self._engine,
            "threads": self._options.intra_op_num_threads,
            "memory_limit": self._options.memory_limit,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ModelError(f"the pickled session has format {state['format']}, and needs a newer onnxkiln")
        source = Source(state["model"], overrides=state["overrides"], attached=state["external"])
        options = SessionOptions(
            intra_op_num_threads=state["threads"],
            memory_limit=state["memory_limit"],
            _lengths=state["overrides"],
        )
        self._open(source, options, state["engine"])

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the named values, which may be any in the main graph, or all outputs for None."""
        if run_options is not None:
            with stopping.watching(run_options):
                return InferenceSession.run(self, output_names, input_feed)
        if self._shortcut is not None and (
            output_names is None or (type(output_names) is list and output_names == self._output_names)
        ):
            outputs = self._shortcut(input_feed) if type(input_feed) is dict else None
            if type(outputs) is list:
                return outputs
        return self._run_with_checks(output_names, input_feed)

    def _run_with_checks(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        if output_names is not None and not (
            isinstance(output_names, list | tuple) and all(isinstance(n, str) for n in output_names)
        ):
            raise InputError(f"the output names must be a list of strings, or None; found {output_names!r}")
        names = list(output_names or self._output_names)
        given = feeds.checked(input_feed, self._signature.inputs, self._signature.overridable)
        inputs, overridden = list(given.values()), tuple(given)[len(self._signature.inputs) :]
        if not self._signature.is_seeded:
            return self._compute(names, inputs, overridden)
        with runs.numbered(next(self._run_numbers)):
            return self._compute(names, inputs, overridden)

    def _compute(self, names: list[str], inputs: list[Any], overridden: tuple[str, ...]) -> list[Any]:
        """One plan serves any choice of the declared outputs, so that none waits for a compiler."""
        positions = [self._output_positions.get(name, -1) for name in names]
        with limits.memory(self._memory):
            if (recorder := self._recorder) is not None:
                results = recorder.run(tuple(names), overridden, inputs)
            elif self._engine == "numpy" or -1 in positions:
                results = self._run_for(tuple(names), overridden)(inputs)
            else:
                run = self._run_for(tuple(self._output_names), overridden)
                assert isinstance(run, Dispatcher)
                results = _picked(run(inputs, frozenset(positions)), positions)
        return [dtypes.unboxed(y) for y in results]

    @cached_property
    def _output_positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._output_names)}

    def _run_for(self, outputs: tuple[str, ...], overridden: tuple[str, ...]) -> Interpreter | Dispatcher:
        key = outputs, overridden
        if key not in self._runs:
            graph = partial(_graph_for, self._source, outputs, overridden)
            with self._native.lock:
                self._runs[key] = self._runs.get(key) or self._executor(graph, key)
        return self._runs[key]

    def _executor(self, graph: Callable[[], Graph], key: Key) -> Interpreter | Dispatcher:
        if self._engine != "numpy":
            return self._native.dispatcher(graph, key)
        from onnxkiln.runtime.interpreter import Interpreter

        return Interpreter(graph())

    def stream(
        self,
        carried: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        along: Mapping[str, int] | None = None,
    ) -> Stream:
        """A way to call the model again and again, which keeps values from each call for the next.

        `carried` maps inputs to the outputs that feed them next; by default the usual names are paired.
        `initial` has their first values, which by default are empty or zero. `along` maps inputs to an axis,
        for a model of whole signals that is to be fed a block at a time.
        """
        if initial is not None and not isinstance(initial, Mapping):
            raise InputError(
                f"`initial` must map input names to values, but it is a {type(initial).__name__}"
            )
        request = Request.of(carried, along)
        with self._native.lock:
            if request not in self._runners:
                self._runners[request] = self._runner(request)
        return Stream(self._runners[request], initial or {})

    def _runner(self, request: Request) -> Runner:
        source, is_native = self._source, self._engine != "numpy"
        streaming, key = (
            Streaming(lambda: source.graph, request, in_place=is_native, mirrors=is_native),
            ("stream", *request),
        )
        plan = entries.load(source, key, self._native.weights) if is_native else None
        if not isinstance(plan, StreamPlan):
            plan = streaming.plan()
            if is_native:
                entries.store(source, key, plan, self._native.weights)
        run = self._executor(partial(streaming.graph, plan), (*key, "program"))
        return Runner(plan, run, self._memory, self._run_numbers)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Time each compiled kernel, or each node in the NumPy engine: the median of several runs."""
        from onnxkiln.runtime.profiler import median_profile

        given = feeds.checked(input_feed, self._signature.inputs, self._signature.overridable)
        with limits.memory(self._memory):
            run = _timed_run(self._native, self._engine, self._output_names, list(given))
            return median_profile(run, list(given.values()))

    def _new_recorder(self) -> Recorder:
        from onnxkiln.runtime.recording import Recorder

        return Recorder(self._options.profile_file_prefix, partial(_timed_run, self._native, self._engine))

    def end_profiling(self) -> str:
        """Finish the file that `enable_profiling` began, and give its name. With none open, that is empty."""
        recorder, self._recorder, self._shortcut = self._recorder, None, self._untimed_shortcut
        return recorder.close() if recorder else ""

    def trace(self, input_feed: Mapping[str, Any]) -> Iterator[Step]:
        """Run the model in NumPy one node at a time, and yield each with its values.

        The nodes inside If, Loop and Scan come too, before the node that holds them.
        """
        from onnxkiln.runtime import stepping

        given = feeds.checked(input_feed, self._signature.inputs, self._signature.overridable)
        graph = self._source.graph.fed(given)
        return stepping.steps(graph, list(given.values()), self._memory, next(self._run_numbers))

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed: those that have no initializer."""
        return [NodeArg._of(port) for port in self._signature.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """With the types and lengths that the model leaves out, as far as they can be inferred."""
        return [NodeArg._of(port) for port in self._completed_outputs]

    @cached_property
    def _completed_outputs(self) -> Sequence[Port]:
        signature, weights = self._signature, self._native.weights
        if not have_gaps(signature.outputs, signature.inputs):
            return signature.outputs
        if self._engine == "numpy":
            return completed_outputs(self._source.graph)
        if not isinstance(ports := entries.load(self._source, "outputs", weights), tuple):
            entries.store(self._source, "outputs", ports := completed_outputs(self._source.graph), weights)
        return ports

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [NodeArg._of(port) for port in self._signature.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._signature.metadata))

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def _repr_html_(self) -> str:
        from onnxkiln.tools.inspection import inspect

        return str(inspect(self._source)._repr_html_())

    def explain(self) -> str:
        """Which engine runs the model, and each node that is an exception, with the reason.

        For a quantised model, also the bytes of its weights and the nodes that run in integers.
        Where compiling has to wait for the inputs, the first run may add to the list.
        """
        return "numpy: every node is interpreted" if self._engine == "numpy" else self._native.explain()


def source_of(session: InferenceSession) -> Source:
    """For the layers above. As methods, this and the next would become public."""
    return session._source


def signature_of(session: InferenceSession) -> Signature:
    return session._signature


def _signature_in(source: Source) -> Signature:
    graph = source.graph
    return Signature(graph.inputs, graph.outputs, graph.overridable, source.metadata, graph.is_seeded)


def _graph_for(source: Source, outputs: Sequence[str], overridden: Sequence[str]) -> Graph:
    for name in outputs:
        _check_name(source.graph, name)
    return source.graph.pruned(outputs, overridden)


def _timed_run(native: NativeEngine, engine: str, outputs: Sequence[str], fed: Sequence[str]) -> TimedRun:
    from onnxkiln.runtime.profiler import timed_in_numpy, timed_natively

    graph = _graph_for(native.source, outputs, fed)
    if engine == "numpy":
        return timed_in_numpy(graph)
    return timed_natively(graph, replace(native, timed=True, caches_plans=False, warns=False, notes={}))


def _picked(results: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """An output that is asked for twice is two arrays."""
    seen: set[int] = set()
    picked = []
    for position in positions:
        picked.append(copy.deepcopy(results[position]) if position in seen else results[position])
        seen.add(position)
    return picked


def _check_name(graph: Graph, name: str) -> None:
    if name in graph.names:
        return
    for node in graph.all_nodes():
        if any(name in inner.names for inner in node.subgraphs):
            raise InputError(f"the value {name!r} exists only inside {node.label}; session.trace shows it")
    raise InputError(
        f"the model has no value {name!r}; its outputs are {[port.name for port in graph.outputs]}"
    )
