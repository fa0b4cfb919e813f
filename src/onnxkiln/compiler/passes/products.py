"""Rewrite every matrix product and convolution as `Contract`s, or as something cheaper."""

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, INT64
from onnxkiln.compiler.passes import integers, subnormals
from onnxkiln.compiler.passes.contraction import contract, variables
from onnxkiln.compiler.passes.transposed import conv_transpose
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Shape
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.graph import Node, Region
from onnxkiln.ir.indexing import Reshape
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul, Product
from onnxkiln.tensor import Tensor, trace


def lower_products(region: Region, target: Target) -> None:
    nodes: list[Node] = []
    tracer = trace.Trace()
    with tracer.region() as lowered:
        for node in region.nodes:
            for inner in node.regions:
                lower_products(inner, target)
            if isinstance(node.prim, Product):
                tracer.origin = node.origin
                a, b = subnormals.rebalanced(node.prim, *map(Tensor, node.inputs))
                result = _lowered(node.prim, a, b, target)
                node.prim = Reshape(node.prim.shape)
                node.inputs = (tn.cast(result, node.outputs[0].dtype).value,)
                nodes += lowered.nodes
                lowered.nodes.clear()
            nodes.append(node)
    region.nodes = nodes


def _lowered(prim: Product, a: Tensor, b: Tensor, target: Target) -> Tensor:
    if isinstance(prim, Conv) and b.shape[1] == 1 and prim.groups > 1:
        return _depthwise(prim, a, b)
    if isinstance(prim, MatMul) and (rows := _selected_rows(a, b)) is not None:
        return tn.reshape(rows, prim.shape)
    if isinstance(prim, MatMul) and b.shape[-1] == 1 and dims.ge(b.shape[-2], 2 * target.lanes(b.dtype)) == 1:
        # One column would leave all lanes but one idle; as a reduction, the depth fills them.
        return tn.reduce_sum(a * tn.move_axis(b, -1, -2), -1, keepdims=True)
    if dtypes.is_integer(a.dtype) and a.dtype.itemsize <= 4:
        if isinstance(prim, MatMul) and (quantised := integers.as_bytes(a, b, target)) is not None:
            a, b, correction = quantised
            return _matmul(prim.shape, a, b, target) + correction
        depth = b.shape[-2] if isinstance(prim, MatMul) else b.shape[1] if isinstance(prim, Conv) else 1
        a, b = integers.narrowed(a, b, depth)
    if isinstance(prim, ConvTranspose):
        return conv_transpose(prim, a, b, target)
    return _conv(prim, a, b, target) if isinstance(prim, Conv) else _matmul(prim.shape, a, b, target)


def _matmul(shape: Shape, a: Tensor, b: Tensor, target: Target) -> Tensor:
    axes, (k,) = variables("x", shape[:-1]), variables("k", b.shape[-2:-1])
    index = [0 if length == 1 else axis.dim for axis, length in zip(axes, a.shape)]
    return contract(target, a, tn.unsqueeze(b, -3), axes, (k,), [*index, k.dim])


def _conv(prim: Conv, x: Tensor, w: Tensor, target: Target) -> Tensor:
    (batch, features, *positions), (_, channels, *taps), groups = prim.shape, w.shape, prim.groups
    rank = len(taps)
    n, *spots, group = axes = variables("x", [batch, *positions, groups])
    *offsets, channel = depths = variables("k", [*taps, channels])
    at = [i.dim * s + t.dim * d for i, s, t, d in zip(spots, prim.strides, offsets, prim.dilations)]
    w = tn.reshape(w, [groups, features // groups, channels, *taps])
    w = tn.unsqueeze(tn.transpose(w, [0, *range(3, 3 + rank), 2, 1]), *range(1 + rank))
    index = [n.dim, *at, group.dim * channels + channel.dim]
    y = contract(target, tn.move_axis(x, 1, -1), w, axes, depths, index)
    return tn.move_axis(tn.reshape(y, [batch, *positions, features]), -1, 1)


def _depthwise(prim: Conv, x: Tensor, w: Tensor) -> Tensor:
    """Each channel has its own few taps: a reduction, which is vectorised across channels."""
    (batch, features, *positions), taps = prim.shape, w.shape[2:]
    rank = len(taps)
    patches = tn.unsqueeze(tn.windows(x, taps, prim.strides, prim.dilations), 2)
    patches = tn.transpose(patches, [0, *range(3, patches.rank), 1, 2])
    w = tn.reshape(tn.move_axis(w, 0, -1), [*taps, prim.groups, features // prim.groups])
    sums = tn.reduce_sum(patches * w, range(1 + rank, 1 + 2 * rank))
    return tn.move_axis(tn.reshape(sums, [batch, *positions, features]), -1, 1)


def _selected_rows(a: Tensor, b: Tensor) -> Tensor | None:
    """A one-hot matrix times finite weights picks their rows. An index that matches no column picks zeros."""
    cast, count = a.value.node, b.shape[-2]
    if cast is None or not isinstance(cast.prim, Cast) or cast.inputs[0].dtype != BOOL or b.known is None:
        return None
    test = cast.inputs[0].node
    if test is None or test.prim != Map("eq", a.shape) or b.size != count * b.shape[-1]:
        return None
    keys, labels = sorted(map(Tensor, test.inputs), key=lambda x: x.known is not None)
    if labels.known is None or keys.shape != (*a.shape[:-1], 1) or not dtypes.is_integer(keys.dtype):
        return None
    if not (np.array_equal(labels.known.ravel(), np.arange(int(count))) and np.isfinite(b.known).all()):
        return None
    keys = tn.cast(tn.squeeze(keys, -1), INT64)
    table = tn.pad(tn.reshape(b, b.shape[-2:]), [(0, 1), (0, 0)])
    return tn.gather(table, [tn.where((keys >= 0) & (keys < count), keys, count)])
