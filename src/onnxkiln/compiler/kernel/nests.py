"""The schedule of a loop nest: which loops threads share, and which runs on vectors."""

from collections.abc import Sequence
from dataclasses import replace

from onnxkiln import dims
from onnxkiln.compiler.expr import Apply, Expr, Reduction, Store, Together, VectorLoop, is_high_latency
from onnxkiln.compiler.indices import Local, stride, typical
from onnxkiln.compiler.kernel.loops import has_whole_rows, merge_loops, optimize_loops, shallowest_reduction
from onnxkiln.compiler.kernel.vectors import scatteredness, schedule_reductions, vectorize
from onnxkiln.compiler.kernels import Cost, Nest, NestSchedule
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size

_ENOUGH_TASKS = 16
_SMALLEST_TASK = 128
_CHUNK = 2048


def schedule_nest(nest: Nest, target: Target) -> tuple[Nest, NestSchedule, Cost]:
    loops, body = (merge_loops if nest.ordered else optimize_loops)(nest.loops, nest.body)
    nest = replace(nest, loops=loops, body=schedule_reductions(body, target))
    shared, chunk = (0, 0) if target.is_microcontroller else _divide(nest)
    chunks = [Local("chunk", dims.ceil_div(loops[-1].extent, chunk))] if chunk else []
    schedule = NestSchedule((*loops[:shared], *chunks), chunk, _vectorize_innermost(nest, target))

    points = dims.product(loop.extent for loop in loops)
    tasks = dims.select(dims.gt(points, 0), dims.product(loop.extent for loop in schedule.task_loops), 0)
    operations = points * _operations(body, loops)
    cycles = (operations + 2 * points) // (1 if schedule.vector is None else 4)
    return nest, schedule, Cost(tasks, cycles, operations)


def _divide(nest: Nest) -> tuple[int, int]:
    """How many outer loops make up the tasks, and the innermost loop's chunk length if it is cut too."""
    if nest.ordered or not nest.loops:
        return 0, 0
    depth, tasks, cost = 0, 1, 2 + typical(_operations(nest.body, nest.loops))
    for loop in nest.loops:
        if tasks >= _ENOUGH_TASKS or loop.level >= shallowest_reduction(nest.body):
            break
        if isinstance(nest.body, Together) and has_whole_rows(nest.loops) and loop is nest.loops[-2]:
            break
        if loop is nest.loops[-1]:
            chunk = _CHUNK if cost < 32 else 64
            return depth, chunk if dims.bounds(loop.extent)[1] > 2 * chunk else 0
        points = typical(dims.product(inner.extent for inner in nest.loops[depth + 1 :]))
        if depth and cost * points < _SMALLEST_TASK:
            break
        may_be_batch_of_one = isinstance(loop.extent, dims.Dim) and not depth
        tasks *= 1 if may_be_batch_of_one else typical(loop.extent)
        depth += 1
    return depth, 0


def _vectorize_innermost(nest: Nest, target: Target) -> VectorLoop | None:
    if not nest.loops:
        return None
    body, loop = nest.body, nest.loops[-1]
    if nest.ordered and not _writes_a_run(body, loop):
        return None
    reductions = [expr for expr in body.walk() if isinstance(expr, Reduction) and loop in expr.symbols]
    if any(scatteredness(each, loop) > scatteredness(each.args[0], each.loops[-1]) for each in reductions):
        return None  # the reductions make better use of the vectors
    only_moves = not any(isinstance(expr, Apply | Reduction) for expr in body.walk())
    return None if only_moves and scatteredness(body, loop) > 0 else vectorize(body, loop, target)


def _writes_a_run(store: Expr, loop: Local) -> bool:
    """Whether the lanes of a vector are sure to write different elements."""
    assert isinstance(store, Store)
    return stride(store.target.address, loop) == 1 and not any(loop in i.symbols for i in store.target.args)


def _operations(body: Expr, loops: Sequence[Local]) -> Size:
    """Roughly, for one point. A reduction for a whole row counts as one pass more."""
    total: Size = 0
    for expr in body.walk(into_reductions=False):
        if isinstance(expr, Reduction):
            for_each_point = expr.symbols.issuperset(loops[-1:])
            terms = dims.product(loop.extent for loop in expr.loops) if for_each_point else 1
            total += terms * (1 + _operations(expr.args[0], expr.loops))
        elif isinstance(expr, Apply):
            total += 13 if is_high_latency(expr) else 1
    return total
