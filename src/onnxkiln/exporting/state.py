"""A stream's graph and programs, in the form that `templates/state.c` calls them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.compiler.program import Program, Step, Verify, map_steps
from onnxkiln.errors import InputError
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.refusals import maker, refusal
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.state import Room
from onnxkiln.streams.along.inputs import checked_axes
from onnxkiln.streams.carries import Carry, FedAxis, StreamPlan
from onnxkiln.streams.in_place import label_of, with_count_as_length
from onnxkiln.streams.opening import Request, Streaming
from onnxkiln.streams.pairing import usual_pairs
from onnxkiln.streams.stream import checked_initial


@dataclass(frozen=True)
class ExportedStream:
    streaming: Streaming
    plan: StreamPlan
    initial: Mapping[str, Array]
    capacity: int | None

    @classmethod
    def of(cls, model: Graph, choices: Choices) -> Self:
        request = Request(choices.carry, choices.along)
        streaming = Streaming(lambda: model, request, in_place=True, block=choices.block)
        plan = streaming.plan()
        for carry in plan.carries:
            kind = carry.port.type
            if not isinstance(kind, np.dtype) or not dtypes.is_numeric(kind) or carry.port.shape is None:
                reason = f"the carried value '{carry.port.name}' is not a tensor of numbers with a known rank"
                raise refusal(maker(model, carry.output), reason, "declare it as one")
        if choices.capacity is not None and not _takes_a_capacity(plan, request):
            raise InputError(
                "the capacity has no effect, because nothing grows and no block has a free length"
            )
        return cls(streaming, plan, checked_initial(plan.carries, choices.initial), choices.capacity)

    @property
    def shown(self) -> tuple[str, ...]:
        """The outputs that the caller gets: those that are not carried, or all if there are none such."""
        return self.plan.plain or self.plan.outputs

    @property
    def changing(self) -> list[Carry]:
        return [carry for carry in self.plan.carries if not carry.is_constant]

    @property
    def stored(self) -> list[Carry]:
        return [carry for carry in self.plan.carries if carry.store]

    @property
    def has_usual_shapes(self) -> bool:
        """Whether only blocks and stores have free lengths. No program assumes anything about those.

        It does assume that stores whose axes have one name stay in step, which they may not.
        """
        names = [carry.store.capacity for carry in self.plan.carries if carry.store]
        if len(set(names)) < len(names):
            return False
        along = dict(self.streaming.request.along)
        ports = [(port, along.get(port.name)) for port in self.plan.fed]
        ports += [(carry.port, carry.store.axis if carry.store else None) for carry in self.plan.carries]
        return all(
            isinstance(length, int) or (free is not None and axis == free % len(port.shape or ()))
            for port, free in ports
            for axis, length in enumerate(port.shape or ())
        )

    def is_count(self, carry: Carry) -> bool:
        return carry.port.name == self.streaming.position

    def first_shape(self, carry: Carry) -> tuple[int | FedAxis, ...]:
        if carry.port.name in self.initial:
            return self.initial[carry.port.name].shape
        lengths = carry.first_shape or ()
        if carry.first is None:
            return tuple(n for n in lengths if n is not None)
        own = zip(carry.first.shape, lengths, strict=True)
        return tuple(fed if isinstance(fed, FedAxis) and n == 1 else n for n, fed in own)

    def first_value(self, carry: Carry) -> Array | None:
        """None for zeros. Its axes of length 1 repeat."""
        value = self.initial.get(carry.port.name, carry.first)
        return value if value is not None and any(value.tobytes()) else None

    def graph(self) -> Graph:
        """It gives the `shown` outputs, and then the rest that `StreamPlan` describes."""
        graph = self.streaming.graph(self.plan, self.shown)
        for carry in filter(self.is_count, self.plan.carries):
            graph = with_count_as_length(graph, carry)
        declared = {port.name: port for port in self.streaming.outputs}
        return replace(graph, outputs=tuple(declared.get(port.name, port) for port in graph.outputs))

    def adapt(self, program: Program) -> Program:
        """A run then sets the windows' shapes, so it needs no plan, and says which store lacks room.

        A plan asks for no room, since the general program is planned even where it will not run.
        """
        indices = {label_of(carry): index for index, carry in enumerate(self.plan.carries)}

        def with_index(step: Step) -> Step:
            if not (isinstance(step, Verify) and isinstance(step.test, Room)):
                return step
            return Verify(
                Room(step.test.condition, "{} {}", (indices[step.origin], *step.test.details)), "room"
            )

        outputs = list(program.outputs)
        for position, carry in enumerate(self.changing, len(self.shown)):
            if carry.store or self.is_count(carry):
                buffer, shape = outputs[position]
                outputs[position] = replace(buffer, kind="arena"), shape
        steps = map_steps(program.steps, with_index)
        start = steps.index(program.arena) + 1
        steps = (*sorted(steps[:start], key=_is_room), *steps[start:])
        return replace(program, outputs=tuple(outputs), steps=steps)


def _is_room(step: Step) -> bool:
    return isinstance(step, Verify) and isinstance(step.test, Room)


def _takes_a_capacity(plan: StreamPlan, request: Request) -> bool:
    has_free_axes = any(not isinstance(n, int) for port in plan.fed for n in port.shape or ())
    has_blocks = bool(request.along) or any(carry.store for carry in plan.carries)
    return any(carry.grows for carry in plan.carries) or (has_blocks and has_free_axes)


def request_for(declared: Graph, fixed: Graph, carry: Any, along: Any) -> Request:
    """From the arguments of `export`. A `carry` of True pairs the usual names."""
    if carry is True:
        carry = usual_pairs((*fixed.inputs, *fixed.overridable), fixed.outputs)
    request = Request.of(carry, along)
    if request.along:
        _check_still_free(declared, fixed, request)
    return request


def _check_still_free(declared: Graph, fixed: Graph, request: Request) -> None:
    """Blocks have any length whatever a model declares, so one that the user has fixed would be ignored."""
    before, after = ({port.name: port.shape or () for port in graph.inputs} for graph in (declared, fixed))
    for name, axis in checked_axes(fixed, dict(request.along)).items():
        if before[name][axis] != after[name][axis]:
            raise InputError(f"'{name}' comes in blocks along axis {axis}; fix their length with --block")
