"""Tile fusion: run several kernels on one tile of rows at a time, so that what they hand on stays in cache.

A tile group starts at a product and takes in every reader that needs only the same rows. This one rule fuses
attention, whose scores then exist for one tile of one head; a convolution with the pooling after it; and the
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
from onnxkiln.compiler.passes.rebuilding import rebuild
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.elementwise import Map
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Slice, View, Windows

_FEWEST_ROWS = 48
"""With fewer, a product would wait for its weights."""
_ROW_MULTIPLE = 6
_MOST_MEMBERS = 128
"""This bounds the search from each product, and so the time that the pass takes."""


def fuse_tiles(root: Region, target: Target) -> Region:
    root = rebuild(root)
    finder = _Finder(root, target.tile_bytes)
    groups = {region: list(finder.groups(region)) for region in root.all_regions()}
    layouts = Layouts(root) if any(groups.values()) else None
    for region, found in groups.items():
        taken = {node for group in found for node in group.members}
        ends = {group.end: group.as_node(layouts.order(group.result)) for group in found if layouts}
        region.nodes = [ends.get(node, node) for node in region.nodes if node in ends or node not in taken]
    return root


@dataclass
class _Grid:
    """How the first value of a group is cut."""

    part: Part = field(default_factory=dict)
    counts: dict[Symbol, Size] = field(default_factory=dict)
    lengths: dict[Symbol, Size] = field(default_factory=dict)
    steps: list[Size] = field(default_factory=list)

    def cut(self, axis: int, whole: Size, step: Size) -> None:
        """The last tile may be longer by a quarter, rather than have weights read again for so little."""
        self.steps.append(step)
        longest = step + step // 4
        if dims.le(whole, longest) == 1:
            return
        count = dims.maximum(dims.ceil_div(whole - step // 4, step), dims.minimum(whole, 1))
        counter = Symbol(f"!tile{axis:02}", 0, count - 1, opaque=True)
        self.counts[counter], start, length = count, counter.dim * step, step
        if not (isinstance(step, int) and whole % step == 0):
            own = Symbol(f"!length{axis}", 1, dims.minimum(whole, longest), opaque=True)
            self.lengths[own] = dims.select(dims.lt(counter.dim + 1, count), step, whole - start)
            length = own.dim
        self.part[axis] = Span(start, length)


@dataclass
class _TileGroup:
    grid: _Grid
    members: dict[Node, Narrowed]

    @cached_property
    def end(self) -> Node:
        return next(reversed(self.members))

    @property
    def result(self) -> Value:
        return self.end.outputs[0]

    @property
    def pools(self) -> bool:
        return any(isinstance(node.prim, Windows) for node in self.members)

    @property
    def widest(self) -> Size:
        """The bytes of the largest value that is written."""
        made = (node.outputs[0] for node in self.members if isinstance(node.prim, Contract))
        return max((value.nbytes for value in made), key=typical)

    def as_node(self, order: list[int]) -> Node:
        """One node in place of the members, whose region computes one tile. It takes over the result."""
        body = Region()
        given: dict[Value, Value] = {}
        made: dict[Value, Value] = {}

        def add(original: Node, narrowed: Narrowed, inputs: list[Value], like: Value) -> Value:
            value = Value(like.dtype, parts.shape_of(narrowed.result, like.shape))
            value.node = Node(narrowed.prim, tuple(inputs), (value,), original.origin)
            body.nodes.append(value.node)
            return value

        def sliced(reader: Node, x: Value, part: Part) -> Value:
            if (source := x.node) and _widens_codes(source):  # or all its floats would be stored first
                codes, *numbers = source.inputs
                prim = Map("dequantize", parts.shape_of(part, x.shape))
                return add(source, Narrowed(prim, [], part), [sliced(reader, codes, part), *numbers], x)
            view = Slice(parts.shape_of(part, x.shape), parts.corner_of(part, x.shape), (1,) * len(x.shape))
            return add(reader, Narrowed(view, [], part), [x], x) if part else x

        for node, narrowed in self.members.items():
            operands = list(node.inputs)
            for position, x in enumerate(node.inputs if isinstance(node.prim, Contract) else ()):
                if x not in made:  # it is laid out for the product once, and not in every tile
                    operands[position] = Value(x.dtype, x.shape)
                    given[operands[position]] = x
            inputs = [made.get(x) or sliced(node, x, part) for x, part in zip(operands, narrowed.operands)]
            made[node.outputs[0]] = add(node, narrowed, inputs, node.outputs[0])
        body.params, body.results = list(given), [made[self.result]]
        corner = parts.corner_of(self.members[self.end].result, self.result.shape)
        counts, lengths = tuple(sorted(self.grid.counts.items())), tuple(self.grid.lengths.items())
        prim = Tiled(counts, lengths, tuple(self.grid.steps), corner, tuple(order))
        self.result.node = Node(prim, tuple(given.values()), (self.result,), self.end.origin, (body,))
        return self.result.node


class _Finder:
    def __init__(self, root: Region, tile_bytes: int) -> None:
        self._tile_bytes = tile_bytes
        self._nodes = list(root.walk())
        self._owners = root.owners()
        self._results = {value for region in root.all_regions() for value in region.results}
        self._taken: set[Node] = set()
        self._too_small: set[Node] = set()
        self._readers: defaultdict[Value, set[int]] = defaultdict(set)
        for time, node in enumerate(self._nodes):
            for value in node.inputs:
                self._readers[value].add(time)

    def groups(self, region: Region) -> Iterator[_TileGroup]:
        for node in region.nodes:
            is_free = node not in self._taken and node not in self._too_small
            is_start = is_free and _is_packed_product(node) and 0 not in node.outputs[0].shape
            if is_start and (group := self._group_from(node)):
                self._taken.update(group.members)
                yield group

    def _group_from(self, first: Node) -> _TileGroup | None:
        """A trial with small tiles shows how wide the rows get, and so how many fit in a tile."""
        trial = self._grow(first, _grid(first, _ROW_MULTIPLE, pools=True))
        if trial is None:
            return None
        if dims.le(trial.widest, 2 * self._tile_bytes) == 1:
            self._too_small.update(trial.members)
            return None
        rows = dims.product(first.outputs[0].shape[:-1])
        fitting = dims.maximum(self._tile_bytes // dims.maximum(trial.widest // rows, 1), _FEWEST_ROWS)
        return self._grow(first, _grid(first, fitting, pools=trial.pools))

    def _grow(self, first: Node, grid: _Grid) -> _TileGroup | None:
        """The largest group of which only the last value is wanted elsewhere, if it is worth having."""
        if not grid.part:
            return None
        members, known = {first: parts.narrow_product(first, grid.part)}, {first.outputs[0]: grid.part}
        waiting: list[int] = []  # a heap of the readers that are not members yet
        closed = 0  # the number of members at the last point where no earlier value had such a reader
        node = first
        while len(members) < _MOST_MEMBERS and self._may_be_inner(node.outputs[0]):
            for time in self._readers[node.outputs[0]].difference(waiting):
                heapq.heappush(waiting, time)
            if not waiting:
                break
            node = self._nodes[heapq.heappop(waiting)]
            if (narrowed := self._link(first, node, known)) is None:
                break
            members[node], known[node.outputs[0]] = narrowed, narrowed.result
            if not waiting and not isinstance(node.prim, View):
                closed = len(members)
        group = _TileGroup(grid, dict(list(members.items())[:closed]))
        products = sum(isinstance(node.prim, Contract) for node in group.members)
        return group if products > 1 or group.pools else None

    def _may_be_inner(self, value: Value) -> bool:
        """Whether a group could hold all the value's readers, so that it need not exist in whole."""
        readers = (self._nodes[time] for time in self._readers[value])
        return value not in self._results and all(isinstance(node.prim, parts.NARROWABLE) for node in readers)

    def _link(self, first: Node, node: Node, known: dict[Value, Part]) -> Narrowed | None:
        if self._owners[node] is not self._owners[first] or len(node.outputs) != 1 or node in self._taken:
            return None
        if isinstance(node.prim, Contract) and not _suits(first, node):
            return None
        position = next(i for i, x in enumerate(node.inputs) if x in known)
        narrowed = parts.narrow_reader(node, position, known[node.inputs[position]])
        if narrowed is None or any(
            known.get(x, part) != part for x, part in zip(node.inputs, narrowed.operands)
        ):
            return None
        return narrowed


def _widens_codes(node: Node) -> bool:
    is_dequantize = isinstance(node.prim, Map) and node.prim.op == "dequantize"
    return is_dequantize and all(x.shape == () for x in node.inputs[1:])


def _is_packed_product(node: Node) -> bool:
    return isinstance(node.prim, Contract) and node.prim.slides is None


def _has_weights(node: Node) -> bool:
    return node.inputs[1].is_constant


def _rows(node: Node) -> int:
    """Roughly, the rows that share one right operand."""
    shape = node.outputs[0].shape[:-1]
    return typical(dims.product(length for length, own in zip(shape, node.inputs[1].shape) if own == 1))


def _suits(first: Node, product: Node) -> bool:
    """A product with fewer rows, as after pooling, would read its whole right operand for very few."""
    is_alike = _is_packed_product(product) and _has_weights(first) == _has_weights(product)
    return is_alike and _rows(product) >= _rows(first)


def _grid(first: Node, rows: Size, *, pools: bool) -> _Grid:
    """Tiles of about so many rows, taken from the innermost axes first."""
    grid, shape = _Grid(), first.outputs[0].shape
    batched = [axis for axis in range(len(shape) - 1) if first.inputs[1].shape[axis] != 1]
    shared = [axis for axis in range(len(shape) - 1) if axis not in batched and shape[axis] != 1]
    if not _has_weights(first):  # attention: a tile has one head's keys, and all the heads that share them
        shared = shared[-1:]
        for axis in batched:
            grid.cut(axis, shape[axis], 1)
    inner: Size = 1
    for axis in reversed(shared):
        unit = _ROW_MULTIPLE if axis == shared[-1] else 2 if pools and axis > 0 else 1
        step = _step(shape[axis], dims.maximum(rows // inner, 1), unit)
        grid.cut(axis, shape[axis], step)
        inner *= dims.minimum(step, shape[axis]) if axis in grid.part else shape[axis]
    return grid


def _step(whole: Size, wanted: Size, unit: int) -> Size:
    """A multiple of the unit near the wanted length. Where lengths are known, tiles are evened out."""
    if isinstance(whole, int) and isinstance(wanted, int) and whole:
        wanted = dims.ceil_div(whole, max(round(whole / wanted), 1))
    return unit * dims.ceil_div(wanted, unit)
