"""`Tensor`, and what its operators need: constants, broadcasting, scalar operations and casts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT64, UINT8, Array, DType
from onnxkiln.dims import Dim, Shape, Size
from onnxkiln.errors import OperandError
from onnxkiln.ir.constants import Stored
from onnxkiln.ir.elementwise import Bitcast, Cast, Map
from onnxkiln.ir.graph import Prim, Value
from onnxkiln.ir.indexing import Broadcast, Move, Reshape
from onnxkiln.ir.scalars import SCALARS
from onnxkiln.tensor import symbolic, trace
from onnxkiln.tensor.trace import NeedsValue, assume, require

Operand: TypeAlias = "Tensor | float | Dim"
"""A plain number takes the type of the tensor beside it."""


class Tensor:
    """An immutable array. Its contents are known when interpreting, and often unknown when tracing."""

    __slots__ = ("dtype", "held")
    __array_ufunc__ = None

    def __init__(self, held: Value, dtype: DType | None = None) -> None:
        self.held = held
        """The elements. Those of a 16-bit float may be held in float32, and not rounded yet."""
        self.dtype = held.dtype if dtype is None or dtype == held.dtype else dtype

    @property
    def is_unrounded(self) -> bool:
        return self.dtype is not self.held.dtype

    @property
    def value(self) -> Value:
        """The elements in the tensor's own type."""
        return trace.apply(Cast(self.dtype), self.held) if self.is_unrounded else self.held

    @property
    def shape(self) -> Shape:
        return self.held.shape

    @property
    def rank(self) -> int:
        return len(self.held.shape)

    @property
    def size(self) -> Size:
        return self.held.size

    @property
    def known(self) -> Array | None:
        """The contents, if they are at hand. For shortcuts that do not change the result."""
        contents = trace.contents(self.held)
        if contents is None or not self.is_unrounded:
            return contents
        with np.errstate(over="ignore"):
            return contents.astype(self.dtype)

    def numpy(self) -> Array:
        """The contents. On a model's input, this costs a compilation for each value that it takes."""
        if (known := self.known) is None:
            raise NeedsValue(self.held)
        return known

    def ints(self) -> list[int]:
        """The elements, at the price of `numpy`. For what decides a rank, such as axes."""
        return [int(item) for item in self.numpy().flat]

    def sizes(self) -> list[Size]:
        """The elements of a small integer tensor, as sizes. One compilation serves all values."""
        return symbolic.read(self.value)

    def as_size(self) -> Size:
        require(dims.eq(self.size, 1), "expected one number, found shape {}", self.shape)
        return apply(Reshape(()), self).sizes()[0]

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {list(self.shape)})"

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __neg__(self) -> Tensor:
        return elementwise("neg", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return elementwise("not", self)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        """Integers divide as in C, toward zero."""
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise("div", other, self)

    def __mod__(self, other: Operand) -> Tensor:
        """The remainder with the divisor's sign, as in Python."""
        return elementwise("mod", self, other)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise("xor", self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return elementwise("shl", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return elementwise("shr", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("le", other, self)


def apply(prim: Prim, *inputs: Tensor) -> Tensor:
    """A primitive that only moves or selects elements leaves unrounded ones as they are."""
    unrounded = next((x.dtype for x in inputs if x.is_unrounded), None)
    if unrounded is not None and (isinstance(prim, Move) or (isinstance(prim, Map) and prim.op == "where")):
        return Tensor(symbolic.apply(prim, *map(carried, inputs)), unrounded)
    return Tensor(symbolic.apply(prim, *(x.value for x in inputs)))


def constant(contents: Any, dtype: DType | None = None) -> Tensor:
    if isinstance(contents, Stored) and dtype is None:
        return Tensor(trace.stored(contents))
    with np.errstate(over="ignore"):
        array = np.asarray(contents, dtype)
    return Tensor(trace.constant(array.astype(object) if array.dtype.kind == "U" else array))


def scalar(number: Operand, dtype: DType) -> Tensor:
    """A number or a size as a tensor of this type. A tensor is cast."""
    if isinstance(number, Dim):
        number = Tensor(symbolic.from_sizes(symbolic.objects((number,)).reshape(()), INT64))
    return cast(number, dtype) if isinstance(number, Tensor) else constant(number, dtype)


def from_sizes(sizes: Sequence[Size]) -> Tensor:
    """An int64 vector."""
    return Tensor(symbolic.from_sizes(symbolic.objects(tuple(sizes)), INT64))


def simplest(*sizes: Size) -> Size:
    """Of sizes that are equal at run time, the one that tells the most."""
    return min(sizes, key=lambda size: (sum(s.opaque for s in dims.symbols_of(size)), _weight(size)))


def _weight(size: Size) -> int:
    return sum(1 + atom.height for monomial, _ in dims.terms_of(size) for atom in monomial)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, b in enumerate(shape, len(result) - len(shape)):
            a = result[axis]
            if a == 1 or b in (1, a):
                result[axis] = b if a == 1 else a
            elif assume(dims.eq(a, b)):
                result[axis] = simplest(a, b)
            else:
                message = "cannot broadcast shapes " + " and ".join(["{}"] * len(shapes))
                require(dims.any_of(dims.eq(a, b), dims.eq(a, 1), dims.eq(b, 1)), message, *shapes)
                result[axis] = dims.broadcast(a, b)
    return tuple(result)


def aligned(x: Tensor, shape: Shape) -> Tensor:
    """`x`, such that each axis has length 1 before the model runs or has `shape`'s length when it does."""
    target = shape[len(shape) - x.rank :]
    unsure = tuple(
        axis
        for axis, (have, want) in enumerate(zip(x.shape, target))
        if have not in (1, want) and not assume(dims.eq(have, want))
    )
    if not unsure:
        return x
    stretched = tuple(target[axis] if axis in unsure else have for axis, have in enumerate(x.shape))
    return apply(Broadcast(stretched, unsure), x)


def elementwise(op: str, *operands: Operand) -> Tensor:
    """One of the scalar operations, with NumPy's broadcasting and no promotion of types."""
    conditions = [scalar(operands[0], BOOL)] if op == "where" else []
    given = operands[len(conditions) :]
    dtype = same_dtype(*(x for x in given if isinstance(x, Tensor)))
    wide = dtype if op == "where" else dtypes.widened(dtype)
    if op != "where" and wide.kind not in SCALARS[op].kinds:
        raise OperandError(f"'{op}' is not defined for {dtypes.NAMES[dtype]}")
    tensors = [*conditions, *(scalar(x, wide) for x in given)]
    shape = broadcast_shapes(*(x.shape for x in tensors))
    result = apply(Map(op, shape), *(aligned(x, shape) for x in tensors))
    return result if SCALARS[op].predicate else cast_lazily(result, dtype)


def same_dtype(*tensors: Tensor) -> DType:
    found = list(dict.fromkeys(x.dtype for x in tensors))
    if len(found) != 1:
        raise OperandError(f"expected operands of one type, found {' and '.join(map(str, found)) or 'none'}")
    return found[0]


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Convert between numeric types. Floats round to nearest even and do not saturate."""
    if x.dtype == dtype:
        return x
    if not (dtypes.is_numeric(x.dtype) and dtypes.is_numeric(dtype)):
        raise OperandError(f"cannot convert {dtypes.NAMES[x.dtype]} to {dtypes.NAMES[dtype]}")
    if x.is_unrounded:
        return cast(Tensor(x.held), dtype)
    if dtypes.is_narrow(x.dtype):
        return cast(apply(Cast(FLOAT32), x) if dtypes.is_float(x.dtype) else _wrapped(x, x.dtype), dtype)
    if not dtypes.is_narrow(dtype) or (x.dtype, dtype) == (FLOAT64, FLOAT16):
        return apply(Cast(dtype), x)
    if dtypes.is_float(dtype):
        return apply(Cast(dtype), cast(x, FLOAT32))
    lowest, highest = dtypes.limits(dtype)
    return bitcast(cast(x, UINT8) & (highest - lowest), dtype)


def cast_lazily(x: Tensor, dtype: DType) -> Tensor:
    """`cast`, except that a 16-bit float stays in float32 until something needs its bits.

    Operators give their results so. A model's float16 values are then rounded at its outputs and
    its Cast nodes alone, and a square or a sum on the way may pass 65504.
    """
    if x.dtype != dtype and dtypes.is_half(dtype):
        return Tensor(cast(x, FLOAT32).held, dtype)
    return cast(x, dtype)


def carried(x: Tensor) -> Value:
    """The elements as they pass from node to node: in float32 for a 16-bit float."""
    return (widen(x) if dtypes.is_half(x.dtype) else x).held


def _wrapped(x: Tensor, narrow: DType) -> Tensor:
    """The int8 value of a sub-byte integer, which is stored in the low bits of a byte."""
    lowest, highest = dtypes.limits(narrow)
    return ((bitcast(x, INT8) - lowest) & (highest - lowest)) + lowest


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype.itemsize != dtype.itemsize:
        raise OperandError(f"cannot read the bits of {dtypes.NAMES[x.dtype]} as {dtypes.NAMES[dtype]}")
    return x if x.dtype == dtype else apply(Bitcast(dtype), x)


def widen(x: Tensor) -> Tensor:
    """`x` in the type that its arithmetic is done in: float32 for the narrow floats."""
    return cast(x, dtypes.widened(x.dtype))
