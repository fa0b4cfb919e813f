"""Prove that each item of a batch is computed independently, so that a large batch can run in slices.

Each value is followed with the place of its item's number. A primitive with no rule here mixes items.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple, TypeAlias

from onnxkiln import dims
from onnxkiln.base.dtypes import BOOL
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.attention import Attend
from onnxkiln.ir.control import Check, Guard, If, Loop, Read
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.elementwise import Bitcast, Cast, Cumulate, Map, Reduce
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Bound, Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose, Windows
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul
from onnxkiln.ir.ordering import Argsort
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.trees import Trees


class _Along(NamedTuple):
    """The element at `i` on this axis depends on item `i // stride % batch` alone."""

    axis: int
    stride: Size = 1


class _Whole(Enum):
    SHARED = "It depends neither on any item nor on their number."
    MIXED = "Nothing is known."


_Place: TypeAlias = _Along | _Whole


class _Mixed(Exception):
    """The batch decides what runs, or how large something is."""


def find_batch(root: Region, target: Target) -> Region:
    """The same graph, with a note of the batch if its items are computed independently."""
    return replace(root, batch=independent_batch(root))


def independent_batch(region: Region) -> Symbol | None:
    """The length of the inputs' first axis, if any rows of the results need only those rows of the inputs."""
    firsts = (dims.lone_atom(x.shape[0]) for x in region.params if x.shape)
    batch = next((atom for atom in firsts if isinstance(atom, Symbol)), None)
    if batch is None:
        return None
    proof = _Proof(batch)
    ports = [x for x in region.params if batch in dims.symbols_of(*x.shape)] + region.results
    if any(x.shape[:1] != (batch.dim,) or batch in dims.symbols_of(*x.shape[1:]) for x in ports):
        return None
    try:
        results = proof.through(region, [_Along(0) if x in ports else _Whole.SHARED for x in region.params])
    except _Mixed:
        return None
    return batch if set(results) == {_Along(0)} else None


class _Proof:
    def __init__(self, batch: Symbol) -> None:
        self._batch = batch
        self._places: dict[Value, _Place] = {}
        self._verdicts: set[Value | Symbol] = set()
        """Truths that hold for a batch if they hold for each slice. They may be checked, and nothing else."""

    def through(self, region: Region, given: Sequence[_Place] = ()) -> list[_Place]:
        self._places.update(zip(region.params, given))
        for node in region.nodes:
            for value, place in zip(node.outputs, self._outputs(node)):
                self._places[value] = place if self._fits(value, place) else _Whole.MIXED
            # Or a symbol that it defines could be the batch's length under another name.
            self._insist(not node.prim.defines or _Whole.MIXED not in self._of(node.outputs))
        return self._of(region.results)

    def _of(self, values: Sequence[Value]) -> list[_Place]:
        return [self._places.get(value, _Whole.SHARED) for value in values]

    def _counts(self, *sizes: Size) -> bool:
        return self._batch in dims.symbols_of(*sizes)

    def _fits(self, value: Value, place: _Place) -> bool:
        """Whether the batch's length is in the value's shape there, and nowhere else."""
        shape = list(value.shape)
        if isinstance(place, _Along):
            if self._counts(place.stride) or shape[place.axis] % (self._batch.dim * place.stride) != 0:
                return False
            shape[place.axis] //= self._batch.dim
        return not self._counts(*shape)

    def _outputs(self, node: Node) -> list[_Place]:
        prim, places = node.prim, self._of(node.inputs)
        if self._follows_verdict(node):
            return [_Whole.MIXED] * len(node.outputs)
        self._insist(self._verdicts.isdisjoint(prim.symbols))
        if isinstance(prim, Check | Guard):
            self._insist(not self._counts(prim.condition))
            return []
        if prim.defines or node.regions:
            deciding = places[:1] if node.regions else places
            self._insist(set(deciding) <= {_Whole.SHARED} and self._batch not in prim.symbols)
        if isinstance(prim, If | Loop):
            self._insist(isinstance(prim, If) or not prim.ragged)
            return self._controlled(node, places[1:])
        is_empty = any(0 in x.shape for x in (*node.inputs, *node.outputs))  # which has no strides to follow
        if not prim.pure or _Whole.MIXED in places or (is_empty and isinstance(prim, Reshape)):
            return [_Whole.MIXED] * len(node.outputs)
        if not any(isinstance(place, _Along) for place in places):
            if isinstance(prim, Broadcast) and self._batch.dim in prim.shape:  # a first state of zeros, say
                return [_Along(prim.shape.index(self._batch.dim))]
            return [_Whole.MIXED if self._batch in prim.symbols else _Whole.SHARED] * len(node.outputs)
        moved = {self._moved(node, i, place) for i, place in enumerate(places) if isinstance(place, _Along)}
        return [moved.pop() if len(moved) == 1 else _Whole.MIXED]

    def _follows_verdict(self, node: Node) -> bool:
        """Whether the node is a step from a condition on every element to the check of it."""
        match node.prim, node.inputs:
            case Reduce("min"), [x] if x.dtype == BOOL and node.outputs[0].size == 1:
                if not isinstance(self._places.get(x), _Along):
                    return False
            case Reshape() | Cast() | Read(), [x] if x in self._verdicts:
                pass
            case Check(condition, _, ()), _:
                return dims.lone_atom(condition) in self._verdicts
            case _:
                return False
        self._verdicts.update(node.outputs, node.prim.defines)
        return True

    def _controlled(self, node: Node, states: list[_Place]) -> list[_Place]:
        if isinstance(node.prim, If):
            then, otherwise = map(self.through, node.regions)
            return [a if a == b else _Whole.MIXED for a, b in zip(then, otherwise)]
        going, *results = self.through(node.regions[0], states)
        self._insist(going is _Whole.SHARED and results[: len(states)] == states)
        rows = results[len(states) :]
        return states + [_Along(row.axis + 1, row.stride) if isinstance(row, _Along) else row for row in rows]

    def _moved(self, node: Node, position: int, place: _Along) -> _Place:
        """Where the items of one operand end up."""
        prim, old, new = node.prim, node.inputs[position].shape, node.outputs[0].shape
        axis, last = place.axis, len(old) - 1
        moved: int | None = None
        match prim:
            case Reshape():
                target = next((a for a, length in enumerate(new) if self._counts(length)), None)
                if target is not None:
                    flat, after = (
                        place.stride * dims.product(old[axis + 1 :]),
                        dims.product(new[target + 1 :]),
                    )
                    return _Along(target, flat // after) if flat % after == 0 else _Whole.MIXED
            case Map() | Cast() | Bitcast() | Broadcast():
                moved = axis + len(new) - len(old)
            case MatMul() if axis != last - position:
                moved = axis + len(new) - len(old)
            case Conv() | ConvTranspose() | Trees() if position == axis == 0:
                moved = axis
            case Fourier(_, length, step) if position == axis == 0 and not self._counts(length, step):
                moved = axis
            case Attend(offset=offset) if axis == 0 and len(old) > 1 and not self._counts(offset):
                moved = axis
            case Determinant() | OverlapAdd() if axis == 0:
                moved = axis
            case Transpose(_, order):
                moved = order.index(axis)
            case Reduce(_, axes) if axis not in axes:
                moved = axis - sum(gone < axis for gone in axes)
            case Cumulate(_, along) | Argsort(_, along) if axis != along:
                moved = axis
            case Bound(length) if not self._counts(length):
                moved = axis
            case Slice(_, starts, steps) if (starts[axis], steps[axis]) == (0, 1) and not self._counts(
                *starts, *steps
            ):
                moved = axis
            case Pad(_, before) if not self._counts(*before):
                moved = axis
            case Windows(_, strides) if axis < len(old) - len(strides):
                moved = axis
            case Concat(_, joined) if axis != joined:
                moved = axis
            case Gather(_, first) if position > 0:
                moved = first + axis
            case Gather(_, first) if not first <= axis < first + len(node.inputs) - 1:
                moved = axis if axis < first else axis + len(new) - len(old)
        return _Whole.MIXED if moved is None or new[moved] != old[axis] else _Along(moved, place.stride)

    @staticmethod
    def _insist(condition: bool) -> None:
        if not condition:
            raise _Mixed
