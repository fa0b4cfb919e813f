"""Primitives that compute element by element."""

import math
from dataclasses import dataclass

import numpy as np

from onnxkiln.base.dtypes import BOOL, FLOAT64, INT64, Array, DType
from onnxkiln.dims import Shape, Size
from onnxkiln.ir import scalars
from onnxkiln.ir.graph import Fact, Prim, Value

_COLUMNS_WORTH_A_LOOP = 256
"""NumPy accumulates one column at a time, so across more than these a loop over the rows is faster."""
_FEW_COLUMNS, _ROWS_WORTH_A_LOOP = 4, 4096


@dataclass(frozen=True)
class Map(Prim):
    """A scalar operation. Operands align on the right; their axes of length 1 repeat."""

    op: str
    shape: Shape

    def infer(self, *inputs: Value) -> Fact:
        return BOOL if scalars.SCALARS[self.op].predicate else inputs[-1].dtype, self.shape

    def compute(self, *inputs: Array) -> Array:
        function = scalars.SCALARS[self.op].compute
        columns = max((x.shape[-1] for x in inputs if x.ndim), default=0)
        repeats = any(x.shape[-1:] == (1,) and x.size > _ROWS_WORTH_A_LOOP for x in inputs)
        if repeats and 1 < columns <= _FEW_COLUMNS:  # NumPy would start a loop for each short row
            arrays = np.broadcast_arrays(*inputs)
            return np.stack([function(*(x[..., i] for x in arrays)) for i in range(columns)], -1)
        return function(*inputs)


@dataclass(frozen=True)
class Cast(Prim):
    """Convert values. Narrow floats convert to and from float32, and float16 from float64 too."""

    dtype: DType

    def infer(self, *inputs: Value) -> Fact:
        return self.dtype, inputs[0].shape

    def compute(self, *inputs: Array) -> Array:
        return scalars.convert(inputs[0], self.dtype)


@dataclass(frozen=True)
class Bitcast(Prim):
    """Read the bits as another type of the same width."""

    dtype: DType

    def infer(self, *inputs: Value) -> Fact:
        return self.dtype, inputs[0].shape

    def compute(self, *inputs: Array) -> Array:
        return inputs[0].view(self.dtype)


@dataclass(frozen=True)
class Iota(Prim):
    length: Size

    def infer(self, *inputs: Value) -> Fact:
        return INT64, (self.length,)

    def compute(self, *inputs: Array) -> Array:
        return np.arange(int(self.length), dtype=INT64)


@dataclass(frozen=True)
class Reduce(Prim):
    """Combine along `axes`, which disappear."""

    op: str
    axes: tuple[int, ...]

    def infer(self, *inputs: Value) -> Fact:
        (x,) = inputs
        return x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)

    def compute(self, *inputs: Array) -> Array:
        (x,) = inputs
        # NumPy sums pairwise along the contiguous axis only; elsewhere float32 would drift.
        dtype = FLOAT64 if self.op == "add" and x.dtype.kind == "f" else x.dtype
        initial = scalars.identity(self.op, x.dtype)
        return np.asarray(scalars.COMBINERS[self.op].reduce(x, self.axes, dtype, initial=initial))


@dataclass(frozen=True)
class Cumulate(Prim):
    """Running results along an axis. For floats the running result is kept in float64."""

    op: str
    axis: int

    def infer(self, *inputs: Value) -> Fact:
        return inputs[0].dtype, inputs[0].shape

    def compute(self, *inputs: Array) -> Array:
        (x,), combine = inputs, scalars.COMBINERS[self.op]
        dtype = FLOAT64 if x.dtype.kind == "f" else x.dtype
        if x.size == 0 or math.prod(x.shape[self.axis + 1 :]) < _COLUMNS_WORTH_A_LOOP:
            return combine.accumulate(x, self.axis, dtype)
        result = np.empty(x.shape, dtype)
        rows, totals = np.moveaxis(x, self.axis, 0), np.moveaxis(result, self.axis, 0)
        totals[0] = rows[0]
        for i in range(1, len(rows)):
            combine(totals[i - 1], rows[i], out=totals[i])
        return result
