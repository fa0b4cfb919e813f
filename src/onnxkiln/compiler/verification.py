"""Check the invariants of what a pass gives. A failure is a fault of that pass, and never of the model."""

import itertools
from collections.abc import Iterable, Sequence

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.expr import Element
from onnxkiln.compiler.kernel.gemms import MOST_SUMS_BYTES
from onnxkiln.compiler.kernels import Gemm, GemmSchedule, Kernel, Nest
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.plan.planner import FusionPlan
from onnxkiln.compiler.program import (
    THREADS,
    Allocate,
    Assign,
    Branch,
    Fetch,
    FusionGroup,
    Launch,
    Program,
    Repeat,
    Step,
    TileLoop,
    Verify,
    all_steps,
    buffers_of,
    buffers_written_by,
)
from onnxkiln.dims import Symbol
from onnxkiln.ir.graph import Region
from onnxkiln.ir.indexing import View
from onnxkiln.ir.verification import InvalidIR, verify_region


def verify_ir(ir: Region | FusionPlan | Program, *, after: str) -> None:
    try:
        if isinstance(ir, Region):
            verify_region(ir)
        elif isinstance(ir, FusionPlan):
            _verify_plan(ir)
        else:
            _verify_program(ir)
    except InvalidIR as error:
        raise InvalidIR(f"after the pass '{after}': {error}") from None


def _insist(holds: object, step: object, complaint: str) -> None:
    if not holds:
        origins = getattr(step, "origins", None) or [getattr(step, "origin", "no node")]
        raise InvalidIR(f"a {type(step).__name__} for {', '.join(origins)} {complaint}")


def _verify_plan(plan: FusionPlan) -> None:
    """Whatever a fusion group reads is computed inside it, or is in memory."""
    for group in all_steps(plan.program.steps):
        if not isinstance(group, FusionGroup):
            continue
        _insist(group.target.buffer.dtype == group.value.dtype, group, "writes to a buffer of another type")
        members = set(group.nodes)
        ends = (group.scatter, group.product and group.product.node)
        operands = [x for node in members.difference(ends) for x in node.inputs]
        for x in (group.value, *operands, *(group.scatter.inputs[2:] if group.scatter else ())):
            while x not in plan.views and x.node is not None and isinstance(x.node.prim, View):
                x = x.node.inputs[0]
            _insist(x in plan.views or x.node in members, group, "reads a value that is nowhere")


def _verify_program(program: Program) -> None:
    given = dims.symbols_of(*(length for _, shape in program.inputs for length in shape))
    _verify_symbols(program.steps, {THREADS, *given})
    steps = list(all_steps(program.steps))
    for step in steps:
        kinds = {buffer.kind for buffer in buffers_written_by(step)}
        _insist(kinds.isdisjoint(("input", "weight")), step, "writes to an input or a weight")
    for kernel in {step.kernel for step in steps if isinstance(step, Launch)}:
        _verify_kernel(kernel)
    if any(isinstance(step, Allocate) and step.slots for step in steps):
        _verify_memory(program, steps)


def _verify_symbols(steps: Sequence[Step], known: set[Symbol]) -> None:
    """No step uses a symbol before some step has given it a value."""
    for step in steps:
        used: Iterable[Symbol] = ()
        match step:
            case Fetch(symbols):
                known.update(symbols)
            case Assign(values):
                _insist(dims.symbols_of(*values.values()) <= known, step, "uses an undefined symbol")
                known.update(values)
            case Verify(test):
                used = test.symbols
            case Branch(condition, then, otherwise):
                used = dims.symbols_of(condition)
                _verify_symbols([*then, *otherwise], known)
            case Repeat(counter, _, _, body):
                known.add(counter)
                _verify_symbols(body, known)
            case TileLoop(counts, lengths, _, body):
                _verify_symbols(body, {*known, *counts, *lengths})
            case Nest() | Gemm():
                used = _free_symbols(step)
            case Launch(kernel, pointers):
                used = _free_symbols(kernel.work) | dims.symbols_of(*(at.offset for at in pointers))
        _insist(
            known.issuperset(used), step, f"uses the undefined symbols {sorted(map(str, {*used} - known))}"
        )


def _free_symbols(work: Nest | Gemm) -> frozenset[Symbol]:
    loops = work.loops if isinstance(work, Nest) else (*work.batches, work.row, work.column)
    return (work.body.symbols | dims.symbols_of(*(loop.extent for loop in loops))).difference(loops)


def _verify_kernel(kernel: Kernel) -> None:
    work, schedule = kernel.work, kernel.schedule
    _insist(set(buffers_of(work)) <= set(kernel.parameters), work, "uses a buffer that is no parameter")
    for expr in work.body.walk():
        _insist(
            not isinstance(expr, Element) or expr.dtype == expr.buffer.dtype, work, "misreads a buffer's type"
        )
    if isinstance(work, Gemm) and isinstance(schedule, GemmSchedule):
        nbytes = schedule.most_rows * schedule.block_columns * work.sums.dtype.itemsize
        _insist(nbytes <= MOST_SUMS_BYTES, work, "takes too much of the stack")
        _insist(schedule.block_columns % work.panel_width == 0, work, "has blocks that cut its panels")


def _verify_memory(program: Program, steps: Sequence[Step]) -> None:
    """Each buffer has one slot, and those in a slot are never alive together."""
    lives = memory.lifetimes(program)
    placed: list[Buffer] = []
    for step in steps:
        for slot in step.slots if isinstance(step, Allocate) else ():
            placed += slot.buffers
            is_apart = all(
                lives[old].last < lives[new].first + (lives[new].replaces is old)
                for old, new in itertools.pairwise(sorted(slot.buffers, key=lambda x: lives[x].first))
            )
            _insist(is_apart, step, "has a slot whose buffers are alive together")
    _insist(len(placed) == len(lives) and set(placed) == set(lives), program, "has a buffer with no one slot")
