"""Find out, from a model's primitives, how each carried value changes from one call to the next."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, Port
from onnxkiln.dims import Size
from onnxkiln.errors import InputError, OperandError
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.graph import Value
from onnxkiln.runtime.plan import plan_execution
from onnxkiln.streams.carries import Carry, FedAxis, Store, StreamPlan
from onnxkiln.streams.in_place import Growth, growth_of, replaced_rows


def plan_stream(
    graph: Graph,
    carried: Mapping[str, str],
    *,
    firsts: Mapping[str, Array],
    outputs: tuple[str, ...],
    in_place: bool,
    mirrors: bool,
) -> StreamPlan:
    """`graph` has the carried inputs among its own, and `firsts` has the first values that it comes with."""
    ports, names = {port.name: port for port in graph.inputs}, [port.name for port in graph.outputs]
    for name, output in carried.items():
        if name not in ports:
            raise InputError(f"the model has no input {name!r} to carry; its inputs are {list(ports)}")
        if output not in names:
            raise InputError(f"the model has no output {output!r} to carry; its outputs are {names}")
    fed = tuple(port for port in graph.inputs if port.name not in carried)
    params, results, readers = _traced(graph)
    carries = []
    for name, output in carried.items():
        past, present = params.get(name), results.get(output)
        growth = growth_of(past, present) if past and present else None
        port = _with_known_lengths(ports[name], output, present, growth)
        keeps = in_place and growth is not None and dtypes.is_numeric(growth.joined.dtype)
        store = _store(port, growth) if keeps and growth else None
        shape = _first_shape(port, fed, growth)
        is_alone = mirrors and past is not None and readers[past] == 1 and dtypes.is_numeric(past.dtype)
        axes = len(replaced_rows(past, present)) if is_alone and past and present else 0
        is_constant = past is not None and past is present
        carries.append(Carry(port, output, shape, firsts.get(name), store, is_constant, axes))
    return StreamPlan(fed, outputs, tuple(carries), graph.is_seeded)


def _traced(graph: Graph) -> tuple[dict[str, Value], dict[str, Value], Counter[Value]]:
    """The inputs and outputs by name, and each value's uses. Empty, unless it is traced in one piece."""
    with suppress(OperandError):
        whole = plan_execution(graph).whole
        if whole and all(item is True for item in whole.nesting):
            region = whole.region
            params = dict(zip((port.name for port in graph.inputs), region.params))
            results = dict(zip((port.name for port in graph.outputs), region.results))
            uses = Counter([*region.results, *(x for node in region.nodes for x in node.operands())])
            return params, results, uses
    return {}, {}, Counter()


def _with_known_lengths(port: Port, output: str, present: Value | None, growth: Growth | None) -> Port:
    """A value that grows along one axis must have the lengths of what is joined to it along the others."""
    if present is None or port.shape is None:
        return port
    fits = len(present.shape) == len(port.shape) and all(
        not (isinstance(a, int) and isinstance(b, int)) or a == b for a, b in zip(port.shape, present.shape)
    )
    if present.dtype != port.type or not fits:
        found, wanted = (_described(*x) for x in ((present.dtype, present.shape), (port.type, port.shape)))
        raise InputError(
            f"the output '{output}' is {found}, so it cannot feed '{port.name}', which is {wanted}"
        )
    if growth is None:
        return port
    lengths = enumerate(zip(port.shape, present.shape))
    return replace(
        port, shape=tuple(b if isinstance(b, int) and i != growth.axis else a for i, (a, b) in lengths)
    )


def _described(kind: object, shape: tuple[Size | str | None, ...]) -> str:
    return f"{kind} [{', '.join('?' if length is None else str(length) for length in shape)}]"


def _store(port: Port, growth: Growth) -> Store:
    """A signal's channels go last, where convolutions want them, and so each step is one run of memory."""
    assert port.shape is not None
    axis, order = growth.axis, list(range(len(port.shape)))
    if axis == order[-1] >= 2:
        order.insert(1, order.pop())
    label = port.shape[axis] if isinstance(port.shape[axis], str) else f"the length of {port.name}"
    return Store(axis, tuple(order), f"room for {label}")


def _first_shape(
    port: Port, fed: tuple[Port, ...], growth: Growth | None
) -> tuple[int | FedAxis | None, ...] | None:
    if port.shape is None or not isinstance(port.type, np.dtype):
        return None
    named = {
        n: FedAxis(x.name, i) for x in fed[::-1] for i, n in enumerate(x.shape or ()) if isinstance(n, str)
    }

    def first_length(axis: int, length: int | str | None) -> int | FedAxis | None:
        if isinstance(length, int):
            return length
        if axis == growth.axis if growth else "past" in str(length).lower():
            return 0
        if growth and isinstance(symbol := dims.lone_atom(growth.parts[0].shape[axis]), dims.Symbol):
            return named.get(symbol.name) or named.get(str(length))
        return named.get(str(length))

    return tuple(first_length(axis, length) for axis, length in enumerate(port.shape))
