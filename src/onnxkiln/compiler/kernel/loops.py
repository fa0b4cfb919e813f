"""Loop transformations: merging, unrolling, and reusing a costly value between passes over a row."""

from collections.abc import Sequence
from dataclasses import replace

from onnxkiln import dims
from onnxkiln.compiler.expr import (
    COSTLY,
    Apply,
    Element,
    Expr,
    Reduction,
    Store,
    Together,
    is_high_latency,
    substitute,
    swap,
)
from onnxkiln.compiler.indices import Local, loop_variable, typical
from onnxkiln.dims import Size, Symbol

_TINY = 4
_NEIGHBOURS = 4
_STRIP = 32
_MANY_TAPS = 25
_CACHED_WEIGHTS = 4096


def shallowest_reduction(body: Expr) -> float:
    """The level of the outermost loop that a reduction in the body opens."""
    return min(
        (expr.loops[0].level for expr in body.walk() if isinstance(expr, Reduction)), default=float("inf")
    )


def merge_loops(loops: tuple[Local, ...], body: Expr) -> tuple[tuple[Local, ...], Expr]:
    """Join neighbouring loops that every address walks as one."""
    for position in reversed(range(1, len(loops))):
        outer, inner = loops[position - 1 : position + 1]
        joined: dict[Symbol, Size] = {outer: 0, inner: outer.dim * inner.extent + inner.dim}
        sizes = (size for expr in body.walk() for size in expr.sizes)
        if shallowest_reduction(body) > inner.level and all(dims.substitute(s, joined) == s for s in sizes):
            both = loop_variable(inner.level, outer.extent * inner.extent)
            body = substitute(body, {outer: 0, inner: both.dim})
            loops = (*loops[: position - 1], both, *loops[position + 1 :])
    return loops, body


def optimize_loops(loops: tuple[Local, ...], body: Expr) -> tuple[tuple[Local, ...], Expr]:
    loops, body = merge_loops(loops, body)
    if (
        any(map(is_high_latency, body.walk()))
        and len(loops) > 1
        and _is_tiny(loops[-1])
        and shallowest_reduction(body) >= loops[-1].level
    ):
        # A row this short would leave vectors mostly empty. Spelt out, it lets them run across rows.
        body = _unroll_tiny_reductions(body)
        return loops[:-1], Together(body.dtype, tuple(_unroll(body, loops[-1])))
    if len(loops) > 1 and _shares_reads(body, *loops[-2:]):
        return _unroll_and_jam(loops, body)
    return loops, _park_in_output(loops, body)


def _unroll_and_jam(loops: tuple[Local, ...], body: Expr) -> tuple[tuple[Local, ...], Expr]:
    """Neighbouring outputs of a depthwise convolution read each weight once. Some may be done twice."""
    *outer, position, channel = loops
    groups = dims.ceil_div(position.extent, _NEIGHBOURS)
    strip = _strip(body, channel) if has_whole_rows(loops) else channel.extent
    strips = 1 if strip == channel.extent else dims.ceil_div(channel.extent, strip)
    step, within = loop_variable(position.level, strips * groups), loop_variable(channel.level, strip)
    which, group = (0, step.dim) if strips == 1 else (step.dim // groups, step.dim % groups)
    if has_whole_rows(loops) and dims.ge(position.extent, _NEIGHBOURS) == 1:
        # The last group overlaps the one before it. In a steady run, neighbours share their inputs too.
        start = dims.minimum(_NEIGHBOURS * group, position.extent - _NEIGHBOURS)
        spots = [start + i for i in range(_NEIGHBOURS)]
    else:
        spots = [dims.minimum(_NEIGHBOURS * group + i, position.extent - 1) for i in range(_NEIGHBOURS)]
    own = dims.minimum(which * strip, channel.extent - strip) + within.dim
    stores = tuple(substitute(body, {position: at, channel: own}) for at in spots)
    return (*outer, step, within), Together(body.dtype, stores)


def _strip(body: Expr, channel: Local) -> Size:
    """The channels that go along a row together. Their weights should stay in the first-level cache."""
    (reduction,) = (expr for expr in body.walk() if isinstance(expr, Reduction))
    taps = dims.product(loop.extent for loop in reduction.loops)
    is_large = dims.all_of(dims.ge(taps, _MANY_TAPS), dims.gt(taps * channel.extent, _CACHED_WEIGHTS))
    return _STRIP if dims.all_of(is_large, dims.ge(channel.extent, 3 * _STRIP)) == 1 else channel.extent


def has_whole_rows(loops: Sequence[Local]) -> bool:
    """Whether an image has enough rows that no two threads need share one, with its channels."""
    if len(loops) == 3:  # an open length may then be a batch of one signal
        return dims.ge(loops[0].extent, _NEIGHBOURS) == 1
    return len(loops) > 3 and typical(loops[-3].extent) >= _NEIGHBOURS


def _shares_reads(body: Expr, position: Local, channel: Local) -> bool:
    reductions = [expr for expr in body.walk() if isinstance(expr, Reduction)]
    if (
        typical(position.extent) < 2 * _NEIGHBOURS
        or len(reductions) != 1
        or not reductions[0].symbols >= {position, channel}
    ):
        return False
    reads = [expr.symbols for expr in reductions[0].walk() if isinstance(expr, Element)]
    if not any(symbols >= {position, channel} for symbols in reads):
        return False  # a matrix product, which is a reduction only when it has too few rows for this
    return any(position not in symbols and symbols >= {channel, *reductions[0].loops} for symbols in reads)


def _is_tiny(loop: Local) -> bool:
    return isinstance(loop.extent, int) and 0 < loop.extent <= _TINY


def _unroll(body: Expr, loop: Local) -> list[Expr]:
    return [substitute(body, {loop: i}) for i in range(int(loop.extent))]


def _unroll_tiny_reductions(body: Expr) -> Expr:
    swaps: dict[Expr, Expr] = {}
    for reduction in body.walk(into_reductions=False):
        if isinstance(reduction, Reduction) and len(reduction.loops) == 1 and _is_tiny(reduction.loops[0]):
            swaps[reduction], *rest = _unroll(_unroll_tiny_reductions(reduction.args[0]), reduction.loops[0])
            for term in rest:
                swaps[reduction] = Apply(reduction.dtype, (swaps[reduction], term), reduction.op)
    return swap(body, swaps)


def _park_in_output(loops: tuple[Local, ...], body: Expr) -> Expr:
    """Where a reduction and the last pass both need a costly value, park it in the output in between.

    This is what makes softmax compute each exponential once.
    """
    target, result = body.args
    outside = list(result.walk(into_reductions=False))
    reductions = [expr for expr in outside if isinstance(expr, Reduction)]
    candidates = (
        (reduction, shared)
        for reduction in reductions
        if reduction.loops == loops[-1:]
        and reduction.symbols.issuperset(loops[:-1])  # it runs once for each row
        for shared in reduction.args[0].walk(into_reductions=False)
        if isinstance(shared, Apply) and shared.op in COSTLY and shared.dtype == target.dtype
        if shared in outside and loops[-1] in shared.symbols
    )
    for reduction, shared in candidates:
        parking = swap(reduction.args[0], {shared: Store(shared.dtype, (target, shared))})
        swaps: dict[Expr, Expr] = {other: other for other in reductions}
        swaps |= {shared: target, reduction: replace(reduction, args=(parking,))}
        return replace(body, args=(target, swap(result, swaps)))
    return body
