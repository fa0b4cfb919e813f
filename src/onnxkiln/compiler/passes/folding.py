"""The folding pass: decide which lazy constants become weights.

A small one is computed now. A large one keeps its recipe until the weights are stored, one at a time, so
that they never all exist twice. One that would add too many bytes is computed in each run instead.
"""

from onnxkiln.base import limits
from onnxkiln.compiler.passes.rebuilding import rebuild
from onnxkiln.compiler.target import Target
from onnxkiln.ir import constants
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.tensor.trace import SMALL, constant

_WIDENING = 4
"""A byte of the model may become a float32."""


def fold_constants(root: Region, target: Target) -> Region:
    root = rebuild(root)
    sources = (x for x in constants.ingredients(_constants_in(root)) if not constants.operands_of(x))
    _Budget(limits.MOST_FOLDED_GROWTH + _WIDENING * sum(int(x.nbytes) for x in sources)).spend_on(root)
    small = [x for x in _constants_in(root) if x.recipe is not None and x.size <= SMALL]
    computed = dict(zip(small, (constant(array.copy()) for array in constants.evaluate_each(small))))
    for region in root.all_regions():
        region.results = [computed.get(y, y) for y in region.results]
        for node in region.nodes:
            node.inputs = tuple(computed.get(x, x) for x in node.inputs)
    return root


def _constants_in(root: Region) -> list[Value]:
    operands = (x for node in root.walk() for x in node.inputs)
    results = (y for region in root.all_regions() for y in region.results)
    return [value for value in dict.fromkeys([*operands, *results]) if value.is_constant]


class _Budget:
    def __init__(self, nbytes: int) -> None:
        self._left = nbytes
        self._paid: set[Value] = set()

    def spend_on(self, region: Region) -> None:
        nodes, region.nodes = region.nodes, []
        unfolded: dict[Value, Value] = {}
        for node in nodes:
            node.inputs = tuple(self._operand(x, region, unfolded) for x in node.inputs)
            for inner in node.regions:
                self.spend_on(inner)
            region.nodes.append(node)
        region.results = [self._operand(y, region, unfolded) for y in region.results]

    def _operand(self, value: Value, region: Region, unfolded: dict[Value, Value]) -> Value:
        """A lazy constant that cannot be paid for becomes the result of a new node."""
        if value.recipe is None or not value.recipe.inputs or value in self._paid:
            return value
        if value not in unfolded and value.nbytes <= self._left:
            self._left -= int(value.nbytes)
            self._paid.add(value)
            return value
        if value not in unfolded:
            operands = tuple(self._operand(x, region, unfolded) for x in value.recipe.inputs)
            unfolded[value] = result = Value(value.dtype, value.shape)
            result.node = Node(value.recipe.prim, operands, (result,), value.recipe.origin)
            region.nodes.append(result.node)
        return unfolded[value]
