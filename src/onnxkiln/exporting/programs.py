"""Compile a graph for the inputs that it declares, or say why that cannot be done."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT64, STRING, DType, Port
from onnxkiln.base.specs import declared_spec
from onnxkiln.compiler.pipeline import compile_region
from onnxkiln.compiler.plan.memory import allocation_size
from onnxkiln.compiler.program import THREADS, Draw, Program, Step, Verify, all_steps
from onnxkiln.compiler.target import Target
from onnxkiln.compiler.tracing import needs_host
from onnxkiln.dims import Undecidable
from onnxkiln.errors import InputError, OnnxkilnError, OperandError, UnsupportedError
from onnxkiln.exporting import strings
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.refusals import maker, on_host, refusal
from onnxkiln.exporting.state import ExportedStream
from onnxkiln.exporting.state_bounds import Bounds, bounds_of
from onnxkiln.exporting.strings import Strings
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.control import Guard
from onnxkiln.ir.graph import Region, Value
from onnxkiln.runtime.plan import CompiledSegment, plan_execution
from onnxkiln.tensor.trace import NeedsValue


@dataclass(frozen=True)
class ExportedPort(Port):
    """An input or output of the exported functions: a tensor of numbers, of a known rank."""

    type: DType
    shape: tuple[int | str | None, ...]
    is_text: bool = False
    """Whether its elements are the indices of strings."""
    labels: tuple[int | str, ...] | None = None
    """The keys of its columns, if the model gives it as a list of dictionaries."""


@dataclass(frozen=True)
class State:
    """The values that an export carries from each run to the next."""

    stream: ExportedStream
    bounds: Bounds | None
    """None if it lives on the heap."""

    @cached_property
    def ports(self) -> list[ExportedPort]:
        """Each is named as the input that it feeds."""
        ports = [_input(carry.port) for carry in self.stream.plan.carries]
        for index, carry in enumerate(self.stream.plan.carries if self.bounds else ()):
            assert self.bounds is not None
            shape: list[int | str | None] = list(self.bounds.shapes[index])
            if carry.store:
                shape[carry.store.axis] = ports[index].shape[carry.store.axis]
            ports[index] = replace(ports[index], shape=tuple(shape))
        return ports

    @property
    def outputs(self) -> list[str]:
        return [carry.output for carry in self.stream.plan.carries]


@dataclass(frozen=True)
class Programs:
    inputs: list[ExportedPort]
    """The caller's, as are the outputs. If there is state, the programs have more of each after these."""
    outputs: list[ExportedPort]
    target: Target
    first: Program
    second: Program | None
    """For inputs that break an assumption of the first, if there can be any and they can be compiled for."""
    strings: list[str]
    state: State | None = None

    @property
    def has_text(self) -> bool:
        return any(x.is_text for x in (*self.inputs, *self.outputs))

    @property
    def has_free_axes(self) -> bool:
        return any(not isinstance(length, int) for x in self.inputs for length in x.shape)

    @property
    def has_one_plan(self) -> bool:
        """Whether all runs have the same shapes, and fit the same workspace."""
        is_fixed = all(isinstance(n, int) for x in (*self.inputs, *self.outputs) for n in x.shape)
        return (
            is_fixed
            and not self.may_turn_back
            and not dims.symbols_of(allocation_size(self.first.arena)) - {THREADS}
        )

    @property
    def needs_entropy(self) -> bool:
        """Whether a random operator has no seed."""
        steps = all_steps([*self.first.steps, *(self.second.steps if self.second else ())])
        return any(isinstance(step, Draw) and not step.seeded for step in steps)

    @property
    def may_turn_back(self) -> bool:
        """Whether the second program may be needed after the first has begun to compute."""
        steps = self.first.steps
        return self.second is not None and _has_guard(steps[steps.index(self.first.arena) :])


def compile_export(model: Graph, choices: Choices, target: Target) -> Programs:
    """With the state that the choices ask for."""
    if not choices.has_state:
        return compile_programs(model, target)
    stream = ExportedStream.of(model, choices)
    whole = compile_programs(stream.graph(), target, usual_shapes=stream.has_usual_shapes)
    bounds = bounds_of(stream, whole.first)
    if bounds is None and target.is_microcontroller and choices.library is not None:
        raise InputError(
            "a microcontroller's library has no heap, but the state has no bound; give --capacity or --dim"
        )
    return replace(
        whole,
        inputs=whole.inputs[: len(stream.plan.fed)],
        outputs=whole.outputs[: len(stream.shown)],
        first=stream.adapt(whole.first),
        second=whole.second and stream.adapt(whole.second),
        state=State(stream, bounds),
    )


def compile_programs(whole: Graph, target: Target, *, usual_shapes: bool = False) -> Programs:
    """`usual_shapes` promises that the inputs' shapes break no assumption, though they have free axes."""
    graph = whole.pruned([port.name for port in whole.outputs])
    region, texts, optimistic = exportable_region(graph)
    inputs = list(map(_input, graph.inputs))
    outputs = [_output(port, value, texts) for port, value in zip(whole.outputs, region.results)]
    programs = Programs(inputs, outputs, target, compile_region(region, target), None, texts.table)
    assumes = optimistic and (
        (programs.has_free_axes and not usual_shapes) or _has_guard(programs.first.steps)
    )
    return replace(programs, second=_general_program(graph, programs)) if assumes else programs


def exportable_region(graph: Graph, *, optimistic: bool = True) -> tuple[Region, Strings, bool]:
    """The traced graph with its strings as indices, and whether it makes assumptions."""
    if not graph.outputs:
        raise UnsupportedError("the model cannot be exported, because it has no outputs")
    for port in graph.inputs:
        _check_input(port, graph)
    plan = plan_execution(graph, optimistic=optimistic)
    if (segment := plan.whole) is None or plan.obstacle is not None:
        assert plan.obstacle is not None
        raise refusal(plan.obstacle.node, plan.obstacle.args[0], _way_out(plan.obstacle))
    strings.check_indexable(graph, segment.region)
    region, texts = strings.as_indices(graph, segment.region)
    if (node := next(filter(needs_host, region.walk()), None)) is not None:
        raise on_host(node.origin)
    _check_outputs(segment, region)
    return region, texts, segment.optimistic


def _general_program(graph: Graph, usual: Programs) -> Program | None:
    try:
        region, texts, _ = exportable_region(graph, optimistic=False)
    except (OperandError, UnsupportedError):
        return None
    fits = all(
        y.dtype == o.type and len(y.shape) == len(o.shape) for y, o in zip(region.results, usual.outputs)
    )
    return compile_region(region, usual.target) if fits and texts.table == usual.strings else None


def _has_guard(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, Verify) and isinstance(step.test, Guard) for step in all_steps(steps))


def _input(port: Port) -> ExportedPort:
    assert isinstance(port.type, np.dtype)
    is_text = port.type == STRING
    return ExportedPort(port.name, INT64 if is_text else port.type, port.shape or (), is_text=is_text)


def _output(port: Port, value: Value, texts: Strings) -> ExportedPort:
    """The declared shape is only a hint, so nothing but names is taken from it."""
    declared = port.shape if port.shape and len(port.shape) == len(value.shape) else [None] * len(value.shape)
    labels = (hint if isinstance(hint, str) else None for hint in declared)
    shape = tuple(length if isinstance(length, int) else label for length, label in zip(value.shape, labels))
    return ExportedPort(
        port.name, value.dtype, shape, is_text=value in texts.values, labels=texts.labels.get(value)
    )


def _check_input(port: Port, graph: Graph) -> None:
    spec = declared_spec(port)
    if spec is not None and (dtypes.is_numeric(spec.dtype) or spec.dtype == STRING):
        return
    reader = next((node.label for node in graph.nodes if port.name in node.reads), None)
    if port.type is None or isinstance(port.type, np.dtype):
        missing = "type" if port.type is None else "rank"
        raise refusal(reader, f"the input '{port.name}' has no declared {missing}", "declare it")
    kind = dtypes.describe(port.type)
    raise refusal(reader, f"the input '{port.name}' is a {kind}", "feed tensors of numbers instead")


def _way_out(cause: OnnxkilnError) -> str:
    if isinstance(cause, NeedsValue):
        return "make that value an initializer, as --constant does"
    if isinstance(cause, Undecidable):
        return "fix the inputs' lengths with --dim, or the node's settings with --constant"
    return "replace the node"


def _check_outputs(segment: CompiledSegment, region: Region) -> None:
    values = iter(region.results)
    for port, nesting in zip(segment.graph.outputs, segment.nesting):
        node = maker(segment.graph, port.name)
        if nesting is not True or not dtypes.is_numeric(next(values).dtype):
            reason = f"the output '{port.name}' is not a tensor of numbers"
            raise refusal(node, reason, "make the graph end in tensors")
