"""The lowering pass: every matrix product and convolution becomes `Contract`s."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT32
from onnxkiln.compiler.passes import integers, unpacked
from onnxkiln.compiler.passes.contraction import contract, variables
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, apply_rules, rule
from onnxkiln.compiler.passes.transposed import conv_transpose
from onnxkiln.compiler.passes.winograd import conv_by_winograd
from onnxkiln.compiler.target import Target
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.graph import Region
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul, Product
from onnxkiln.tensor import Tensor

_WIDENED = Op(Cast, "x", dtype=INT32)


def lower_products(root: Region, target: Target) -> Region:
    return apply_rules((_centred_bytes, _bytes, _fed_operand, conv_by_winograd, _any_product), root, target)


@rule(Op(MatMul, Op(Map, _WIDENED, "zero", op="sub"), Constant("w")))
def _centred_bytes(match: Match[MatMul], x: Tensor, zero: Tensor, w: Tensor) -> Tensor | None:
    is_for_each_row = zero.shape[-1:] in ((), (1,)) and x.shape == (*match.prim.shape[:-1], w.shape[-2])
    if not is_for_each_row or (operands := integers.as_bytes(x, zero, w, match.target)) is None:
        return None
    a, b, correction = operands
    return _matmul(match.prim, a, b, match.target) + correction


@rule(Op(MatMul, _WIDENED, Constant("w")))
def _bytes(match: Match[MatMul], x: Tensor, w: Tensor) -> Tensor | None:
    return _centred_bytes.function(match, x, tn.constant(0, INT32), w)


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
    if dtypes.is_integer(dtype) and dtype.itemsize <= 4:
        depth = b.shape[-2] if isinstance(prim, MatMul) else b.shape[1] if isinstance(prim, Conv) else 1
        a, b = integers.narrow_operands(a, b, depth)
    if isinstance(prim, ConvTranspose):
        return tn.cast(conv_transpose(prim, a, b, target), dtype)
    return tn.cast(
        _conv(prim, a, b, target) if isinstance(prim, Conv) else _matmul(prim, a, b, target), dtype
    )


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
