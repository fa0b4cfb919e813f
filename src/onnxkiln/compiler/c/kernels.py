"""Scheduled kernels as C functions."""

from collections.abc import Sequence
from dataclasses import replace

from onnxkiln import dims
from onnxkiln.compiler.c.emitter import Emitter
from onnxkiln.compiler.c.function import Function
from onnxkiln.compiler.c.writer import c_type
from onnxkiln.compiler.expr import Store, swap
from onnxkiln.compiler.kernels import Gemm, GemmSchedule, Nest, NestSchedule, Pointer, TransposeSchedule
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size


def print_nest(function: Function, nest: Nest, schedule: NestSchedule, target: Target) -> None:
    out, emitter, loops, body = function.out, Emitter(function, target), nest.loops, nest.body
    shared, chunk = schedule.task_loops, schedule.chunk

    def innermost() -> None:
        loop = loops[-1]
        start = shared[-1].dim * chunk if chunk else 0
        stop = dims.minimum(start + chunk, loop.extent) if chunk else loop.extent
        if schedule.vector is not None:
            emitter.vector_loop(loop, start, stop, body, schedule.vector, emitter.vectors)
            return
        emitter.hoist(body, [loop])
        with emitter.scope(out.loop(loop.name, function.size(start), function.size(stop))):
            emitter.scalar(body)

    if not loops:
        emitter.scalar(body)
    elif not shared:
        emitter.loops(loops, body, innermost, 1)
    else:
        emitter.hoist(body, loops)
        with emitter.scope(out.loop("task", "first", "last")):
            function.decode_task(shared)
            emitter.loops([loop for loop in loops if loop not in shared], body, innermost, 1)


def print_transpose(function: Function, tile: TransposeSchedule) -> None:
    with function.out.loop("task", "first", "last"):
        function.decode_task(tile.task_loops)
        target = f"{_address(function, tile.target)}, {function.size(tile.target_pitch)}"
        source = f"{_address(function, tile.source)}, {function.size(tile.source_pitch)}"
        lengths = f"{function.size(tile.rows)}, {function.size(tile.columns)}"
        function.out.line(f"kiln_transpose({target}, {source}, {lengths});")


def _address(function: Function, pointer: Pointer) -> str:
    return f"&{function.pointer(pointer.buffer)}[{function.size(pointer.offset)}]"


def print_gemm(
    function: Function, gemm: Gemm, schedule: GemmSchedule, macrokernels: Sequence[str], target: Target
) -> None:
    """The macrokernel sums a block into a buffer on the stack, and the epilogue finishes it from there.

    Microkernels know nothing of the epilogue, so a model has few of them. Each sum adds its terms in one
    fixed order, whatever microkernel or thread it falls to.
    """
    out, size, emitter = function.out, function.size, Emitter(function, target)
    rows, columns, pitch = gemm.row.extent, gemm.column.extent, schedule.block_columns
    row_block, column_block = schedule.row_block, schedule.column_block
    top = 0 if row_block.extent == 1 else row_block.dim * schedule.block_rows
    left = 0 if column_block.extent == 1 else column_block.dim * pitch
    is_whole = dims.any_of(dims.eq(columns % gemm.panel_width, 0), dims.le(left + pitch, columns))
    is_direct = 0 if schedule.row_step is None else is_whole

    out.line(f"const {c_type(gemm.a.buffer.dtype)} *a[{schedule.most_rows}];")
    if is_direct != 1:
        out.line(f"_Alignas(64) {c_type(gemm.sums.dtype)} sums[{schedule.most_rows * pitch}];")
    with emitter.scope(out.loop("task", "first", "last")):
        function.decode_task(schedule.task_loops)
        is_last = dims.ge(row_block.dim + 1, row_block.extent)
        out.line(f"const int64_t rows = {size(dims.select(is_last, rows - top, schedule.block_rows))};")
        each_row = (gemm.row.name, size(top), f"{size(top)} + rows")
        with out.braces("" if left == 0 else "if (column_block == 0 || task == first)"), out.loop(*each_row):
            out.line(f"a[{size(gemm.row.dim - top)}] = {_address(function, gemm.a)};")
        if schedule.row_step is not None and is_direct != 0:
            assert isinstance(gemm.body, Store)
            corner = dims.substitute(gemm.body.target.address, {gemm.row: top, gemm.column: left})
            to = _address(function, Pointer(gemm.body.target.buffer, corner))
            with out.braces("" if is_direct == 1 else f"if ({size(is_direct)})"):
                _multiply(function, gemm, macrokernels[:1], left, pitch, to, schedule.row_step)
                out.line("continue;")
        if is_direct != 1:
            _multiply(function, gemm, macrokernels, left, pitch, "sums", pitch)
            _print_epilogue(function, emitter, gemm, schedule, top, left)


def _print_epilogue(
    function: Function, emitter: Emitter, gemm: Gemm, schedule: GemmSchedule, top: Size, left: Size
) -> None:
    out, size, columns, pitch = function.out, function.size, gemm.column.extent, schedule.block_columns
    each_row = (gemm.row.name, size(top), f"{size(top)} + rows")
    sums = replace(gemm.sums, address=(gemm.row.dim - top) * pitch + gemm.column.dim - left)
    body = swap(gemm.body, {gemm.sums: sums})
    if schedule.column_step is not None:
        body = replace(body, args=(sums, body.args[1]))
    right = dims.minimum(left + pitch, columns) if columns % pitch != 0 else left + pitch
    emitter.hoist(body, [gemm.row, gemm.column])
    with emitter.scope(out.loop(*each_row)):
        if schedule.vector is not None:
            emitter.vector_loop(gemm.column, left, right, body, schedule.vector, emitter.vectors)
        else:
            with emitter.scope(out.loop(gemm.column.name, size(left), size(right))):
                emitter.scalar(body)
    if schedule.column_step is not None:
        assert isinstance(gemm.body, Store)
        result = gemm.body.target
        out.line(f"int64_t places[{schedule.most_rows}];")
        with out.loop(*each_row):
            place = dims.recombined(dims.substitute(result.address, {gemm.column: left}))
            out.line(f"places[{size(gemm.row.dim - top)}] = {size(place)};")
        to = f"{function.pointer(result.buffer)}, places, {size(schedule.column_step)}"
        out.line(f"kiln_store_transposed({to}, sums, {pitch}, rows, {size(right - left)});")


def _multiply(
    function: Function,
    gemm: Gemm,
    macrokernels: Sequence[str],
    left: Size,
    block: int,
    sums: str,
    pitch: Size,
) -> None:
    """The `block` columns from `left` on, into rows that are `pitch` apart."""
    out, size, width = function.out, function.size, gemm.panel_width
    loops = ", ".join(f"{{{size(d.count)}, {size(d.a_stride)}, {size(d.b_stride)}}}" for d in gemm.depths)
    fields = f"{size(gemm.panel_size)}, {size(pitch)}, (const kiln_depth[]){{{loops}}}"
    out.line(f"const kiln_product product = {{{fields}}};")

    def call(name: str, panel: Size, to: str, count: Size) -> None:
        weights = _address(function, Pointer(gemm.b.buffer, gemm.b.offset + panel * gemm.panel_size))
        out.line(f"{name}(a, {weights}, {to}, rows, {size(count)}, &product);")

    (usual, *for_last), first, most = macrokernels, left // width, block // width
    panels = dims.ceil_div(gemm.column.extent, width) - len(for_last)
    is_full = panels % most == 0 and not for_last
    call(usual, first, sums, most if is_full else dims.minimum(panels - first, most))
    for name in for_last:
        with out.braces(f"if ({size(dims.lt(panels, first + most))})"):
            call(name, panels, f"{sums} + ({size(panels * width - left)})", 1)


def describe(work: Nest | Gemm) -> str:
    """Its shapes, for a comment."""
    if isinstance(work, Nest):
        return f"[{', '.join(str(loop.extent) for loop in work.loops)}]"
    products = dims.product(batch.extent for batch in work.batches)
    shapes = f"[{work.row.extent}, {work.depth}] by [{work.depth}, {work.column.extent}]"
    return shapes if products == 1 else f"{products} of {shapes}"
