"""The lowering pass: every matrix product and convolution becomes `Contract`s."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32
from onnxkiln.compiler.passes import integers, narrow, unpacked
from onnxkiln.compiler.passes.blocks import product_in_blocks
from onnxkiln.compiler.passes.contraction import contract, variables
from onnxkiln.compiler.passes.patterns import Match, Op, apply_rules, rule
from onnxkiln.compiler.passes.quantized import depth_of
from onnxkiln.compiler.passes.sliding import choose_sliding, conv_by_sliding
from onnxkiln.compiler.passes.transposed import conv_transpose
from onnxkiln.compiler.passes.winograd import conv_by_winograd
from onnxkiln.compiler.target import Target
from onnxkiln.ir.graph import Region
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul, Product
from onnxkiln.tensor import Tensor

_SHALLOWEST_NARROW = 16
"""The least depth, for one tap, at which weights are expanded as they are used."""
_DEEPEST_NARROW = 1 << 16
"""Their chunks' sums are added up plainly, which is accurate for so many."""


def lower_products(root: Region, target: Target) -> Region:
    rules = (product_in_blocks, _fed_operand, conv_by_sliding, conv_by_winograd, _any_product)
    return apply_rules(rules, choose_sliding(root, target), target)


@rule(Op(MatMul, "a", "b"))
def _fed_operand(match: Match[MatMul], a: Tensor, b: Tensor) -> Tensor | None:
    """Each run decides, from its number of rows, whether the right operand is worth packing."""
    is_few = unpacked.has_few_rows(match.prim, b)
    if not isinstance(is_few, dims.Dim) or not unpacked.is_worth_a_branch(match.prim, b):
        return None
    (result,) = tn.cond(
        tn.from_sizes([is_few]) > 0,
        lambda: [unpacked.product_in_place(a, b)],
        lambda: [_matmul(match.prim, a, b, match.target)],
    )
    assert isinstance(result, Tensor)
    return result


@rule(Op(Product, "a", "b"))
def _any_product(match: Match[Product], a: Tensor, b: Tensor) -> Tensor:
    prim, target, dtype = match.prim, match.target, a.dtype
    corrections: tuple[Tensor, ...] = ()
    if dtypes.is_integer(dtype) and dtype.itemsize <= 4:
        a, b, corrections = integers.narrow_operands(prim, a, b, target)
    elif dtype == FLOAT32 and b.value.is_constant and _suits_narrow_weights(prim, b):
        b = narrow.stored_form(b, target)
    if isinstance(prim, ConvTranspose):
        y = conv_transpose(prim, a, b, target)
    else:
        y = _conv(prim, a, b, target) if isinstance(prim, Conv) else _matmul(prim, a, b, target)
    return tn.cast(sum(corrections, y), dtype)


def _suits_narrow_weights(prim: Product, b: Tensor) -> bool:
    run = (
        b.shape[0] // prim.groups
        if isinstance(prim, ConvTranspose)
        else b.shape[1 if isinstance(prim, Conv) else -2]
    )
    return int(run) >= _SHALLOWEST_NARROW and int(depth_of(prim, b)) <= _DEEPEST_NARROW


def _matmul(prim: Product, a: Tensor, b: Tensor, target: Target) -> Tensor:
    axes, (k,) = variables("x", prim.shape[:-1]), variables("k", b.shape[-2:-1])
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
