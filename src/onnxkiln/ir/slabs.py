"""Compute a huge lazy constant a slab at a time, so that it never exists beside its stored copy.

That works for a tensor from the model's file that is only cast, reshaped, transposed and padded, which is
what packing does. A range of the tensor's rows then becomes a range along one axis of the result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.ir.constants import Stored, evaluate, evaluate_each
from onnxkiln.ir.elementwise import Cast
from onnxkiln.ir.graph import Node, Value, numbers
from onnxkiln.ir.indexing import Pad, Reshape, Transpose

SLAB_BYTES = 1 << 23


@dataclass(frozen=True)
class _Step:
    recipe: Node
    shape: tuple[int, ...]
    axis: int
    """The axis of its result along which the slabs follow each other."""


@dataclass(frozen=True)
class Slabs:
    _constant: Value
    _source: Stored
    _slab_size: int
    """In elements of the source."""
    _steps: tuple[_Step, ...]

    @property
    def axis(self) -> int:
        return self._steps[-1].axis

    def __iter__(self) -> Iterator[Array]:
        """Joined along `axis`, they are the constant."""
        size, ends = math.prod(self._source.shape), [0] * len(self._steps)
        for start in range(0, size, self._slab_size):
            stop = min(start + self._slab_size, size)
            slab = self._source.read(start, stop)
            for position, step in enumerate(self._steps):
                slab = _apply(step, slab, ends[position], is_last=stop == size)
                ends[position] += slab.shape[step.axis]
            yield slab

    def copied_into(self, room: Array) -> Iterator[Array]:
        """Each slab, once it is in its place among these bytes."""
        rest = room.view(self._constant.dtype).reshape(numbers(self._constant.shape))
        for slab in self:
            place, rest = np.split(rest, [slab.shape[self.axis]], self.axis)
            place[...] = slab
            yield slab


def _apply(step: _Step, slab: Array, start: int, *, is_last: bool) -> Array:
    prim, shape, axis = step.recipe.prim, list(step.shape), step.axis
    if isinstance(prim, Stored | Reshape):
        shape[axis] = -1
        return slab.reshape(shape)
    if isinstance(prim, Pad):
        shape[axis] = shape[axis] - start if is_last else slab.shape[axis]
        return Pad(tuple(shape), prim.before, prim.mode).compute(slab, evaluate(step.recipe.inputs[1]))
    with np.errstate(all="ignore"):
        return prim.compute(slab)


def slabs_of(constant: Value) -> Slabs | None:
    """None if the constant is small, or is made in another way."""
    chain = [constant]
    while (recipe := chain[-1].recipe) and isinstance(recipe.prim, Cast | Reshape | Transpose | Pad):
        chain.append(recipe.inputs[0])
    if recipe is None or not isinstance(source := recipe.prim, Stored) or source.nbytes <= 2 * SLAB_BYTES:
        return None
    steps: list[_Step] = []
    # The source is cut as a flat array. Each of its elements moves a cut by `index` along `axis`,
    # and every cut must fall on a whole index.
    shape: tuple[int, ...] = (math.prod(source.shape),)
    axis, index, multiple = 0, Fraction(1), 1
    for value in reversed(chain):
        assert value.recipe is not None
        prim, new_shape = value.recipe.prim, numbers(value.shape)
        if isinstance(prim, Stored | Reshape):
            outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            axes = [a for a in range(len(new_shape)) if math.prod(new_shape[:a]) == outer]
            if not axes:
                return None
            axis = axes[-1]
            index *= Fraction(inner, math.prod(new_shape[axis + 1 :]))
        elif isinstance(prim, Transpose):
            axis = prim.order.index(axis)
        elif isinstance(prim, Pad) and (prim.mode != "constant" or prim.before[axis] != 0):
            return None
        shape, multiple = new_shape, math.lcm(multiple, index.denominator)
        steps.append(_Step(value.recipe, shape, axis))
    slab_size = multiple * max(SLAB_BYTES // source.dtype.itemsize // multiple, 1)
    return Slabs(constant, source, slab_size, tuple(steps))


def evaluate_for_storing(constants: Sequence[Value]) -> Iterator[Array | Slabs]:
    """As `evaluate_each`, but in slabs where that is possible."""
    slabs = list(map(slabs_of, constants))
    arrays = evaluate_each([constant for constant, found in zip(constants, slabs) if found is None])
    return (found or next(arrays) for found in slabs)
