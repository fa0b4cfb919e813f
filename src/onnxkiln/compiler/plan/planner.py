"""Walk a primitive graph backwards, and turn it into the steps of a program."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer, BufferView
from onnxkiln.compiler.kernel import building
from onnxkiln.compiler.passes.batches import independent_batch
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.compiler.passes.parts import Tiled
from onnxkiln.compiler.passes.products import lower_products
from onnxkiln.compiler.passes.tiling import cut_into_blocks
from onnxkiln.compiler.plan import borders, memory
from onnxkiln.compiler.plan.fusion import FUSIBLE, Fusion, Job
from onnxkiln.compiler.plan.placement import Placement
from onnxkiln.compiler.plan.routines import ROUTINES, Operands
from onnxkiln.compiler.program import (
    Alias,
    Assign,
    Branch,
    Copy,
    Fetch,
    Gemm,
    Nest,
    Pointer,
    Pool,
    Program,
    Repeat,
    Routine,
    Step,
    TileLoop,
    Verify,
)
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.control import Check, Guard, If, Loop, Read, assumes
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Concat, Pad, Scatter
from onnxkiln.ir.kernels import NonZero
from onnxkiln.tensor.symbolic import elements_of

Draft: TypeAlias = Step | Callable[[], Step]
"""A kernel's body cannot be written until every node before it has been decided on."""


def compile_region(block: Region, target: Target) -> Program:
    batch = independent_batch(block)
    lower_products(block, target)
    cut_into_blocks(block)
    program = _Scheduler(block).program()
    memory.plan(program)
    is_planned = all(buffer.kind == "output" for buffer, _ in program.outputs)
    return memory.sliced(program, batch) if batch is not None and is_planned else program


def _finished(drafts: Iterable[Draft]) -> list[Step]:
    return [draft() if callable(draft) else draft for draft in drafts]


class _Scheduler:
    def __init__(self, root: Region) -> None:
        self._root = self._block = root
        self._placement = Placement(root)
        self._fusion = Fusion(self._placement)
        self._serial = itertools.count()
        self._builders: dict[Node, Callable[[Job], Step]] = {}
        for node in root.walk():
            self._settle_outputs(node)

    def _settle_outputs(self, node: Node) -> None:
        """Routines and control flow write to buffers of their own, whatever their readers would like."""
        for value in node.outputs if isinstance(node.prim, (If, Loop, *ROUTINES)) else ():
            buffer = Buffer.fresh(value)
            if isinstance(node.prim, NonZero):
                buffer.count = node.inputs[0].size
            elif isinstance(node.prim, If):
                buffer.kind = "alias"
            elif not dims.symbols_of(*value.shape).isdisjoint(node.prim.defines):
                buffer.kind = "growing"
            self._placement.settle(value, buffer)

    def program(self) -> Program:
        root, placement = self._root, self._placement
        inputs = [(placement.settle(x, Buffer("input", x.dtype, x.size)), x.shape) for x in root.params]
        outputs = [(Buffer.fresh(y), y.shape) for y in root.results]
        for buffer, shape in outputs:
            if all(map(placement.is_known_at_entry, dims.symbols_of(*shape))):
                buffer.kind = "output"
        last = [d for y, (buffer, _) in zip(root.results, outputs) for d in self._fill(y, buffer)]
        return Program(tuple(inputs), tuple(outputs), _finished(self._nodes(root, ()) + last))

    def _nodes(self, block: Region, given: Iterable[Symbol]) -> list[Draft]:
        """Each check runs as soon as its symbols are known, before any memory is sized by them."""
        drafts = {node: self._node(node) for node in reversed(block.nodes)}
        checks = _hoisted_checks(block)
        steps: list[Draft] = [*checks.get(-1, []), Pool(frozenset(given))]
        for time, node in enumerate(block.nodes):
            steps += [*drafts[node], *checks.get(time, [])]
            steps += [Pool(frozenset(node.prim.defines))] if node.prim.defines else []
        return steps

    def _node(self, node: Node) -> list[Draft]:
        prim = node.prim
        if not (prim.defines or node.regions or any(map(self._fusion.is_needed, node.outputs))):
            return []
        if type(prim) in ROUTINES:
            drafts, inputs = self._dense(*node.inputs)
            output = Pointer(self._buffer(node.outputs[0]))
            steps = ROUTINES[type(prim)](prim, Operands(node, output, inputs, self._fresh))
            return drafts + [
                replace(s, origins=(node.origin,)) if isinstance(s, Routine) else s for s in steps
            ]
        match prim:
            case Read(symbols):
                drafts, (source,) = self._dense(*node.inputs)
                return [*drafts, Fetch(symbols, source)]
            case If():
                return self._branch(node)
            case Loop():
                return self._loop(node, prim)
            case Tiled():
                return self._blockwise(node, prim)
            case Contract():
                return self._product(node)
        if isinstance(prim, FUSIBLE) and self._fusion.absorb(node):
            return []
        home = self._placement.locate(node.outputs[0])
        match prim:
            case Concat(_, axis):
                starts = itertools.accumulate((part.shape[axis] for part in node.inputs), initial=0)
                corners = ([start if i == axis else 0 for i in range(len(prim.shape))] for start in starts)
                parts = zip(node.inputs, corners)
                return [
                    d for x, corner in parts for d in self._deliver(x, home.shifted(corner, x.shape), node)
                ]
            case Pad(_, before):
                x, *fill = node.inputs
                order = self._placement.layouts.order(node.outputs[0])
                filler = [borders.filler(value, self._placement) for value in fill]
                interior = self._deliver(x, home.shifted(before, x.shape), node)
                return [*interior, *borders.kernels(node, home, order, *filler)]
            case Scatter():
                updating = self._kernel(self._fusion.scatter_job(node, home, self._block))
                return [*self._deliver(node.inputs[0], replace(home, overwritten=True), node), updating]
        return [self._kernel(self._fusion.job(node.outputs[0], home, self._block, node.origin))]

    def _kernel(self, job: Job) -> Draft:
        def finish() -> Step:
            return (
                self._builders[job.product[0]](job) if job.product else building.nest_of(job, self._placement)
            )

        return finish

    def _fresh(self) -> Symbol:
        return Symbol(f"!{next(self._serial)}", None, opaque=True)

    def _buffer(self, value: Value) -> Buffer:
        return self._placement.homes[value].buffer

    def _deliver(self, value: Value, home: BufferView, reader: Node | None = None) -> list[Draft]:
        """See to it that the value is at `home`. The steps are those that must run where it is needed."""
        if value.size == 0 or (copy := self._placement.move_in(value, home, self._block)) is None:
            return []
        return [
            self._kernel(self._fusion.job(*copy, self._block, reader.origin if reader else "", copies=True))
        ]

    def _fill(self, value: Value, buffer: Buffer) -> list[Draft]:
        return self._deliver(value, BufferView.dense(buffer, value.shape))

    def _suitable(self, value: Value, suits: Callable[[BufferView], bool]) -> tuple[list[Draft], BufferView]:
        """The value's own home if that suits, and otherwise a row-major one."""
        if suits(self._placement.locate(value, commit=False)):
            return [], self._placement.locate(value)
        buffer = Buffer.fresh(value)
        return self._fill(value, buffer), BufferView.dense(buffer, value.shape)

    def _dense(self, *values: Value) -> tuple[list[Draft], list[Pointer]]:
        drafts: list[Draft] = []
        pointers = []
        for x in values:
            steps, home = self._suitable(x, partial(BufferView.is_dense, shape=x.shape))
            drafts += steps
            pointers.append(Pointer(home.buffer, home.address((0,) * len(x.shape))))
        return drafts, pointers

    def _product(self, node: Node) -> list[Draft]:
        a, b = node.inputs
        a_steps, a_home = self._suitable(a, partial(building.is_walkable, node))
        b_steps, b_home = self._suitable(b, partial(BufferView.is_dense, shape=b.shape))
        kernel = self._with_epilogue(node, lambda job: building.gemm_of(job, a_home, b_home, self._placement))
        return a_steps + b_steps + kernel

    def _with_epilogue(self, node: Node, build: Callable[[Job], Step]) -> list[Draft]:
        """The node takes over the kernel that uses its result, if it can, and otherwise gets its own."""
        self._builders[node] = build
        if self._fusion.epilogue_of(node):
            return []
        (result,) = node.outputs
        home = self._placement.locate(result)
        return [self._kernel(Job(result, home, self._block, (), (), node.origin, product=(node,)))]

    def _truth(self, value: Value) -> tuple[list[Draft], Size]:
        if (known := elements_of(value)) is not None:
            return [], known.item()
        symbol, (drafts, (source,)) = self._fresh(), self._dense(value)
        return [*drafts, Fetch((symbol,), source)], dims.ne(symbol.dim, 0)

    def _inside(self, block: Region, given: Iterable[Symbol], end: Callable[[], list[Draft]]) -> list[Draft]:
        outer, self._block = self._block, block
        last = end()
        drafts = self._nodes(block, given) + last
        self._block = outer
        return drafts

    def _blockwise(self, node: Node, prim: Tiled) -> list[Draft]:
        (body,), home, drafts = node.regions, self._placement.locate(node.outputs[0]), []
        lefts = {inner.inputs[0]: inner for inner in body.nodes if isinstance(inner.prim, Contract)}
        for param, x in zip(body.params, node.inputs):
            is_packed = partial(BufferView.is_dense, shape=x.shape)
            suits = partial(building.is_walkable, lefts[param]) if param in lefts else is_packed
            steps, self._placement.homes[param] = self._suitable(x, suits)
            drafts += steps
        (part,) = body.results
        inside = self._inside(
            body, (), lambda: self._deliver(part, home.shifted(prim.corner, part.shape), node)
        )

        def finish() -> Step:
            kernels = tuple(step for step in _finished(inside) if isinstance(step, Nest | Gemm))
            blocks = TileLoop(dict(prim.counts), dict(prim.lengths), prim.steps, kernels, {})
            memory.give_scratch(blocks, home.buffer)
            return blocks

        return [*drafts, finish]

    def _branch(self, node: Node) -> list[Draft]:
        def end() -> list[Draft]:
            drafts: list[Draft] = []
            for result, output in zip(self._block.results, node.outputs):
                buffer = Buffer.fresh(result)
                drafts += [*self._fill(result, buffer), Alias(self._buffer(output), buffer)]
            return [*drafts, Assign(_lengths(node, _shapes(node.outputs), _shapes(self._block.results)))]

        then, otherwise = (self._inside(block, (), end) for block in node.regions)
        drafts, condition = self._truth(node.inputs[0])
        return [*drafts, lambda: Branch(condition, _finished(then), _finished(otherwise))]

    def _loop(self, node: Node, prim: Loop) -> list[Draft]:
        (body,), going, counter = node.regions, self._fresh(), prim.counter.dim
        states, stacks = node.outputs[: len(body.params)], node.outputs[len(body.params) :]
        for param, state in zip(body.params, states):
            self._placement.settle(param, self._buffer(state))

        def end() -> list[Draft]:
            """Results are complete before any state is overwritten, since they may read all of them."""
            drafts, condition = self._truth(body.results[0])
            results, copies = body.results[1:], []
            for result, output in zip(results, node.outputs):
                buffer, offset = Buffer.fresh(result), counter * result.size if output in stacks else 0
                drafts += self._fill(result, buffer)
                copies.append(Copy(Pointer(self._buffer(output), offset), Pointer(buffer), result.size))
            rows = _lengths(node, [x.shape[1:] for x in stacks], _shapes(results[len(states) :]))
            for symbol, length in rows.items():
                same = dims.any_of(dims.eq(counter, 0), dims.eq(symbol.dim, length))
                message = "a scan output changes a length from {} to {} between iterations"
                drafts.append(Verify(Check(same, message, (symbol.dim, length)), node.origin))
            lengths = _lengths(node, _shapes(states), _shapes(results)) | rows
            return [*drafts, *copies, Assign(lengths | {going: condition, prim.trips: counter + 1})]

        steps = self._inside(body, prim.defines, end)
        drafts, condition = self._truth(node.inputs[0])
        moving, sources = self._dense(*node.inputs[1:])
        first = [
            Copy(Pointer(self._buffer(y)), at, x.size) for y, at, x in zip(states, sources, node.inputs[1:])
        ]
        lengths = dict.fromkeys(prim.fresh, 0) | _lengths(node, _shapes(states), _shapes(node.inputs[1:]))
        start = Assign({**lengths, going: condition, prim.trips: 0})
        return [
            *drafts,
            *moving,
            *first,
            start,
            lambda: Repeat(prim.counter, prim.limit, going, _finished(steps)),
        ]


def _hoisted_checks(block: Region) -> dict[int, list[Step]]:
    """The checks and guards, by the position of the node that they can first follow; -1 for none."""
    times = {symbol: time for time, node in enumerate(block.nodes) for symbol in node.prim.defines}
    checks: dict[int, list[Step]] = {}
    last_guard = -1
    for position, node in enumerate(block.nodes):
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
