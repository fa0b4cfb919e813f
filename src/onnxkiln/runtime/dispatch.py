"""Run an executable: its segments in turn, and further plans for the inputs that these do not cover.

A graph, and with it onnx and the compiler, is loaded only if the cache lacks a plan or NumPy must run a part.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from onnxkiln.base.dtypes import Array
from onnxkiln.base.items import assembled, leaves, mapped
from onnxkiln.base.specs import InputSpec, Specialisation, TensorSpec
from onnxkiln.runtime.executable import Compiled, Deferred, Executable
from onnxkiln.runtime.jit.bridge import outcome
from onnxkiln.runtime.jit.library import Library

if TYPE_CHECKING:
    from threading import RLock

    from onnxkiln.frontend.graph import Graph
    from onnxkiln.runtime.host import Function
    from onnxkiln.runtime.plan import ExecutionPlan
    from onnxkiln.runtime.shape_rules import ShapeRule

Run: TypeAlias = Callable[[Sequence[Any]], list[Any]]
Key: TypeAlias = tuple[Hashable, ...]
"""Names a plan among those of one model."""


class Supplier(Protocol):
    """Where a dispatcher gets its code."""

    lock: RLock

    def executable(
        self, key: Key, graph: Callable[[], Graph], plan: Callable[[Graph], ExecutionPlan]
    ) -> Executable: ...

    def bind(self, library: Library) -> Callable[[Any], Any]: ...


def _plan_declared(graph: Graph) -> ExecutionPlan:
    from onnxkiln.runtime.plan import plan_execution

    return plan_execution(graph)


def _plan_for_specs(
    specs: tuple[InputSpec, ...], specialisation: Specialisation, optimistic: bool, graph: Graph
) -> ExecutionPlan:
    from onnxkiln.runtime.plan import plan_for_specs

    return plan_for_specs(graph, specs, specialisation, optimistic=optimistic)


class Dispatcher:
    """A segment's results count only once it has finished, so one whose guard fails leaves no trace."""

    def __init__(
        self,
        supplier: Supplier,
        key: Key,
        graph: Callable[[], Graph],
        plan: Callable[[Graph], ExecutionPlan] = _plan_declared,
    ) -> None:
        graph = cache(graph)
        self._executable = executable = supplier.executable(key, graph, plan)
        # An executable holds no graphs. Planning is pure, so doing it again gives them.
        pieces = cache(lambda: [segment.graph for segment in plan(graph()).segments])
        self._runs: list[Run] = []
        for position, segment in enumerate(executable.segments):
            piece = graph if executable.is_one_piece else partial(_piece, pieces, position)
            further = _FurtherPlans(supplier, (*key, position), piece)
            if isinstance(segment.how, Compiled):
                self._runs.append(_CompiledRun(segment.how, supplier, further))
            elif isinstance(segment.how, Deferred):
                self._runs.append(partial(further.run_specialised, segment.how))
            else:
                self._runs.append(further.interpret)

    @property
    def shortcut(self) -> Callable[[Any], Any] | None:
        """The bridge's own function, if one library serves the declared inputs with nothing around it."""
        run, *others = self._runs
        return run.shortcut if isinstance(run, _CompiledRun) and not others else None

    def __call__(self, inputs: Sequence[Any], wanted: frozenset[int] | None = None) -> list[Any]:
        """An output whose position is not among those `wanted` may be anything."""
        segments, first = self._executable.segments, self._runs[0]
        if self._executable.is_one_piece:
            return first(inputs, wanted) if isinstance(first, _CompiledRun) else first(inputs)
        values = dict(zip(self._executable.inputs, inputs))
        for segment, run in zip(segments, self._runs):
            results = run([mapped(_contiguous, values[name]) for name in segment.inputs])
            values.update(zip(segment.outputs, results))
        return results


def _piece(pieces: Callable[[], list[Graph]], position: int) -> Graph:
    return pieces()[position]


def _contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous else array.copy()


class _FurtherPlans:
    """The ways to run one segment's graph that depend on its inputs."""

    def __init__(self, supplier: Supplier, key: Key, graph: Callable[[], Graph]) -> None:
        self._supplier, self._key, self._graph = supplier, key, graph
        self.made: dict[tuple[InputSpec, ...], Dispatcher] = {}

    def dispatcher(
        self, specs: tuple[InputSpec, ...], specialisation: Specialisation, optimistic: bool
    ) -> Run:
        if specs not in self.made:
            with self._supplier.lock:
                if specs not in self.made:
                    plan = partial(_plan_for_specs, specs, specialisation, optimistic)
                    self.made[specs] = Dispatcher(self._supplier, (*self._key, specs), self._graph, plan)
        return self.made[specs]

    def run_specialised(self, how: Deferred, inputs: Sequence[Any]) -> list[Any]:
        run = self.dispatcher(how.specialisation.specs_for(inputs), how.specialisation, how.optimistic)
        return run(inputs)

    def interpret(self, inputs: Sequence[Any]) -> list[Any]:
        from onnxkiln.runtime.interpreter import Interpreter

        return Interpreter(self._graph())(inputs)


class _CompiledRun:
    def __init__(self, compiled: Compiled, supplier: Supplier, further: _FurtherPlans) -> None:
        self._compiled, self._further = compiled, further
        self._is_flat = all(item is True for item in compiled.nesting)
        self.shortcut = None
        self._call_for: Callable[[frozenset[int] | None], Function]
        if isinstance(code := compiled.code, Library):
            bound = supplier.bind(code)
            self._call_for = lambda wanted: _checked(bound)
            self.shortcut = bound if self._is_flat else None
        else:
            from onnxkiln.runtime.host import bind

            program = code.with_code(lambda library: _checked(supplier.bind(library)))
            self._call_for = cache(partial(bind, program))

    def __call__(self, inputs: Sequence[Any], wanted: frozenset[int] | None = None) -> list[Any]:
        compiled, arrays = self._compiled, leaves(list(inputs))
        results = self._call_for(wanted if self._is_flat else None)(arrays)
        if results is None and not self._further.made and self._shape_rule is not None:
            results = self._shape_rule.settle(arrays)
        if results is not None:
            return results if self._is_flat else assembled(compiled.nesting, results)
        if not self._further.made and _is_empty_batch(compiled.specs, inputs):
            return self._further.interpret(inputs)  # next to no work, and so not worth a compilation
        return self._further.dispatcher(compiled.specs, compiled.specialisation, optimistic=False)(inputs)

    @cached_property
    def _shape_rule(self) -> ShapeRule | None:
        return None if (pickled := self._compiled.shape_rule) is None else pickle.loads(pickled)


def _checked(bound: Callable[[Any], Any]) -> Function:
    return lambda arrays: outcome(bound(arrays))


def _is_empty_batch(specs: Sequence[InputSpec], inputs: Sequence[Any]) -> bool:
    """Whether every input that could have any size has none."""
    pairs = zip(specs, inputs)
    sizes = [x.size for spec, x in pairs if isinstance(spec, TensorSpec) and spec.has_free_axes]
    return bool(sizes) and not any(sizes)
