"""Where each node would run with `engine="auto"`: by the execution plan, or by a run if there are inputs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from onnxkiln.errors import OperandError
from onnxkiln.frontend.graph import Graph
from onnxkiln.runtime.executable import WHOLE_GRAPH, Note
from onnxkiln.runtime.plan import CompiledSegment, DeferredSegment, plan_execution
from onnxkiln.tools.inspection.subject import Subject

Engine = Literal["native", "host", "numpy", "undecided", "unused"]


class Place(NamedTuple):
    engine: Engine
    note: str | None = None


_NATIVE = Place("native")
_UNDECIDED = Place("undecided", "compiling it waits for the inputs; give some to find out")
_UNUSED = Place("unused", "no output depends on it")


def places(subject: Subject) -> dict[str, Place]:
    known, rest = _planned(subject.running) if subject.notes is None else (_as_places(subject.notes), _NATIVE)
    rest = known.get(WHOLE_GRAPH, rest)
    unused = dict.fromkeys((node.label for node in subject.graph.all_nodes()), _UNUSED)
    if rest is _UNDECIDED:
        known = {node.label: _NATIVE for node in subject.constants} | known
    return unused | dict(_inherited(subject.running, known, rest))


def _planned(graph: Graph) -> tuple[dict[str, Place], Place]:
    """The places that the plan names, and that of all other nodes."""
    with suppress(OperandError):
        plan = plan_execution(graph)
        compiled = (segment.graph for segment in plan.segments if isinstance(segment, CompiledSegment))
        known = {node.label: _NATIVE for piece in compiled for node in piece.nodes} | _as_places(plan.notes)
        waits = any(isinstance(segment, DeferredSegment) for segment in plan.segments)
        return known, _UNDECIDED if waits else _NATIVE
    return {}, _UNDECIDED


def _as_places(notes: dict[str, Note]) -> dict[str, Place]:
    return {label: Place(note.engine, note.text) for label, note in notes.items()}


def _inherited(graph: Graph, known: dict[str, Place], rest: Place) -> Iterator[tuple[str, Place]]:
    """A body runs where its holder does."""
    for node in graph.nodes:
        yield node.label, (place := known.get(node.label, rest))
        inside = Place("numpy", f"it is inside {node.label}") if place.engine == "numpy" else place
        for body in node.subgraphs:
            yield from _inherited(body, {}, _NATIVE if place.engine == "native" else inside)
