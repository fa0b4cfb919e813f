"""`InferenceSession`. The engines are imported when needed, so that a start from the cache is quick."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from onnxkiln import dtypes, feeds
from onnxkiln.dtypes import Port
from onnxkiln.errors import InputError, ToolchainError
from onnxkiln.jit import entries
from onnxkiln.jit.entries import Signature
from onnxkiln.jit.library import Library, outcome
from onnxkiln.options import SessionOptions, thread_count, warn_of_ignored
from onnxkiln.source import Model, Source

if TYPE_CHECKING:
    from onnxkiln.engines.native import Run, Settings
    from onnxkiln.engines.stepping import Step
    from onnxkiln.profiles import Profile

ENGINES = ("auto", "native", "numpy")


@dataclass(frozen=True)
class NodeArg:
    """An input or output as the model declares it."""

    name: str
    type: str | None
    """ONNX's spelling, such as `tensor(float)`."""
    shape: list[int | str | None]


class InferenceSession:
    """A model, ready to run. Threads may share one.

    `engine="native"` runs all numeric work as compiled C, or raises `UnsupportedError`. `"numpy"`
    interprets, and needs no compiler. `"auto"` is native wherever it can be and NumPy for the rest.
    `providers` is accepted for onnxruntime's sake: everything runs on the CPU.

    A `torch.nn.Module` needs `example_inputs`: a tensor, or a tuple or dictionary of its arguments.
    `dynamic_shapes` is passed on to `torch.onnx.export`.
    """

    def __init__(
        self,
        model: Model,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        engine: str = "auto",
        *,
        example_inputs: Any = None,
        dynamic_shapes: Any = None,
    ) -> None:
        if engine not in ENGINES:
            raise InputError(f"the engine is {engine!r}; expected one of {', '.join(map(repr, ENGINES))}")
        self._engine, self._threads = engine, thread_count(sess_options)
        self._source = Source.of(model, example_inputs, dynamic_shapes)
        self._plans: dict[tuple[tuple[str, ...], tuple[str, ...]], Run] = {}
        warn_of_ignored(sess_options)
        library: Library | None
        if engine != "numpy" and (entry := entries.load(self._source)) is not None:
            self._signature, library = entry
        else:
            graph = self._source.graph
            self._signature = Signature(graph.inputs, graph.outputs, graph.overridable)
            library = getattr(self._plan(tuple(port.name for port in graph.outputs), ()), "library", None)
            if library is not None:
                with suppress(ToolchainError):  # an entry only saves time
                    entries.store(self._source, self._signature, library)
        self._output_names = [port.name for port in self._signature.outputs]
        self._direct: Callable[[Any], Any] | None = None if library is None else library.bind(self._threads)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the named values, which may be any in the main graph, or all outputs for None."""
        if self._direct is not None and (
            output_names is None or (type(output_names) is list and output_names == self._output_names)
        ):
            outputs = self._direct(input_feed) if type(input_feed) is dict else None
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
        if self._direct is not None and names == self._output_names and not overridden:
            outputs = outcome(self._direct(inputs))
            if outputs is not None:
                return outputs
        results = self._plan(tuple(names), overridden)(inputs)
        return [dtypes.unbox(y) if getattr(y, "dtype", None) == dtypes.BOXED else y for y in results]

    def _plan(self, outputs: tuple[str, ...], overridden: tuple[str, ...]) -> Run:
        from onnxkiln.engines.eager import Interpreter

        if (outputs, overridden) not in self._plans:
            for name in outputs:
                if name not in self._source.graph.names:
                    known = [port.name for port in self._signature.outputs]
                    raise InputError(f"the model has no value {name!r}; its outputs are {known}")
            graph = self._source.graph.pruned(outputs, overridden)
            if self._engine == "numpy":
                self._plans[outputs, overridden] = Interpreter(graph)
            else:
                from onnxkiln.engines.native import Native

                self._plans[outputs, overridden] = Native(graph, self._settings)
        return self._plans[outputs, overridden]

    @cached_property
    def _settings(self) -> Settings:
        from onnxkiln.engines.native import Settings

        return Settings(self._threads, strict=self._engine == "native")

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Time each compiled kernel, or each node in the NumPy engine: the median of several runs."""
        from onnxkiln.engines import profiler

        given = feeds.checked(input_feed, self._signature.inputs, self._signature.overridable)
        graph, inputs = self._source.graph.pruned(self._output_names, given), list(given.values())
        if self._engine == "numpy":
            return profiler.eager_profile(graph, inputs)
        return profiler.native_profile(graph, inputs, self._threads, strict=self._engine == "native")

    def trace(self, input_feed: Mapping[str, Any]) -> Iterator[Step]:
        """Run the model in NumPy one node at a time, and yield each with its values.

        The nodes inside If, Loop and Scan come too, before the node that holds them.
        """
        from onnxkiln.engines import stepping

        given = feeds.checked(input_feed, self._signature.inputs, self._signature.overridable)
        return stepping.steps(self._source.graph.fed(given), list(given.values()))

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed: those that have no initializer."""
        return [_node_arg(port) for port in self._signature.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._signature.outputs]

    def explain(self) -> str:
        """Which engine runs the model, and each node that is an exception, with the reason.

        Where compiling has to wait for the inputs, the first run may add to the list.
        """
        if self._engine == "numpy":
            return "numpy: every node is interpreted"
        notes = self._settings.notes if self._plans else {}
        if not notes:
            return "native: every node runs as compiled C"
        return "\n".join(["native, except for:", *(f"  {node}: {note}" for node, note in notes.items())])


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(
        port.name, None if port.type is None else dtypes.describe(port.type), list(port.shape or ())
    )
