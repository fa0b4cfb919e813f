"""Run a chain of kernels one block of rows at a time, so that what passes between them stays in the cache.

A chain starts at a product and takes in every reader that needs only the same rows. This one rule fuses
attention, whose scores then exist for one block of one head; a convolution with the pooling after it; and the
layers of a perceptron. No element is computed twice, or differently.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from onnxkiln import dims
from onnxkiln.compiler.indices import typical
from onnxkiln.compiler.passes import parts
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.compiler.passes.layout import Layouts
from onnxkiln.compiler.passes.parts import Narrowed, Part, Span, Tiled
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Slice, View, Windows

_BLOCK_BYTES = 1 << 17
"""For a block's largest value. The one made from it, and some weights, must fit in the cache too."""
_FEWEST_ROWS = 48
"""With fewer, a product would wait for its weights."""
_TILE_ROWS = 6


def cut_into_blocks(root: Region) -> None:
    finder = _Finder(root)
    chains = {block: list(finder.chains(block)) for block in root.all_regions()}
    layouts = Layouts(root) if any(chains.values()) else None
    for block, found in chains.items():
        taken = {node for chain in found for node in chain.links}
        ends = {chain.end: chain.as_node(layouts.order(chain.result)) for chain in found if layouts}
        block.nodes = [ends.get(node, node) for node in block.nodes if node in ends or node not in taken]


@dataclass
class _Grid:
    """How the first value of a chain is cut."""

    part: Part = field(default_factory=dict)
    counts: dict[Symbol, Size] = field(default_factory=dict)
    lengths: dict[Symbol, Size] = field(default_factory=dict)
    steps: list[Size] = field(default_factory=list)

    def cut(self, axis: int, whole: Size, step: Size) -> None:
        """The last block may be longer by a quarter, rather than have weights read again for so little."""
        self.steps.append(step)
        longest = step + step // 4
        if dims.le(whole, longest) == 1:
            return
        count = dims.maximum(dims.ceil_div(whole - step // 4, step), dims.minimum(whole, 1))
        counter = Symbol(f"!block{axis:02}", 0, count - 1, opaque=True)
        self.counts[counter], start, length = count, counter.dim * step, step
        if not (isinstance(step, int) and whole % step == 0):
            own = Symbol(f"!length{axis}", 1, dims.minimum(whole, longest), opaque=True)
            self.lengths[own] = dims.select(dims.lt(counter.dim + 1, count), step, whole - start)
            length = own.dim
        self.part[axis] = Span(start, length)


@dataclass
class _Chain:
    grid: _Grid
    links: dict[Node, Narrowed]

    @cached_property
    def end(self) -> Node:
        return next(reversed(self.links))

    @property
    def result(self) -> Value:
        return self.end.outputs[0]

    @property
    def pools(self) -> bool:
        return any(isinstance(node.prim, Windows) for node in self.links)

    @property
    def widest(self) -> Size:
        """The bytes of the largest value that is written."""
        made = (node.outputs[0] for node in self.links if isinstance(node.prim, Contract))
        return max((value.nbytes for value in made), key=typical)

    def as_node(self, order: list[int]) -> Node:
        body = Region()
        given: dict[Value, Value] = {}
        made: dict[Value, Value] = {}

        def add(original: Node, narrowed: Narrowed, inputs: list[Value], like: Value) -> Value:
            value = Value(like.dtype, parts.shape_of(narrowed.result, like.shape))
            value.node = Node(narrowed.prim, tuple(inputs), (value,), original.origin)
            body.nodes.append(value.node)
            return value

        def sliced(reader: Node, x: Value, part: Part) -> Value:
            view = Slice(parts.shape_of(part, x.shape), parts.corner_of(part, x.shape), (1,) * len(x.shape))
            return add(reader, Narrowed(view, [], part), [x], x) if part else x

        for node, narrowed in self.links.items():
            operands = list(node.inputs)
            for position, x in enumerate(node.inputs if isinstance(node.prim, Contract) else ()):
                if x not in made:  # it is laid out for the product once, and not in every block
                    operands[position] = Value(x.dtype, x.shape)
                    given[operands[position]] = x
            inputs = [made.get(x) or sliced(node, x, part) for x, part in zip(operands, narrowed.operands)]
            made[node.outputs[0]] = add(node, narrowed, inputs, node.outputs[0])
        body.params, body.results = list(given), [made[self.result]]
        corner = parts.corner_of(self.links[self.end].result, self.result.shape)
        counts, lengths = tuple(sorted(self.grid.counts.items())), tuple(self.grid.lengths.items())
        prim = Tiled(counts, lengths, tuple(self.grid.steps), corner, tuple(order))
        self.result.node = Node(prim, tuple(given.values()), (self.result,), self.end.origin, (body,))
        return self.result.node


class _Finder:
    def __init__(self, root: Region) -> None:
        self._nodes = list(root.walk())
        self._owners = root.owners()
        self._results = {value for block in root.all_regions() for value in block.results}
        self._taken: set[Node] = set()
        self._readers: defaultdict[Value, set[int]] = defaultdict(set)
        for time, node in enumerate(self._nodes):
            for value in node.inputs:
                self._readers[value].add(time)

    def chains(self, block: Region) -> Iterator[_Chain]:
        for node in block.nodes:
            if (
                isinstance(node.prim, Contract)
                and node not in self._taken
                and 0 not in node.outputs[0].shape
                and (chain := self._from(node))
            ):
                self._taken.update(chain.links)
                yield chain

    def _from(self, first: Node) -> _Chain | None:
        """A trial with small blocks shows how wide the rows get, and so how many fit in a block."""
        trial = self._grown(first, _grid(first, _TILE_ROWS, pools=True))
        if trial is None or dims.le(trial.widest, 2 * _BLOCK_BYTES) == 1:
            return None
        rows = dims.product(first.outputs[0].shape[: _row_axes(first)])
        fitting = dims.maximum(_BLOCK_BYTES // dims.maximum(trial.widest // rows, 1), _FEWEST_ROWS)
        return self._grown(first, _grid(first, fitting, pools=trial.pools))

    def _grown(self, first: Node, grid: _Grid) -> _Chain | None:
        """The longest chain of which only the last value is wanted elsewhere, if it is worth having."""
        if not grid.part:
            return None
        links, known = {first: parts.opened(first, grid.part)}, {first.outputs[0]: grid.part}
        waiting = sorted(self._readers[first.outputs[0]])  # a heap of the readers that are not linked yet
        closed = 0  # the links at the last point where no earlier value had such a reader
        while waiting and self._results.isdisjoint(known):
            node = self._nodes[heapq.heappop(waiting)]
            if node in links:
                continue
            if (narrowed := self._link(first, node, known)) is None:
                break
            links[node], known[node.outputs[0]] = narrowed, narrowed.result
            if all(self._nodes[time] is node for time in waiting) and not isinstance(node.prim, View):
                closed = len(links)
            for time in self._readers[node.outputs[0]]:
                heapq.heappush(waiting, time)
        chain = _Chain(grid, dict(list(links.items())[:closed]))
        products = sum(isinstance(node.prim, Contract) for node in chain.links)
        return chain if products > 1 or chain.pools else None

    def _link(self, first: Node, node: Node, known: dict[Value, Part]) -> Narrowed | None:
        if self._owners[node] is not self._owners[first] or len(node.outputs) != 1 or node in self._taken:
            return None
        if isinstance(node.prim, Contract) and not _suits(first, node):
            return None
        position = next(i for i, x in enumerate(node.inputs) if x in known)
        narrowed = parts.followed(node, position, known[node.inputs[position]])
        if narrowed is None or any(
            known.get(x, part) != part for x, part in zip(node.inputs, narrowed.operands)
        ):
            return None
        return narrowed


def _has_weights(node: Node) -> bool:
    return node.inputs[1].data is not None


def _row_axes(first: Node) -> int:
    """How many of the leading axes can be cut."""
    return len(first.outputs[0].shape) - 1


def _rows(node: Node) -> int:
    """Roughly, the rows that share one right operand."""
    shape = node.outputs[0].shape[: _row_axes(node)]
    return typical(dims.product(length for length, own in zip(shape, node.inputs[1].shape) if own == 1))


def _suits(first: Node, product: Node) -> bool:
    """A product with fewer rows, as after pooling, would read its whole right operand for very few."""
    return _has_weights(first) == _has_weights(product) and _rows(product) >= _rows(first)


def _grid(first: Node, rows: Size, *, pools: bool) -> _Grid:
    """TileLoop of about so many rows, taken from the innermost axes first."""
    grid, shape = _Grid(), first.outputs[0].shape
    batched = [axis for axis in range(_row_axes(first)) if first.inputs[1].shape[axis] != 1]
    shared = [axis for axis in range(_row_axes(first)) if axis not in batched and shape[axis] != 1]
    if not _has_weights(first):  # attention: a block has one head's keys, and all the heads that share them
        shared = shared[-1:]
        for axis in batched:
            grid.cut(axis, shape[axis], 1)
    inner: Size = 1
    for axis in reversed(shared):
        unit = _TILE_ROWS if axis == shared[-1] else 2 if pools and axis > 0 else 1
        step = _step(shape[axis], dims.maximum(rows // inner, 1), unit)
        grid.cut(axis, shape[axis], step)
        inner *= dims.minimum(step, shape[axis]) if axis in grid.part else shape[axis]
    return grid


def _step(whole: Size, wanted: Size, unit: int) -> Size:
    """A multiple of the unit near the wanted length. Where lengths are known, blocks are evened out."""
    if isinstance(whole, int) and isinstance(wanted, int) and whole:
        wanted = dims.ceil_div(whole, max(round(whole / wanted), 1))
    return unit * dims.ceil_div(wanted, unit)
