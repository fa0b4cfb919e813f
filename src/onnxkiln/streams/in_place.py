"""A model's graph, changed so that the carried values that grow or slide stay in their stores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT64, UINT8, Port
from onnxkiln.dims import Size
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.ir.graph import Value
from onnxkiln.ir.indexing import Concat, Gather, Scatter, Slice
from onnxkiln.ir.state import Room, Write
from onnxkiln.ops.registry import Operator
from onnxkiln.streams.carries import NO_ROOM, Carry, Store, StreamPlan
from onnxkiln.tensor import Tensor, trace
from onnxkiln.tensor.core import apply

_MIRROR_PORTS = ("the latest value", "the mirror", "the rows that lag", "the next rows that lag")


class Growth(NamedTuple):
    """The next value is the last one with some parts joined to its end, less some steps at its start."""

    joined: Value
    axis: int
    parts: tuple[Value, ...]
    dropped: Size


def growth_of(past: Value, present: Value) -> Growth | None:
    cut = present.node.prim if present.node and isinstance(present.node.prim, Slice) else None
    joined = present.node.inputs[0] if present.node and cut else present
    if joined.node is None or not isinstance(joined.node.prim, Concat) or joined.node.inputs[0] is not past:
        return None
    axis, starts = joined.node.prim.axis, cut.starts if cut else (0,) * len(present.shape)
    is_tail = all(
        start + length == whole and (start == 0 or i == axis)
        for i, (start, length, whole) in enumerate(zip(starts, present.shape, joined.shape))
    )
    if not is_tail or (cut and set(cut.steps) != {1}):
        return None
    return Growth(joined, axis, joined.node.inputs[1:], starts[axis])


def replaced_rows(past: Value, present: Value) -> list[Value]:
    """The indices, if the next value is the last one with some rows replaced."""
    node = present.node
    is_update = node is not None and node.prim == Scatter(past.shape, None) and node.inputs[0] is past
    return list(node.inputs[2:]) if node and is_update else []


def label_of(carry: Carry) -> str:
    return f"the carried value '{carry.port.name}'"


def stream_graph(graph: Graph, plan: StreamPlan, shown: Sequence[str]) -> Graph:
    """With the ports that `StreamPlan` describes, and `shown` for its plain outputs."""
    states, stores, before, after, results = [], [], [], [], []
    mirrors: list[Port] = []
    for carry in plan.carries:
        name, store, label = carry.port.name, carry.store, label_of(carry)
        if axes := carry.mirrored_axes:
            latest, mirror, lacking, following = (
                _unused(f"{what} of {name}", graph) for what in _MIRROR_PORTS
            )
            before.append(_node(label, partial(_catch_up, axes), (mirror, latest, lacking), name))
            after.append(_node(label, partial(_keep_mirror, axes), (name, carry.output), following))
            states.append(replace(carry.port, name=latest))
            mirrors += [replace(carry.port, name=mirror), Port(lacking, INT64, (None,))]
            results.append(following)
            continue
        if store is None:
            states.append(carry.port)
            results += [] if carry.is_constant else [carry.output]
            continue
        window, buffer = _ports(carry, store, graph)
        following = _unused(f"the next window of {name}", graph)
        before.append(_node(label, partial(_read, store), (buffer.name, window.name), name))
        reads = (buffer.name, window.name, name, carry.output)
        after.append(_node(label, partial(_keep, store), reads, following))
        states.append(window)
        stores.append(buffer)
        results.append(following)
    whole = replace(
        graph, inputs=(*plan.fed, *states, *stores, *mirrors), nodes=(*before, *graph.nodes, *after)
    )
    return whole.pruned([*shown, *results])


def with_count_as_length(graph: Graph, carry: Carry) -> Graph:
    """A carried count, passed as an empty array of shape [count, 0]. Sizes that it decides can be planned."""
    name, label = carry.port.name, label_of(carry)
    given, following = (_unused(f"{what} of {name}", graph) for what in ("the count", "the next count"))
    before = _node(label, lambda x: tn.from_sizes(x.shape[:1]), (given,), name)
    after = _node(label, lambda count: tn.full([count.as_size(), 0], 0, UINT8), (carry.output,), following)
    return replace(
        graph,
        inputs=tuple(Port(given, UINT8, (given, 0)) if x.name == name else x for x in graph.inputs),
        outputs=tuple(Port(following, None, None) if y.name == carry.output else y for y in graph.outputs),
        nodes=(before, *graph.nodes, after),
    )


def _ports(carry: Carry, store: Store, graph: Graph) -> tuple[Port, Port]:
    name, shape = carry.port.name, carry.port.shape or ()
    window = Port(
        _unused(f"the window of {name}", graph), UINT8, (f"start of {store.capacity}", shape[store.axis], 0)
    )
    lengths = tuple(store.capacity if axis == store.axis else shape[axis] for axis in store.order)
    return window, Port(_unused(f"the store of {name}", graph), carry.port.type, lengths)


def _unused(name: str, graph: Graph) -> str:
    return _unused(f"{name}'", graph) if name in graph.names else name


def _node(label: str, function: Callable[..., Tensor], inputs: tuple[str, ...], output: str) -> Node:
    return Node(label, inputs, (output,), {}, Operator(1, function, widen=False), None)


def _read(store: Store, buffer: Tensor, window: Tensor) -> Tensor:
    start, length, _ = window.shape
    starts, shape = _along(store, start, [0] * buffer.rank), _along(store, length, list(buffer.shape))
    held = apply(Slice(shape, starts, (1,) * buffer.rank), buffer)
    return tn.transpose(held, np.argsort(store.order).tolist())


def _keep(store: Store, buffer: Tensor, window: Tensor, past: Tensor, present: Tensor) -> Tensor:
    """Only what is new is written. If this trace does not show what that is, the whole value is."""
    start, length, _ = window.shape
    end = start + length
    growth = growth_of(past.value, present.value)
    if growth is not None and growth.axis == store.axis and growth.joined.shape[store.axis] != length:
        new, start = tn.concat(list(map(Tensor, growth.parts)), store.axis), start + growth.dropped
    else:
        new, start = present, end
    new, steps = tn.transpose(new, store.order), new.shape[store.axis]
    same = dims.all_of(*map(dims.eq, new.shape, _along(store, steps, list(buffer.shape))))
    tn.require(same, "its next value has shape {}, but it has {} so far", present.shape, past.shape)
    fits = dims.le(end + steps, buffer.shape[store.position])
    if (tracer := trace.current()) is None:
        tn.require(fits, NO_ROOM, steps)
    elif tracer.recall((Room, fits)) is None:
        tracer.record(Room(fits, NO_ROOM, (steps,)), (), key=(Room, fits))
    apply(Write(_along(store, end, [0] * buffer.rank)), buffer, new)
    return tn.full([start, present.shape[store.axis], 0], 0, UINT8)


def _catch_up(axes: int, mirror: Tensor, latest: Tensor, lacking: Tensor) -> Tensor:
    shape = [dims.product(mirror.shape[:axes]), *mirror.shape[axes:]]
    updates = apply(Gather((lacking.size, *shape[1:]), 0), tn.reshape(latest, shape), lacking)
    rows = apply(Scatter(tuple(shape), None), tn.reshape(mirror, shape), updates, lacking)
    return apply(Write((0,) * mirror.rank), mirror, tn.reshape(rows, mirror.shape))


def _keep_mirror(axes: int, past: Tensor, present: Tensor) -> Tensor:
    """At least one row is named, since a program assumes that no axis is empty."""
    apply(Write((0,) * past.rank), past, present)
    indices = replaced_rows(past.value, present.value)
    if len(indices) != axes:
        return tn.iota(dims.product(past.shape[:axes]))
    rows = tn.scalar(0, INT64)
    for index, length in zip(indices, past.shape):
        rows = rows * length + Tensor(index)
    return tn.pad(tn.reshape(rows, [rows.size]), [(0, 1)])


def _along(store: Store, size: Size, others: list[Size]) -> tuple[Size, ...]:
    return (*others[: store.position], size, *others[store.position + 1 :])
