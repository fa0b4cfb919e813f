"""The matrix-product kernel.

A task is a block of rows by a block of columns. Tiles sum it into a buffer on the stack, and the
epilogue finishes it from there. Tiles know nothing of the epilogue, so a model has few of them.
Each sum adds its terms in one fixed order, whatever tile or thread it falls to.
"""

from collections.abc import Callable
from dataclasses import replace

from onnxkiln import dims
from onnxkiln.compiler.c.emitter import Emitter, vector_type
from onnxkiln.compiler.c.function import Function, Rendered
from onnxkiln.compiler.c.microkernel import Microkernel
from onnxkiln.compiler.c.nests import decode_task, purpose
from onnxkiln.compiler.c.writer import c_type
from onnxkiln.compiler.expr import rewritten
from onnxkiln.compiler.indices import Local, typical
from onnxkiln.compiler.program import Gemm
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size
from onnxkiln.ir.scalars import is_long_sum

_BLOCK_ROWS = 48
_SPARE_ROWS = 11
"""The last block takes this many more rows, rather than have the weights read again for so few."""
_BLOCK_VECTORS = 8
_SUMS_BYTES = 26 << 10
"""A kernel may take 32 KiB of the stack in all."""
_CACHED_BYTES = 1 << 18
"""Larger weights are not expected to be in the second-level cache."""
_FEW_COLUMNS = 1024


def _streams(gemm: Gemm) -> bool:
    return gemm.b.buffer.kind == "weight" and typical(gemm.b.buffer.nbytes) > _CACHED_BYTES


def _block_columns(gemm: Gemm, lanes: int) -> int:
    if gemm.panel_width == lanes:
        return lanes
    most = _BLOCK_VECTORS * lanes
    if _streams(gemm) and typical(gemm.column.extent) < _FEW_COLUMNS:
        most = min(most, 64)  # a slow product of few rows needs enough blocks for threads to share evenly
    return max(most // gemm.panel_width, 1) * gemm.panel_width


def render(gemm: Gemm, target: Target, use: Callable[[Microkernel], str]) -> Rendered:
    function = Function()
    out, size, emitter = function.out, function.size, Emitter(function, target)
    rows, columns, lanes = gemm.row.extent, gemm.column.extent, target.lanes(gemm.sums.dtype)
    pitch = _block_columns(gemm, lanes)
    spare = min(_SPARE_ROWS, _SUMS_BYTES // (pitch * gemm.sums.dtype.itemsize) - _BLOCK_ROWS)
    row_block = Local("row_block", dims.maximum(dims.ceil_div(rows - spare, _BLOCK_ROWS), 1))
    column_block = Local("column_block", dims.ceil_div(columns, pitch))
    top = 0 if row_block.extent == 1 else row_block.dim * _BLOCK_ROWS
    left = 0 if column_block.extent == 1 else column_block.dim * pitch
    most_rows = int(min(dims.bounds(rows)[1], _BLOCK_ROWS + spare))
    # Products with weights of their own, such as phases, read and write neighbouring memory for one row.
    tasks = [row_block, *gemm.batches] if gemm.b.buffer.kind == "weight" else [*gemm.batches, row_block]
    tasks.append(column_block)

    out.line(f"const {c_type(gemm.a.buffer.dtype)} *a[{most_rows}];")
    out.line(f"_Alignas(64) {c_type(gemm.sums.dtype)} sums[{most_rows * pitch}];")
    with emitter.scope(out.loop("task", "first", "last")):
        decode_task(function, [loop for loop in tasks if loop.extent != 1])
        is_last = dims.ge(row_block.dim + 1, row_block.extent)
        out.line(f"const int64_t rows = {size(dims.select(is_last, rows - top, _BLOCK_ROWS))};")
        each_row = (gemm.row.name, size(top), f"{size(top)} + rows")
        with out.braces("" if left == 0 else "if (column_block == 0 || task == first)"), out.loop(*each_row):
            start = f"&{function.pointer(gemm.a.buffer)}[{size(gemm.a.offset)}]"
            out.line(f"a[{size(gemm.row.dim - top)}] = {start};")
        _multiply(gemm, target, function, left, pitch, use)
        sums = replace(gemm.sums, address=(gemm.row.dim - top) * pitch + gemm.column.dim - left)
        body = rewritten(gemm.epilogue, {gemm.sums: sums})
        right = dims.minimum(left + pitch, columns) if columns % pitch != 0 else left + pitch
        emitter.hoist(body, [gemm.row, gemm.column])
        with emitter.scope(out.loop(*each_row)):
            real = vector_type(body, gemm.column)
            if real is not None and columns != 1 and pitch % target.lanes(real) == 0:
                emitter.vector_loop(gemm.column, left, right, body, real, emitter.vectors)
            else:
                with emitter.scope(out.loop(gemm.column.name, size(left), size(right))):
                    emitter.scalar(body)

    products = dims.product(batch.extent for batch in gemm.batches)
    depth = gemm.panel_size // gemm.panel_width
    count = dims.select(dims.gt(rows, 0), dims.product(loop.extent for loop in tasks), 0)
    summary = f"{f'{products} of ' * (products != 1)}[{rows}, {depth}] by [{depth}, {columns}]"
    cycles = products * (rows + 2) * depth * dims.ceil_div(columns, 2 * lanes)
    name = f"gemm_{purpose(gemm.epilogue)}".rstrip("_")
    return Rendered(function, name, summary, count, cycles, 2 * products * rows * depth * columns)


def _multiply(
    gemm: Gemm, target: Target, function: Function, left: Size, pitch: int, use: Callable[[Microkernel], str]
) -> None:
    out, size, operand, result = function.out, function.size, gemm.a.buffer.dtype, gemm.sums.dtype
    lanes, width, rows = target.lanes(result), gemm.panel_width, gemm.row.extent
    vectors, (*outer, inner) = width // lanes, gemm.depths
    run = inner.count if isinstance(inner.count, int) and inner.count <= 9 else None
    strided = inner.a_stride != result.itemsize // operand.itemsize
    long = is_long_sum(result, dims.bounds(gemm.panel_size // width)[1])
    base = Microkernel(operand, result, lanes, 1, vectors, 1, pitch, len(outer), run, strided, False, long)
    loops = ", ".join(f"{{{size(d.count)}, {size(d.a_stride)}, {size(d.b_stride)}}}" for d in gemm.depths)
    out.line(f"const kiln_depths depths = {{{size(gemm.panel_size)}, (const kiln_depth[]){{{loops}}}}};")
    start = gemm.b.offset + left // width * gemm.panel_size
    out.line(f"const {c_type(gemm.b.buffer.dtype)} *b = &{function.pointer(gemm.b.buffer)}[{size(start)}];")
    all_panels, group = dims.ceil_div(gemm.column.extent, width), pitch // width
    panels = group if all_panels % group == 0 else dims.minimum(all_panels - left // width, group)
    out.line(f"const int64_t panels = {size(panels)};")

    def call(tile: Microkernel, row: str, count: str) -> None:
        sums = f"sums + {row} * {pitch} + panel * {width}"
        out.line(f"{use(tile)}(a + {row}, b + panel * depths.panel, {sums}, {count}, &depths);")

    out.line("int64_t panel = 0;")
    # One or two rows would leave most registers idle, so they take several panels at a time.
    for height in (1, 2):
        wide = int(min(group // height, dims.bounds(all_panels)[1]))
        if wide > 1 and dims.eq(rows, height) != 0:
            with out.braces(f"for (; rows == {height} && panel + {wide} <= panels; panel += {wide})"):
                call(replace(base, rows=height, panels=wide), "0", "1")
    tallest, most = target.tile_rows(vectors, integers=operand != result), dims.bounds(rows)[1]
    with out.braces("for (; panel < panels; panel++)"):
        out.line("int64_t done = 0;")
        if most >= tallest:
            with out.braces(f"if (rows >= {tallest})"):
                call(replace(base, rows=tallest, prefetches=_streams(gemm)), "0", f"rows / {tallest}")
                out.line(f"done = rows / {tallest} * {tallest};")
        rest = rows % tallest
        for height in (4, 2, 1):
            if height < tallest and height <= most and (isinstance(rest, dims.Dim) or rest & height):
                with out.braces(f"if (rows - done >= {height})"):
                    call(replace(base, rows=height), "done", "1")
                    out.line(f"done += {height};")
