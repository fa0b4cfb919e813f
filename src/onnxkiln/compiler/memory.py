"""Plan memory once for all sizes: storages that are never alive together share a slot."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from onnxkiln import dims
from onnxkiln.compiler.expr import Store
from onnxkiln.compiler.indices import typical
from onnxkiln.compiler.program import (
    THREADS,
    Alias,
    Blocks,
    Branch,
    Copy,
    Nest,
    Program,
    Region,
    Repeat,
    Slot,
    Step,
    all_steps,
    storages_of,
)
from onnxkiln.compiler.storage import Storage
from onnxkiln.dims import Size, Symbol

ALIGNMENT = 64
_SLICE_BYTES = 1 << 21
"""The working memory, for each thread, that is still mostly in a cache."""


@dataclass
class _Life:
    region: Region
    first: int
    last: int
    nbytes: Size


@dataclass
class _Lives:
    lives: dict[Storage, _Life] = field(default_factory=dict)
    targets: dict[Storage, list[Storage]] = field(default_factory=dict)
    clock: int = 0
    taken: Size = 1
    """Whether the current step runs, as far as the inputs' lengths tell."""

    def follow(self, steps: Sequence[Step], regions: list[Region]) -> None:
        for step in steps:
            self.clock += 1
            if isinstance(step, Region):
                regions = [*regions, step]
            elif isinstance(step, Branch):
                self._follow_branch(step, regions)
            elif isinstance(step, Repeat):
                self._follow_loop(step, regions)
            elif isinstance(step, Alias):
                self.targets.setdefault(step.alias, []).append(step.source)
            for storage in storages_of(step):
                self.touch(storage, regions)

    def _follow_branch(self, branch: Branch, regions: list[Region]) -> None:
        outer, holds = self.taken, dims.ne(branch.condition, 0)
        is_known = not any(symbol.opaque for symbol in dims.symbols_of(holds))
        for steps, chosen in ((branch.then, holds), (branch.otherwise, 1 - holds)):
            self.taken = dims.all_of(outer, chosen) if is_known else outer
            self.follow(steps, regions)
        self.taken = outer

    def _follow_loop(self, loop: Repeat, regions: list[Region]) -> None:
        start = self.clock
        for step in loop.body:
            # A stack holds the rows of earlier iterations. Other targets may be sized inside the loop.
            if isinstance(step, Copy) and loop.counter in dims.symbols_of(step.target.offset):
                self.touch(step.target.storage, regions)
        self.follow(loop.body, regions)
        for life in self.lives.values():
            if life.first <= start < life.last:  # the next iteration will want it again
                life.last = self.clock

    def touch(self, storage: Storage, regions: list[Region]) -> None:
        for target in self.targets.get(storage, ()):
            self.touch(target, regions)
        if storage in self.lives:
            self.lives[storage].last = self.clock
        elif storage.kind == "arena":
            symbols = dims.symbols_of(storage.count)
            region = next((r for r in reversed(regions) if not r.symbols.isdisjoint(symbols)), regions[0])
            nbytes = dims.select(self.taken, storage.nbytes, 0) if symbols else storage.nbytes
            self.lives[storage] = _Life(region, self.clock, self.clock, nbytes)


def plan(program: Program) -> None:
    """Fill in the slots of the program's regions."""
    tracker = _Lives()
    tracker.follow(program.steps, [])
    tracker.clock += 1
    for storage, _ in program.outputs:
        tracker.touch(storage, [step for step in program.steps if isinstance(step, Region)])
    lives = tracker.lives
    busy: dict[Slot, int] = {}  # one bit for each step
    for storage in sorted(lives, key=lambda storage: -typical(storage.nbytes)):
        life = lives[storage]
        span = (2 << life.last) - (1 << life.first)
        slot = next((slot for slot in life.region.slots if not busy[slot] & span), None)
        if slot is None:
            life.region.slots.append(slot := Slot([], 0))
        slot.storages.append(storage)
        busy[slot] = busy.get(slot, 0) | span
    for region in dict.fromkeys(life.region for life in lives.values()):
        for slot in region.slots:
            for nbytes in dict.fromkeys(lives[storage].nbytes for storage in slot.storages):
                slot.nbytes = dims.maximum(slot.nbytes, nbytes)


def give_scratch(blocks: Blocks, result: Storage) -> None:
    """Whatever the kernels write, but for their result, needs room for one block on each thread."""
    bodies = (kernel.body if isinstance(kernel, Nest) else kernel.epilogue for kernel in blocks.body)
    written = (expr.target.storage for body in bodies for expr in body.walk() if isinstance(expr, Store))
    for storage in dict.fromkeys(written):
        if storage is not result:
            line = ALIGNMENT // storage.dtype.itemsize
            blocks.scratch[storage] = dims.ceil_div(blocks.largest(storage.count), line) * line
            storage.count = THREADS.dim * blocks.scratch[storage]


def sliced(program: Program, batch: Symbol) -> Program:
    """Each slice reads the weights again, so its own memory must outweigh them."""
    each = dims.substitute(offsets(program.arena)[-1], {batch: 1, THREADS: 0})
    if each == 0:
        return program
    weights = {
        id(s.data): s.nbytes
        for step in all_steps(program.steps)
        for s in storages_of(step)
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
    chains = (step for step in all_steps(program.steps) if isinstance(step, Blocks))
    if any(batch in dims.symbols_of(*chain.steps) for chain in chains):
        lengths.append((batch.dim - 1) % longest + 1)
    return reduce(dims.maximum, (dims.substitute(total, {batch: length}) for length in lengths))


def offsets(region: Region) -> list[Size]:
    """Where each slot starts, and last the size of the whole region."""
    rounded = (dims.ceil_div(slot.nbytes, ALIGNMENT) * ALIGNMENT for slot in region.slots)
    return list(itertools.accumulate(rounded, initial=0))
