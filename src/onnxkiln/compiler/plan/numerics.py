"""The calls and the scratch memory of the kernels for Fourier transforms, determinants and overlap-add."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxkiln import dims
from onnxkiln.base.dtypes import FLOAT64, suffix
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.indices import typical
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.program import THREADS, Routine, Step
from onnxkiln.dims import Size
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.fourier import Fourier, has_small_factors
from onnxkiln.ir.overlap import OverlapAdd

if TYPE_CHECKING:
    from onnxkiln.compiler.plan.routines import Operands

_SLACK = 16
"""`KILN_FOURIER_SLACK`."""
_INTERLEAVED_FRAMES = 8
_LONGEST_INTERLEAVED = 2048
"""Longer frames are transformed one at a time, or they would not stay in cache."""
_MOST_DOUBLES = 8
"""In a vector of any target."""


def fourier(prim: Fourier, call: Operands) -> list[Step]:
    x, *window = call.node.inputs
    (signals, frames, bins, _), n = prim.shape, prim.length
    if isinstance(n, int) and has_small_factors(n):
        longest, entries = prim.length, prim.length
    else:
        longest = 5 * n // 2  # the bound on `kiln_passes_length`
        entries = 2 * longest + n
    rows = signals * frames
    most = dims.select(dims.le(n, _LONGEST_INTERLEAVED), _INTERLEAVED_FRAMES, 1)
    group = dims.clamp(rows, 1, most)
    tasks = dims.minimum(dims.ceil_div(rows, most), THREADS.dim)
    each = 4 * (longest * group + _SLACK)
    tables, scratch = (Pointer(Buffer("arena", x.dtype, count)) for count in (2 * entries, tasks * each))
    pointers = (call.output, call.inputs[0], call.inputs[-1], tables, scratch)
    sizes = (each, tasks, group, *x.shape, frames, bins, n, prim.step, len(window), int(prim.inverse))
    kind, header, cycles = suffix(x.dtype), "kiln_fourier.h", rows * n * typical(n).bit_length()
    return [
        Routine(f"kiln_fourier_tables_{kind}", header, (tables, scratch, n), dims.minimum(rows, 1)),
        Routine(f"kiln_fourier_{kind}", header, (*pointers, *sizes), tasks, cycles),
    ]


def determinant(prim: Determinant, call: Operands) -> list[Step]:
    (x,) = call.node.inputs
    count, n, _ = x.shape
    pitch, tasks = (dims.ceil_div(n, _MOST_DOUBLES) + 1) * _MOST_DOUBLES, dims.minimum(count, THREADS.dim)
    scratch = Pointer(Buffer("arena", FLOAT64, tasks * n * pitch))
    args = (call.output, *call.inputs, scratch, count, n, pitch, tasks)
    cycles = x.size * (n // 12 + 8)
    return [Routine(f"kiln_determinant_{suffix(x.dtype)}", "kiln_determinant.h", args, tasks, cycles)]


def overlap_add(prim: OverlapAdd, call: Operands) -> list[Step]:
    (x,), rank = call.node.inputs, len(prim.strides)
    axes = zip(prim.shape[1:], x.shape[1:], x.shape[1 + rank :], prim.strides, prim.dilations, prim.crops)
    sizes: list[Size] = [size for axis in axes for size in axis]
    name = f"kiln_overlap_add_{suffix(x.dtype)}_{suffix(prim.dtype)}"
    return [
        Routine(name, "kiln_overlap.h", (call.output, *call.inputs, rank, *sizes), prim.shape[0], x.size // 2)
    ]
