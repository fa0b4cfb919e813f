"""The planning pass: walk a primitive graph backwards, and turn it into the steps of a program.

Fusion and placement depend on each other, so one walk decides both. A value's readers come first, and so
by the time of its own node it is known whether anyone wants it in memory, and where.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer, BufferView, Kind
from onnxkiln.compiler.indices import generic_index, stride
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.compiler.passes.layout import Layouts
from onnxkiln.compiler.passes.parts import Tiled
from onnxkiln.compiler.plan import borders
from onnxkiln.compiler.plan.fusion import FUSIBLE, Fusion
from onnxkiln.compiler.plan.placement import Placement
from onnxkiln.compiler.plan.routines import ROUTINES, STRIDED, Operands
from onnxkiln.compiler.program import (
    Alias,
    Allocate,
    Assign,
    Branch,
    Copy,
    Fetch,
    FusedProduct,
    FusionGroup,
    Program,
    Repeat,
    Routine,
    Step,
    TileLoop,
    Verify,
    map_steps,
)
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.control import Check, Guard, If, Loop, Read, assumes
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Concat, Pad, Reshape, Scatter
from onnxkiln.ir.kernels import NonZero
from onnxkiln.ir.state import Write
from onnxkiln.tensor.symbolic import elements_of


@dataclass(frozen=True)
class FusionPlan:
    program: Program
    """Its kernels are fusion groups."""
    views: Mapping[Value, BufferView]
    """The values that are in memory, and where."""
    layouts: Layouts


def plan_fusion(root: Region, target: Target) -> FusionPlan:
    return _Planner(root, target).plan()


class _Planner:
    def __init__(self, root: Region, target: Target) -> None:
        self._root = self._region = root
        self._placement = Placement(root, target)
        self._fusion = Fusion(self._placement)
        self._serial = itertools.count()
        for node in root.walk():
            if isinstance(node.prim, (If, Loop, *ROUTINES)):
                for value in node.outputs:
                    self._placement.assign(value, _own_buffer(node, value))

    def plan(self) -> FusionPlan:
        root, placement = self._root, self._placement
        writes = [node for node in root.nodes if isinstance(node.prim, Write)]
        kinds: dict[Value, Kind] = {node.inputs[0]: "state" for node in writes}
        inputs = [
            (placement.assign(x, Buffer(kinds.get(x, "input"), x.dtype, x.size)), x.shape)
            for x in root.params
        ]
        for node in writes:
            placement.views[node.outputs[0]] = placement.views[node.inputs[0]]
        outputs = []
        for y in root.results:
            is_planned = all(map(placement.is_known_at_entry, dims.symbols_of(*y.shape)))
            outputs.append((Buffer("output" if is_planned else "arena", y.dtype, y.size), y.shape))
        last = [step for y, (buffer, _) in zip(root.results, outputs) for step in self._give(y, buffer)]
        steps = map_steps(
            self._nodes(root, ()) + last,
            lambda step: self._fusion.complete(step) if isinstance(step, FusionGroup) else step,
        )
        program = Program(tuple(inputs), tuple(outputs), steps, root.batch)
        return FusionPlan(program, placement.views, placement.layouts)

    def _nodes(self, region: Region, given: Iterable[Symbol]) -> list[Step]:
        """Each check runs as soon as its symbols are known, before any memory is sized by them."""
        own = {node: self._node(node) for node in reversed(region.nodes)}
        checks = _hoisted_checks(region)
        steps: list[Step] = [*checks.get(-1, []), Allocate(frozenset(given))]
        for time, node in enumerate(region.nodes):
            steps += [*own[node], *checks.get(time, [])]
            steps += [Allocate(frozenset(node.prim.defines))] if node.prim.defines else []
        return steps

    def _node(self, node: Node) -> list[Step]:
        prim = node.prim
        if not (prim.defines or node.regions or any(map(self._fusion.is_needed, node.outputs))):
            return []
        if type(prim) in ROUTINES:
            return self._routine(node)
        match prim:
            case Read(symbols):
                steps, (source,) = self._dense(*node.inputs)
                return [*steps, Fetch(symbols, source)]
            case If():
                return self._branch(node)
            case Loop():
                return self._loop(node, prim)
            case Tiled():
                return self._tile_loop(node, prim)
            case Contract():
                return self._product(node)
        if isinstance(prim, FUSIBLE) and self._fusion.absorb(node):
            return []
        view = self._placement.locate(node.outputs[0])
        match prim:
            case Concat(_, axis):
                starts = itertools.accumulate((part.shape[axis] for part in node.inputs), initial=0)
                corners = ([start if i == axis else 0 for i in range(len(prim.shape))] for start in starts)
                places = ((x, view.shifted(corner, x.shape)) for x, corner in zip(node.inputs, corners))
                return [step for x, place in places for step in self._deliver(x, place, node.origin)]
            case Pad(_, before):
                x, *fill = node.inputs
                order = self._placement.layouts.order(node.outputs[0])
                filler = [borders.filler(value, self._placement) for value in fill]
                interior = self._deliver(x, view.shifted(before, x.shape), node.origin)
                return [*interior, *borders.kernels(node, view, order, *filler)]
            case Write(corner):
                return self._deliver(node.inputs[1], view.shifted(corner, node.inputs[1].shape), node.origin)
            case Scatter():
                x, updates, *_ = node.inputs
                updating = self._start(FusionGroup(updates, view, (), node.origin, copies=True, scatter=node))
                if view.buffer.kind == "state" and self._placement.preview(x).is_at(view, x.shape):
                    return [updating]
                return [*self._deliver(x, replace(view, overwritten=True), node.origin), updating]
        return [self._start(FusionGroup(node.outputs[0], view, (), node.origin))]

    def _start(self, group: FusionGroup) -> FusionGroup:
        return self._fusion.start(group, self._region)

    def _fresh(self) -> Symbol:
        return Symbol(f"!{next(self._serial)}", None, opaque=True)

    def _buffer(self, value: Value) -> Buffer:
        return self._placement.views[value].buffer

    def _deliver(self, value: Value, view: BufferView, origin: str = "") -> list[Step]:
        """See to it that the value is in the view. The steps are those that must run where it is needed."""
        if value.size == 0 or (copy := self._placement.write_in_place(value, view, self._region)) is None:
            return []
        return [self._start(FusionGroup(*copy, (), origin, copies=True))]

    def _fill(self, value: Value, buffer: Buffer) -> list[Step]:
        return self._deliver(value, BufferView.dense(buffer, value.shape))

    def _give(self, result: Value, buffer: Buffer) -> list[Step]:
        """A routine or a branch writes straight to an output that is its whole result, in any shape."""
        source = result
        while source.node is not None and isinstance(source.node.prim, Reshape):
            source = source.node.inputs[0]
        node = source.node
        is_direct = node is not None and isinstance(node.prim, (If, *ROUTINES)) and not node.prim.defines
        fits = buffer.kind == "output" and source.size == result.size
        if is_direct and fits and self._buffer(source).kind != "output":
            self._placement.assign(source, buffer)
            return []
        return self._fill(result, buffer)

    def _suitable(self, value: Value, suits: Callable[[BufferView], bool]) -> tuple[list[Step], BufferView]:
        """The value's own place if that suits, and otherwise a row-major one."""
        if suits(self._placement.preview(value)):
            return [], self._placement.locate(value)
        buffer = Buffer.to_hold(value)
        return self._fill(value, buffer), BufferView.dense(buffer, value.shape)

    def _dense(self, *values: Value) -> tuple[list[Step], list[Pointer]]:
        steps: list[Step] = []
        pointers = []
        for x in values:
            copying, view = self._suitable(x, partial(BufferView.is_dense, shape=x.shape))
            steps += copying
            pointers.append(Pointer(view.buffer, view.address((0,) * len(x.shape))))
        return steps, pointers

    def _routine(self, node: Node) -> list[Step]:
        count, inputs, strides = STRIDED.get(type(node.prim), 0), [], []
        copying, others = self._dense(*node.inputs[count:])
        for x in node.inputs[:count]:
            moving, view = self._suitable(x, partial(BufferView.has_runs, shape=x.shape))
            copying += moving
            inputs.append(Pointer(view.buffer, view.address((0,) * len(x.shape))))
            strides.append(view.strides(x.shape))
        output = Pointer(self._buffer(node.outputs[0]))
        operands = Operands(node, output, inputs + others, self._fresh, strides)
        steps = ROUTINES[type(node.prim)](node.prim, operands)
        return copying + [replace(s, origins=(node.origin,)) if isinstance(s, Routine) else s for s in steps]

    def _product(self, node: Node) -> list[Step]:
        """The product takes over the kernel that uses its result, if it can, and otherwise gets its own."""
        (a, b), (result,) = node.inputs, node.outputs
        a_steps, a_view = self._suitable(a, partial(_is_walkable, node))
        b_steps, b_view = self._suitable(b, partial(BufferView.is_dense, shape=b.shape))
        if self._fusion.absorb_product(node, a_view, b_view):
            return a_steps + b_steps
        product = FusedProduct(node, a_view, b_view, ())
        group = FusionGroup(result, self._placement.locate(result), (), node.origin, product=product)
        return [*a_steps, *b_steps, self._start(group)]

    def _truth(self, value: Value) -> tuple[list[Step], Size]:
        if (known := elements_of(value)) is not None:
            return [], known.item()
        symbol, (steps, (source,)) = self._fresh(), self._dense(value)
        return [*steps, Fetch((symbol,), source)], dims.ne(symbol.dim, 0)

    def _inside(
        self, region: Region, given: Iterable[Symbol], end: Callable[[], list[Step]]
    ) -> tuple[Step, ...]:
        outer, self._region = self._region, region
        last = end()
        steps = (*self._nodes(region, given), *last)
        self._region = outer
        return steps

    def _tile_loop(self, node: Node, prim: Tiled) -> list[Step]:
        (body,), view, steps = node.regions, self._placement.locate(node.outputs[0]), []
        lefts = {inner.inputs[0]: inner for inner in body.nodes if isinstance(inner.prim, Contract)}
        for param, x in zip(body.params, node.inputs):
            is_packed = partial(BufferView.is_dense, shape=x.shape)
            suits = partial(_is_walkable, lefts[param]) if param in lefts else is_packed
            copying, self._placement.views[param] = self._suitable(x, suits)
            steps += copying
        (part,) = body.results
        place = view.shifted(prim.corner, part.shape)
        inside = self._inside(body, (), lambda: self._deliver(part, place, node.origin))
        kernels = tuple(step for step in inside if not isinstance(step, Allocate))
        return [*steps, TileLoop(dict(prim.counts), dict(prim.lengths), prim.steps, kernels, view.buffer)]

    def _branch(self, node: Node) -> list[Step]:
        def end() -> list[Step]:
            steps: list[Step] = []
            for result, output in zip(self._region.results, node.outputs):
                if self._buffer(output).kind == "output":
                    steps += self._fill(result, self._buffer(output))
                    continue
                buffer = Buffer.to_hold(result)
                steps += [*self._fill(result, buffer), Alias(self._buffer(output), buffer)]
            return [*steps, Assign(_lengths(node, _shapes(node.outputs), _shapes(self._region.results)))]

        then, otherwise = (self._inside(region, (), end) for region in node.regions)
        steps, condition = self._truth(node.inputs[0])
        return [*steps, Branch(condition, then, otherwise)]

    def _loop(self, node: Node, prim: Loop) -> list[Step]:
        (body,), going, counter = node.regions, self._fresh(), prim.counter.dim
        states, stacks = node.outputs[: len(body.params)], node.outputs[len(body.params) :]
        ragged = [stacks[position] for position in prim.ragged]
        for param, state in zip(body.params, states):
            self._placement.assign(param, self._buffer(state))

        def end() -> list[Step]:
            """Results are complete before any state is overwritten, since they may read all of them."""
            steps, condition = self._truth(body.results[0])
            results, copies = body.results[1:], []
            for result, output in zip(results, node.outputs):
                buffer, offset = Buffer.to_hold(result), counter * result.size if output in stacks else 0
                offset = output.size if output in ragged else offset
                steps += self._fill(result, buffer)
                copies.append(Copy(Pointer(self._buffer(output), offset), Pointer(buffer), result.size))
            latest = dict(zip(stacks, _shapes(results[len(states) :])))
            totals = _lengths(node, _shapes(ragged), [(x.shape[0] + latest[x][0],) for x in ragged])
            even = [x for x in stacks if x not in ragged]
            rows = _lengths(node, [x.shape[1:] for x in even], [latest[x] for x in even])
            for symbol, length in rows.items():
                same = dims.any_of(dims.eq(counter, 0), dims.eq(symbol.dim, length))
                message = "a scan output changes a length from {} to {} between iterations"
                steps.append(Verify(Check(same, message, (symbol.dim, length)), node.origin))
            lengths = _lengths(node, _shapes(states), _shapes(results)) | rows | totals
            return [*steps, *copies, Assign(lengths | {going: condition, prim.trips: counter + 1})]

        iteration = self._inside(body, prim.defines, end)
        steps, condition = self._truth(node.inputs[0])
        moving, sources = self._dense(*node.inputs[1:])
        first = [
            Copy(Pointer(self._buffer(y)), at, x.size) for y, at, x in zip(states, sources, node.inputs[1:])
        ]
        lengths = dict.fromkeys(prim.fresh, 0) | _lengths(node, _shapes(states), _shapes(node.inputs[1:]))
        start = Assign({**lengths, going: condition, prim.trips: 0})
        return [*steps, *moving, *first, start, Repeat(prim.counter, prim.limit, going, iteration)]


def _own_buffer(node: Node, value: Value) -> Buffer:
    """Routines and control flow write to buffers of their own, whatever their readers would like."""
    if isinstance(node.prim, NonZero):
        return Buffer("arena", value.dtype, node.inputs[0].size)
    grows = not dims.symbols_of(*value.shape).isdisjoint(node.prim.defines)
    kind: Kind = "alias" if isinstance(node.prim, If) else "growing" if grows else "arena"
    return Buffer(kind, value.dtype, value.size)


def _is_walkable(product: Node, view: BufferView) -> bool:
    """Whether a product can read its left operand from there, with a steady step for each of its depths."""
    prim, a = product.prim, product.inputs[0]
    assert isinstance(prim, Contract)
    strides = [stride(view.address(prim.index), k) for k in prim.depths]
    if {x.dtype for x in product.inputs} != {product.outputs[0].dtype}:  # it reads runs of the last axis
        index = generic_index(a.shape)
        last = dims.lone_atom(index[-1])
        return None not in strides and isinstance(last, Symbol) and stride(view.address(index), last) == 1
    return None not in strides and (strides[-1] == 1 or dims.le(prim.depths[-1].extent, 4) == 1)


def _hoisted_checks(region: Region) -> dict[int, list[Step]]:
    """The checks and guards, by the position of the node that they can first follow; -1 for none."""
    times = {symbol: time for time, node in enumerate(region.nodes) for symbol in node.prim.defines}
    checks: dict[int, list[Step]] = {}
    last_guard = -1
    for position, node in enumerate(region.nodes):
        if isinstance(test := node.prim, Check | Guard):
            time = max((times.get(symbol, -1) for symbol in test.symbols), default=-1)
            if isinstance(test, Guard):
                last_guard = max(last_guard, time)
            elif time < last_guard:
                test = test.as_guard()
            checks.setdefault(time, []).append(Verify(test, node.origin))
        elif assumes(node):
            last_guard = position
    return checks


def _shapes(values: Sequence[Value]) -> list[Shape]:
    return [value.shape for value in values]


def _lengths(node: Node, patterns: Sequence[Shape], shapes: Sequence[Shape]) -> dict[Symbol, Size]:
    """The values that the node's own symbols take, where they stand for lengths in the patterns."""
    own = {symbol.dim: symbol for symbol in node.prim.defines}
    pairs = (pair for pattern, shape in zip(patterns, shapes) for pair in zip(pattern, shape))
    return {own[slot]: length for slot, length in pairs if isinstance(slot, dims.Dim) and slot in own}
