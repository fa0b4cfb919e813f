"""Decide which values are computed inside which kernel.

Nodes are visited last to first. Each kernel asks for its operands at indices that are expressions
of its own loops; a value that is asked for once, and would not be recomputed, joins that kernel.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxkiln import dims
from onnxkiln.compiler.buffers import BufferView
from onnxkiln.compiler.expr import COSTLY
from onnxkiln.compiler.indices import (
    Index,
    Local,
    SourceIndex,
    broadcast_index,
    is_bijection,
    nest,
    typical,
)
from onnxkiln.compiler.passes.layout import Layouts
from onnxkiln.compiler.plan.placement import Placement
from onnxkiln.compiler.program import FusedProduct, FusionGroup
from onnxkiln.ir.control import FromSizes
from onnxkiln.ir.elementwise import Bitcast, Cast, Iota, Map, Reduce
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Gather, View

FUSIBLE = Map | Cast | Bitcast | Reduce | Gather | Iota | FromSizes
_LONGEST_PATH = 64
_MOST_NODES = 128
"""A C compiler's time grows faster than a function's length."""


@dataclass(eq=False)
class _Growth:
    """What has joined a group since it was started."""

    region: Region
    rank: int
    """The number of its own loops."""
    nodes: dict[Node, None] = field(default_factory=dict)
    has_reduction: bool = False
    product: FusedProduct | None = None


@dataclass(frozen=True)
class _Use:
    group: _Growth
    index: Index
    loops: tuple[tuple[Local, Node | None], ...]
    """The loops that it is evaluated in, each with the reduction that it belongs to."""
    path: tuple[Node, ...] = field(compare=False)
    """The nodes from here to the group's value."""


def operand_indices(node: Node, index: Index, layouts: Layouts) -> tuple[tuple[Local, ...], list[Index]]:
    """The loops that a fusible node opens at an index, and the elements that it reads in them.

    A gather's data is left out: its index is only known when the kernel runs.
    """
    match node.prim:
        case Reduce(_, axes):
            (x,) = node.inputs
            order = [axis for axis in layouts.order(x) if axis in axes]
            loops, inner = nest(x.shape, order, _depth_of(index))
            outer = iter(index)
            return loops, [tuple(i if axis in axes else next(outer) for axis, i in enumerate(inner))]
        case Gather(_, axis):
            index = index[axis : axis + len(node.inputs[1].shape)]
            return (), [broadcast_index(index, lookup.shape) for lookup in node.inputs[1:]]
    return (), [broadcast_index(index, x.shape) for x in node.inputs]


def _depth_of(index: Index) -> int:
    """How many loops must be open to know an index."""
    return 1 + max((s.level for s in dims.symbols_of(*index) if isinstance(s, Local)), default=-1)


class Fusion:
    """A group is started with no nodes. `complete` gives it with all that joined it later in the walk."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._uses: dict[Value, dict[_Use, None]] = {}
        self._growths: dict[FusionGroup, _Growth] = {}

    def is_needed(self, value: Value) -> bool:
        return value in self._uses or value in self._placement.views

    def start(self, group: FusionGroup, region: Region) -> FusionGroup:
        value, scatter = group.value, group.scatter
        order = range(len(value.shape)) if scatter else self._placement.layouts.order(value)
        loops, index = nest(value.shape, order)
        self._growths[group] = growth = _Growth(region, len(loops), product=group.product)
        use = _Use(growth, index, tuple((loop, None) for loop in loops), (scatter,) if scatter else ())
        if group.copies:
            self._ask(value, use)
        elif group.product is None:
            assert value.node is not None
            self._ask_operands(value.node, use)
        for lookup in scatter.inputs[2:] if scatter else ():
            at = broadcast_index(index[: len(lookup.shape)], lookup.shape)
            self._ask(lookup, _Use(growth, at, use.loops, use.path))
        return group

    def complete(self, group: FusionGroup) -> FusionGroup:
        growth = self._growths[group]
        ends = [node for node in (group.scatter, growth.product and growth.product.node) if node]
        nodes = tuple(sorted([*growth.nodes, *ends], key=self._placement.times.__getitem__))
        return FusionGroup(
            group.value, group.target, nodes, group.origin, group.copies, group.scatter, growth.product
        )

    def absorb(self, node: Node) -> bool:
        """Fuse a fusible node into the groups that use it, if that repeats no work to speak of."""
        (value,) = node.outputs
        if value in self._placement.views:
            return False
        uses = list(self._uses[value])
        if not isinstance(node.prim, Iota | FromSizes):
            first = uses[0]
            passes_of_one_row = {(use.group, use.index) for use in uses} == {(first.group, first.index)}
            if len(uses) > 1 and not (passes_of_one_row and _follows_reduction(value)):
                return False
            if len(first.path) > _LONGEST_PATH or len(first.group.nodes) >= _MOST_NODES:
                return False
            if typical(dims.product(loop.extent for loop, _ in first.loops)) > typical(value.size):
                return False
            if _is_index_of_a_table(node, first):
                return False
            if isinstance(node.prim, Reduce) and (first.group.product or self._spoils_vectors(node, first)):
                return False
        for use in uses:
            self._ask_operands(node, use)
        return True

    def _spoils_vectors(self, reduction: Node, use: _Use) -> bool:
        """A reduction along rows gives one number at a time, and a costly function after it wants vectors."""
        assert isinstance(reduction.prim, Reduce)
        (x,) = reduction.inputs
        innermost = [axis for axis in self._placement.layouts.order(x) if x.shape[axis] != 1][-1]
        costly = any(isinstance(node.prim, Map) and node.prim.op in COSTLY for node in use.path)
        return costly and innermost in reduction.prim.axes and len(use.loops) == use.group.rank > 0

    def absorb_product(self, product: Node, a: BufferView, b: BufferView) -> bool:
        """Fuse a product into a group that takes its elements one for one, which becomes its epilogue."""
        (value,) = product.outputs
        if value in self._placement.views or len(self._uses[value]) != 1:
            return False
        (use,) = self._uses[value]
        one_for_one = all(
            is_bijection(node) or (isinstance(node.prim, Map | Cast | Bitcast) and _same_axes(before, node))
            for before, node in zip((product, *use.path), use.path)
        )
        if not one_for_one or use.group.product or use.group.has_reduction:
            return False
        use.group.product = FusedProduct(product, a, b, use.path)
        return True

    def _ask_operands(self, node: Node, use: _Use) -> None:
        loops, indices = operand_indices(node, use.index, self._placement.layouts)
        use.group.nodes[node] = None
        use.group.has_reduction |= isinstance(node.prim, Reduce)
        around = use.loops[: _depth_of(use.index)] + tuple((loop, node) for loop in loops)
        operands = node.inputs
        if isinstance(node.prim, Gather):
            self._placement.locate(operands[0])
            operands = operands[1:]
        for operand, index in zip(operands, indices):
            self._ask(operand, _Use(use.group, index, around, (node, *use.path)))

    def _ask(self, value: Value, use: _Use) -> None:
        index, path = use.index, use.path
        while value.node is not None and isinstance(value.node.prim, View):
            view, value = value.node, value.node.inputs[0]
            index, path = SourceIndex.of(view)(index), (view, *path)
        node = value.node
        if value in self._placement.views:
            return
        if node and (
            self._placement.owners[node] is use.group.region or isinstance(node.prim, Iota | FromSizes)
        ):
            self._uses.setdefault(value, {})[_Use(use.group, index, use.loops[: _depth_of(index)], path)] = (
                None
            )
        else:
            self._placement.locate(value)


def _is_index_of_a_table(node: Node, use: _Use) -> bool:
    """Codes are made in vectors and looked up one at a time, so those are better two kernels."""
    makes_codes = isinstance(node.prim, Map) and node.prim.op == "quantize"
    return makes_codes and any(isinstance(reader.prim, Gather) for reader in use.path)


def _same_axes(operand: Node, node: Node) -> bool:
    a, b = operand.outputs[0].shape, node.outputs[0].shape
    return [n != 1 for n in (1,) * (len(b) - len(a)) + a] == [n != 1 for n in b]


def _follows_reduction(value: Value) -> bool:
    """Whether the value is like `x - mean` or `exp(x - max)`: cheaper to redo in each pass than to store."""
    while value.node is not None and isinstance(value.node.prim, Map | Cast):
        operands = [x for x in value.node.inputs if not x.is_constant]
        whole = [x for x in operands if x.shape == value.shape]
        if len(whole) != 1 or len(operands) > 1:
            return len(whole) == 1
        (value,) = whole
    return False
