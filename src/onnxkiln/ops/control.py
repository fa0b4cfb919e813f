"""If, Loop and Scan."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL, INT64, Port
from onnxkiln.dims import Shape, Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.registry import Body, choice, op
from onnxkiln.tensor import Item, Tensor

Iteration = tuple[Tensor | None, Sequence[Item], Sequence[Tensor]]


class LoopBody(Body, Protocol):
    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def outputs(self) -> Sequence[Port]: ...


def _blanks(rows: Sequence[Port]) -> list[Tensor] | None:
    """Stacks with no rows, as far as the body declares them."""
    blanks = []
    for port in rows:
        if not isinstance(port.type, np.dtype):
            return None
        shape = [0, *(n if isinstance(n, int) else 0 for n in port.shape or ())]
        blanks.append(tn.constant(np.empty(shape, port.type)))
    return blanks


def _tensors(what: str, items: Sequence[Item]) -> Sequence[Tensor]:
    if not all(isinstance(item, Tensor) for item in items):
        raise OperandError(f"{what} must be tensors, not sequences or empty optionals")
    return items


def _check_body(body: Body, inputs: int, outputs: int) -> None:
    if body.input_count != inputs or body.output_count < outputs:
        raise ModelError(
            f"its body has {body.input_count} inputs and {body.output_count} outputs;"
            f" expected {inputs} inputs and at least {outputs} outputs"
        )


def _declared_shape(port: Port, default: Shape) -> Shape:
    """A Loop's counter and condition are scalars, unless its body declares them with axes."""
    return default if port.shape is None else (1,) if port.shape else ()


@op("If")
def if_(cond: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Item, ...]:
    _check_body(then_branch, 0, else_branch.output_count)
    _check_body(else_branch, 0, then_branch.output_count)
    return tuple(tn.cond(cond, then_branch, else_branch))


@op("Loop")
def loop(
    M: Tensor | None = None, cond: Tensor | None = None, *initial: Item, body: LoopBody
) -> tuple[Item, ...]:
    # An empty optional at the end of the states looks like an omitted input.
    initial += (None,) * (body.input_count - 2 - len(initial))
    _check_body(body, 2 + len(initial), 1 + len(initial))
    # With no `cond`, the spec ignores the body's condition. Exporters write `while` and `break` that way.
    counter_shape = _declared_shape(body.inputs[0], ())
    going_shape = _declared_shape(body.inputs[1], () if cond is None else cond.shape)

    def step(counter: Size, states: list[Item]) -> Iteration:
        number = tn.reshape(tn.scalar(counter, INT64), counter_shape)
        going, *results = body(number, tn.full(going_shape, True, BOOL), *states)
        going, *row = _tensors("the body's condition and scan outputs", [going, *results[len(states) :]])
        return going, results[: len(states)], row

    blanks = _blanks(body.outputs[1 + len(initial) :])
    states, stacks = tn.loop(None if M is None else M.as_size(), cond, initial, step, blanks)
    return (*states, *stacks)


@op("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: LoopBody,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, but there are {len(inputs)} inputs")
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    _check_body(body, len(inputs), len(initial))
    sources = [
        tn.flip(tn.move_axis(x, axis, 0), 0) if backward else tn.move_axis(x, axis, 0)
        for x, (axis, backward) in zip(
            scanned, _courses(len(scanned), scan_input_axes, scan_input_directions)
        )
    ]

    def step(counter: Size, states: list[Item]) -> Iteration:
        results = _tensors("the body's outputs", body(*states, *(tn.at(x, 0, counter) for x in sources)))
        return None, results[: len(states)], results[len(states) :]

    length = tn.agreed("the lengths of the scanned inputs", *(x.shape[0] for x in sources))
    states, stacks = tn.loop(length, None, initial, step, _blanks(body.outputs[len(initial) :]))
    courses = _courses(len(stacks), scan_output_axes, scan_output_directions)
    ordered = (
        tn.move_axis(tn.flip(x, 0) if back else x, 0, axis) for x, (axis, back) in zip(stacks, courses)
    )
    return (*states, *ordered)


def _courses(count: int, axes: Sequence[int], directions: Sequence[int]) -> list[tuple[int, int]]:
    if {len(axes), len(directions)} - {0, count}:
        raise ModelError(f"expected {count} axes and directions, found {list(axes)} and {list(directions)}")
    for direction in directions:
        choice("directions", direction, 0, 1)
    return list(zip(axes or [0] * count, directions or [0] * count))


@op("Scan", since=8)
def scan_batches(
    sequence_lens: Tensor | None,
    *inputs: Tensor,
    body: LoopBody,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    """Opset 8 scans each row of a batch on its own, and fills what lies past a row's length with zeros."""
    carried = len(inputs) - num_scan_inputs
    if any(x.rank < (1 if i < carried else 2) for i, x in enumerate(inputs)):
        raise OperandError("each input needs a batch axis, and each scanned input a sequence axis too")

    def step(row: Size, _: list[Item]) -> Iteration:
        items = [tn.at(x, 0, row) for x in inputs]
        longest = items[-1].shape[0]
        length = longest if sequence_lens is None else tn.at(sequence_lens, 0, row).as_size()
        items[carried:] = [tn.narrow(x, 0, 0, length) for x in items[carried:]]
        results = scan(*items, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        stacks = (tn.pad(x, [(0, longest - x.shape[0])] + [(0, 0)] * (x.rank - 1)) for x in results[carried:])
        return None, [], [*results[:carried], *stacks]

    return tuple(tn.loop(tn.agreed("the batch sizes", *(x.shape[0] for x in inputs)), None, [], step)[1])
