"""Compile a graph for the inputs that it declares, or say why that cannot be done."""

from dataclasses import dataclass, replace

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT64, STRING, DType, Port
from onnxkiln.compiler.plan.planner import compile_region
from onnxkiln.compiler.program import Draw, Program, Step, Verify, all_steps
from onnxkiln.compiler.target import Target
from onnxkiln.compiler.tracing import MOST_AXES, Stuck, TensorSpec, Traced, declared_spec, needs_host, trace
from onnxkiln.dims import Undecidable
from onnxkiln.errors import OnnxkilnError, OperandError, UnsupportedError
from onnxkiln.exporting import strings
from onnxkiln.exporting.refusals import maker, on_host, refusal
from onnxkiln.exporting.strings import Strings
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.control import Guard
from onnxkiln.ir.graph import Region, Value
from onnxkiln.tensor.trace import NeedsValue


@dataclass(frozen=True)
class Argument:
    """An input or output of the exported functions."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...]
    is_text: bool = False
    """Whether its elements are the indices of strings."""
    labels: tuple[int | str, ...] | None = None
    """The keys of its columns, if the model gives it as a list of dictionaries."""


@dataclass(frozen=True)
class Programs:
    inputs: list[Argument]
    outputs: list[Argument]
    target: Target
    first: Program
    second: Program | None
    """For inputs that break an assumption of the first, if there can be any and they can be compiled for."""
    strings: list[str]

    @property
    def has_text(self) -> bool:
        return any(x.is_text for x in (*self.inputs, *self.outputs))

    @property
    def has_free_axes(self) -> bool:
        return any(not isinstance(length, int) for x in self.inputs for length in x.shape)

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


def compiled(whole: Graph, target: Target) -> Programs:
    if not whole.outputs:
        raise UnsupportedError("the model cannot be exported, because it has no outputs")
    graph = whole.pruned([port.name for port in whole.outputs])
    specs = [_spec(port, graph) for port in graph.inputs]
    try:
        (region, texts), optimistic = _traced(graph, specs, optimistic=True), True
    except OperandError:  # which is raised again, unless an assumption was to blame
        (region, texts), optimistic = _traced(graph, specs, optimistic=False), False
    inputs = list(map(_input, graph.inputs, specs))
    outputs = [_output(port, value, texts) for port, value in zip(whole.outputs, region.results)]
    programs = Programs(inputs, outputs, target, compile_region(region, target), None, texts.table)
    assumes = optimistic and (programs.has_free_axes or _has_guard(programs.first.steps))
    return replace(programs, second=_general(graph, specs, programs)) if assumes else programs


def _general(graph: Graph, specs: list[TensorSpec], usual: Programs) -> Program | None:
    try:
        region, texts = _traced(graph, specs, optimistic=False)
    except (OperandError, UnsupportedError):
        return None
    pairs = zip(region.results, usual.outputs)
    fits = all(y.dtype == o.dtype and len(y.shape) == len(o.shape) for y, o in pairs)
    return compile_region(region, usual.target) if fits and texts.table == usual.strings else None


def _has_guard(steps: list[Step]) -> bool:
    return any(isinstance(step, Verify) and isinstance(step.test, Guard) for step in all_steps(steps))


def _input(port: Port, spec: TensorSpec) -> Argument:
    is_text = spec.dtype == STRING
    return Argument(port.name, INT64 if is_text else spec.dtype, port.shape or (), is_text)


def _output(port: Port, value: Value, texts: Strings) -> Argument:
    """The declared shape is only a hint, so nothing but names is taken from it."""
    declared = port.shape if port.shape and len(port.shape) == len(value.shape) else [None] * len(value.shape)
    labels = (hint if isinstance(hint, str) else None for hint in declared)
    shape = tuple(length if isinstance(length, int) else label for length, label in zip(value.shape, labels))
    return Argument(port.name, value.dtype, shape, value in texts.values, texts.labels.get(value))


def _spec(port: Port, graph: Graph) -> TensorSpec:
    spec = declared_spec(port)
    if spec is not None and (dtypes.is_numeric(spec.dtype) or spec.dtype == STRING):
        return spec
    reader = next((node.label for node in graph.nodes if port.name in node.reads), None)
    if port.type is None or isinstance(port.type, np.dtype):
        missing = "type" if port.type is None else "rank"
        raise refusal(reader, f"the input '{port.name}' has no declared {missing}", "declare it")
    kind = dtypes.describe(port.type)
    raise refusal(reader, f"the input '{port.name}' is a {kind}", "feed tensors of numbers instead")


def _traced(graph: Graph, specs: list[TensorSpec], *, optimistic: bool) -> tuple[Region, Strings]:
    try:
        traced = trace(graph, specs, optimistic=optimistic)
    except Stuck as stuck:
        raise refusal(stuck.cause.node, stuck.cause.args[0], _way_out(stuck.cause)) from None
    strings.check_indexable(traced)
    texts = strings.as_indices(traced)
    if (node := next(filter(needs_host, traced.region.walk()), None)) is not None:
        raise on_host(node.origin)
    _check_outputs(traced)
    return traced.region, texts


def _way_out(cause: OnnxkilnError) -> str:
    if isinstance(cause, NeedsValue):
        return "make that value an initializer, as --constant does"
    if isinstance(cause, Undecidable):
        return "fix the inputs' lengths with --dim, or the node's settings with --constant"
    return "replace the node"


def _check_outputs(traced: Traced) -> None:
    values = iter(traced.region.results)
    for port, nesting in zip(traced.graph.outputs, traced.nesting):
        node = maker(traced.graph, port.name)
        if nesting is not True or not dtypes.is_numeric((value := next(values)).dtype):
            reason = f"the output '{port.name}' is not a tensor of numbers"
            raise refusal(node, reason, "make the graph end in tensors")
        if len(value.shape) > MOST_AXES:
            raise refusal(node, f"the output '{port.name}' has more than {MOST_AXES} axes", "reshape it")
