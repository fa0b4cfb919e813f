"""The graph in Graphviz's language. A model's names appear only in labels, never as identifiers."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnxkiln.base.writing import printable
from onnxkiln.frontend.graph import Graph
from onnxkiln.tools.inspection.report import described
from onnxkiln.tools.inspection.subject import Subject, bodies
from onnxkiln.tools.inspection.text import typed

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_LONGEST = 200


def render(subject: Subject) -> str:
    writer = _Writer(subject)
    nodes = list(writer.graph(subject.graph, {}))
    style = ['node [shape=box, fontname="sans-serif"];', 'edge [fontname="sans-serif", fontsize=10];']
    return "\n".join(["digraph model {", *(f"  {line}" for line in (*style, *nodes, *writer.edges)), "}\n"])


@dataclass
class _Writer:
    subject: Subject
    edges: list[str] = field(default_factory=list)
    """They come last, because an edge inside a cluster would pull both its ends in."""
    serial: Iterator[int] = field(default_factory=itertools.count)

    def graph(self, graph: Graph, outer: Mapping[str, str], holder: str | None = None) -> Iterator[str]:
        """Weights and constants have no box of their own: they are listed in those that read them."""
        makers = {name: maker for name, maker in outer.items() if name not in graph.names}
        for port in graph.inputs:
            makers[port.name] = f"n{next(self.serial)}"
            yield f"{makers[port.name]} [shape=ellipse, label={_label(port.name)}];"
        for node in graph.nodes:
            if node not in self.subject.constants:
                box = f"n{next(self.serial)}"
                fixed = [f"{x}: {self._typed(x)}" for x in node.inputs if x and x not in makers]
                yield f"{box} [label={_label(node.op_type, node.name, *fixed)}];"
                for name in node.inputs:
                    self._connect(makers, name, box)
                for attribute, body in bodies(node).items():
                    yield f"subgraph cluster_{next(self.serial)} {{"
                    yield f"  label={_label(f'{node.op_type}: {attribute}')};"
                    yield from (f"  {line}" for line in self.graph(body, makers, box))
                    yield "}"
                makers.update((name, box) for name in node.outputs if name)
        for port in graph.outputs:
            yield f"{(end := f'n{next(self.serial)}')} [shape=ellipse, label={_label(port.name)}];"
            self._connect(makers, port.name, end)
            if holder is not None:
                self.edges.append(f"{end} -> {holder} [style=dashed];")

    def _connect(self, makers: Mapping[str, str], name: str, reader: str) -> None:
        if name in makers:
            self.edges.append(f"{makers[name]} -> {reader} [label={_label(name, self._typed(name))}];")

    def _typed(self, name: str) -> str:
        return typed(described(self.subject, name))


def _label(*lines: str) -> str:
    return '"' + "\\n".join(printable(line[:_LONGEST]).translate(_ESCAPES) for line in lines if line) + '"'
