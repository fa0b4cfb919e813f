"""An execution plan with its code built. It is data that holds no graph, so the cache keeps it whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from onnxkiln.base.specs import InputSpec, Specialisation
from onnxkiln.runtime.jit.library import Library

if TYPE_CHECKING:
    from onnxkiln.runtime.host import HostProgram


class Note(NamedTuple):
    """What happens to a node that is not simply native."""

    engine: Literal["native", "host", "numpy"]
    reason: str
    culprit: str | None = None
    """The node at fault, which may be inside the one that the note is for."""

    @property
    def text(self) -> str:
        return f"runs in NumPy, because {self.reason}" if self.engine == "numpy" else self.reason


HOST = Note("host", "it is a host operator, which runs in Python")
SPECIALISED = Note("native", "native, compiled for each value of an input that it depends on")
WHOLE_GRAPH = "the whole graph"


@dataclass(frozen=True)
class Compiled:
    code: Library | HostProgram[Library]
    nesting: list[Any]
    specs: tuple[InputSpec, ...]
    specialisation: Specialisation
    shape_rule: bytes | None
    """A pickled `ShapeRule`, for the runs in which a guard fails. Few sessions ever need to load it."""


@dataclass(frozen=True)
class Deferred:
    optimistic: bool
    specialisation: Specialisation


@dataclass(frozen=True)
class Segment:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    how: Compiled | Deferred | None
    """None for NumPy."""


@dataclass(frozen=True)
class Executable:
    inputs: tuple[str, ...]
    segments: tuple[Segment, ...]
    notes: dict[str, Note]

    @property
    def is_one_piece(self) -> bool:
        return len(self.segments) == 1 and self.segments[0].inputs == self.inputs

    def libraries(self) -> Iterator[Library]:
        for segment in self.segments:
            if isinstance(segment.how, Compiled):
                code = segment.how.code
                yield from [code] if isinstance(code, Library) else code.native_code()
