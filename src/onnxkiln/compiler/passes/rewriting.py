"""The rewrite pass: rules that replace some primitives by cheaper ones. `RULES`, at the end, lists them."""

import math

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, INT64
from onnxkiln.compiler.passes import decoding, depthwise, embeddings, layers, narrow, quantized, unpacked
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, apply_rules, rule
from onnxkiln.compiler.passes.subnormals import scale_out_subnormals
from onnxkiln.compiler.target import Target
from onnxkiln.ir.elementwise import Cast, Map, Reduce
from onnxkiln.ir.graph import Region
from onnxkiln.ir.indexing import Windows
from onnxkiln.ir.kernels import ConvTranspose, MatMul
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.scalars import sum_type
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.shaping import first_windows

_LARGE_WINDOW = 16
_DEEP_ENOUGH = 8
"""The channels at which multiplying costs more than storing each tap's sums and adding them up."""


def rewrite(root: Region, target: Target) -> Region:
    if target.is_microcontroller:  # a layer is matched at its end, before other rules take its product apart
        root = apply_rules((*quantized.RULES, layers.whole_layer), root, target)
    return apply_rules(RULES, root, target)


@rule(Op(ConvTranspose, "x", "w"))
def few_features_by_overlap_add(match: Match[ConvTranspose], x: Tensor, w: Tensor) -> Tensor | None:
    """A feature or two would leave most lanes idle. Here positions fill them; taps are added after."""
    conv, lanes = match.prim, match.target.lanes(w.dtype)
    crops = tuple(crop for crop in conv.crops if isinstance(crop, int) and crop >= 0)
    (batch, features, *lengths), (channels, own, *taps) = conv.shape, w.shape
    depth, is_even = channels // conv.groups, all(k % s == 0 for k, s in zip(taps, conv.strides))
    columns = own * (math.prod(conv.strides) if is_even else 1)
    is_narrow = dims.all_of(dims.le(2 * columns, lanes), dims.ge(depth, _DEEP_ENOUGH))
    if w.dtype != FLOAT32 or is_narrow != 1 or len(crops) < len(taps) or dims.product(taps) == 1:
        return None
    rows = tn.move_axis(tn.reshape(w, [conv.groups, depth, own * dims.product(taps)]), 1, 2)
    windows = tn.matmul(rows, tn.reshape(x, [batch, conv.groups, depth, dims.product(x.shape[2:])]))
    total = sum_type(w.dtype, dims.bounds(dims.product(taps))[1])
    prim = OverlapAdd((batch * features, *lengths), total, conv.strides, conv.dilations, crops)
    y = apply(prim, tn.reshape(windows, [batch * features, *taps, *x.shape[2:]]))
    return tn.cast(tn.reshape(y, conv.shape), w.dtype)


@rule(Op(MatMul, Op(Cast, Op(Map, "keys", Constant("labels"), op="eq")), Constant("w")))
def one_hot_product_as_gather(match: Match[MatMul], keys: Tensor, labels: Tensor, w: Tensor) -> Tensor | None:
    """A one-hot matrix times finite weights picks their rows. A key that matches no column picks zeros."""
    count = w.shape[-2]
    if w.size != count * w.shape[-1] or not dtypes.is_integer(keys.dtype):
        return None
    if keys.shape != (*match.prim.shape[:-1], 1) or labels.shape[-1:] != (count,):
        return None
    if not (np.array_equal(labels.numpy().ravel(), np.arange(int(count))) and np.isfinite(w.numpy()).all()):
        return None
    keys = tn.cast(tn.squeeze(keys, -1), INT64)
    table = tn.pad(tn.reshape(w, w.shape[-2:]), [(0, 1), (0, 0)])
    return tn.gather(table, [tn.where((keys >= 0) & (keys < count), keys, count)])


@rule(Op(MatMul, "a", "b"))
def one_column_as_reduction(match: Match[MatMul], a: Tensor, b: Tensor) -> Tensor | None:
    """One column would leave all lanes but one idle. In a reduction, the depth fills them."""
    if b.shape[-1] != 1 or dims.ge(b.shape[-2], 2 * match.target.lanes(b.dtype)) != 1:
        return None
    return tn.reduce_sum(a * tn.move_axis(b, -1, -2), -1, keepdims=True)


_SOFTPLUS = Op(
    Map,
    Op(Map, "x", Constant("floor"), op="max"),
    Op(Map, Op(Map, Op(Map, Op(Map, "x", op="abs"), op="neg"), op="exp"), op="log1p"),
    op="add",
)


@rule(Op(Map, _SOFTPLUS, op="tanh"))
def tanh_of_softplus_as_ratio(match: Match[Map], x: Tensor, floor: Tensor) -> Tensor | None:
    """Mish, as it is exported before opset 18. This spares a `tanh` and a `log1p`.

    tanh(log(1 + e)) is a ratio of polynomials in e. It rounds to 1 from x = 20 on, long before they overflow.
    """
    if floor.size != 1 or floor.numpy().item() != 0:
        return None
    e = tn.exp(tn.minimum(x, 20))
    n = e * (e + 2)
    return n / (n + 2)


@rule(Op(MatMul, "a", "b"))
def few_rows_as_reduction(match: Match[MatMul], a: Tensor, b: Tensor) -> Tensor | None:
    """A step of a decoder uses each key and value once, so they are read where they are, and not packed."""
    return unpacked.product_in_place(a, b) if unpacked.has_few_rows(match.prim, b) == 1 else None


@rule(Op(Reduce, "windows"))
def large_windows_by_axis(match: Match[Reduce], windows: Tensor) -> Tensor | None:
    """A pool of 5 by 5 takes 10 operations for each result, and not 25, if neighbours share their columns."""
    node, reduction = windows.value.node, match.prim
    if node is None or not isinstance(view := node.prim, Windows):
        return None
    x, rank = Tensor(node.inputs[0]), len(view.strides)
    counts, taps = view.shape[-2 * rank : -rank], view.shape[-rank:]
    overlaps = all(dims.gt(n, step) == 1 for n, step in zip(taps, view.strides))
    if rank < 2 or not overlaps or dims.ge(dims.product(taps), _LARGE_WINDOW) != 1:
        return None
    if reduction.axes != tuple(range(x.rank, x.rank + rank)):
        return None
    for axis in range(rank):
        lengths = [counts[i] if i == axis else length for i, length in enumerate(x.shape[-rank:])]
        line = [taps[i] if i == axis else 1 for i in range(rank)]
        strides = [view.strides[i] if i == axis else 1 for i in range(rank)]
        x = apply(reduction, first_windows(x, lengths, line, strides, view.dilations))
    return x


RULES = (
    *quantized.RULES,
    embeddings.gather_before_expanding,
    scale_out_subnormals,
    *depthwise.RULES,
    narrow.scale_after_the_product,
    few_features_by_overlap_add,
    one_hot_product_as_gather,
    one_column_as_reduction,
    few_rows_as_reduction,
    decoding.branch_for_one_query,
    large_windows_by_axis,
    tanh_of_softplus_as_ratio,
)
