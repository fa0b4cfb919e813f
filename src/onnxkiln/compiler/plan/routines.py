"""The primitives that hand-written kernels compute, on dense row-major operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln.base.dtypes import INT64, UINT64, suffix
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.plan import numerics, trees
from onnxkiln.compiler.program import THREADS, Draw, Fetch, Routine, Step, Verify
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.control import Check
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.elementwise import Cumulate
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node, Prim
from onnxkiln.ir.indexing import Bound
from onnxkiln.ir.kernels import Argsort, Entropy, NonZero, RunNumber
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.trees import Trees
from onnxkiln.tensor.trace import constant

_HEADER = "kiln_routines.h"
_PIECES_PER_THREAD = 4
"""As `kiln_pool.h` divides a kernel's tasks."""


@dataclass(frozen=True)
class Operands:
    """A node, with its operands in memory."""

    node: Node
    output: Pointer
    inputs: Sequence[Pointer]
    fresh: Callable[[], Symbol]
    """Makes a symbol for a number that the kernel reports."""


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


def _cumulate(prim: Cumulate, call: Operands) -> list[Step]:
    (x,) = call.node.inputs
    args = (call.output, *call.inputs, x.shape[-1], ("add", "mul", "min", "max").index(prim.op))
    return [
        Routine(f"kiln_cumulate_{suffix(x.dtype)}", _HEADER, args, dims.product(x.shape[:-1]), 4 * x.size)
    ]


def _argsort(prim: Argsort, call: Operands) -> list[Step]:
    (x,) = call.node.inputs
    spare = Pointer(Buffer("arena", INT64, x.size))
    args = (call.output, *call.inputs, spare, x.shape[-1], int(prim.descending))
    return [
        Routine(f"kiln_argsort_{suffix(x.dtype)}", _HEADER, args, dims.product(x.shape[:-1]), 50 * x.size)
    ]


def _trees(prim: Trees, call: Operands) -> list[Step]:
    (x,) = call.node.inputs
    packed, rows = trees.pack(prim, x.dtype), x.shape[0]
    tables = (Pointer(Buffer.weight(constant(table))) for table in packed.tables)
    args: tuple[Pointer | Size, ...] = (call.output, *call.inputs, *tables, *x.shape, *packed.numbers)
    name, tasks = f"kiln_{packed.kernel}_{suffix(x.dtype)}", dims.ceil_div(rows, trees.ROWS_PER_BLOCK)
    if packed.scratch_words is not None:
        tasks = dims.minimum(tasks, THREADS.dim * dims.select(dims.gt(THREADS.dim, 1), _PIECES_PER_THREAD, 1))
        args += (Pointer(Buffer("arena", UINT64, tasks * packed.scratch_words)), tasks)
    return [Routine(name, "kiln_trees.h", args, tasks, packed.cycles_per_row * rows)]


ROUTINES: dict[type[Prim], Callable[..., list[Step]]] = {
    Bound: _bound,
    NonZero: _nonzero,
    Cumulate: _cumulate,
    Argsort: _argsort,
    Entropy: lambda _, call: [Draw(call.output)],
    RunNumber: lambda _, call: [Draw(call.output, seeded=True)],
    Trees: _trees,
    Fourier: numerics.fourier,
    Determinant: numerics.determinant,
    OverlapAdd: numerics.overlap_add,
}
