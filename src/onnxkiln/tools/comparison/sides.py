"""The ways of running a model that can be compared."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend import editing, widening
from onnxkiln.frontend.graph import Graph
from onnxkiln.frontend.randomness import lacks_seed, may_draw
from onnxkiln.frontend.source import Source
from onnxkiln.frontend.walker import Walker
from onnxkiln.runtime import stepping
from onnxkiln.runtime.interpreter import Interpreter
from onnxkiln.runtime.native import NativeEngine
from onnxkiln.runtime.stepping import Step
from onnxkiln.tools import peer


@dataclass
class Side:
    """A model in the NumPy engine."""

    name: str
    source: Source
    feeds: dict[str, Any]
    threads: int
    remarks: list[str] = field(default_factory=list)

    @cached_property
    def graph(self) -> Graph:
        """Without dead nodes, and with a seed for every random one."""
        return self._repeatable(self.source.graph.fed(self.feeds), itertools.count())

    @property
    def inputs(self) -> list[Any]:
        return [self.feeds[port.name] for port in self.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.graph.outputs]

    def outputs(self) -> dict[str, Any]:
        """From a run that asks for nothing else, as the user's would."""
        return self._values(self.output_names)

    def steps(self) -> list[Step]:
        return list(self.trace())

    def trace(self) -> Iterator[Step]:
        return stepping.steps(self.graph, self.inputs)

    def notes(self) -> list[str]:
        return self.remarks

    def _values(self, names: Sequence[str]) -> dict[str, Any]:
        return _named(names, Interpreter(self.graph.pruned(names))(self.inputs))

    def _repeatable(self, graph: Graph, seeds: Iterator[int]) -> Graph:
        nodes = []
        for node in graph.pruned([port.name for port in graph.outputs]).nodes:
            attributes = {
                name: self._repeatable(value, seeds) if isinstance(value, Graph) else value
                for name, value in node.attributes.items()
            }
            if lacks_seed(node):
                attributes["seed"] = float(next(seeds))
                self.remarks.append("Random operators draw the same numbers on both sides.")
            nodes.append(replace(node, attributes=attributes))
        return replace(graph, nodes=tuple(nodes))


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, map(dtypes.unboxed, values)))


class Widened(Side):
    @cached_property
    def _widener(self) -> widening.Widener:
        return widening.Widener(Walker().run)

    @cached_property
    def graph(self) -> Graph:
        return self._widener.graph(super().graph)

    @property
    def inputs(self) -> list[Any]:
        return list(map(widening.wide, super().inputs))

    def notes(self) -> list[str]:
        narrow = (
            f"{label} cannot be widened: it still takes or gives float32." for label in self._widener.narrow
        )
        return [*self.remarks, *narrow]


class _Opaque(Side):
    """An engine that cannot pause. It shows the main graph's values by making outputs of them."""

    def steps(self) -> list[Step]:
        graph = self.graph
        computed = [
            name for node in graph.nodes if node.op_type != "Constant" for name in node.outputs if name
        ]
        values = {**graph.initializer_arrays(), **self.feeds}
        for node in graph.nodes:
            if node.op_type == "Constant" and node.operator is not None:
                values[node.outputs[0]] = node.operator([], node.attributes, 1)[0].numpy()
        values |= self._values(computed) if computed else {}

        def known(names: Sequence[str]) -> dict[str, Any]:
            return {name: values[name] for name in names if name in values}

        return [Step(n.label, n.name, n.op_type, known(n.reads), known(n.outputs), ()) for n in graph.nodes]


class Compiled(_Opaque):
    strict = True

    def _values(self, names: Sequence[str]) -> dict[str, Any]:
        engine = NativeEngine(self.source, self.threads, self.strict)
        values = engine.dispatcher(lambda: self.graph.pruned(names))(self.inputs)
        if not self.strict and names == self.output_names:
            self.remarks += (f"In {self.name}, {what}: {note.text}." for what, note in engine.notes.items())
        return _named(names, values)


class Mixed(Compiled):
    strict = False


class Peer(_Opaque):
    def _values(self, names: Sequence[str]) -> dict[str, Any]:
        model = editing.edited(self.source.data, self._draws, names)
        feeds = {name: dtypes.unboxed(x) for name, x in self.feeds.items() if x is not None}
        session, values = peer.tried(model, self.source.folder, feeds, self.threads)
        return {output.name: value for output, value in zip(session.get_outputs(), values)}

    @cached_property
    def _draws(self) -> Mapping[str, Array]:
        """No seed gives both runtimes the same numbers, so ours go into the model as constants."""
        random = {node.label: node for node in self.graph.all_nodes() if may_draw(node)}
        draws: dict[str, Array] = {}
        for step in self.trace() if random else ():
            node = random.get(step.label)
            if node is None or (node.op_type == "Dropout" and not step.inputs[node.inputs[2]]):
                continue
            if step.path or node.op_type == "Dropout":
                raise UnsupportedError(
                    f"{node.label} draws numbers that onnxruntime cannot be given; compare with numpy instead"
                )
            draws |= step.outputs
            self.remarks.append(f"{node.label} is not checked: onnxruntime is given its result.")
        return draws


SIDES: dict[str, type[Side]] = {
    "auto": Mixed,
    "native": Compiled,
    "numpy": Side,
    "onnxruntime": Peer,
    "float64": Widened,
}
