"""The schedule of a copy that reads along one loop and writes along another, in transposed tiles."""

from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln.compiler.expr import Element, Store
from onnxkiln.compiler.indices import Local, stride, typical
from onnxkiln.compiler.kernel.loops import merge_loops
from onnxkiln.compiler.kernels import Cost, Nest, Pointer, TransposeSchedule
from onnxkiln.dims import Size, Symbol

TRANSPOSED_ITEMSIZE = 4
BLOCK_LENGTH = 4
"""Of a side of what `kiln_transpose` holds in registers."""
_TILE_LENGTHS = (64, 48, 24, 16, 8)
"""The first over which both addresses move steadily is taken. In a packed operand, that is a panel."""
_SMALLEST_TILE = 64


@dataclass(frozen=True)
class _Side:
    """One loop, cut into tiles."""

    loop: Local
    tiles: Local
    start: Size
    length: Size
    target_step: Size
    source_step: Size


def schedule_transpose(nest: Nest) -> tuple[Nest, TransposeSchedule, Cost] | None:
    """None for any other nest."""
    if nest.ordered or not _is_plain_copy(nest):
        return None
    loops, body = merge_loops(nest.loops, nest.body)
    target, source = body.args
    assert isinstance(target, Element)
    assert isinstance(source, Element)
    sides = [side for loop in loops if (side := _cut(loop, target.address, source.address))]
    rows = next((x for x in sides if x.source_step == 1 and x.target_step != 1), None)
    columns = next((x for x in sides if x.target_step == 1 and x.source_step not in (0, 1)), None)
    if not rows or not columns or typical(rows.loop.extent * columns.loop.extent) < _SMALLEST_TILE:
        return None

    corner: dict[Symbol, Size] = {rows.loop: rows.start, columns.loop: columns.start}
    tiles = [side.tiles for side in sides if side.loop in corner and side.tiles.extent != 1]
    schedule = TransposeSchedule(
        (*(loop for loop in loops if loop not in corner), *tiles),
        Pointer(target.buffer, dims.substitute(target.address, corner)),
        rows.target_step,
        Pointer(source.buffer, dims.substitute(source.address, corner)),
        columns.source_step,
        rows.length,
        columns.length,
    )
    points = dims.product(loop.extent for loop in loops)
    tasks = dims.select(dims.gt(points, 0), dims.product(loop.extent for loop in schedule.task_loops), 0)
    return Nest(loops, body, nest.origins), schedule, Cost(tasks, points, 0)


def _is_plain_copy(nest: Nest) -> bool:
    store = nest.body
    if not isinstance(store, Store) or store.combiner or not isinstance(source := store.args[1], Element):
        return False
    is_direct = not source.args and not store.target.args and source.buffer != store.target.buffer
    return is_direct and store.dtype.itemsize == TRANSPOSED_ITEMSIZE


def _cut(loop: Local, target: Size, source: Size) -> _Side | None:
    if typical(loop.extent) < BLOCK_LENGTH:
        return None
    for length in _TILE_LENGTHS:
        tiles = Local(f"{loop.name}t", dims.ceil_div(loop.extent, length))
        within = Local("within", min(length, loop.extent) if isinstance(loop.extent, int) else length)
        start = 0 if tiles.extent == 1 else tiles.dim * length
        to_step, from_step = (
            stride(dims.substitute(address, {loop: start + within.dim}), within)
            for address in (target, source)
        )
        if to_step is not None and from_step is not None:
            return _Side(loop, tiles, start, dims.minimum(length, loop.extent - start), to_step, from_step)
    return None
