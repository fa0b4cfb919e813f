"""Products of so few rows that packing their right operand would cost more than using it."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, FLOAT64
from onnxkiln.dims import Size
from onnxkiln.ir.indexing import View
from onnxkiln.ir.kernels import MatMul
from onnxkiln.tensor import Tensor

_FEW_ROWS = 2


def has_few_rows(prim: MatMul, b: Tensor) -> Size:
    """A truth value. Weights are packed once, when the model is compiled, so for them it is false."""
    if b.value.is_constant or b.dtype not in (FLOAT32, FLOAT64):
        return 0
    repeats = (length for length, own in zip(prim.shape[:-2], b.shape) if own == 1)
    return dims.le(dims.product(repeats) * prim.shape[-2], _FEW_ROWS)


def is_worth_a_branch(prim: MatMul, b: Tensor) -> bool:
    """For single queries against what the caller gives. Elsewhere a branch would stop tile fusion."""
    source = b.value
    while source.node is not None and isinstance(source.node.prim, View):
        source = source.node.inputs[0]
    is_table = len(prim.shape) == 2 and dims.symbols_of(prim.shape[0]).isdisjoint(dims.symbols_of(*b.shape))
    return source.node is None and (is_table or dims.le(prim.shape[-2], _FEW_ROWS) == 1)


def product_in_place(a: Tensor, b: Tensor) -> Tensor:
    """As a reduction, which follows whichever axis of `b` is a run in memory."""
    return tn.reduce_sum(tn.unsqueeze(a, -1) * tn.unsqueeze(b, -3), -2)
