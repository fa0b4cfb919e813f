"""The memory pass. It plans once for all sizes: buffers that are never alive together share a slot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.indices import typical
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.program import (
    THREADS,
    Alias,
    Allocate,
    Branch,
    Copy,
    Program,
    Repeat,
    Routine,
    Slot,
    Step,
    TileLoop,
    all_steps,
    buffers_of,
    buffers_written_by,
    map_steps,
)
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size

ALIGNMENT = 64
_MOST_SLOTS_TRIED = 256
"""For each buffer. It keeps the time linear where thousands are alive together."""


def plan_memory(program: Program, target: Target) -> Program:
    program = replace(program, steps=map_steps(program.steps, _with_scratch))
    slots = _share_slots(lifetimes(program))

    def with_slots(step: Step) -> Step:
        return replace(step, slots=tuple(slots.get(step, ()))) if isinstance(step, Allocate) else step

    program = replace(program, steps=map_steps(program.steps, with_slots))
    return replace(program, longest_slice=_longest_slice(program, target))


def _with_scratch(step: Step) -> Step:
    """Whatever a tile loop's kernels write, but for its result, needs room for one tile on each thread."""
    if not isinstance(step, TileLoop):
        return step
    scratch = {}
    for buffer in buffers_written_by(step):
        if buffer is not step.result:
            line = ALIGNMENT // buffer.dtype.itemsize
            scratch[buffer] = dims.ceil_div(step.largest(buffer.count), line) * line
    return replace(step, scratch=scratch)


@dataclass
class Lifetime:
    allocation: Allocate
    first: int
    last: int
    nbytes: Size
    replaces: Buffer | None = None
    """The operand whose memory it may take over, if that is not read after its first step."""


def lifetimes(program: Program) -> dict[Buffer, Lifetime]:
    """For each buffer of the kind `arena`, from the first step that uses it to the last."""
    tracker = _Tracker()
    tracker.follow(program.steps)
    tracker.clock += 1
    for buffer, _ in program.outputs:
        tracker.touch(buffer)
    return tracker.lives


@dataclass
class _Tracker:
    lives: dict[Buffer, Lifetime] = field(default_factory=dict)
    targets: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    allocations: list[Allocate] = field(default_factory=list)
    """Those that the current step comes after, and is inside the branch or loop of."""
    touched: list[Lifetime] = field(default_factory=list)
    clock: int = 0
    loops: int = 0
    """How many the current step is inside."""
    taken: Size = 1
    """Whether the current step runs, as far as the inputs' lengths tell."""

    def follow(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.clock += 1
            if isinstance(step, Allocate):
                self.allocations.append(step)
            elif isinstance(step, Branch):
                self._follow_branch(step)
            elif isinstance(step, Repeat):
                self._follow_loop(step)
            elif isinstance(step, Alias):
                self.targets.setdefault(step.alias, []).append(step.source)
            scratch = step.scratch if isinstance(step, TileLoop) else {}
            for buffer in buffers_of(step):
                self.touch(buffer, THREADS.dim * scratch[buffer] if buffer in scratch else None)
            if isinstance(step, Routine) and step.in_place and not self.loops:
                self._offer(*step.args[:2])

    def _offer(self, result: Pointer | Size, operand: Pointer | Size) -> None:
        assert isinstance(result, Pointer)
        assert isinstance(operand, Pointer)
        new, old = self.lives.get(result.buffer), self.lives.get(operand.buffer)
        if new and old and new.allocation is old.allocation and result.offset == operand.offset == 0:
            new.replaces = operand.buffer

    def _follow_inner(self, steps: Sequence[Step]) -> None:
        outer = len(self.allocations)
        self.follow(steps)
        del self.allocations[outer:]

    def _follow_branch(self, branch: Branch) -> None:
        outer, holds = self.taken, dims.ne(branch.condition, 0)
        is_known = not any(symbol.opaque for symbol in dims.symbols_of(holds))
        for steps, chosen in ((branch.then, holds), (branch.otherwise, 1 - holds)):
            self.taken = dims.all_of(outer, chosen) if is_known else outer
            self._follow_inner(steps)
        self.taken = outer

    def _follow_loop(self, loop: Repeat) -> None:
        start, earlier = self.clock, len(self.touched)
        for step in loop.body:
            # A stack holds the rows of earlier iterations. Other targets may be sized inside the loop.
            if isinstance(step, Copy) and loop.counter in dims.symbols_of(step.target.offset):
                self.touch(step.target.buffer)
        self.loops += 1
        self._follow_inner(loop.body)
        self.loops -= 1
        for life in self.touched[earlier:]:
            if life.first <= start < life.last:  # the next iteration will want it again
                life.last = self.clock

    def touch(self, buffer: Buffer, count: Size | None = None) -> None:
        for target in self.targets.get(buffer, ()):
            self.touch(target)
        if buffer.kind != "arena":
            return
        if buffer not in self.lives:
            nbytes = buffer.nbytes if count is None else count * buffer.dtype.itemsize
            symbols = dims.symbols_of(nbytes)
            sizing = (step for step in reversed(self.allocations) if not step.symbols.isdisjoint(symbols))
            allocation = next(sizing, self.allocations[0])
            nbytes = dims.select(self.taken, nbytes, 0) if symbols else nbytes
            self.lives[buffer] = Lifetime(allocation, self.clock, self.clock, nbytes)
        self.lives[buffer].last = self.clock
        self.touched.append(self.lives[buffer])


@dataclass
class _OpenSlot:
    buffers: list[Buffer] = field(default_factory=list)
    busy: int = 0
    """One bit for each step."""


def _successions(lives: dict[Buffer, Lifetime]) -> list[list[Buffer]]:
    """Runs of buffers of which each is computed in place of the one before it. Most are alone."""
    runs: dict[Buffer, list[Buffer]] = {}
    for buffer, life in lives.items():
        old = life.replaces
        runs[buffer] = runs.pop(old) if old is not None and lives[old].last == life.first else []
        runs[buffer].append(buffer)
    return list(runs.values())


def _share_slots(lives: dict[Buffer, Lifetime]) -> dict[Allocate, list[Slot]]:
    """The largest buffers go first, each into the first slot that is free for all of its life."""
    opened: dict[Allocate, list[_OpenSlot]] = {}
    for heirs in sorted(_successions(lives), key=lambda heirs: -typical(lives[heirs[0]].nbytes)):
        life = lives[heirs[0]]
        span, slots = (2 << lives[heirs[-1]].last) - (1 << life.first), opened.setdefault(life.allocation, [])
        slot = next((slot for slot in slots[-_MOST_SLOTS_TRIED:] if not slot.busy & span), None)
        if slot is None:
            slots.append(slot := _OpenSlot())
        slot.buffers += heirs
        slot.busy |= span

    def close(slot: _OpenSlot) -> Slot:
        sizes = dict.fromkeys(lives[buffer].nbytes for buffer in slot.buffers)
        nbytes = reduce(dims.maximum, [0, *sizes])
        return Slot(tuple(slot.buffers), dims.ceil_div(nbytes, ALIGNMENT) * ALIGNMENT)

    return {allocation: list(map(close, slots)) for allocation, slots in opened.items()}


def can_be_sliced(program: Program) -> bool:
    return program.batch is not None and all(buffer.kind == "output" for buffer, _ in program.outputs)


def _longest_slice(program: Program, target: Target) -> Size | None:
    """Each slice reads the weights again, so its own memory must outweigh them."""
    if program.batch is None or not can_be_sliced(program):
        return None
    each = dims.substitute(allocation_size(program.arena), {program.batch: 1, THREADS: 0})
    if each == 0:
        return None
    weights = {x for step in all_steps(program.steps) for x in buffers_of(step) if x.kind == "weight"}
    budget = THREADS.dim * target.slice_bytes + 2 * sum(int(x.nbytes) for x in weights)
    return dims.maximum(budget // dims.maximum(each, 1), 1)


def allocation_size(allocation: Allocate) -> Size:
    return dims.total(slot.nbytes for slot in allocation.slots)


def arena_size(program: Program) -> Size:
    """For the largest slice of the batch."""
    total, batch, longest = allocation_size(program.arena), program.batch, program.longest_slice
    if batch is None or longest is None:
        return total
    lengths = [dims.minimum(batch.dim, longest)]
    # Where the batch decides how another axis is cut, a short last slice may have the larger tiles.
    tile_loops = (step for step in all_steps(program.steps) if isinstance(step, TileLoop))
    if any(batch in dims.symbols_of(*loop.steps) for loop in tile_loops):
        lengths.append((batch.dim - 1) % longest + 1)
    return reduce(dims.maximum, (dims.substitute(total, {batch: length}) for length in lengths))
