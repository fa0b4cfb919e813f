"""Decide which values are computed inside which kernel.

Nodes are visited last to first. Each kernel asks for its operands at indices that are expressions
of its own loops; a value that is asked for once, and would not be recomputed, joins that kernel.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxkiln import dims
from onnxkiln.compiler.buffers import BufferView
from onnxkiln.compiler.indices import Index, Local, broadcast_index, is_bijection, nest, source_index, typical
from onnxkiln.compiler.kernel.loops import COSTLY
from onnxkiln.compiler.plan.placement import Placement
from onnxkiln.ir.control import FromSizes
from onnxkiln.ir.elementwise import Bitcast, Cast, Iota, Map, Reduce
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Gather, Scatter, View

FUSIBLE = Map | Cast | Bitcast | Reduce | Gather | Iota | FromSizes
_LONGEST_CHAIN = 64


@dataclass(eq=False)
class Job:
    """A kernel in the making, which writes a value to a home."""

    value: Value
    home: BufferView
    region: Region
    loops: tuple[Local, ...]
    index: Index
    origin: str
    copies: bool = False
    """Whether the value is read from its own home if it has one, and not computed here."""
    scatter: Node | None = None
    has_reduction: bool = False
    product: tuple[Node, ...] = ()
    """If the kernel is a product's epilogue: that product, and then the nodes from it to the value."""


@dataclass(frozen=True)
class Use:
    job: Job
    index: Index
    loops: tuple[tuple[Local, Node | None], ...]
    """The loops that it is evaluated in, each with the reduction that it belongs to."""
    path: tuple[Node, ...] = field(compare=False)
    """The nodes from here to the job's value."""


def operand_indices(node: Node, index: Index, placement: Placement) -> tuple[tuple[Local, ...], list[Index]]:
    """The loops that a fusible node opens at an index, and the elements that it reads in them.

    A gather's data is left out: its index is only known when the kernel runs.
    """
    match node.prim:
        case Reduce(_, axes):
            (x,) = node.inputs
            order = [axis for axis in placement.layouts.order(x) if axis in axes]
            loops, inner = nest(x.shape, order, depth_of(index))
            outer = iter(index)
            return loops, [tuple(i if axis in axes else next(outer) for axis, i in enumerate(inner))]
        case Gather(_, axis):
            index = index[axis : axis + len(node.inputs[1].shape)]
            return (), [broadcast_index(index, lookup.shape) for lookup in node.inputs[1:]]
    return (), [broadcast_index(index, x.shape) for x in node.inputs]


def depth_of(index: Index) -> int:
    """How many loops must be open to know an index."""
    return 1 + max((s.level for s in dims.symbols_of(*index) if isinstance(s, Local)), default=-1)


class Fusion:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._uses: dict[Value, dict[Use, None]] = {}

    def is_needed(self, value: Value) -> bool:
        return value in self._uses or value in self._placement.homes

    def job(
        self, value: Value, home: BufferView, region: Region, origin: str, *, copies: bool = False
    ) -> Job:
        loops, index = nest(value.shape, self._placement.layouts.order(value))
        job = Job(value, home, region, loops, index, origin, copies)
        use = Use(job, index, tuple((loop, None) for loop in loops), ())
        if copies:
            self._ask(value, use)
        else:
            assert value.node is not None
            self._ask_operands(value.node, use)
        return job

    def scatter_job(self, node: Node, home: BufferView, region: Region) -> Job:
        assert isinstance(node.prim, Scatter)
        _, updates, *lookups = node.inputs
        loops, index = nest(updates.shape, range(len(updates.shape)))
        job = Job(updates, home, region, loops, index, node.origin, copies=True, scatter=node)
        around = tuple((loop, None) for loop in loops)
        self._ask(updates, Use(job, index, around, (node,)))
        for lookup in lookups:
            self._ask(
                lookup, Use(job, broadcast_index(index[: len(lookup.shape)], lookup.shape), around, (node,))
            )
        return job

    def absorb(self, node: Node) -> bool:
        """Fuse a fusible node into the kernels that use it, if that repeats no work to speak of."""
        (value,) = node.outputs
        if value in self._placement.homes:
            return False
        uses = list(self._uses[value])
        if not isinstance(node.prim, Iota | FromSizes):
            first = uses[0]
            passes_of_one_row = {(use.job, use.index) for use in uses} == {(first.job, first.index)}
            if len(uses) > 1 and not (passes_of_one_row and _follows_reduction(value)):
                return False
            evaluations = typical(dims.product(loop.extent for loop, _ in first.loops))
            if evaluations > typical(value.size) or len(first.path) > _LONGEST_CHAIN:
                return False
            if isinstance(node.prim, Reduce) and (first.job.product or self._spoils_vectors(node, first)):
                return False
        for use in uses:
            self._ask_operands(node, use)
        return True

    def _spoils_vectors(self, reduction: Node, use: Use) -> bool:
        """A reduction along rows gives one number at a time, and a costly function after it wants vectors."""
        assert isinstance(reduction.prim, Reduce)
        (x,) = reduction.inputs
        innermost = [axis for axis in self._placement.layouts.order(x) if x.shape[axis] != 1][-1]
        costly = any(isinstance(node.prim, Map) and node.prim.op in COSTLY for node in use.path)
        return costly and innermost in reduction.prim.axes and len(use.loops) == len(use.job.loops) > 0

    def epilogue_of(self, product: Node) -> Job | None:
        """The kernel that takes a product's elements one for one, and so can finish them as they are made."""
        (value,) = product.outputs
        if value in self._placement.homes or len(self._uses[value]) != 1:
            return None
        (use,) = self._uses[value]
        one_for_one = all(
            is_bijection(node) or (isinstance(node.prim, Map | Cast | Bitcast) and _same_axes(before, node))
            for before, node in zip((product, *use.path), use.path)
        )
        if not one_for_one or use.job.product or use.job.has_reduction:
            return None
        use.job.product = (product, *use.path)
        return use.job

    def _ask_operands(self, node: Node, use: Use) -> None:
        loops, indices = operand_indices(node, use.index, self._placement)
        use.job.has_reduction |= isinstance(node.prim, Reduce)
        around = use.loops[: depth_of(use.index)] + tuple((loop, node) for loop in loops)
        operands = node.inputs
        if isinstance(node.prim, Gather):
            self._placement.locate(operands[0])
            operands = operands[1:]
        for operand, index in zip(operands, indices):
            self._ask(operand, Use(use.job, index, around, (node, *use.path)))

    def _ask(self, value: Value, use: Use) -> None:
        index, path = use.index, use.path
        while value.node is not None and isinstance(value.node.prim, View):
            view, value = value.node, value.node.inputs[0]
            index, path = source_index(view, index), (view, *path)
        node = value.node
        if node is None or value in self._placement.homes:
            return
        if self._placement.owners[node] is use.job.region or isinstance(node.prim, Iota | FromSizes):
            self._uses.setdefault(value, {})[Use(use.job, index, use.loops[: depth_of(index)], path)] = None
        else:
            self._placement.locate(value)


def _same_axes(operand: Node, node: Node) -> bool:
    a, b = operand.outputs[0].shape, node.outputs[0].shape
    return [n != 1 for n in (1,) * (len(b) - len(a)) + a] == [n != 1 for n in b]


def _follows_reduction(value: Value) -> bool:
    """Whether the value is like `x - mean` or `exp(x - max)`: cheaper to redo in each pass than to store."""
    if value.node is None or not isinstance(value.node.prim, Map | Cast):
        return False
    operands = [x for x in value.node.inputs if x.data is None]
    whole = [x for x in operands if x.shape == value.shape]
    return len(whole) == 1 and (len(operands) > 1 or _follows_reduction(whole[0]))
