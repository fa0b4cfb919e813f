"""Where a primitive goes: to its NumPy kernel if the operands are known, and otherwise into a graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from onnxkiln.base import dtypes, limits
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.dims import Dim, Shape, Size, Symbol
from onnxkiln.errors import OnnxkilnError, OperandError
from onnxkiln.ir import constants
from onnxkiln.ir.control import Check, Guard, filled
from onnxkiln.ir.elementwise import Map
from onnxkiln.ir.graph import Fact, Node, Prim, Region, Value, numbers
from onnxkiln.ir.indexing import View

SMALL = 1024
"""Up to this many elements a constant is computed at once, and equal constants are one value."""


class NeedsValue(OnnxkilnError):
    """An operator cannot be traced without the contents of a tensor, such as axes that decide a rank."""

    def __init__(self, value: Value) -> None:
        super().__init__("it needs the value of an input that is not known before the model runs")
        self.value = value


@dataclass
class Trace:
    optimistic: bool = False
    """Whether to assume the usual case, under a guard: equal lengths do not broadcast, axes are not empty."""
    origin: str = ""
    unrolled: frozenset[str] = frozenset()
    """The loops, by their origins, that must keep their sequences as lists."""
    packing: set[str] = field(default_factory=set)
    """The loops that have packed a sequence."""
    _scopes: list[tuple[Region, dict[Hashable, Node]]] = field(default_factory=list)
    _lazy: dict[Hashable, Value] = field(default_factory=dict)
    _serial: Iterator[int] = field(default_factory=itertools.count)

    @staticmethod
    def extending(root: Region) -> Trace:
        """For adding nodes to a graph: its fresh symbols differ from those that are there."""
        names = (s.name for node in root.walk() for s in node.prim.defines if s.opaque)
        return Trace(_serial=itertools.count(1 + max((int(name[1:]) for name in names), default=-1)))

    @contextmanager
    def region(self, resumed: Region | None = None) -> Iterator[Region]:
        """Record into a region nested in the current one: a new region, unless one is to be resumed."""
        region = Region() if resumed is None else resumed
        self._scopes.append((region, {}))
        token = _TRACE.set(self)
        try:
            yield region
        finally:
            _TRACE.reset(token)
            self._scopes.pop()

    def adopt(self, region: Region) -> None:
        """Append nodes that were recorded on trial, in a region of their own."""
        self._scopes[-1][0].nodes.extend(region.nodes)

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

    def lazy(self, prim: Prim, inputs: Sequence[Value], dtype: DType, shape: Shape) -> Value:
        """A constant that is not computed yet, so that later passes can see how it is made."""
        key = (prim, *map(identity_of, inputs))
        if key not in self._lazy:
            self._lazy[key] = Value(dtype, shape, recipe=Node(prim, tuple(inputs), (), self.origin))
        return self._lazy[key]


_TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace | None:
    return _TRACE.get()


def contents(value: Value) -> Array | None:
    return constants.evaluate(value) if value.is_constant else None


def constant(array: Array) -> Value:
    return Value(array.dtype, array.shape, array)


def stored(prim: constants.Stored) -> Value:
    """Under a trace the tensor stays in its file."""
    trace = current()
    return constant(np.asarray(prim)) if trace is None else trace.lazy(prim, (), prim.dtype, prim.shape)


def apply(prim: Prim, *inputs: Value) -> Value:
    dtype, shape = prim.infer(*inputs)
    if (trace := current()) is not None:
        static = not any(isinstance(size, Dim) for size in shape)
        if static and 0 in shape:
            return constant(np.empty(numbers(shape), dtype))
        size = math.prod(numbers(shape)) if static else None
        if size is None or not _is_foldable(prim, inputs, size):
            key = (prim, *map(identity_of, inputs)) if prim.pure else None
            return (trace.recall(key) or trace.record(prim, inputs, [(dtype, shape)], key=key)).outputs[0]
        are_weights = isinstance(prim, Map) and prim.op == "dequantize" and len(shape) > 1
        is_cheap = size <= SMALL and all(x.data is not None for x in inputs) and not are_weights
        if not is_cheap and all(dtypes.is_numeric(x) for x in (dtype, *(x.dtype for x in inputs))):
            return trace.lazy(prim, inputs, dtype, shape)
    if not isinstance(prim, View):
        limits.check_memory(math.prod(n for n in shape if isinstance(n, int)) * dtype.itemsize)
    with np.errstate(all="ignore"):
        return constant(np.asarray(prim.compute(*map(constants.evaluate, inputs)), dtype))


def lazily(prim: Prim, *constants: Value) -> Value:
    """A lazy constant of any size, for a compiler pass that packs weights."""
    trace = current()
    assert trace is not None
    return trace.lazy(prim, constants, *prim.infer(*constants))


def _is_foldable(prim: Prim, inputs: Sequence[Value], size: int) -> bool:
    """Whether the result counts as a constant. A few numbers must not turn into megabytes of weights."""
    if not (prim.pure and all(x.is_constant for x in inputs)) or prim.symbols:
        return False
    given = [int(x.size) for x in inputs]
    if size <= max(SMALL, *given, 0):
        return True
    unpacks = isinstance(prim, Map) and prim.op == "shr"  # a byte may hold four codes
    return size <= min((4 if unpacks else 2) * sum(given), limits.MOST_FOLDED_ELEMENTS)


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


def assume(condition: Size) -> bool:
    """Whether the caller may rely on the condition: it is proved, or now guarded. False says nothing."""
    trace = current()
    if not isinstance(condition, Dim) or trace is None or not trace.optimistic:
        return condition == 1
    if trace.recall((Guard, condition)) is None:
        trace.record(Guard(condition), (), key=(Guard, condition))
    return True
