"""The call of Winograd's convolution: its blocks of tiles, its scratch memory and its tasks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from onnxkiln import dims
from onnxkiln.base.dtypes import FLOAT32
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.passes.winograd import TILE, Winograd
from onnxkiln.compiler.program import THREADS, Routine, Step
from onnxkiln.ir.graph import numbers

if TYPE_CHECKING:
    from onnxkiln.compiler.plan.routines import Operands

_ROWS = 6
"""`KILN_WINOGRAD_ROWS`."""
_MOST_TILES = 72
"""In a block. That is enough to pay for taking a panel of weights to the points."""
_CACHE_LINE = 16
"""In floats. With one more, the points of a tile do not all fall in the same sets of the cache."""


def winograd(prim: Winograd, call: Operands) -> list[Step]:
    weights, (images, height, length, features) = call.node.inputs[1], call.node.outputs[0].shape
    panels, taps, channels, width = numbers(weights.shape)
    points = math.prod(n + TILE - 1 for n in prim.taps if n > 1)
    tiles = images * dims.ceil_div(height, TILE if prim.taps[0] > 1 else 1) * dims.ceil_div(length, TILE)
    tile_floats = points * (channels + width)
    panel_floats = points * (channels * width + _CACHE_LINE)
    fitting = (prim.cache_bytes * 3 // 16 - panels * panel_floats) // tile_floats
    is_cached = fitting >= 2 * _ROWS
    block = min(fitting // _ROWS, 4) * _ROWS if is_cached else _MOST_TILES
    kept = panels if is_cached else 1
    # Threads that have few tiles each take some panels of them all, and so read only part of the weights.
    are_few = dims.lt(tiles, (_ROWS if is_cached else block // 2) * THREADS.dim)
    splits = dims.select(are_few, dims.minimum(panels, THREADS.dim), 1)
    tasks = dims.minimum(THREADS.dim // splits, tiles) * splits
    room = dims.minimum(block, tiles + tiles % 2)
    each = room * tile_floats + points * _CACHE_LINE + kept * panel_floats + taps * channels * width
    scratch = Pointer(Buffer("arena", FLOAT32, tasks * each))
    kind = ("float32", "float16", "bfloat16").index(weights.dtype.name)
    sizes = (each, kind, tiles, height, length, channels, features, room, kept, splits, tasks)
    name = "kiln_winograd_{}x{}_by{}".format(*prim.taps, width // prim.lanes)
    cycles = tiles * points * channels * features // (2 * prim.lanes)
    return [
        Routine(
            name, "kiln_narrow.h kiln_winograd.h", (call.output, *call.inputs, scratch, *sizes), tasks, cycles
        )
    ]
