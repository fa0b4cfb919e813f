"""Give a model's signals a free length, whatever it declares."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Integral

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Port
from onnxkiln.base.specs import declared_spec
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.ir.graph import Value, numbers
from onnxkiln.streams.along.signals import replaced
from onnxkiln.tensor import Tensor


def checked_axes(graph: Graph, along: Mapping[str, int]) -> dict[str, int]:
    """`along`, with each axis counted from the front."""
    ports = {port.name: port for port in graph.inputs}
    if not isinstance(along, Mapping) or not along:
        raise InputError(f"along is {along!r}; expected the names of inputs, each with an axis")
    for port in graph.inputs:
        if (spec := declared_spec(port)) is None or spec.dtype == dtypes.BOXED:
            raise UnsupportedError(
                f"to run on blocks, the input '{port.name}' must be a tensor of known rank"
            )
    axes: dict[str, int] = {}
    for name, axis in along.items():
        if name not in ports:
            raise InputError(f"along names {name!r}, but the inputs are {', '.join(map(repr, ports))}")
        rank = len(ports[name].shape or ())
        if isinstance(axis, bool) or not isinstance(axis, Integral) or not -rank <= axis < rank:
            raise InputError(f"along gives the axis {axis!r} for the input '{name}', which has {rank} axes")
        axes[name] = int(axis) % rank
    return axes


def with_free_length(graph: Graph, axes: Mapping[str, int]) -> tuple[Graph, str]:
    """A graph whose free axes all have names, and the name of the signals' one."""
    declared = [(port.shape or ())[axes[port.name]] for port in graph.inputs if port.name in axes]
    lengths = sorted({n for n in declared if isinstance(n, int)})
    if len(lengths) > 1:
        raise InputError(f"the axes in along must have one length, but the model declares {lengths}")
    taken = {n for port in graph.inputs for n in port.shape or () if isinstance(n, str)}
    time = next((n for n in declared if isinstance(n, str) and n), unused("steps", taken))

    def named(port: Port, axis: int, length: int | str | None) -> int | str:
        if axes.get(port.name) == axis:
            return time
        if isinstance(length, str) and length and length in declared:
            raise InputError(
                f"axis {axis} of the input '{port.name}' has the length '{length}' too, but is not in along"
            )
        return unused(f"{port.name}.{axis}", taken) if length is None or length == "" else length

    inputs = tuple(
        Port(port.name, port.type, tuple(named(port, *pair) for pair in enumerate(port.shape or ())))
        for port in graph.inputs
    )
    nodes = tuple(_stretching(node, time, lengths) for node in graph.nodes) if lengths else graph.nodes
    return replace(graph, inputs=inputs, nodes=nodes), time


def with_block(graph: Graph, axes: Mapping[str, int], block: int) -> Graph:
    """For a graph that takes blocks: they all have this length."""
    inputs = (
        replace(port, shape=replaced(port.shape or (), axes[port.name], block)) if port.name in axes else port
        for port in graph.inputs
    )
    return replace(graph, inputs=tuple(inputs))


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _stretching(node: Node, time: str, lengths: list[int]) -> Node:
    """An exporter writes a fixed length into the shape of each Reshape. There it follows the signal's.

    `lengths` has the declared length, and collects those that it becomes on the way through the model.
    """
    original = node.operator
    if (node.domain, node.op_type) != ("", "Reshape") or original is None or len(node.inputs) != 2:
        return node

    def reshape(x: Tensor, shape: Tensor, **attributes: int) -> Tensor:
        symbols = dims.symbols_of(*x.shape)
        timed = [axis for axis, n in enumerate(x.shape) if isinstance(n, dims.Dim)]
        if [symbol.name for symbol in symbols] == [time] and len(timed) == 1 and shape.known is not None:
            old = numbers(tuple(dims.substitute(n, dict.fromkeys(symbols, lengths[0])) for n in x.shape))
            new = numbers(original([Tensor(Value(x.dtype, old)), shape], attributes, 1)[0].shape)
            lengths.append(old[timed[0]])
            if (axis := _stretched_axis(old, timed[0], new, lengths)) is not None:
                shape = tn.from_sizes(replaced(new, axis, -1))
        result: Tensor = original([x, shape], attributes, 1)[0]
        return result

    return replace(node, operator=replace(original, function=reshape))


def _stretched_axis(old: tuple[int, ...], axis: int, new: tuple[int, ...], lengths: list[int]) -> int | None:
    """The axis of the new shape that the steps end up in."""
    before = dims.product(old[:axis])
    within = [i for i in range(len(new)) if before <= dims.product(new[:i]) < before * old[axis]]
    for length in reversed(lengths):
        if (same := next((i for i in within if new[i] == length), None)) is not None:
            return same
    return next((i for i in range(len(new)) if dims.product(new[: i + 1]) > before), None)
