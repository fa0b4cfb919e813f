"""What the native parts of one session share."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from onnxkiln.errors import FallbackWarning
from onnxkiln.frontend.source import Audience
from onnxkiln.ir.graph import Region
from onnxkiln.runtime import building
from onnxkiln.runtime.jit.library import Library


class Note(NamedTuple):
    """What happens to a node that is not simply native."""

    engine: Literal["native", "host", "numpy"]
    text: str


HOST = Note("host", "it is a host operator, which runs in Python")
SPECIALISED = Note("native", "native, compiled for each value of an input that it depends on")
WHOLE_GRAPH = "the whole graph"


@dataclass(eq=False)
class Settings:
    threads: int
    strict: bool
    memory: int = 2**62
    audience: Audience = "process"
    notes: dict[str, Note] = field(default_factory=dict)
    """By a node's label, or for `WHOLE_GRAPH`."""
    warned: bool = False
    build: Callable[[Region, Sequence[str], Audience], Library] = building.build
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        _ALL_SETTINGS.add(self)

    def fall_back(self, what: str, reason: str) -> None:
        self.notes[what] = Note("numpy", f"runs in NumPy, because {reason}")
        if not self.warned:
            self.warned = True
            message = f"{what} runs in NumPy, because {reason.strip()}; session.explain() lists any others"
            warnings.warn(message, FallbackWarning, stacklevel=2)


_ALL_SETTINGS: weakref.WeakSet[Settings] = weakref.WeakSet()


def _free_locks() -> None:
    """A thread that was compiling during a fork does not exist in the child."""
    for settings in _ALL_SETTINGS:
        settings.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
