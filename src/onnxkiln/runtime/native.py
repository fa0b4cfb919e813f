"""The native engine of one model: it supplies the dispatchers with code, from the cache or the compiler."""

from __future__ import annotations

import gc
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from onnxkiln.errors import FallbackWarning, ToolchainError, UnsupportedError
from onnxkiln.frontend.source import Source
from onnxkiln.runtime.dispatch import Dispatcher, Key
from onnxkiln.runtime.executable import WHOLE_GRAPH, Executable, Note
from onnxkiln.runtime.jit import entries, library
from onnxkiln.runtime.jit.records import Miss, Unavailable
from onnxkiln.runtime.jit.toolchain import CodeRejected
from onnxkiln.runtime.jit.weights import WeightStore

if TYPE_CHECKING:
    from onnxkiln.frontend.graph import Graph
    from onnxkiln.runtime.building import Builder
    from onnxkiln.runtime.plan import ExecutionPlan

_MANY_COLLECTIONS = 30
"""Of the middle generation. Each stands for some 7,000 new objects."""


@dataclass(eq=False)
class NativeEngine:
    source: Source
    threads: int
    strict: bool
    """Whether what would run in NumPy is an error instead."""
    memory: int = 2**62
    caches_plans: bool = False
    """Only where each key stands for one graph of the source, as in a session."""
    warns: bool = False
    timed: bool = False
    notes: dict[str, Note] = field(default_factory=dict)
    """Those of all its plans so far."""
    integer_nodes: dict[str, None] = field(default_factory=dict)
    has_narrow_weights: bool = False
    weights: WeightStore = field(default_factory=WeightStore)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        _ENGINES.add(self)

    def dispatcher(self, graph: Callable[[], Graph], key: Key = ()) -> Dispatcher:
        with self.lock:
            return Dispatcher(self, key, graph)

    def executable(
        self, key: Key, graph: Callable[[], Graph], plan: Callable[[Graph], ExecutionPlan]
    ) -> Executable:
        try:
            with _collecting_afterwards():
                executable = self._load(key) or self._build_or_make_do(key, graph, plan)
            for each in executable.libraries():
                each.load()
                self.integer_nodes |= dict.fromkeys(each.integer_nodes)
                self.has_narrow_weights |= each.has_narrow_weights
        except (ToolchainError, UnsupportedError) as error:  # no one node is to blame
            if self.strict or isinstance(error, CodeRejected):
                raise
            from onnxkiln.runtime.plan import plan_in_numpy

            executable = self.builder.build(plan_in_numpy(graph(), error), _input_names(graph()))
        self._adopt(executable.notes)
        return executable

    def explain(self) -> str:
        lines = ["native, except for:" if self.notes else "native: every node runs as compiled C"]
        lines += (f"  {node}: {note.text}" for node, note in self.notes.items())
        if self.integer_nodes or self.has_narrow_weights:
            lines.append(f"weights: {sum(pack.data.size for pack in self.weights.packs.values()):,} bytes")
            lines.append("in integers:" if self.integer_nodes else "in integers: no node")
            lines += (f"  {node}" for node in self.integer_nodes)
        return "\n".join(lines)

    def bind(self, code: library.Library) -> Callable[[Any], Any]:
        return code.bind(self.weights, self.threads, self.memory)

    @cached_property
    def builder(self) -> Builder:
        from onnxkiln.runtime.building import Builder

        return Builder(self.weights, self.source.audience, self.timed)

    def _load(self, key: Key) -> Executable | None:
        stored = entries.load(self.source, key, self.weights) if self.caches_plans else None
        return stored if isinstance(stored, Executable) else None

    def _build_or_make_do(
        self, key: Key, graph: Callable[[], Graph], plan: Callable[[Graph], ExecutionPlan]
    ) -> Executable:
        """If nothing can be compiled, code from another compiler or for a lesser CPU is better than none."""
        try:
            return self._build(key, graph, plan)
        except Unavailable as error:
            if not self.caches_plans:
                raise
            try:
                return cast(Executable, entries.load_as_last_resort(self.source, key, self.weights))
            except Miss as miss:
                hint = ", and keeps only models that are files" if self.source.audience == "process" else ""
                raise Unavailable(f"{miss}{hint}", error.failure) from error

    def _build(
        self, key: Key, graph: Callable[[], Graph], plan: Callable[[Graph], ExecutionPlan]
    ) -> Executable:
        planned = plan(graph())
        self._refuse_numpy(planned.notes)
        executable = self.builder.build(planned, _input_names(graph()))
        if self.caches_plans:
            used = {place.pack for each in executable.libraries() for place in each.weights}
            needs = {feature for each in executable.libraries() for feature in each.binary.needs}
            entries.store(self.source, key, executable, self.weights, used, needs)
        return executable

    def _refuse_numpy(self, notes: dict[str, Note]) -> None:
        for label, note in notes.items() if self.strict else ():
            if note.engine == "numpy":
                advice = f"it cannot be compiled, because {note.reason}; use engine='auto'"
                error = UnsupportedError(note.reason if label == WHOLE_GRAPH else advice)
                error.node = note.culprit
                raise error

    def _adopt(self, notes: dict[str, Note]) -> None:
        self._refuse_numpy(notes)
        self.notes |= notes
        for label, note in notes.items():
            if note.engine == "numpy" and self.warns:
                self.warns = False
                message = f"{label} {note.text.strip()}; session.explain() lists any others"
                warnings.warn(message, FallbackWarning, stacklevel=2)


@contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """A large compilation leaves a full garbage collection due, which would stall one of the next runs."""
    before = gc.get_stats()[1]["collections"]
    yield
    if gc.get_stats()[1]["collections"] - before >= _MANY_COLLECTIONS:
        gc.collect()


def _input_names(graph: Graph) -> tuple[str, ...]:
    return tuple(port.name for port in graph.inputs)


_ENGINES: weakref.WeakSet[NativeEngine] = weakref.WeakSet()


def _free_locks() -> None:
    """A thread that was compiling during a fork does not exist in the child."""
    for engine in _ENGINES:
        engine.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
