"""The table of rules: for each primitive, how its result's cotangent `g` gives an operand's."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxkiln import tensor as tn
from onnxkiln.autodiff import determinant, fourier, moves, products, reductions, scalars
from onnxkiln.base import dtypes
from onnxkiln.ir.control import Read
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ir.elementwise import Cast, Cumulate, Map, Reduce
from onnxkiln.ir.fourier import Fourier
from onnxkiln.ir.graph import Node, Prim
from onnxkiln.ir.indexing import Broadcast, Concat, Gather, Pad, Reshape, Scatter, Slice, Transpose, Windows
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul
from onnxkiln.ir.ordering import Argsort, Suppress
from onnxkiln.ir.overlap import OverlapAdd
from onnxkiln.ir.scalars import SCALARS
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.surrogates import Surrogate

Rule = Callable[[Any, int, Tensor, Tensor, Sequence[Tensor]], Tensor]
"""Takes the primitive, the operand's position, `g`, the result and the operands."""


def _unchanged(prim: Prim, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    return g


_RULES: dict[type[Prim], Rule] = {
    Map: scalars.of_map,
    Cast: _unchanged,
    Surrogate: _unchanged,
    Reshape: _unchanged,
    Transpose: moves.of_transpose,
    Broadcast: moves.of_broadcast,
    Slice: moves.of_slice,
    Pad: moves.of_pad,
    Concat: moves.of_concat,
    Gather: moves.of_gather,
    Scatter: reductions.of_scatter,
    Reduce: reductions.of_reduce,
    Cumulate: reductions.of_cumulate,
    MatMul: products.of_matmul,
    Conv: products.of_conv,
    ConvTranspose: products.of_conv_transpose,
    Windows: products.of_windows,
    OverlapAdd: products.of_overlap_add,
    Determinant: determinant.of_determinant,
    Fourier: fourier.of_fourier,
}


def covers(prim: Prim) -> bool:
    return type(prim) in _RULES


def followed(node: Node) -> range:
    """The operands that a derivative passes through. Against the others, the result is flat but for jumps."""
    match node.prim:
        case Map(op) if SCALARS[op].predicate or op in ("floor", "ceil", "rint"):
            return range(0)
        case Cast(dtype) if dtype == dtypes.BOOL:
            return range(0)
        case Argsort() | Suppress() | Read():
            return range(0)
        case Map("where") | Surrogate():
            return range(1, len(node.inputs))
        case Gather():
            return range(1)
        case Scatter():
            return range(2)
    return range(len(node.inputs))


def pull_back(prim: Prim, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    """A cotangent has its value's shape, and the type that its value's arithmetic is done in."""
    x = xs[position]
    cotangent = _RULES[type(prim)](prim, position, g, y, xs)
    return tn.reshape(tn.cast(cotangent, dtypes.widened(x.dtype)), x.shape)
