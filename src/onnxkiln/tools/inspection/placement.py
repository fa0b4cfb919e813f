"""Where each node would run with `engine="auto"`, found without the C compiler."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, cast

from onnxkiln.compiler.tracing import Stuck, declared_spec, needs_host, trace
from onnxkiln.errors import OperandError
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.graph import Region
from onnxkiln.runtime.jit.library import Library
from onnxkiln.runtime.native import Native
from onnxkiln.runtime.settings import HOST, WHOLE_GRAPH, Settings
from onnxkiln.tensor.trace import deferring_weights
from onnxkiln.tools.inspection.subject import Subject

Engine = Literal["native", "host", "numpy", "undecided", "unused"]


class Place(NamedTuple):
    engine: Engine
    note: str | None = None


_NATIVE = Place("native")
_HOST = Place(*HOST)
_UNDECIDED = Place("undecided", "compiling it waits for the inputs; give some to find out")
_UNUSED = Place("unused", "no output depends on it")


def places(subject: Subject) -> dict[str, Place]:
    known, rest = _in_one_piece(subject.running) or _in_pieces(subject.running, subject.inputs)
    unused = dict.fromkeys((node.label for node in subject.graph.all_nodes()), _UNUSED)
    if rest is _UNDECIDED:
        known = {node.label: _NATIVE for node in subject.constants} | known
    return unused | dict(_inherited(subject.running, known, rest))


def _in_one_piece(graph: Graph) -> tuple[dict[str, Place], Place] | None:
    specs = [declared_spec(port) for port in graph.inputs]
    if None not in specs:
        with suppress(Stuck, OperandError), deferring_weights():
            region = trace(graph, specs, optimistic=True).region
            return {node.origin: _HOST for node in region.nodes if needs_host(node)}, _NATIVE
    return None


class _Unbuilt:
    """Stands for a library that is never called."""

    def bind(self, threads: int, memory_limit: int) -> None:
        pass


def _in_pieces(graph: Graph, inputs: Sequence[Any] | None) -> tuple[dict[str, Place], Place]:
    """The engine decides where to cut. It can go past a cut only with the values that arrive there."""
    known: dict[str, Place] = {}

    def build(region: Region, *_: object) -> Library:
        known.update((node.origin, _NATIVE) for node in region.walk())
        return cast(Library, _Unbuilt())

    settings = Settings(threads=1, strict=False, warned=True)
    if inputs is None:
        settings.build = build
        Native(graph, settings)
    else:
        Native(graph, settings)(inputs)
    known |= {label: Place(*note) for label, note in settings.notes.items()}
    return known, known.get(WHOLE_GRAPH, _UNDECIDED if inputs is None else _NATIVE)


def _inherited(graph: Graph, known: dict[str, Place], rest: Place) -> Iterator[tuple[str, Place]]:
    """A body runs where its holder does."""
    for node in graph.nodes:
        yield node.label, (place := known.get(node.label, rest))
        inside = Place("numpy", f"it is inside {node.label}") if place.engine == "numpy" else place
        for body in node.subgraphs:
            yield from _inherited(body, {}, _NATIVE if place.engine == "native" else inside)
