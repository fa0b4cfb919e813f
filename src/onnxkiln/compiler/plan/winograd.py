"""The call of Winograd's convolution: its blocks of tiles, its scratch memory and its tasks."""

from __future__ import annotations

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
_MOST_TILES = 60
"""In a block. That is enough to hide the reading of weights that come from memory."""
_CACHE_LINE = 16
"""In floats. With one more, the points of a tile do not all fall in the same sets of the cache."""


def winograd(prim: Winograd, call: Operands) -> list[Step]:
    weights, (images, height, length, features) = call.node.inputs[1], call.node.outputs[0].shape
    panels, points, channels, width = numbers(weights.shape)
    tiles = images * dims.ceil_div(height, TILE if prim.taps[0] > 1 else 1) * dims.ceil_div(length, TILE)
    tile_floats = points * (channels + width)
    fitting = (prim.cache_bytes * 3 // 4 - int(weights.nbytes)) // (4 * tile_floats)
    is_cached = fitting >= 2 * _ROWS
    block = min(fitting // _ROWS, 4) * _ROWS if is_cached else _MOST_TILES
    # Threads that have few tiles each take some panels of them all, and so read only part of the weights.
    are_few = dims.lt(tiles, (_ROWS if is_cached else block // 2) * THREADS.dim)
    splits = dims.select(are_few, dims.minimum(panels, THREADS.dim), 1)
    tasks = dims.minimum(THREADS.dim // splits, tiles) * splits
    room = dims.minimum(block, tiles + tiles % 2)
    scratch = Pointer(Buffer("arena", FLOAT32, tasks * (room * tile_floats + points * _CACHE_LINE)))
    sizes = (tiles, height, length, channels, features, room, splits, tasks)
    name = "kiln_winograd_{}x{}_by{}".format(*prim.taps, width // prim.lanes)
    cycles = tiles * points * channels * features // (2 * prim.lanes)
    return [Routine(name, "kiln_winograd.h", (call.output, *call.inputs, scratch, *sizes), tasks, cycles)]
