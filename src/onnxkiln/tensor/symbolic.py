"""Small integer tensors whose elements are sizes, so that shape arithmetic leaves no code behind."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, INT32, INT64, Array, DType
from onnxkiln.dims import Atom, Call, Dim, Size
from onnxkiln.ir import constants
from onnxkiln.ir.control import FromSizes, Read
from onnxkiln.ir.elementwise import Cast, Map, Reduce
from onnxkiln.ir.graph import Prim, Value
from onnxkiln.ir.indexing import Concat, Gather, Pad, Reshape, View
from onnxkiln.tensor import trace

_MOST_ELEMENTS = 64
_LARGEST_FACTORS = {INT32: 1 << 24, INT64: 1 << 32, BOOL: 1 << 32}
"""Beyond these, arithmetic may be meant to wrap around, and sizes never do. So it is left to a kernel."""
_LARGEST_TERM = 1 << 58
_LONGEST_AXIS = 1 << 40


def _when_natural(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    return lambda a, b: function(a, b) if dims.ge(a, 0) == 1 and dims.ge(b, 1) == 1 else None


def _by_natural(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    """Dividing by zero gives 0, which a simplification such as `n // n == 1` would lose."""
    return lambda a, b: dims.select(dims.gt(b, 0), function(a, b), 0) if dims.ge(b, 0) == 1 else None


def _truncated(a: Size, b: Size) -> Size:
    return dims.select(dims.ge(a, 0), dims.floor_div(a, b), -dims.floor_div(-a, b))


_ON_NUMBERS: dict[str, Callable[..., Size | None]] = {
    "neg": lambda a: -a,
    "abs": lambda a: dims.maximum(a, -a),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _by_natural(_truncated),
    "mod": _by_natural(dims.mod),
    "fmod": _when_natural(dims.mod),
    "min": dims.minimum,
    "max": dims.maximum,
    "eq": dims.eq,
    "lt": dims.lt,
    "le": dims.le,
    "where": dims.select,
}
_ON_TRUTHS: dict[str, Callable[..., Size | None]] = {
    "not": lambda a: 1 - a,
    "and": dims.all_of,
    "or": dims.any_of,
    "xor": dims.ne,
    **{op: _ON_NUMBERS[op] for op in ("min", "max", "eq", "where")},
}


def from_sizes(elements: Array, dtype: DType) -> Value:
    sizes = tuple(size if isinstance(size, Dim) else int(size) for size in elements.flat)
    if dtype == INT32:
        for size in sizes:
            fits = dims.all_of(dims.ge(size, -(2**31)), dims.lt(size, 2**31))
            trace.require(fits, "the size {} does not fit in int32", size)
    return trace.apply(FromSizes(dtype, elements.shape, sizes))


def elements_of(value: Value) -> Array | None:
    """The elements as an array of `int`s and `Dim`s, if they are known as such."""
    if value.node is not None and isinstance(value.node.prim, FromSizes):
        return objects(value.node.prim.elements).reshape(tuple(map(int, value.shape)))
    if value.is_constant and value.dtype in (BOOL, INT32, INT64) and value.size <= _MOST_ELEMENTS:
        return constants.evaluate(value).astype(INT64).astype(object)
    return None


def objects(sizes: tuple[Size, ...]) -> Array:
    return np.fromiter(sizes, object, len(sizes))


def apply(prim: Prim, *inputs: Value) -> Value:
    """`trace.apply`, unless the result follows from sizes alone."""
    if any(value.node is not None and isinstance(value.node.prim, FromSizes) for value in inputs):
        dtype, shape = prim.infer(*inputs)
        known = [array for array in map(elements_of, inputs) if array is not None]
        count = dims.product(shape)
        small = isinstance(count, int) and count <= _MOST_ELEMENTS and not prim.symbols
        if small and len(known) == len(inputs) and dtype in (BOOL, INT32, INT64):
            elements = _compute(prim, inputs, known)
            if elements is not None:
                return from_sizes(np.asarray(elements, object), dtype)
    return trace.apply(prim, *inputs)


def _compute(prim: Prim, inputs: tuple[Value, ...], known: list[Array]) -> Array | None:
    match prim:
        case View() | Concat() | Pad():
            return prim.compute(*known)
        case Gather() if all(index.is_constant for index in inputs[1:]):
            return prim.compute(known[0], *(index.astype(INT64) for index in known[1:]))
        case Cast(dtype):
            return _elementwise(lambda a: dims.ne(a, 0), known) if dtype == BOOL else known[0]
        case Map(op) if function := (_ON_TRUTHS if inputs[-1].dtype == BOOL else _ON_NUMBERS).get(op):
            result = _elementwise(function, known)
            return result if op in ("where", "min", "max") else _without_overflow(result, inputs[-1].dtype)
        case Reduce(op, axes) if known[0].size:
            result = np.asarray(np.frompyfunc(_ON_NUMBERS[op], 2, 1, identity=None).reduce(known[0], axes))
            return result if op in ("min", "max") else _without_overflow(result, inputs[0].dtype)
    return None


def _elementwise(function: Callable[..., Size | None], known: list[Array]) -> Array:
    with np.errstate(invalid="ignore"):  # proofs about sizes compare with NaN, which NumPy would report
        return np.asarray(np.frompyfunc(function, len(known), 1)(*known), object)


def _without_overflow(sizes: Array, dtype: DType) -> Array | None:
    """None if they look meant to wrap around. Otherwise a run checks each term that could."""
    if any(size is None for size in sizes.flat):
        return None
    terms = [term for size in sizes.flat for term in dims.terms_of(size)]
    if any(abs(c) * math.prod(map(_divisor, atoms)) >= _LARGEST_FACTORS[dtype] for atoms, c in terms):
        return None
    for atoms, c in terms:
        if abs(c) * math.prod(map(_reach, atoms)) >= _LARGEST_TERM:
            term = c * dims.product(atom.dim for atom in atoms)
            fits = dims.all_of(dims.lt(term, _LARGEST_TERM), dims.gt(term, -_LARGEST_TERM))
            trace.require(fits, "a product of lengths is too large to compute with")
    return sizes


def _divisor(atom: Atom) -> float:
    """A remainder, as in a hash, is as large as its divisor however small the lengths are."""
    is_remainder = isinstance(atom, Call) and atom.function == "%" and atom.interval[1] < math.inf
    return max(atom.interval[1], 1) if is_remainder else 1


@lru_cache(maxsize=1024)  # atoms nest, and share what is inside them
def _reach(atom: Atom) -> float:
    """A bound on the magnitude. No function of sizes passes its largest operand."""
    low, high = atom.interval
    if not isinstance(atom, Call):
        return min(high, _LONGEST_AXIS) if low >= 0 else max(-low, high)
    operands = (sum(abs(c) * math.prod(map(_reach, m)) for m, c in dims.terms_of(x)) for x in atom.args)
    return min(max(-low, high), max(1, *operands))


def read(value: Value) -> list[Size]:
    """The elements in row-major order, as new symbols where only a run can tell them."""
    if (data := trace.contents(value)) is not None:
        return [int(item) for item in data.flat]
    if (known := elements_of(value)) is not None:
        return list(known.flat)
    count = int(value.size)
    if value.node is not None:
        # Constants that were joined to unknown lengths are still constants.
        prim, inputs = value.node.prim, value.node.inputs
        widening = isinstance(prim, Cast) and (inputs[0].dtype, prim.dtype) == (INT32, INT64)
        moving = isinstance(prim, Reshape) or (isinstance(prim, Concat) and prim.axis == 0)
        if (widening or moving) and not dims.symbols_of(*(part.size for part in inputs)):
            return [size for part in inputs for size in read(part)]
    tracer = trace.current()
    assert tracer is not None
    node = tracer.recall((Read, value))
    if node is None:
        low, high = (None, None) if value.dtype.itemsize == 8 else map(int, dtypes.limits(value.dtype))
        vector = trace.apply(Reshape((count,)), trace.apply(Cast(INT64), value))
        fresh = tuple(tracer.fresh(low, high) for _ in range(count))
        node = tracer.record(Read(fresh), [vector], key=(Read, value))
    return [symbol.dim for symbol in node.prim.defines]
