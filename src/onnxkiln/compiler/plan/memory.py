"""Plan memory once for all sizes: buffers that are never alive together share a slot."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.expr import Store
from onnxkiln.compiler.indices import typical
from onnxkiln.compiler.program import (
    THREADS,
    Alias,
    Branch,
    Copy,
    Nest,
    Pool,
    Program,
    Repeat,
    Slot,
    Step,
    TileLoop,
    all_steps,
    buffers_of,
)
from onnxkiln.dims import Size, Symbol

ALIGNMENT = 64
_SLICE_BYTES = 1 << 21
"""The working memory, for each thread, that is still mostly in a cache."""


@dataclass
class _Life:
    pool: Pool
    first: int
    last: int
    nbytes: Size


@dataclass
class _Lives:
    lives: dict[Buffer, _Life] = field(default_factory=dict)
    targets: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    clock: int = 0
    taken: Size = 1
    """Whether the current step runs, as far as the inputs' lengths tell."""

    def follow(self, steps: Sequence[Step], pools: list[Pool]) -> None:
        for step in steps:
            self.clock += 1
            if isinstance(step, Pool):
                pools = [*pools, step]
            elif isinstance(step, Branch):
                self._follow_branch(step, pools)
            elif isinstance(step, Repeat):
                self._follow_loop(step, pools)
            elif isinstance(step, Alias):
                self.targets.setdefault(step.alias, []).append(step.source)
            for buffer in buffers_of(step):
                self.touch(buffer, pools)

    def _follow_branch(self, branch: Branch, pools: list[Pool]) -> None:
        outer, holds = self.taken, dims.ne(branch.condition, 0)
        is_known = not any(symbol.opaque for symbol in dims.symbols_of(holds))
        for steps, chosen in ((branch.then, holds), (branch.otherwise, 1 - holds)):
            self.taken = dims.all_of(outer, chosen) if is_known else outer
            self.follow(steps, pools)
        self.taken = outer

    def _follow_loop(self, loop: Repeat, pools: list[Pool]) -> None:
        start = self.clock
        for step in loop.body:
            # A stack holds the rows of earlier iterations. Other targets may be sized inside the loop.
            if isinstance(step, Copy) and loop.counter in dims.symbols_of(step.target.offset):
                self.touch(step.target.buffer, pools)
        self.follow(loop.body, pools)
        for life in self.lives.values():
            if life.first <= start < life.last:  # the next iteration will want it again
                life.last = self.clock

    def touch(self, buffer: Buffer, pools: list[Pool]) -> None:
        for target in self.targets.get(buffer, ()):
            self.touch(target, pools)
        if buffer in self.lives:
            self.lives[buffer].last = self.clock
        elif buffer.kind == "arena":
            symbols = dims.symbols_of(buffer.count)
            pool = next((r for r in reversed(pools) if not r.symbols.isdisjoint(symbols)), pools[0])
            nbytes = dims.select(self.taken, buffer.nbytes, 0) if symbols else buffer.nbytes
            self.lives[buffer] = _Life(pool, self.clock, self.clock, nbytes)


def plan(program: Program) -> None:
    """Fill in the slots of the program's pools."""
    tracker = _Lives()
    tracker.follow(program.steps, [])
    tracker.clock += 1
    for buffer, _ in program.outputs:
        tracker.touch(buffer, [step for step in program.steps if isinstance(step, Pool)])
    lives = tracker.lives
    busy: dict[Slot, int] = {}  # one bit for each step
    for buffer in sorted(lives, key=lambda buffer: -typical(buffer.nbytes)):
        life = lives[buffer]
        span = (2 << life.last) - (1 << life.first)
        slot = next((slot for slot in life.pool.slots if not busy[slot] & span), None)
        if slot is None:
            life.pool.slots.append(slot := Slot([], 0))
        slot.buffers.append(buffer)
        busy[slot] = busy.get(slot, 0) | span
    for pool in dict.fromkeys(life.pool for life in lives.values()):
        for slot in pool.slots:
            for nbytes in dict.fromkeys(lives[buffer].nbytes for buffer in slot.buffers):
                slot.nbytes = dims.maximum(slot.nbytes, nbytes)


def give_scratch(blocks: TileLoop, result: Buffer) -> None:
    """Whatever the kernels write, but for their result, needs room for one block on each thread."""
    bodies = (kernel.body if isinstance(kernel, Nest) else kernel.epilogue for kernel in blocks.body)
    written = (expr.target.buffer for body in bodies for expr in body.walk() if isinstance(expr, Store))
    for buffer in dict.fromkeys(written):
        if buffer is not result:
            line = ALIGNMENT // buffer.dtype.itemsize
            blocks.scratch[buffer] = dims.ceil_div(blocks.largest(buffer.count), line) * line
            buffer.count = THREADS.dim * blocks.scratch[buffer]


def sliced(program: Program, batch: Symbol) -> Program:
    """Each slice reads the weights again, so its own memory must outweigh them."""
    each = dims.substitute(offsets(program.arena)[-1], {batch: 1, THREADS: 0})
    if each == 0:
        return program
    weights = {
        id(s.data): s.nbytes
        for step in all_steps(program.steps)
        for s in buffers_of(step)
        if s.kind == "weight"
    }
    budget = THREADS.dim * _SLICE_BYTES + 2 * sum(weights.values())
    return replace(program, batch=(batch, dims.maximum(budget // dims.maximum(each, 1), 1)))


def arena_size(program: Program) -> Size:
    total = offsets(program.arena)[-1]
    if program.batch is None:
        return total
    batch, longest = program.batch
    lengths = [dims.minimum(batch.dim, longest)]
    # Where the batch decides how another axis is cut, a short last slice may have the larger blocks.
    chains = (step for step in all_steps(program.steps) if isinstance(step, TileLoop))
    if any(batch in dims.symbols_of(*chain.steps) for chain in chains):
        lengths.append((batch.dim - 1) % longest + 1)
    return reduce(dims.maximum, (dims.substitute(total, {batch: length}) for length in lengths))


def offsets(pool: Pool) -> list[Size]:
    """Where each slot starts, and last the size of the whole pool."""
    rounded = (dims.ceil_div(slot.nbytes, ALIGNMENT) * ALIGNMENT for slot in pool.slots)
    return list(itertools.accumulate(rounded, initial=0))
