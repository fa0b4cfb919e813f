"""From a part of one operand to the part of the result that it decides, primitive by primitive."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from onnxkiln import dims
from onnxkiln.compiler.indices import Local, linear, matching_runs, unravel
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.elementwise import Bitcast, Cast, Map, Reduce
from onnxkiln.ir.graph import Node, Prim
from onnxkiln.ir.indexing import Move, Reshape, Slice, Transpose, Windows


class Span(NamedTuple):
    start: Size
    length: Size


Part: TypeAlias = dict[int, Span]
"""A span for each axis that is cut. The parts of one value never overlap, and together they are all of it."""


@dataclass(frozen=True)
class Tiled(Prim):
    """Run a region for each value of some counters. It takes the operands, and gives a part of the result."""

    counts: tuple[tuple[Symbol, Size], ...]
    lengths: tuple[tuple[Symbol, Size], ...]
    """The lengths that differ in the last part, as functions of the counters."""
    steps: Shape
    """The lengths of the other parts."""
    corner: Shape
    """Where the part starts."""
    order: tuple[int, ...]
    """The result's axes, outermost first."""

    @property
    def binds(self) -> frozenset[Symbol]:
        return frozenset(symbol for symbol, _ in (*self.counts, *self.lengths))


@dataclass(frozen=True)
class Narrowed:
    """How a node makes one part of its result: with this primitive, from these parts of its operands."""

    prim: Prim
    operands: list[Part]
    result: Part


NARROWABLE = Contract | Map | Cast | Bitcast | Reduce | Transpose | Reshape | Slice | Windows
"""The primitives that `narrow_reader` has a rule for."""


def shape_of(part: Part, whole: Shape) -> Shape:
    return tuple(part[axis].length if axis in part else length for axis, length in enumerate(whole))


def corner_of(part: Part, whole: Shape) -> Shape:
    return tuple(part[axis].start if axis in part else 0 for axis in range(len(whole)))


def narrow_product(node: Node, result: Part) -> Narrowed:
    """For a `Contract` whose operands are there in whole."""
    assert isinstance(node.prim, Contract)
    return _product(node, node.prim, {}, result)


def narrow_reader(node: Node, position: int, part: Part) -> Narrowed | None:
    """None if the result's elements would need some from outside this part of the operand at `position`."""
    prim, source, shape = node.prim, node.inputs[position].shape, node.outputs[0].shape
    if isinstance(prim, Contract):
        axes = _same_axes(prim, source, part) if position == 0 else None
        return None if axes is None else _product(node, prim, part, axes)
    result = _moved(prim, source, shape, part)
    # An axis of length 1 repeats and is reshaped away, so it could not say which tile has its element.
    if result is None or any(shape[axis] == 1 for axis in result):
        return None
    if isinstance(prim, Move | Map):
        prim = replace(prim, shape=shape_of(result, shape))
    if not isinstance(prim, Map):
        return Narrowed(prim, [part], result)
    return Narrowed(prim, [_repeated(result, len(shape), x.shape) for x in node.inputs], result)


def _moved(prim: Prim, source: Shape, shape: Shape, part: Part) -> Part | None:
    match prim:
        case Map() | Cast() | Bitcast():
            return {axis + len(shape) - len(source): span for axis, span in part.items()}
        case Reduce(_, axes) if part.keys().isdisjoint(axes):
            return {axis - sum(gone < axis for gone in axes): span for axis, span in part.items()}
        case Transpose(_, order):
            return {order.index(axis): span for axis, span in part.items()}
        case Reshape():
            return _reshaped(source, shape, part)
        case Slice(_, starts, steps) if all((starts[axis], steps[axis]) == (0, 1) for axis in part):
            return {
                a: span if shape[a] == source[a] else _clipped(span, shape[a]) for a, span in part.items()
            }
        case Windows():
            return _pooled(prim, len(source), part)
    return None


def _repeated(result: Part, rank: int, operand: Shape) -> Part:
    shifted = ((axis - rank + len(operand), span) for axis, span in result.items())
    return {axis: span for axis, span in shifted if axis >= 0 and operand[axis] != 1}


def _clipped(span: Span, length: Size) -> Span:
    return Span(span.start, dims.maximum(dims.minimum(span.length, length - span.start), 0))


def _reshaped(old: Shape, new: Shape, part: Part) -> Part | None:
    result: Part = {}
    for before, after in matching_runs(old, new):
        sources = [axis for axis in range(len(old))[before] if old[axis] != 1]
        targets = [axis for axis in range(len(new))[after] if new[axis] != 1]
        if part.keys().isdisjoint(sources):
            continue
        spans = _regrouped(
            [old[a] for a in sources], [new[a] for a in targets], [part.get(a) for a in sources]
        )
        if not spans:
            return None
        result.update(zip(targets, spans))
    return result


def _regrouped(old: list[Size], new: list[Size], spans: list[Span | None]) -> list[Span]:
    """The spans of the first new axes, where some old axes become others. Empty if the part is no box."""
    first, *rest = spans
    if first is not None and not any(rest):  # one run of elements, which may be whole rows of the new shape
        start, length = (size * dims.product(old[1:]) for size in first)
        row = dims.product(new[1:])
        if start % row == 0 and length % row == 0:
            return [Span(start // row, length // row)]
    starts = [span.start for span in spans if span is not None and span.length == 1]
    if len(starts) == len(old):  # one element
        return [Span(start, 1) for start in unravel(linear(starts, old), new)]
    return []


def _pooled(prim: Windows, rank: int, part: Part) -> Part | None:
    """Windows that do not overlap stay inside a part, if the part starts where one of them does."""
    result, outer = dict(part), rank - len(prim.strides)
    for axis, (stride, dilation, taps) in enumerate(
        zip(prim.strides, prim.dilations, prim.shape[rank:]), outer
    ):
        if axis in part:
            start, length = part[axis]
            if start % stride != 0 or dims.lt((taps - 1) * dilation, stride) != 1:
                return None
            result[axis] = _clipped(Span(start // stride, dims.ceil_div(length, stride)), prim.shape[axis])
    return result


def _same_axes(prim: Contract, source: Shape, part: Part) -> Part | None:
    """The product's axes that walk the cut axes of its left operand, one for one and to the end."""
    walkers = {axis.dim: position for position, axis in enumerate(prim.axes)}
    single: dict[Symbol, Size] = {depth: 0 for depth in prim.depths if depth.extent == 1}
    result: Part = {}
    for axis, span in part.items():
        index, others = dims.substitute(prim.index[axis], single), prim.index[:axis] + prim.index[axis + 1 :]
        if not isinstance(index, dims.Dim) or index not in walkers:
            return None
        walker = prim.axes[walkers[index]]
        if walker.extent != source[axis] or walker in dims.symbols_of(*others):
            return None
        result[walkers[index]] = span
    return result


def _product(node: Node, prim: Contract, left: Part, result: Part) -> Narrowed:
    axes = tuple(Local(x.name, result[i].length) if i in result else x for i, x in enumerate(prim.axes))
    inside: dict[Symbol, Size] = {prim.axes[i]: axes[i].dim for i in result}
    outside: dict[Symbol, Size] = {prim.axes[i]: span.start + axes[i].dim for i, span in result.items()}
    index = tuple(
        dims.substitute(i, inside if axis in left else outside) for axis, i in enumerate(prim.index)
    )
    counts = tuple(dims.substitute(count, outside) for count in prim.counts)
    right = {axis: span for axis, span in result.items() if node.inputs[1].shape[axis] != 1}
    return Narrowed(replace(prim, axes=axes, counts=counts, index=index), [left, right], result)
