"""The schedule of a matrix product: its blocks of rows and columns, and the microkernels that fill them."""

from dataclasses import replace

from onnxkiln import dims
from onnxkiln.base.dtypes import FLOAT32
from onnxkiln.compiler.expr import Store
from onnxkiln.compiler.indices import Local, stride, typical
from onnxkiln.compiler.kernel.transposes import BLOCK_LENGTH, TRANSPOSED_ITEMSIZE
from onnxkiln.compiler.kernel.vectors import schedule_reductions, vectorize
from onnxkiln.compiler.kernels import Cost, Gemm, GemmSchedule, Macrokernel, Microkernel
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size
from onnxkiln.ir.scalars import is_long_sum

MOST_SUMS_BYTES = 26 << 10
"""For a block's sums. A kernel may take 32 KiB of the stack in all."""
_BLOCK_ROWS = 48
_SPARE_ROWS = 11
"""The last block takes this many more rows, rather than have the weights read again for so few."""
_BLOCK_VECTORS = 8
_FEW_COLUMNS = 1024
_SHALLOW = 128
_WASTED_SHARE = 0.07
_LONGEST_UNROLLED = 9
_BUSY_SUMS = 8
"""Two FMAs start in each cycle, and take four."""
_CHUNK_BYTES = 16 << 10
"""For expanded weights, which should stay in the first-level cache."""
_SMALL_BLOCK_ROWS, _SMALL_CHUNK_BYTES = 16, 512
"""For a microcontroller's stack."""
_BLOCK_FORMAT_VECTORS = 4
"""Each vector of columns needs registers for its codes and its scales too."""


def schedule_gemm(gemm: Gemm, target: Target) -> tuple[Gemm, GemmSchedule, Cost]:
    gemm = replace(gemm, body=schedule_reductions(gemm.body, target))
    rows, columns, lanes = gemm.row.extent, gemm.column.extent, target.lanes(gemm.sums.dtype)
    width = _block_columns(gemm, target)
    height, spare = _block_rows(gemm, width, target)
    macrokernel = _macrokernel(gemm, width // gemm.panel_width, spare, target)
    if _is_bound_by_stores(gemm, target) and gemm.panel_width > lanes:
        width *= 2
    row_block = Local("row_block", dims.maximum(dims.ceil_div(rows - spare, height), 1))
    column_block = Local("column_block", dims.ceil_div(columns, width))
    # Products with weights of their own, such as phases, read and write neighbouring memory for one row.
    outer = [row_block, *gemm.batches] if gemm.weight_bytes else [*gemm.batches, row_block]
    vector = vectorize(gemm.body, gemm.column, target)
    schedule = GemmSchedule(
        height,
        int(min(dims.bounds(rows)[1], height + spare)),
        width,
        row_block,
        column_block,
        tuple(loop for loop in (*outer, column_block) if loop.extent != 1),
        macrokernel,
        _last_panel(gemm, macrokernel),
        vector if vector and columns != 1 and width % target.lanes(vector.dtype) == 0 else None,
        None if target.is_microcontroller else _column_step(gemm),
        None if target.is_microcontroller else _row_step(gemm),
    )

    products, depth = dims.product(batch.extent for batch in gemm.batches), gemm.depth
    tasks = dims.select(dims.gt(rows, 0), dims.product(loop.extent for loop in schedule.task_loops), 0)
    cycles = products * (rows + 2) * depth * dims.ceil_div(columns, 2 * lanes)
    return gemm, schedule, Cost(tasks, cycles, 2 * products * rows * depth * columns)


def _column_step(gemm: Gemm) -> Size | None:
    """For a result whose rows are neighbours in memory, as a channels-first picture's pixels are."""
    store = gemm.body
    if not isinstance(store, Store) or store.combiner or store.target.args:
        return None
    if store.dtype != gemm.sums.dtype or store.dtype.itemsize != TRANSPOSED_ITEMSIZE:
        return None
    address = store.target.address
    first, second = (typical(dims.substitute(address, {gemm.row: row})) for row in (0, 1))
    step = stride(address, gemm.column)
    return step if step != 1 and second - first == 1 and typical(gemm.column.extent) >= BLOCK_LENGTH else None


def _row_step(gemm: Gemm) -> Size | None:
    """For a result that is just the sums, row by row."""
    store = gemm.body
    if not isinstance(store, Store) or store.combiner or store.target.args or store.args[1] != gemm.sums:
        return None
    is_run = stride(store.target.address, gemm.column) == 1
    has_whole_panel = dims.lt(gemm.column.extent, gemm.panel_width) != 1
    return stride(store.target.address, gemm.row) if is_run and has_whole_panel else None


def _streams(gemm: Gemm, target: Target) -> bool:
    """Whether the weights come from memory each time."""
    return not target.is_microcontroller and gemm.weight_bytes > target.cached_weight_bytes


def _expands(gemm: Gemm) -> bool:
    return gemm.a.buffer.dtype == FLOAT32 and gemm.b.buffer.dtype != FLOAT32


def _is_bound_by_stores(gemm: Gemm, target: Target) -> bool:
    """Then blocks are low and wide: one's stores drain, in long runs, while the next is multiplied."""
    is_shallow = dims.le(gemm.depth, _SHALLOW) == 1 and gemm.a.buffer.dtype == gemm.b.buffer.dtype
    is_cached = not target.is_microcontroller and not _streams(gemm, target)
    return is_shallow and is_cached and _column_step(gemm) is None


def _block_rows(gemm: Gemm, width: int, target: Target) -> tuple[int, int]:
    """The usual number, and how many more the last block may take."""
    if target.is_microcontroller:
        return _SMALL_BLOCK_ROWS, 0
    if _is_bound_by_stores(gemm, target):
        tallest = target.microkernel_rows(gemm.panel_width // target.lanes(gemm.sums.dtype))
        return 2 * tallest, tallest // 2
    fitting = MOST_SUMS_BYTES // (width * gemm.sums.dtype.itemsize)
    return _BLOCK_ROWS, min(_SPARE_ROWS, fitting - _BLOCK_ROWS)


def _block_columns(gemm: Gemm, target: Target) -> int:
    lanes = target.lanes(gemm.sums.dtype)
    if gemm.panel_width == lanes:
        return lanes
    most = _BLOCK_VECTORS * lanes
    if _expands(gemm):
        most = min(most, 64)  # the expanded weights are on the stack too
    if _streams(gemm, target) and typical(gemm.column.extent) < _FEW_COLUMNS:
        most = min(most, 64)  # a slow product of few rows needs enough blocks for threads to share evenly
    return max(most // gemm.panel_width, 1) * gemm.panel_width


def _macrokernel(gemm: Gemm, block_panels: int, spare: int, target: Target) -> Macrokernel:
    operand, result, rows = gemm.a.buffer.dtype, gemm.sums.dtype, gemm.row.extent
    lanes, (*outer, inner) = target.lanes(result), gemm.depths
    vectors = gemm.panel_width // lanes
    is_plain = gemm.format is None and not _expands(gemm)
    is_short = is_plain and isinstance(inner.count, int) and inner.count <= _LONGEST_UNROLLED
    run = int(inner.count) if is_short else None
    strided = is_plain and inner.a_stride != result.itemsize // operand.itemsize
    in_blocks = is_plain and is_long_sum(result, dims.bounds(gemm.depth)[1])

    def microkernel(height: int, panels: int = 1, *, prefetches: bool = False) -> Microkernel:
        unroll = (run or (4 if height * vectors >= 8 else 2)) if target.unrolls else 1
        shared = (operand, gemm.b.buffer.dtype, gemm.format, result, lanes, vectors, len(outer), run, strided)
        return Microkernel(*shared, in_blocks, height, panels, unroll, prefetches, gemm.slides)

    # One or two rows would leave most registers idle, so they take several panels at a time.
    all_panels = dims.bounds(dims.ceil_div(gemm.column.extent, gemm.panel_width))[1]
    most_panels = block_panels if gemm.format is None else max(_BLOCK_FORMAT_VECTORS // vectors, 1)
    widths = {height: int(min(most_panels // height, all_panels)) for height in (1, 2)}
    widths = {height: n for height, n in widths.items() if n > 1 and dims.eq(rows, height) != 0}
    wide = [microkernel(height, n, prefetches=gemm.format is not None) for height, n in widths.items()]
    tallest, most = target.microkernel_rows(vectors, integers=operand.itemsize < 4), dims.bounds(rows)[1]
    if gemm.format and gemm.format.takes_records:
        tallest = min(tallest, 4)  # each sum has a partial one beside it
    tall = microkernel(tallest, prefetches=_streams(gemm, target)) if most >= tallest else None
    left = rows % tallest
    heights = (4, 2, 1) if isinstance(left, dims.Dim) else (left,)
    rest = tuple(microkernel(n) for n in heights if 0 < n < tallest and n <= most)
    macro = Macrokernel(tuple(wide), tall, rest)
    if is_plain and operand == result and rows == 1 and not (run or in_blocks or target.is_microcontroller):
        return _in_chains(macro, inner.count)
    return _in_chunks(macro, gemm, spare, target) if _expands(gemm) else macro


def _last_panel(gemm: Gemm, macro: Macrokernel) -> Macrokernel | None:
    columns, tall = gemm.column.extent, macro.tall
    if tall is None or tall.in_chunks or tall.format or isinstance(columns, dims.Dim):
        return None
    unused = -columns % gemm.panel_width // tall.lanes
    if unused * tall.lanes < _WASTED_SHARE * columns or columns < gemm.panel_width:
        return None
    first, *rest = (replace(micro, unused=unused, prefetches=False) for micro in (tall, *macro.rest))
    return Macrokernel((), first, tuple(rest))


def _in_chains(macro: Macrokernel, count: Size) -> Macrokernel:
    """One narrow row has too few sums to hide an FMA's latency. All its microkernels split them alike."""
    widest = max(micro.panels * micro.vectors for micro in macro.microkernels)
    chains = next((n for n in (4, 2) if n * widest <= _BUSY_SUMS and count % n == 0), 1)
    wide, rest = (tuple(replace(micro, chains=chains) for micro in side) for side in (macro.wide, macro.rest))
    return replace(macro, wide=wide, rest=rest)


def _in_chunks(macro: Macrokernel, gemm: Gemm, spare: int, target: Target) -> Macrokernel:
    """A block's first microkernel expands the weights. The last block may have only `spare + 1` rows."""

    def narrow(micro: Microkernel, *, keeps: bool = False) -> Microkernel:
        return replace(micro, outer_loops=0, in_chunks=True, keeps=keeps)

    def plain(micro: Microkernel) -> Microkernel:
        return replace(narrow(micro), weight=FLOAT32, format=None)

    least, most = dims.bounds(gemm.row.extent)
    tall = macro.tall
    firsts = [*([tall] if tall else []), *(() if tall and min(least, spare + 1) >= tall.rows else macro.rest)]
    is_alone = least == most == firsts[0].rows
    nbytes = _SMALL_CHUNK_BYTES if target.is_microcontroller else _CHUNK_BYTES
    chunk = max(nbytes // (4 * gemm.panel_width), 1)
    chunk = max(1 << chunk.bit_length() - 1, firsts[0].step_terms)
    return Macrokernel(
        tuple(map(narrow, macro.wide)),
        plain(tall) if tall and not is_alone else None,
        () if is_alone else tuple(map(plain, macro.rest)),
        tuple(narrow(micro, keeps=not is_alone) for micro in firsts),
        chunk,
        len(gemm.depths) - 1,
    )
