"""The tables that tell `templates/state.c` about one model's carried values."""

import math
from collections.abc import Iterator

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.definitions import Definitions
from onnxkiln.compiler.c.writer import comment
from onnxkiln.compiler.plan.memory import ALIGNMENT
from onnxkiln.compiler.tracing import MOST_AXES
from onnxkiln.exporting.filling import braced, filled
from onnxkiln.exporting.programs import Programs, State
from onnxkiln.streams.carries import Carry, FedAxis

_TENSOR_BYTES = 8 * (1 + MOST_AXES)
_RECORD_BYTES = 16
"""At most, on any platform: what `struct kiln_state` takes for each carry, besides its tensors."""


def state_size(programs: Programs) -> int | None:
    """With the slack to align it."""
    return _offsets(programs.state)[-1] + ALIGNMENT if programs.state and programs.state.bounds else None


def source(name: str, state: State, definitions: Definitions) -> str:
    """It adds the first values to the weights."""
    stream, offsets = state.stream, _offsets(state)
    rows = []
    for index, (carry, port) in enumerate(zip(stream.plan.carries, state.ports)):
        first = _without_repeats(stream.first_value(carry))
        fields = {
            "kind": _kind(state, carry),
            "rank": len(port.shape),
            "item_size": port.type.itemsize,
            **_positions(state, index),
            "first": -1 if first is None else definitions.weight(tn.constant(first).value),
            "block": _new_blocks(definitions),
            "offset": offsets[index],
            "room": _room(state, index),
        }
        text = ", ".join(f".{field} = {value}" for field, value in fields.items())
        axes = braced(map(braced, list(_axes(state, index, first)) or [[0]]))
        rows.append(f"  {comment(port.name)}\n  {{{text},\n   .axes = (const struct kiln_axis[]){axes}}},")
    return filled(
        "state.c",
        name=name,
        carries="\n".join(rows),
        state_block=_new_blocks(definitions),
        head_bytes=offsets[0],
        state_bytes=offsets[-1] if state.bounds else 0,
    )


def _kind(state: State, carry: Carry) -> str:
    if state.stream.is_count(carry):
        return "KILN_COUNTED"
    return "KILN_STORED" if carry.store else "KILN_CONSTANT" if carry.is_constant else "KILN_REPLACED"


def _positions(state: State, index: int) -> dict[str, int]:
    stream = state.stream
    carries, fed = stream.plan.carries, len(stream.plan.fed)
    earlier, store = carries[:index], carries[index].store
    positions = {"buffer": fed + index, "next": len(stream.shown) + sum(not x.is_constant for x in earlier)}
    if store is None:
        return positions | {"axis": -1, "group": -1}
    return positions | {
        "buffer": fed + len(carries) + sum(x.store is not None for x in earlier),
        "axis": store.axis,
        "group": next(i for i, x in enumerate(carries) if x.store and x.store.capacity == store.capacity),
    }


def _axes(state: State, index: int, first: Array | None) -> Iterator[list[int]]:
    """As `struct kiln_axis`."""
    carry, names = state.stream.plan.carries[index], [port.name for port in state.stream.plan.fed]
    for axis, length in enumerate(state.stream.first_shape(carry)):
        fixed = state.ports[index].shape[axis]
        yield [
            fixed if isinstance(fixed, int) else -1,
            1 if isinstance(length, FedAxis) else length,
            0 if first is None or first.shape[axis] == 1 else first.strides[axis],
            *((names.index(length.name), length.axis) if isinstance(length, FedAxis) else (-1, 0)),
            carry.store.order.index(axis) if carry.store else axis,
        ]


def _without_repeats(value: Array | None) -> Array | None:
    if value is None:
        return None
    for axis in range(value.ndim):
        one = np.take(value, [0], axis)
        value = one if np.broadcast_to(one, value.shape).tobytes() == value.tobytes() else value
    return value.copy()


def _new_blocks(definitions: Definitions) -> int:
    """The first of two allocations."""
    return min(definitions.allocation(Buffer("growing", dtypes.UINT8)) for _ in range(2))


def _room(state: State, index: int) -> int:
    if state.bounds is None:
        return 0
    shape, store = state.bounds.shapes[index], state.stream.plan.carries[index].store
    return shape[store.axis] if store else _bytes(state, index)


def _bytes(state: State, index: int) -> int:
    if state.bounds is None or state.stream.is_count(state.stream.plan.carries[index]):
        return 0
    return _aligned(math.prod(state.bounds.shapes[index]) * state.ports[index].type.itemsize)


def _offsets(state: State) -> list[int]:
    """Where each value starts in a bounded state, and then where that ends."""
    stream = state.stream
    tensors = sum(map(len, (stream.plan.fed, state.ports, stream.stored, stream.shown, stream.changing)))
    offsets = [_aligned(_TENSOR_BYTES * (tensors + 1) + _RECORD_BYTES * (len(state.ports) + 2))]
    for index, carry in enumerate(state.stream.plan.carries):
        copies = 2 if _kind(state, carry) == "KILN_REPLACED" else 1
        offsets.append(offsets[-1] + copies * _bytes(state, index))
    return offsets


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
