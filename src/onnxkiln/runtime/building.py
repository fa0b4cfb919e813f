"""From an execution plan to an executable: compile its regions, and store their weights."""

import pickle
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from onnxkiln import dims
from onnxkiln.base import limits
from onnxkiln.base.dtypes import Port
from onnxkiln.base.specs import TensorSpec
from onnxkiln.compiler import summary
from onnxkiln.compiler.c.definitions import Call
from onnxkiln.compiler.c.module import Module
from onnxkiln.compiler.pipeline import compile_region
from onnxkiln.compiler.target import this_machine
from onnxkiln.compiler.tracing import MOST_AXES, Stuck, trace
from onnxkiln.errors import OperandError, UnsupportedError
from onnxkiln.frontend.source import Audience
from onnxkiln.ir.constants import provenances
from onnxkiln.ir.graph import Region, Value
from onnxkiln.ir.slabs import evaluate_for_storing
from onnxkiln.ort.options import usable_cores
from onnxkiln.runtime.executable import Compiled, Deferred, Executable, Segment
from onnxkiln.runtime.jit.cache import Binary
from onnxkiln.runtime.jit.library import Library, compile_model
from onnxkiln.runtime.jit.weights import Place, WeightStore
from onnxkiln.runtime.partitioning import partition
from onnxkiln.runtime.plan import CompiledSegment, DeferredSegment, ExecutionPlan
from onnxkiln.runtime.shape_rules import ShapeRule


@dataclass
class Builder:
    weights: WeightStore
    audience: Audience
    timed: bool = False
    timed_calls: dict[Library, list[Call]] = field(default_factory=dict)
    """What each library's timers are for."""
    _provenances: dict[Hashable, int] = field(default_factory=dict)
    _places: dict[int, Place] = field(default_factory=dict)

    def build(self, plan: ExecutionPlan, inputs: tuple[str, ...]) -> Executable:
        segments = []
        for segment in plan.segments:
            how: Compiled | Deferred | None = None
            if isinstance(segment, CompiledSegment):
                how = self._compile(segment)
            elif isinstance(segment, DeferredSegment):
                how = Deferred(segment.optimistic, segment.specialisation)
            graph = segment.graph
            segments.append(
                Segment(tuple(x.name for x in graph.inputs), tuple(y.name for y in graph.outputs), how)
            )
        return Executable(inputs, tuple(segments), plan.notes)

    def _compile(self, segment: CompiledSegment) -> Compiled:
        """Python packs the weights and finds the shape rule while the C compiler works."""
        with ThreadPoolExecutor(1) as compiler:
            if segment.is_wholly_native:
                is_plain = all(isinstance(spec, TensorSpec) for spec in segment.specs)
                names = [port.name for port in segment.graph.inputs] if is_plain else None
                finish = self.start_library(segment.region, compiler, names)
                rule = _shape_rule(segment)
                return Compiled(finish(), segment.nesting, segment.specs, segment.specialisation, rule)
            program = partition(segment.region).with_code(lambda region: self.start_library(region, compiler))
            rule = _shape_rule(segment)
            code = program.with_code(lambda finish: finish())
            return Compiled(code, segment.nesting, segment.specs, segment.specialisation, rule)

    def start_library(
        self, region: Region, compiler: ThreadPoolExecutor, names: list[str] | None = None
    ) -> Callable[[], Library]:
        """The result waits for the C compiler. Given names, the library also takes a dictionary."""
        if any(len(value.shape) > MOST_AXES for value in (*region.params, *region.results)):
            raise UnsupportedError(f"an input or output has more than {MOST_AXES} axes")
        target = this_machine()
        module = Module(target, timed=self.timed)
        with limits.compiler_depth():
            module.add("model", program := compile_region(region, target))
        code: Future[Binary] = compiler.submit(compile_model, module.units(usable_cores()), self.audience)
        constants, calls = module.definitions.weights, module.definitions.timed_calls
        weights = self._store(constants)
        inputs = tuple(map(_port, names or [""] * len(region.params), region.params))
        outputs = tuple(_port("", y) for y in region.results)
        narrow = summary.integer_nodes(program), summary.has_narrow_weights(program)

        def finish() -> Library:
            library = Library(code.result(), weights, inputs, outputs, *narrow)
            if self.timed:
                self.timed_calls[library] = calls
            return library

        return finish

    def _store(self, constants: list[Value]) -> tuple[Place, ...]:
        """A weight that an earlier program has packed is not computed again."""
        keys = provenances(constants, self._provenances)
        new = {key: x for key, x in zip(keys, constants) if key not in self._places}
        values = list(new.values())
        self._places |= zip(
            new, self.weights.add(evaluate_for_storing(values), [int(x.nbytes) for x in values])
        )
        return tuple(self._places[key] for key in keys)


def _port(name: str, value: Value) -> Port:
    return Port(name, value.dtype, (None,) * len(value.shape))


def _shape_rule(segment: CompiledSegment) -> bytes | None:
    has_free_axes = any(isinstance(length, dims.Dim) for x in segment.region.params for length in x.shape)
    has_effects = any(node.prim.has_effect for node in segment.region.nodes)
    if segment.optimistic and has_free_axes and not has_effects:
        with suppress(Stuck, OperandError, RecursionError):  # the general plan will deal with these
            exact = trace(segment.graph, segment.specs, optimistic=False)
            if exact.nesting == segment.nesting:
                return pickle.dumps(ShapeRule.of(exact.region))
    return None
