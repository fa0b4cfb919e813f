"""Loop nests as kernels: which loops threads share, and which is vectorised."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln.base.dtypes import DType
from onnxkiln.compiler.c.emitter import Emitter, scatteredness, vector_type
from onnxkiln.compiler.c.function import Function, Rendered
from onnxkiln.compiler.expr import Apply, Element, Expr, Reduction, Store
from onnxkiln.compiler.indices import Local, stride, typical, unravel
from onnxkiln.compiler.kernel.loops import is_high_latency, shallowest_reduction
from onnxkiln.compiler.program import Nest
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size

_ENOUGH_TASKS = 16
_SMALLEST_TASK = 128
_CHUNK = 2048


def render(nest: Nest, target: Target) -> Rendered:
    function = Function()
    out, emitter, loops, body = function.out, Emitter(function, target), nest.loops, nest.body
    depth, chunk = _division(nest)
    shared = [*loops[:depth], *([Local("chunk", dims.ceil_div(loops[-1].extent, chunk))] if chunk else [])]
    dtype = _vector_type(nest)

    def innermost() -> None:
        loop = loops[-1]
        start = shared[-1].dim * chunk if chunk else 0
        stop = dims.minimum(start + chunk, loop.extent) if chunk else loop.extent
        if dtype is not None:
            emitter.vector_loop(loop, start, stop, body, dtype, emitter.vectors)
            return
        emitter.hoist(body, [loop])
        with emitter.scope(out.loop(loop.name, function.size(start), function.size(stop))):
            emitter.scalar(body)

    tasks = dims.product(loop.extent for loop in shared)
    if not loops:
        emitter.scalar(body)
    elif not shared:
        emitter.loops(loops, body, innermost, 1)
    else:
        emitter.hoist(body, loops)
        with emitter.scope(out.loop("task", "first", "last")):
            decode_task(function, shared)
            emitter.loops(loops[depth:], body, innermost, 1)
    points = dims.product(loop.extent for loop in loops)
    shape = f"[{', '.join(str(loop.extent) for loop in loops)}]"
    operations = points * _cost(body, loops)
    cycles = (operations + 2 * points) // (1 if dtype is None else 4)
    return Rendered(
        function,
        purpose(body) or "copy",
        shape,
        dims.select(dims.gt(points, 0), tasks, 0),
        cycles,
        operations,
    )


def decode_task(function: Function, loops: Sequence[Local]) -> None:
    extents = [loop.extent for loop in loops]
    for loop, position in zip(loops, unravel(Local("task", dims.product(extents)).dim, extents)):
        function.out.line(f"const int64_t {loop.name} = {function.size(position)};")


def _division(nest: Nest) -> tuple[int, int]:
    """How many outer loops make up the tasks, and the innermost loop's chunk length if it is cut too."""
    if nest.ordered or not nest.loops:
        return 0, 0
    depth, tasks, cost = 0, 1, 2 + typical(_cost(nest.body, nest.loops))
    for loop in nest.loops:
        if tasks >= _ENOUGH_TASKS or loop.level >= shallowest_reduction(nest.body):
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


def _vector_type(nest: Nest) -> DType | None:
    body = nest.body
    if not nest.loops:
        return None
    loop = nest.loops[-1]
    if nest.ordered and not _writes_a_run(body, loop):
        return None
    reductions = [expr for expr in body.walk() if isinstance(expr, Reduction) and loop in expr.symbols]
    if any(
        scatteredness(reduction, loop) > scatteredness(reduction.args[0], reduction.loops[-1])
        for reduction in reductions
    ):
        return None  # the reductions make better use of the vectors
    only_moves = not any(isinstance(expr, Apply | Reduction) for expr in body.walk())
    return None if only_moves and scatteredness(body, loop) > 0 else vector_type(body, loop)


def _writes_a_run(store: Expr, loop: Local) -> bool:
    """Whether the lanes of a vector are sure to write different elements."""
    assert isinstance(store, Store)
    return stride(store.target.address, loop) == 1 and not any(loop in i.symbols for i in store.target.args)


def _cost(body: Expr, loops: Sequence[Local] = ()) -> Size:
    """Roughly, the operations for one point. A reduction for a whole row counts as one pass more."""
    total: Size = 0
    for expr in body.walk(into_reductions=False):
        if isinstance(expr, Reduction):
            for_each_point = expr.symbols.issuperset(loops[-1:])
            terms = dims.product(loop.extent for loop in expr.loops) if for_each_point else 1
            total += terms * (1 + _cost(expr.args[0], expr.loops))
        total += isinstance(expr, Apply) + 12 * (isinstance(expr, Apply) and is_high_latency(expr))
    return total


def purpose(body: Expr) -> str:
    names = [
        f"reduce_{expr.op}"
        if isinstance(expr, Reduction)
        else expr.op
        if isinstance(expr, Apply)
        else "gather"
        for expr in body.walk()
        if isinstance(expr, Apply | Reduction) or (isinstance(expr, Element) and expr.args)
    ]
    return "_".join(list(dict.fromkeys(reversed(names)))[:4])
