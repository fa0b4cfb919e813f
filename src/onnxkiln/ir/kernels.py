"""Primitives with loop nests of their own."""

import math
import secrets
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxkiln.base import runs
from onnxkiln.base.dtypes import FLOAT64, INT64, UINT64, Array
from onnxkiln.dims import Shape, Symbol
from onnxkiln.ir.graph import Fact, Prim, Value, numbers
from onnxkiln.ir.indexing import Windows
from onnxkiln.ir.scalars import LONGEST_PLAIN_SUM, is_long_sum, sum_type


def _magnitude(x: Array) -> int:
    return max(-int(x.min(initial=0)), int(x.max(initial=0)))


def _matmul(a: Array, b: Array) -> Array:
    """`a @ b`, with a long depth summed in blocks. BLAS libraries leave much of it to one running total."""
    depth, block = a.shape[-1], 2 * LONGEST_PLAIN_SUM
    if a.dtype.kind in "iu" and _magnitude(a) * _magnitude(b) * depth < 2**53:  # BLAS has no integers
        return np.asarray(a.astype(FLOAT64) @ b.astype(FLOAT64)).astype(INT64).astype(a.dtype)
    if not is_long_sum(a.dtype, depth):
        return np.asarray(a @ b)
    parts = (a[..., k : k + block] @ b[..., k : k + block, :] for k in range(0, depth, block))
    total = next(parts).astype(FLOAT64)
    for part in parts:
        total += part
    return np.asarray(total, a.dtype)


@dataclass(frozen=True)
class Product(Prim):
    """Sums of products of two operands of one type."""

    shape: Shape

    def infer(self, *inputs: Value) -> Fact:
        return inputs[0].dtype, self.shape


@dataclass(frozen=True)
class MatMul(Product):
    """[..., m, k] by [..., k, n], of one rank. Leading axes of length 1 repeat."""

    def compute(self, *inputs: Array) -> Array:
        a, b = inputs
        if math.prod(b.shape[:-2]) == 1:  # one large product beats many small ones
            rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
            return _matmul(rows, b.reshape(b.shape[-2:])).reshape(numbers(self.shape))
        return _matmul(a, b)


@dataclass(frozen=True)
class Conv(Product):
    """[batch, channels, *lengths] by [features, channels / groups, *taps], with no padding."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    def compute(self, *inputs: Array) -> Array:
        x, w = inputs
        (batch, features, *positions), rank = numbers(self.shape), len(self.strides)
        windows = Windows((*x.shape[:2], *positions, *w.shape[2:]), self.strides, self.dilations).compute(x)
        depth = math.prod(w.shape[1:])
        columns = np.moveaxis(windows, range(-rank, 0), range(2, 2 + rank))
        columns = columns.reshape(batch, self.groups, depth, math.prod(positions))
        result = _matmul(w.reshape(self.groups, features // self.groups, depth), columns)
        return result.reshape(batch, features, *positions)


@dataclass(frozen=True)
class ConvTranspose(Product):
    """[batch, channels, *lengths] by [channels, features / groups, *taps].

    Input position `i` and tap `t` add to output position `i * stride + t * dilation - crop`.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    crops: Shape

    def compute(self, *inputs: Array) -> Array:
        x, w = inputs
        (batch, channels, *lengths), shape = x.shape, numbers(self.shape)
        rows = x.reshape(batch, self.groups, channels // self.groups, math.prod(lengths))
        w = w.reshape(self.groups, channels // self.groups, *w.shape[1:])
        result = np.zeros(shape, sum_type(x.dtype, math.prod(w.shape[3:])))
        for tap in np.ndindex(w.shape[3:]):
            sources, targets = [slice(None)] * 2, [slice(None)] * 2
            for t, n, total, stride, dilation, crop in zip(
                tap, lengths, shape[2:], self.strides, self.dilations, numbers(self.crops)
            ):
                offset = t * dilation - crop
                first = max(-(offset // stride), 0)
                count = max(min(n, -((offset - total) // stride)) - first, 0)
                sources.append(slice(first, first + count))
                targets.append(slice(first * stride + offset, (first + count) * stride + offset, stride))
            part = _matmul(w[:, :, :, *tap].swapaxes(1, 2), rows).reshape(batch, shape[1], *lengths)
            result[tuple(targets)] += part[tuple(sources)]
        return result


@dataclass(frozen=True)
class NonZero(Prim):
    """The positions at which a boolean vector is true."""

    count: Symbol

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, *inputs: Value) -> Fact:
        return INT64, (self.count.dim,)

    def compute(self, *inputs: Array) -> Array:
        return np.flatnonzero(inputs[0])


@dataclass(frozen=True)
class Entropy(Prim):
    """64 bits that differ each time."""

    pure: ClassVar[bool] = False

    def infer(self, *inputs: Value) -> Fact:
        return UINT64, ()

    def compute(self, *inputs: Array) -> Array:
        return np.array(secrets.randbits(64), UINT64)


@dataclass(frozen=True)
class RunNumber(Prim):
    """How many runs came before this one."""

    pure: ClassVar[bool] = False

    def infer(self, *inputs: Value) -> Fact:
        return UINT64, ()

    def compute(self, *inputs: Array) -> Array:
        return np.array(runs.number(), UINT64)
