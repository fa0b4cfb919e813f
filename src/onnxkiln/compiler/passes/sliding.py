"""Convolutions with positions in the lanes of a vector, where others have features.

The weights are then the left operand. The right one is the image, channels-first and flattened, and each tap
reads it at an offset. That fills vectors however few the features are, and transposes nothing at the graph's
inputs and outputs. But it needs a stride of 1, and also computes the positions between one row and the next.
"""

from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, FLOAT64
from onnxkiln.compiler.indices import typical
from onnxkiln.compiler.passes import winograd
from onnxkiln.compiler.passes.contraction import Contract, panel_width, record, variables
from onnxkiln.compiler.passes.layout import Layouts, pooled_image
from onnxkiln.compiler.passes.patterns import Match, Op, rule
from onnxkiln.compiler.passes.rebuilding import rebuild
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Shape, Size
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Pad
from onnxkiln.ir.kernels import Conv
from onnxkiln.tensor import Tensor

# Rough costs, in cycles.
_FMA = 0.5
_BROADCAST = 0.7
"""The least for one term of a packed product."""
_UNALIGNED_LOAD = 1
"""The least for one term of a vector of positions."""
_TRANSPOSED_ELEMENT = 0.4
_ROW = 6
"""To find and store one row of a packed product."""
_COPIED_VECTOR = 2
_OVERHEAD = 1.1
_FUSED = 0.8
"""Inside a network a packed product also fuses with what follows it, such as a pool."""

_CACHE_LINE_BYTES = 64
_MOST_WEIGHTS = 1 << 18
"""They are read in float32, however narrow the model has them."""


@dataclass(frozen=True)
class SlidingConv(Conv):
    """One that is to be computed in this way."""


def choose_sliding(root: Region, target: Target) -> Region:
    """Last to first, so that each convolution knows whether its result is wanted channels-first."""
    if target.is_microcontroller or not any(_can_slide(node, target) for node in root.walk()):
        return root
    root = rebuild(root)
    layouts, wanted = Layouts(root), set(root.results)
    for node in reversed(list(root.walk())):
        is_wanted = not wanted.isdisjoint(node.outputs)
        if isinstance(node.prim, Map | Cast | Pad) and is_wanted:
            wanted.update(node.inputs)
        elif _can_slide(node, target):
            x = node.inputs[0]
            comes_first = layouts.order(x)[-1] != 1 and pooled_image(x) is None
            if _gain(node, target, comes_first, is_wanted) > 0:
                node.prim = SlidingConv(**vars(node.prim))
                wanted.add(x)
    return root


def _can_slide(node: Node, target: Target) -> bool:
    conv = node.prim
    if not isinstance(conv, Conv) or set(conv.strides) != {1}:
        return False
    w = node.inputs[1]
    if w.dtype not in (FLOAT32, FLOAT64) or not isinstance(w.size, int) or not 0 < w.size <= _MOST_WEIGHTS:
        return False
    # One open length may be a stream's, with a step or two in each block. Then most of a panel is wasted.
    may_be_short = sum(isinstance(length, dims.Dim) for length in conv.shape[2:]) == 1
    return not (may_be_short and int(w.shape[0]) > 2 * conv.groups) and not winograd.pays(conv, w, target)


def _gain(node: Node, target: Target, comes_first: bool, goes_first: bool) -> float:
    """The cycles that sliding saves for each position of a group, given the layouts on its two sides."""
    conv, (x, w) = node.prim, node.inputs
    assert isinstance(conv, Conv)
    lanes, depth = target.lanes(w.dtype), int(dims.product(w.shape[1:]))
    features, channels = int(w.shape[0]) // conv.groups, int(w.shape[1])
    columns = _columns(conv, x)
    width = panel_width(columns, w.dtype, target)
    waste = -(-typical(columns) // width) * width / max(typical(dims.product(conv.shape[2:])), 1)
    packed = _ROW + depth * max(_FMA * -(-features // lanes), _BROADCAST)
    sliding = _OVERHEAD * waste * depth * max(_FMA * features, _UNALIGNED_LOAD)
    sliding += _COPIED_VECTOR * (waste * channels + features * (x.shape[3:] != conv.shape[3:]))
    packed *= 1 if goes_first else _FUSED
    spared = (channels if comes_first else -channels) + (features if goes_first else -features)
    return packed - sliding / lanes + _TRANSPOSED_ELEMENT * spared


def _pitches(x: Value) -> Shape:
    """The steps from one channel to the next, and along each further axis."""
    return tuple(dims.product(x.shape[axis:]) for axis in range(2, len(x.shape) + 1))


def _columns(conv: Conv, x: Value) -> Size:
    return conv.shape[2] * _pitches(x)[1]


@rule(Op(SlidingConv, "x", "w"))
def conv_by_sliding(match: Match[SlidingConv], x: Tensor, w: Tensor) -> Tensor:
    conv, (plane, *pitches) = match.prim, _pitches(x.value)
    (batch, features, *positions), groups, columns = conv.shape, conv.groups, _columns(conv, x.value)
    width = panel_width(columns, w.dtype, match.target)
    steps = [pitch * dilation for pitch, dilation in zip(pitches, conv.dilations)]
    overrun = width + dims.total((n - 1) * step for n, step in zip(w.shape[3:], steps[1:]))
    # With an odd number of cache lines from one channel to the next, they do not evict each other.
    line = _CACHE_LINE_BYTES // w.dtype.itemsize
    spacing = plane + (gap := overrun + (line - plane - overrun) % (2 * line))
    image = tn.pad(tn.reshape(x, [*x.shape[:2], plane]), [(0, gap)])
    image, slides = tn.reshape(image, [batch, groups, 1, w.shape[1] * spacing]), (spacing, *steps)

    _, group, feature = axes = variables("x", [batch, groups, features // groups])
    depths = variables("k", w.shape[1:])
    index = (group.dim * feature.extent + feature.dim, *(k.dim for k in depths))
    y = record(Contract(axes, depths, w.shape[1:], index, width, slides=slides), w, image, columns, w.dtype)
    y = tn.reshape(y, [batch, features, positions[0], *x.shape[3:]])
    for axis, length in enumerate(positions[1:], 3):
        y = tn.narrow(y, axis, 0, length)
    return y
