"""Where a primitive goes: to its NumPy kernel if the operands are known, and otherwise into a graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from onnxkiln.base import limits
from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Dim, Size, Symbol, product
from onnxkiln.errors import OnnxkilnError, OperandError
from onnxkiln.ir.control import Check, Guard
from onnxkiln.ir.graph import Fact, Node, Prim, Region, Value, numbers
from onnxkiln.ir.indexing import Reshape, Slice, Transpose, View

SMALL = 1024
"""Up to this many elements a constant is always folded, and equal constants are one value."""


class NeedsValue(OnnxkilnError):
    """An operator cannot be traced without the contents of a tensor, such as axes that decide a rank."""

    def __init__(self, value: Value) -> None:
        super().__init__("it needs the value of an input that is not known before the model runs")
        self.value = value


@dataclass
class Trace:
    optimistic: bool = False
    """Whether to assume the usual case, under a guard: equal lengths do not broadcast, axes are not empty."""
    fold_weights: bool = True
    """Whether to compute on large constants, as compiling should and inference should not."""
    origin: str = ""
    _scopes: list[tuple[Region, dict[Hashable, Node]]] = field(default_factory=list)
    _growth: int = 0
    _serial: Iterator[int] = field(default_factory=itertools.count)

    @contextmanager
    def region(self) -> Iterator[Region]:
        """Record into a new region, nested in the current one."""
        region = Region()
        self._scopes.append((region, {}))
        token = _TRACE.set(self)
        try:
            yield region
        finally:
            _TRACE.reset(token)
            self._scopes.pop()

    def fresh(self, low: int | None = 0, high: Size | None = None) -> Symbol:
        """A symbol for a number that only a run can tell."""
        return Symbol(f"?{next(self._serial)}", low, high, opaque=True)

    def recall(self, key: Hashable) -> Node | None:
        return next((seen[key] for _, seen in self._scopes if key in seen), None)

    def record(
        self,
        prim: Prim,
        inputs: Sequence[Value],
        facts: Sequence[Fact] = (),
        regions: Sequence[Region] = (),
        key: Hashable = None,
    ) -> Node:
        """Append a node. With a `key`, `recall` finds it from here on, in this region and those inside."""
        node = Node(prim, tuple(inputs), (), self.origin, tuple(regions))
        node.outputs = tuple(Value(dtype, shape, node=node) for dtype, shape in facts)
        region, seen = self._scopes[-1]
        region.nodes.append(node)
        if key is not None:
            seen[key] = node
        return node

    def folds(self, prim: Prim, inputs: Sequence[Value], size: int) -> bool:
        if not prim.pure:
            return False
        if isinstance(prim, Reshape | Slice | Transpose):
            return True
        given = sum(int(value.size) for value in inputs)
        if not self.fold_weights:
            return max(size, given) <= 4 * SMALL
        # Folding must not turn a few numbers into megabytes of weights, at once or by doubling.
        if size <= SMALL or size > 2 * given:
            return size <= SMALL
        growth = max(size - max(int(value.size) for value in inputs), 0)
        if self._growth + growth > limits.MOST_FOLDED_GROWTH:
            return False
        self._growth += growth
        return True


_TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace | None:
    return _TRACE.get()


_DEFERRING: ContextVar[bool] = ContextVar("deferring", default=False)


@dataclass(eq=False, slots=True)
class _Deferred(Value):
    """A large constant that has not been computed. Its `data` has the right shape, and takes no memory."""

    recipe: tuple[Prim, tuple[Value, ...]] = field(kw_only=True, repr=False)


@contextmanager
def deferring_weights() -> Iterator[None]:
    """Fold the same constants as ever, but compute a large one only if its `contents` are asked for."""
    token = _DEFERRING.set(True)
    try:
        yield
    finally:
        _DEFERRING.reset(token)


def contents(value: Value) -> Array | None:
    if not isinstance(value, _Deferred):
        return value.data
    prim, inputs = value.recipe
    with np.errstate(all="ignore"):
        return np.asarray(prim.compute(*map(contents, inputs)), value.dtype)  # type: ignore[arg-type]


def ingredients(value: Value) -> Iterator[Array]:
    """A constant's contents, or while it is deferred, those of the constants that it is computed from."""
    if isinstance(value, _Deferred):
        for operand in value.recipe[1]:
            yield from ingredients(operand)
    elif value.data is not None:
        yield value.data


def constant(array: Array) -> Value:
    return Value(array.dtype, array.shape, array)


def apply(prim: Prim, *inputs: Value) -> Value:
    dtype, shape = prim.infer(*inputs)
    trace = current()
    arrays = [value.data for value in inputs if value.data is not None]
    if trace is not None:
        static = not any(isinstance(size, Dim) for size in shape)
        if static and 0 in shape:
            return constant(np.empty(numbers(shape), dtype))
        known = static and len(arrays) == len(inputs) and not prim.symbols
        if not (known and trace.folds(prim, inputs, int(product(shape)))):
            key = (prim, *map(identity_of, inputs)) if prim.pure else None
            return (trace.recall(key) or trace.record(prim, inputs, [(dtype, shape)], key=key)).outputs[0]
        if _DEFERRING.get():
            blank = np.broadcast_to(np.zeros((), dtype), numbers(shape))
            deferred = _Deferred(dtype, shape, blank, recipe=(prim, inputs))
            return deferred if blank.size > 4 * SMALL else Value(dtype, shape, contents(deferred))
    if not isinstance(prim, View):
        limits.check_memory(math.prod(n for n in shape if isinstance(n, int)) * dtype.itemsize)
    with np.errstate(all="ignore"):
        return constant(np.asarray(prim.compute(*arrays), dtype))


def identity_of(value: Value) -> Hashable:
    if value.data is not None and value.data.size <= SMALL and not value.dtype.hasobject:
        return value.dtype, value.shape, value.data.tobytes()
    return value


def require(condition: Size | bool, message: str, *details: Size | Sequence[Size]) -> None:
    """Fail, now or when the model runs, unless the condition holds. Details fill the message's `{}`s."""
    if condition == 1:
        return
    sizes: list[Size] = []
    text, *pieces = message.split("{}", len(details))
    for detail, piece in zip(details, pieces):
        sizes += detail if isinstance(detail, Sequence) else [detail]
        text += (f"[{', '.join(['{}'] * len(detail))}]" if isinstance(detail, Sequence) else "{}") + piece
    trace = current()
    if trace is None or condition == 0:
        raise OperandError(filled(text, sizes))
    if trace.recall((Check, condition)) is None:
        trace.record(Check(condition, text, tuple(sizes)), (), key=(Check, condition))


def filled(message: str, details: Sequence[Size]) -> str:
    first, *pieces = message.split("{}", len(details))
    return first + "".join(f"{detail}{piece}" for detail, piece in zip(details, pieces))


def assume(condition: Size) -> bool:
    """Whether the caller may rely on the condition: it is proved, or now guarded. False says nothing."""
    trace = current()
    if not isinstance(condition, Dim) or trace is None or not trace.optimistic:
        return condition == 1
    if trace.recall((Guard, condition)) is None:
        trace.record(Guard(condition), (), key=(Guard, condition))
    return True
