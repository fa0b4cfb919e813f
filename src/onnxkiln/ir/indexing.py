"""Primitives that move elements without looking at them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxkiln.base.dtypes import INT64, Array
from onnxkiln.dims import Shape, Size
from onnxkiln.errors import OperandError
from onnxkiln.ir import scalars
from onnxkiln.ir.graph import Fact, Prim, Value, numbers


@dataclass(frozen=True)
class Move(Prim):
    """The result has the first operand's type, and this shape."""

    shape: Shape

    def infer(self, *inputs: Value) -> Fact:
        return inputs[0].dtype, self.shape


@dataclass(frozen=True)
class View(Move):
    """Each element is the operand's at an index that depends on no data."""


@dataclass(frozen=True)
class Reshape(View):
    def compute(self, *inputs: Array) -> Array:
        return inputs[0].reshape(numbers(self.shape))


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]

    def compute(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.order)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeat axes of length 1. Of the symbolic axes, only the `unsure` ones may turn out to be such."""

    unsure: tuple[int, ...] = ()

    def compute(self, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], numbers(self.shape))


@dataclass(frozen=True)
class Slice(View):
    starts: Shape
    steps: Shape

    def compute(self, *inputs: Array) -> Array:
        spans = zip(numbers(self.starts), numbers(self.steps))
        rest = inputs[0][tuple(slice(start, None, step) for start, step in spans)]
        return rest[tuple(map(slice, numbers(self.shape)))]


@dataclass(frozen=True)
class Windows(View):
    """Sliding windows over the last axes: [..., *lengths] becomes [..., *positions, *taps]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def compute(self, *inputs: Array) -> Array:
        (x,) = inputs
        outer, inner = x.strides[: -len(self.strides)], x.strides[-len(self.strides) :]
        steps = [step * factor for by in (self.strides, self.dilations) for step, factor in zip(inner, by)]
        return np.lib.stride_tricks.as_strided(x, numbers(self.shape), (*outer, *steps), writeable=False)


@dataclass(frozen=True)
class Pad(Move):
    """Place the operand at offset `before`. In constant mode the second operand fills the rest."""

    before: Shape
    mode: str

    def compute(self, *inputs: Array) -> Array:
        x, shape, before = inputs[0], numbers(self.shape), numbers(self.before)
        if self.mode == "constant" or 0 in shape:
            result = np.empty(shape, x.dtype)
            if self.mode == "constant":
                result[...] = inputs[1]
                result[tuple(slice(start, start + n) for start, n in zip(before, x.shape))] = x
            return result
        mode: Any = self.mode
        for axis, (start, total) in enumerate(zip(before, shape)):
            if total != (n := x.shape[axis]):
                x = x.take(np.pad(np.arange(n), (start, total - start - n), mode), axis)
        return x


@dataclass(frozen=True)
class Concat(Move):
    """An operand that has length 0 on the axis may have any lengths on the others."""

    axis: int

    def compute(self, *inputs: Array) -> Array:
        return np.concatenate([x for x in inputs if x.shape[self.axis]] or inputs[:1], self.axis)


@dataclass(frozen=True)
class Bound(Prim):
    """Check int64 indices against an axis, and count the negative ones from its end."""

    length: Size

    MESSAGE = "index {} is out of range for an axis of length {}"

    def infer(self, *inputs: Value) -> Fact:
        return INT64, inputs[0].shape

    def compute(self, *inputs: Array) -> Array:
        index, length = inputs[0], int(self.length)
        outside = (index < -length) | (index >= length)
        if outside.any():
            raise OperandError(self.MESSAGE.format(index[outside].flat[0], length))
        return np.where(index < 0, index + length, index)


@dataclass(frozen=True)
class Gather(Move):
    """`x[:, ..., :, i, j, ...]` from `axis` on. The indices are in range and have one rank."""

    axis: int

    def compute(self, *inputs: Array) -> Array:
        x, *indices = inputs
        where: Any = (*[slice(None)] * self.axis, *indices, ...)
        return np.asarray(x[where])


@dataclass(frozen=True)
class Scatter(Move):
    """A copy of `x` with `x[i, j, ...]` replaced by the updates, or combined with them, in order.

    The operands are `x`, the updates, and the indices, which are in range and have one rank.
    """

    combiner: str | None

    def compute(self, *inputs: Array) -> Array:
        x, updates, *indices = inputs
        result = np.array(x)
        if self.combiner is None:
            result[tuple(indices)] = updates
        else:
            scalars.COMBINERS[self.combiner].at(result, tuple(indices), updates)
        return result
