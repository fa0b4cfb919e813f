"""Choose which loops run on vectors, and how many vectors go through a loop together."""

from dataclasses import replace

from onnxkiln import dims
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, DType
from onnxkiln.compiler.expr import (
    Apply,
    Element,
    Expr,
    Reduction,
    Store,
    Together,
    VectorLoop,
    is_high_latency,
    transform,
)
from onnxkiln.compiler.indices import Local, typical
from onnxkiln.compiler.target import Target
from onnxkiln.ir.scalars import is_long_sum

_MOST_INTERLEAVED = 4
_MOST_COSTLY_CALLS = 64
"""In one iteration. Each is inlined, and adds to the kernel's stack and to the C compiler's time."""


def vectorize(body: Expr, loop: Local, target: Target) -> VectorLoop | None:
    """None if no float varies along the loop. Otherwise the widest of them sets the number of lanes."""
    if target.is_microcontroller:
        return None
    reals = {e.dtype for e in body.walk() if loop in e.symbols and e.dtype in (FLOAT32, FLOAT64)}
    dtype: DType | None = max(reals, key=lambda real: real.itemsize, default=None)
    return None if dtype is None else VectorLoop(dtype, _interleave(body, loop, target.lanes(dtype)))


def schedule_reductions(body: Expr, target: Target) -> Expr:
    def schedule(expr: Expr) -> Expr:
        if not isinstance(expr, Reduction):
            return expr
        (term,), inner = expr.args, expr.loops[-1]
        vector = vectorize(term, inner, target)
        pays = scatteredness(term, inner) < 1 and typical(inner.extent) >= 4
        terms = dims.bounds(dims.product(loop.extent for loop in expr.loops))[1]
        return replace(
            expr,
            vector=vector if pays and vector and vector.dtype == expr.dtype else None,
            in_blocks=expr.op == "add" and is_long_sum(expr.dtype, terms),
        )

    return transform(body, schedule)


def _interleave(body: Expr, loop: Local, lanes: int) -> int:
    """Interleaving hides latency. Short runs of operations overlap by themselves, and need no more code."""
    count, most = loop.extent // lanes, _MOST_INTERLEAVED
    if isinstance(body, Together):
        has_reduction = any(isinstance(expr, Reduction) for expr in body.walk())
        most = 2 * _MOST_INTERLEAVED // len(body.args) if has_reduction else 1
    costly = sum(isinstance(expr, Apply) and is_high_latency(expr) for expr in body.walk())
    most = min(most, _MOST_COSTLY_CALLS // max(costly, 1))
    waits = any(is_high_latency(expr) for expr in body.walk() if loop in expr.symbols)
    is_long_reduction = dims.lt(count, 8) != 1 and not isinstance(body, Store | Together)
    if not (waits or is_long_reduction):
        return 1
    if isinstance(count, dims.Dim):
        return max(most, 1)
    return next((n for n in range(most, 1, -1) if count % n == 0 < count), max(min(count, most), 1))


def scatteredness(body: Expr, loop: Local) -> float:
    """The share of a loop's reads that go lane by lane, with those inside reductions counted most."""
    weights: dict[Element, int] = {}
    for expr in body.walk():
        repeats = typical(dims.product(x.extent for x in expr.loops)) if isinstance(expr, Reduction) else 1
        for element in expr.walk() if isinstance(expr, Reduction) else [expr]:
            if isinstance(element, Element) and loop in element.symbols:
                weights[element] = weights.get(element, 0) + repeats
    written = {expr.target for expr in body.walk() if isinstance(expr, Store)}

    def is_run(element: Element) -> bool:
        step = dims.substitute(element.address, {loop: 1}) - dims.substitute(element.address, {loop: 0})
        return step == 1 or (step == 2 and element.dtype == FLOAT32 and element not in written)

    scattered = (weight for element, weight in weights.items() if not is_run(element))
    return sum(scattered) / max(sum(weights.values()), 1)
