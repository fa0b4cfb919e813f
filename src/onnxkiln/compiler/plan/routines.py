"""The primitives that hand-written kernels compute, on dense row-major operands unless `STRIDED`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln.base.dtypes import INT64, UINT64, suffix
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.passes.blocks import Records
from onnxkiln.compiler.passes.layers import Layer
from onnxkiln.compiler.passes.winograd import Winograd
from onnxkiln.compiler.plan import attention, layers, numerics, trees, winograd
from onnxkiln.compiler.program import THREADS, Draw, Fetch, Routine, Step, Verify
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.attention import Attend
from onnxkiln.ir.control import Check
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.elementwise import Cumulate
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node, Prim
from onnxkiln.ir.indexing import Bound
from onnxkiln.ir.kernels import Entropy, NonZero, RunNumber
from onnxkiln.ir.ordering import Argsort, Suppress
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.trees import Trees
from onnxkiln.tensor.trace import constant

_HEADER = "kiln_routines.h"
_PIECES_PER_THREAD = 4
"""As `kiln_pool.h` divides a kernel's tasks."""
_RUNNING_COLUMNS = 1024
"""As in `kiln_cumulate.h`."""
_MOST_LANES = 16


@dataclass(frozen=True)
class Operands:
    """A node, with its operands in memory."""

    node: Node
    output: Pointer
    inputs: Sequence[Pointer]
    fresh: Callable[[], Symbol]
    """Makes a symbol for a number that the kernel reports."""
    strides: Sequence[Shape] = ()
    """Those of each operand that is read where it lies."""


def _bound(prim: Bound, call: Operands) -> list[Step]:
    report, failed, index = Pointer(Buffer("arena", INT64, 2)), call.fresh(), call.fresh()
    args = (call.output, *call.inputs, report, call.node.inputs[0].size, prim.length)
    return [
        Routine("kiln_bound", _HEADER, args),
        Fetch((failed, index), report),
        Verify(Check(dims.eq(failed.dim, 0), Bound.MESSAGE, (index.dim, prim.length)), call.node.origin),
    ]


def _nonzero(prim: NonZero, call: Operands) -> list[Step]:
    report = Pointer(Buffer("arena", INT64, 1))
    args = (call.output, *call.inputs, report, call.node.inputs[0].size)
    return [Routine("kiln_nonzero", _HEADER, args), Fetch((prim.count,), report)]


def _pieces(items: Size) -> Size:
    """How many tasks to make of the items, when each task needs scratch memory."""
    return dims.minimum(items, THREADS.dim * dims.select(dims.gt(THREADS.dim, 1), _PIECES_PER_THREAD, 1))


def _around(shape: Shape, axis: int) -> tuple[Size, Size, Size]:
    return dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])


def _cumulate(prim: Cumulate, call: Operands) -> list[Step]:
    (x,) = call.node.inputs
    outer, length, columns = _around(x.shape, prim.axis)
    blocks = dims.ceil_div(columns, _RUNNING_COLUMNS)
    args = (call.output, *call.inputs, length, columns, blocks, ("add", "mul", "min", "max").index(prim.op))
    cycles = x.size * (4 if columns == 1 else 1)
    return [Routine(f"kiln_cumulate_{suffix(x.dtype)}", "kiln_cumulate.h", args, outer * blocks, cycles)]


def _argsort(prim: Argsort, call: Operands) -> list[Step]:
    (x,), count = call.node.inputs, prim.count
    outer, length, stride = _around(x.shape, prim.axis)
    lines, room = outer * stride, dims.minimum(3 * count, length)
    tasks, is_in_place = _pieces(lines), count == length and stride == 1
    scratch = Pointer(Buffer("arena", UINT64, tasks * room * (1 if is_in_place else 2)))
    sizes = (lines, length, stride, count, int(prim.descending), room, tasks)
    args = (call.output, *call.inputs, scratch, *sizes)
    return [
        Routine(f"kiln_argsort_{suffix(x.dtype)}", "kiln_sort.h", args, tasks, x.size + 30 * lines * room)
    ]


def _suppress(prim: Suppress, call: Operands) -> list[Step]:
    _, scores, _, *least = call.node.inputs
    images, classes, count = scores.shape
    tasks, room = _pieces(images * classes), 5 * (prim.limit + _MOST_LANES)
    scratch = (Buffer("arena", UINT64, tasks * 2 * count), Buffer("arena", scores.dtype, tasks * room))
    sizes = (images * classes, classes, count, prim.limit, int(prim.centred), len(least), room, tasks)
    args = (call.output, *call.inputs[:3], call.inputs[-1], *map(Pointer, scratch), *sizes)
    return [Routine(f"kiln_suppress_{suffix(scores.dtype)}", "kiln_suppress.h", args, tasks, 4 * scores.size)]


def _records(prim: Records, call: Operands) -> list[Step]:
    codes = call.node.inputs[0]
    args = (call.output, *call.inputs, codes.shape[-1] // prim.length, prim.block // prim.length)
    rows = dims.product(codes.shape[:-1])
    return [Routine(f"kiln_records_of{prim.length}", "kiln_narrow.h", args, rows, codes.size // 4)]


def _trees(prim: Trees, call: Operands) -> list[Step]:
    (x,) = call.node.inputs
    packed, rows = trees.pack(prim, x.dtype), x.shape[0]
    tables = (Pointer(Buffer.weight(constant(table))) for table in packed.tables)
    args: tuple[Pointer | Size, ...] = (call.output, *call.inputs, *tables, *x.shape, *packed.numbers)
    name, tasks = f"kiln_{packed.kernel}_{suffix(x.dtype)}", dims.ceil_div(rows, trees.ROWS_PER_BLOCK)
    if packed.scratch_words is not None:
        tasks = _pieces(tasks)
        args += (Pointer(Buffer("arena", UINT64, tasks * packed.scratch_words)), tasks)
    return [Routine(name, "kiln_trees.h", args, tasks, packed.cycles_per_row * rows)]


ROUTINES: dict[type[Prim], Callable[..., list[Step]]] = {
    Bound: _bound,
    NonZero: _nonzero,
    Cumulate: _cumulate,
    Argsort: _argsort,
    Suppress: _suppress,
    Entropy: lambda _, call: [Draw(call.output)],
    RunNumber: lambda _, call: [Draw(call.output, seeded=True)],
    Trees: _trees,
    Records: _records,
    Winograd: winograd.winograd,
    Layer: layers.layer,
    Fourier: numerics.fourier,
    Determinant: numerics.determinant,
    OverlapAdd: numerics.overlap_add,
    Attend: attention.attend,
}
STRIDED: dict[type[Prim], int] = {Attend: 3}
"""How many of its first operands a routine reads where they lie, if their last axis is a run."""
