"""Count the arithmetic in a traced graph. None stands for a count that only a run can tell."""

from collections.abc import Iterable
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.dims import Size
from onnxkiln.inference.facts import Facts
from onnxkiln.ir.attention import Attend
from onnxkiln.ir.control import Host, If, Loop
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.elementwise import Cumulate, Map, Reduce
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Scatter
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.trees import Trees

_LONGEST_FRAME_BITS = 32


def flops_by_node(facts: Facts) -> dict[str, Size | None]:
    """For each node of the main graph, with its subgraphs."""
    whole = Region(nodes=[node for _, nodes in facts.primitives for node in nodes or ()])
    counter = _Counter(_needed(whole, facts.values) - _on_constants(whole))
    counts: dict[str, Size | None] = {}
    for label, nodes in facts.primitives:
        count = None if nodes is None else total(map(counter.of, nodes))
        counts[label] = total([counts.get(label, 0), count])  # names of nodes need not differ
    return counts


def total(counts: Iterable[Size | None]) -> Size | None:
    result: Size = 0
    for count in counts:
        if count is None or any(symbol.opaque for symbol in dims.symbols_of(count)):
            return None
        result += count
    return result


def _needed(region: Region, named: Iterable[Value]) -> set[Node]:
    """Operators may trace outputs that their node does not ask for."""
    values = {*named, *(y for node in region.walk() for inner in node.regions for y in inner.results)}
    nodes = set()
    for node in reversed(list(region.walk())):
        if node.regions or node.prim.defines or not values.isdisjoint(node.outputs):
            nodes.add(node)
            values.update(node.inputs)
    return nodes


def _on_constants(region: Region) -> set[Node]:
    """Work on constants alone that is not folded, such as filling a large tensor with one number."""
    nodes: set[Node] = set()
    for node in region.walk():
        fixed = node.prim.pure and not node.regions and not node.prim.symbols
        if fixed and all(x.is_constant or x.node in nodes for x in node.inputs):
            nodes.add(node)
    return nodes


@dataclass(frozen=True)
class _Counter:
    running: set[Node]

    def of(self, node: Node) -> Size | None:
        if node not in self.running:
            return 0
        inner = [total(map(self.of, region.nodes)) for region in node.regions]
        known = [count for count in inner if count is not None]
        if len(known) < len(inner):
            return None
        match node.prim:
            case If():
                return dims.maximum(*known)
            case Loop(limit=limit):
                conditions = (node.inputs[0].data, node.regions[0].results[0].data)
                if limit is not None and all(going is not None and going for going in conditions):
                    return limit * known[0]
                return 0 if known[0] == 0 else None
        return _arithmetic(node)


def _arithmetic(node: Node) -> Size | None:
    """Products count whatever their type. Other work on integers is mostly on indices, and does not."""
    real = any(dtypes.is_float(y.dtype) for y in node.outputs)
    match node.prim, node.inputs:
        case MatMul(), (a, _):
            return 2 * node.outputs[0].size * a.shape[-1]
        case Attend(softcap=softcap), (q, k, v, *_):
            # As for the same in tensor code, masked scores count: two products, and softmax's five steps.
            each = 2 * (q.shape[3] + v.shape[3]) + 5 + 3 * bool(softcap)
            return q.size + dims.product(q.shape[:3]) * k.shape[2] * each
        case Conv(), (_, w):
            return 2 * node.outputs[0].size * dims.product(w.shape[1:])
        case ConvTranspose(), (x, w):
            return 2 * x.size * dims.product(w.shape[1:])
        case Map(op), _ if real and op != "where":
            return node.outputs[0].size
        case Reduce() | Cumulate(), (x,) if real:
            return x.size
        case Scatter(_, combiner), (_, updates, *_) if real and combiner:
            return updates.size
        case Fourier((signals, frames, _, _), n), (x, *_):
            # The customary 5 n log2(n), and half of that for real frames.
            doublings = sum(dims.gt(n, 1 << power) for power in range(_LONGEST_FRAME_BITS))
            return signals * frames * (5 * n * doublings * x.shape[-1] // 2)
        case Determinant(), (x,):
            return x.shape[0] * (2 * dims.product([x.shape[1]] * 3) // 3)
        case OverlapAdd(), (x,) if real:
            return x.size
        case Trees(forest), (x,):
            return x.shape[0] * len(forest.roots)
        case Host(), _ if real:
            return None
    return 0
