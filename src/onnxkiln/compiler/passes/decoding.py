"""Attention over a cache gets a branch for one query, in which keys and values are read where they lie."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.compiler.passes import unpacked
from onnxkiln.compiler.passes.codes import on_behalf_of
from onnxkiln.compiler.passes.patterns import Match, Op, rule
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.elementwise import Cast, Map, Reduce
from onnxkiln.ir.graph import Node, Prim, Value
from onnxkiln.ir.indexing import Broadcast, Concat, Slice, View
from onnxkiln.ir.kernels import MatMul
from onnxkiln.ir.state import Write
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.core import apply

_FARTHEST = 16
"""How many primitives may lie between the two products."""


@dataclass(frozen=True)
class _Packed(MatMul):
    """A product in the other branch, which is not to be matched again."""


@rule(Op(MatMul, "weights", "values"))
def branch_for_one_query(match: Match[MatMul], weights: Tensor, values: Tensor) -> Tensor | None:
    """Both products are in each branch, so that those for many queries can still be fused by tiles."""
    queries = dims.lone_atom(match.prim.shape[-2])
    if isinstance(match.prim, _Packed) or not isinstance(queries, Symbol) or weights.rank < 3:
        return None
    is_few = unpacked.has_few_rows(match.prim, values)
    if is_few == 1 or dims.substitute(is_few, {queries: 1}) != 1 or not _is_cached(values.value):
        return None
    inside: dict[Node, None] = {}
    others = dims.symbols_of(*match.prim.shape[:-2], match.prim.shape[-1])
    if queries in others or not _gather_from_scores(weights.value, inside, _FARTHEST):
        return None

    def for_one() -> list[Item]:
        def one(size: Size) -> Size:
            return dims.substitute(size, {queries: 1})

        y = _repeat(match.prim, weights, values, inside, lambda prim: prim.with_sizes(one), one)
        return [apply(Broadcast(match.prim.shape), y)]

    def for_many() -> list[Item]:
        def packed(prim: Prim) -> Prim:
            return _Packed(prim.shape) if isinstance(prim, MatMul) else prim

        return [_repeat(match.prim, weights, values, inside, packed, lambda size: size)]

    (result,) = tn.cond(tn.from_sizes([dims.eq(queries.dim, 1)]) > 0, for_one, for_many)
    assert isinstance(result, Tensor)
    return result


def _is_cached(value: Value) -> bool:
    """Whether it is fed, or is what is fed with more joined to it."""
    while value.node is not None and isinstance(value.node.prim, View | Concat):
        value = value.node.inputs[0]
    return not value.is_constant and (value.node is None or isinstance(value.node.prim, Write))


def _gather_from_scores(value: Value, found: dict[Node, None], reach: int) -> bool:
    """Add, in order, the nodes from a product with cached keys up to this value. False if there is none."""
    if (node := value.node) is None or not reach or len(value.shape) < 2:
        return False
    if node in found:
        return True
    if isinstance(node.prim, MatMul):
        scaling: list[Node] = []
        keys = node.inputs[1]
        while keys.node is not None and (isinstance(keys.node.prim, View) or _scales(keys.node)):
            scaling.append(keys.node)
            keys = keys.node.inputs[0]
        found |= dict.fromkeys([*reversed(scaling), node] if _is_cached(keys) else ())
    elif isinstance(node.prim, Map | Cast | Reduce | View):
        from_scores = [_gather_from_scores(x, found, reach - 1) for x in node.inputs]
        found |= dict.fromkeys([node] if any(from_scores) else ())
    return node in found


def _scales(node: Node) -> bool:
    return isinstance(node.prim, Map) and node.prim.op in ("mul", "div") and node.inputs[1].size == 1


def _repeat(
    last: MatMul,
    weights: Tensor,
    values: Tensor,
    nodes: dict[Node, None],
    change: Callable[[Prim], Prim],
    resize: Callable[[Size], Size],
) -> Tensor:
    made: dict[Value, Tensor] = {}

    def operand(x: Value) -> Tensor:
        if x in made:
            return made[x]
        if (shape := tuple(map(resize, x.shape))) == x.shape:
            return Tensor(x)
        return apply(Slice(shape, (0,) * len(shape), (1,) * len(shape)), Tensor(x))

    for node in nodes:
        with on_behalf_of(node):
            made[node.outputs[0]] = _applied(change(node.prim), *map(operand, node.inputs))
    return apply(change(last), operand(weights.value), operand(values.value))


def _applied(prim: Prim, x: Tensor, *others: Tensor) -> Tensor:
    """The one query may be the one key too, and later passes count on a reduction having a loop."""
    if isinstance(prim, Reduce) and all(x.shape[axis] == 1 for axis in prim.axes):
        return tn.squeeze(x, *prim.axes)
    return apply(prim, x, *others)
