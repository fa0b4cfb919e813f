"""Recognise counting done on tensors, as exporters write `for i in range(n)` and `x[i : i + 1]`."""

from collections.abc import Sequence, Set
from itertools import permutations

from onnxkiln import dims
from onnxkiln.base.dtypes import INT64
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.elementwise import Map
from onnxkiln.ir.graph import Region, Value
from onnxkiln.ir.indexing import Reshape
from onnxkiln.tensor.symbolic import elements_of

_LARGEST_NUMBER = 1 << 40


def counted_trips(condition: Value, first: Sequence[Value], body: Region, inner: Set[Symbol]) -> Size | None:
    """For a body that ends with `i += 1` and goes on if `i < n`, where `n` depends on no inner symbol."""
    if (compared := _operands(body.results[0], "lt")) is None:
        return None
    following, bound, starts = compared[0], _number(compared[1]), _number(condition)
    if bound is None or starts is None or following.dtype != INT64 or inner & dims.symbols_of(bound):
        return None
    for param, initial, result in zip(body.params, first, body.results[1:]):
        terms = _operands(result, "add") if result is following else None
        if (
            terms
            and param in terms
            and 1 in map(_number, terms)
            and isinstance(start := _number(initial), int)
        ):
            if starts == dims.lt(start, bound):
                return dims.maximum(bound - start, 0)
            return dims.select(starts, dims.maximum(bound - start, 1), 0)
    return None


def distance(start: Value, end: Value) -> int | None:
    """`end - start`, if each is one and the same number plus a constant."""
    (base, low), (other, high) = _base_and_offset(start), _base_and_offset(end)
    return high - low if base is other and base.dtype == INT64 and start.size == end.size == 1 else None


def _base_and_offset(value: Value) -> tuple[Value, int]:
    for term, step in permutations(_operands(_unshaped(value), "add") or (), 2):
        if isinstance(number := _number(step), int):
            return _unshaped(term), number
    return _unshaped(value), 0


def _unshaped(value: Value) -> Value:
    node = value.node
    return node.inputs[0] if node is not None and isinstance(node.prim, Reshape) else value


def _operands(value: Value, op: str) -> tuple[Value, ...] | None:
    node = value.node
    return node.inputs if node is not None and isinstance(node.prim, Map) and node.prim.op == op else None


def _number(value: Value) -> Size | None:
    """The one element, if it is a size that is far from overflowing."""
    if (elements := elements_of(value)) is None or elements.size != 1:
        return None
    number: Size = elements.item()
    return None if isinstance(number, int) and abs(number) > _LARGEST_NUMBER else number
