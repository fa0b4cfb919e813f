"""mlprodict's `OnnxInference`, so that scripts written for it keep running."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import onnxkiln
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes, feeds
from onnxkiln.base.dtypes import Type
from onnxkiln.base.items import mapped
from onnxkiln.dims import Shape
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.frontend.graph import Node
from onnxkiln.frontend.source import Model, Source
from onnxkiln.frontend.walker import Scope, Walker
from onnxkiln.session import ENGINES, InferenceSession, source_of
from onnxkiln.tensor import Item

__all__ = ["OnnxInference"]

_RUNTIMES: dict[str | None, str] = {
    None: "numpy",
    **dict.fromkeys(["python", "python_compiled_debug", "onnxruntime2"], "numpy"),
    **dict.fromkeys(["python_compiled", "onnxruntime1"], "auto"),
    **{engine: engine for engine in ENGINES},
}


class OnnxInference:
    """A model as a path, bytes, a binary stream or an `onnx.ModelProto`.

    `inplace` and `input_inplace` allow arrays to be overwritten, which is never needed. With `skip_run`
    nothing is compiled. mlprodict's other arguments are refused.
    """

    def __init__(
        self,
        onnx_or_bytes_or_stream: Model,
        runtime: str | None = None,
        skip_run: bool = False,
        inplace: bool = True,
        input_inplace: bool = False,
        *,
        new_outputs: Sequence[str] | None = None,
        **others: Any,
    ) -> None:
        _refuse("OnnxInference", others)
        if runtime not in list(_RUNTIMES):
            raise InputError(f"the runtime is {runtime!r}; expected one of {', '.join(map(repr, _RUNTIMES))}")
        model = onnx_or_bytes_or_stream
        self.runtime = runtime
        self._session = InferenceSession(
            model.read() if hasattr(model, "read") else model,
            engine="numpy" if skip_run else _RUNTIMES[runtime],
        )
        self._output_names = list(new_outputs or (y.name for y in self._session.get_outputs()))

    @property
    def _source(self) -> Source:
        return source_of(self._session)

    @property
    def input_names(self) -> list[str]:
        return [x.name for x in self._session.get_inputs()]

    @property
    def output_names(self) -> list[str]:
        return list(self._output_names)

    def run(
        self,
        inputs: Any,
        clean_right_away: bool = False,
        intermediate: bool = False,
        verbose: int = 0,
        node_time: bool = False,
        *,
        fLOG: Callable[[str], object] | None = None,
        **others: Any,
    ) -> Any:
        """The outputs by name, or with `intermediate` every value of the main graph.

        With `node_time` the result is a pair, whose second part has a dictionary for each node.
        With `verbose`, `fLOG` gets a line for each value. Values are always freed as early as they can be.
        """
        _refuse("run", others)
        if node_time and _RUNTIMES[self.runtime] != "numpy":
            raise UnsupportedError(
                f"the runtime {self.runtime!r} fuses nodes, so they have no times of their own;"
                " use runtime='python', or InferenceSession.profile"
            )
        given = self._feeds(inputs)
        results = self._everything(given) if intermediate else self._values(self._output_names, given)
        if verbose and fLOG is not None:
            for name, value in (results if intermediate else self._everything(given)).items():
                fLOG(f"{name!r}: {_summary(value)}")
        return (results, self._times(given)) if node_time else results

    def infer_shapes(self) -> dict[str, Shape | None]:
        return onnxkiln.infer_shapes(self._source)

    def infer_types(self) -> dict[str, Type | None]:
        return onnxkiln.infer_types(self._source)

    def infer_sizes(self, inputs: Any) -> dict[str, dict[str, int | None]]:
        """`{"#name": {"temp": bytes}}`: the scratch memory of each node, for inputs of these shapes."""
        graph = self._source.graph
        given = feeds.checked(self._feeds(inputs), graph.inputs, graph.overridable)
        shapes = {p.name: given[p.name].shape for p in graph.inputs if isinstance(p.type, np.dtype)}
        scratch = onnxkiln.infer_sizes(self._source, shapes).scratch_bytes
        sizes = {f"#{node.name or node.outputs[0]}": scratch.get(node.label, 0) for node in graph.nodes}
        return {key: {"temp": size if isinstance(size, int) else None} for key, size in sizes.items()}

    def to_dot(self, recursive: bool = True, **others: Any) -> str:
        """Subgraphs are always drawn."""
        _refuse("to_dot", others)
        if not recursive and any(any(node.subgraphs) for node in self._source.graph.nodes):
            raise UnsupportedError("to_dot always draws subgraphs; leave out recursive=False")
        return onnxkiln.inspect(self._source).to_dot()

    def _feeds(self, inputs: Any) -> Any:
        """mlprodict takes a data frame with a column for each input, and floats of any width."""
        if hasattr(inputs, "iloc"):
            inputs = {name: np.asarray(inputs[name])[:, None] for name in inputs.columns}
        if not isinstance(inputs, Mapping):
            return inputs  # the session words the refusal
        kinds = {port.name: port.type for port in self._source.graph.inputs}
        return {name: _at_declared_width(x, kinds.get(name)) for name, x in inputs.items()}

    def _values(self, names: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(names, self._session.run(names, given)))

    def _everything(self, given: Mapping[str, Any]) -> dict[str, Any]:
        graph = self._source.graph
        computed = [name for node in graph.nodes for name in node.outputs if name]
        values = self._values(computed or self._output_names, given)
        return {**graph.initializer_arrays(), **given, **values}

    def _times(self, given: Mapping[str, Any]) -> list[dict[str, Any]]:
        graph, timer = self._source.graph, _Timer()
        checked = feeds.checked(given, graph.inputs, graph.overridable)
        timer.run(graph.fed(checked), [mapped(tn.constant, value) for value in checked.values()])
        return [
            {"i": i, "name": node.name, "op_type": node.op_type, "time": timer.seconds[node]}
            for i, node in enumerate(graph.nodes)
        ]


@dataclass
class _Timer(Walker):
    """As in mlprodict, and unlike in a profile, there is one run, and a node's time includes its bodies."""

    seconds: dict[Node, float] = field(default_factory=dict)

    def step(self, node: Node, scope: Scope) -> Sequence[Item]:
        start = time.perf_counter()
        results = super().step(node, scope)
        self.seconds[node] = time.perf_counter() - start
        return results


def _at_declared_width(x: Any, kind: Type | None) -> Any:
    is_real = isinstance(x, np.ndarray) and x.dtype.kind == "f"
    wants_real = isinstance(kind, np.dtype) and dtypes.is_float(kind)
    return x.astype(kind, copy=False) if is_real and wants_real else x


def _summary(value: Any) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__


def _refuse(function: str, arguments: Mapping[str, Any]) -> None:
    """None and False are mlprodict's defaults, and ask for nothing."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise UnsupportedError(f"{function} does not support {name}={value!r:.100}; leave it out")
