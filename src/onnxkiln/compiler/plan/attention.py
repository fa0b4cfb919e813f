"""The calls of `kiln_attention.h`: tiles for many rows, or chunks of keys and their merging for few."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import FLOAT32
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.program import THREADS, Routine, Step
from onnxkiln.dims import Size
from onnxkiln.ir.attention import Attend

if TYPE_CHECKING:
    from onnxkiln.compiler.plan.routines import Operands

_HEADER = "kiln_transpose.h kiln_attention.h"
_CHUNK = 128
"""`KILN_HEAD_CHUNK`."""
_LARGEST_TILE = 32
"""`KILN_HEAD_TILE` with the widest vectors."""
_FEW_ROWS = 6
_FARTHEST = 1 << 60


def attend(prim: Attend, call: Operands) -> list[Step]:
    q, k, v, *_ = call.node.inputs
    (batch, heads, queries, depth), (_, shared, keys, _), width = q.shape, k.shape, v.shape[3]
    group, rows = heads // dims.maximum(shared, 1), batch * queries * heads
    left, right = min(prim.left, _FARTHEST), min(prim.right, _FARTHEST)
    is_windowed = min(left, right) >= 0
    seen = dims.minimum(keys, left + right + 1) if is_windowed else keys
    is_sparse = dims.all_of(dims.le(queries * group, _FEW_ROWS), dims.gt(seen, _CHUNK // 2))
    are_few = dims.any_of(dims.le(queries, 1), is_sparse)
    chunks = dims.maximum(dims.ceil_div(seen, _CHUNK), 1)
    tiles = batch * shared * dims.ceil_div(queries * group, _LARGEST_TILE)
    pieces = dims.minimum(tiles, dims.select(dims.gt(THREADS.dim, 1), 4 * THREADS.dim, 1))
    room = _LARGEST_TILE * (keys + 2 * depth + 3 * width + 3)
    tasks = dims.select(are_few, batch * queries * shared * chunks, pieces)
    floats = dims.select(are_few, rows * chunks * (width + 2), pieces * room)
    scratch = Pointer(Buffer("arena", FLOAT32, floats))

    args: list[Pointer | Size] = [call.output, scratch]
    for pointer, strides in zip(call.inputs[:3], call.strides):
        args += [pointer, *strides[:3]]
    # An operand that is absent is stood in for by the output, and never read.
    spans = (call.inputs[3], 1) if prim.has_spans else (call.output, 0)
    sinks = (call.inputs[-1], 1) if prim.has_sinks else (call.output, 0)
    args += [*spans, *sinks, batch, shared, group, queries, keys, depth, width, prim.offset, left, right]
    args += [_bits(prim.scale), _bits(prim.softcap), dims.select(are_few, chunks, 0), pieces, room]
    steps: list[Step] = [
        Routine("kiln_attend", _HEADER, tuple(args), tasks, rows * seen * (depth + width) // 8)
    ]
    if are_few != 0:
        merging = (call.output, scratch, *sinks, heads, width, chunks)
        steps.append(Routine("kiln_merge_chunks", _HEADER, merging, are_few * rows, are_few * floats // 4))
    return steps


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.uint32))
