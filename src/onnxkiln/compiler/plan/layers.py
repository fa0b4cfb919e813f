"""The call of a whole quantised layer: its kernel, its scratch memory, and whether it can work in place."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from onnxkiln import dims
from onnxkiln.base.dtypes import UINT8
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.passes.layers import Layer
from onnxkiln.compiler.program import Routine, Step, Verify
from onnxkiln.ir.control import Check

if TYPE_CHECKING:
    from onnxkiln.compiler.plan.routines import Operands

_QUAD_BYTES, _TAP_BYTES = 8, 12
"""Of `kiln_quad` and `kiln_tap`."""
_MOST_ELEMENTS = 2**31 - 1
"""The kernels count in 32 bits."""


def layer(prim: Layer, call: Operands) -> list[Step]:
    x, (y,), taps = call.node.inputs[0], call.node.outputs, math.prod(prim.taps)
    (images, height, width, channels), (_, out_height, out_width, features) = x.shape, y.shape
    sizes = [images, height, width, out_height, out_width, *prim.before]
    trails = dims.all_of(dims.le(out_height, height), dims.le(out_width, width), dims.le(features, channels))
    if prim.is_depthwise(channels):
        span, reach = ((n - 1) * step + 1 for n, step in zip(prim.taps, prim.dilations))
        pitch = dims.maximum((out_width - 1) * prim.strides[1] + reach, prim.before[1] + width)
        kind, nbytes = "depthwise", taps * _TAP_BYTES + span * pitch * _QUAD_BYTES
        sizes.append(pitch)
        in_place = trails == 1 and dims.lt(prim.before[0], span) == 1
    else:
        patches = dims.minimum(images * out_height * out_width, 2)
        kind, nbytes = "dense", patches * dims.ceil_div(taps * channels // prim.groups, 4) * _QUAD_BYTES
        in_place = trails == 1 and taps == prim.groups == 1 and prim.before == (0, 0)
    args = (call.output, *call.inputs, Pointer(Buffer("arena", UINT8, nbytes)), *sizes)
    tasks = dims.gt(y.size, 0)
    steps: list[Step] = [Routine(f"kiln_{kind}_layer", "kiln_layers.h", args, tasks, in_place=in_place)]
    largest = dims.maximum(dims.maximum(x.size, y.size), nbytes)
    if (fits := dims.le(largest, _MOST_ELEMENTS)) != 1:
        message = "a microcontroller's layer cannot take {} elements"
        steps.insert(0, Verify(Check(fits, message, (largest,)), call.node.origin))
    return steps
