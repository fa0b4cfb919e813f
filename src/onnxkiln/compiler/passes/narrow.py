"""Weights that stay narrower than the float32 that they are used in."""

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT16, FLOAT32, INT8, INT32, Array, DType
from onnxkiln.compiler.passes.codes import Codes, beneath_moves, operands
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.compiler.passes.quantized import BYTES, column_scales
from onnxkiln.compiler.target import Target
from onnxkiln.ir import constants
from onnxkiln.ir.elementwise import Cast
from onnxkiln.ir.kernels import Product
from onnxkiln.ir.slabs import slabs_of
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply

_SAMPLE = 256


def stored_form(w: Tensor, target: Target) -> Tensor:
    """Constant float32 weights in the type that the model has them in.

    Those that come from memory in each run also take a 16-bit type that happens to hold them all exactly.
    """
    leaf, move = beneath_moves(w)
    for source in operands(leaf, Cast):
        if source.dtype == INT8 or dtypes.is_half(source.dtype):
            return move(source, 0)
    if int(w.value.nbytes) <= target.cached_weight_bytes:
        return w
    if (recipe := leaf.value.recipe) and isinstance(recipe.prim, constants.Stored):
        if exact_half(recipe.prim.read(0, min(_SAMPLE, int(leaf.size)))) is None:
            return w  # without having read the rest
    elif leaf.value.data is None or exact_half(leaf.value.data.flat[:_SAMPLE]) is None:
        return w
    found = {exact_half(part) for part in slabs_of(leaf.value) or [leaf.numpy()]}
    dtype = found.pop()
    return w if found or dtype is None else move(tn.cast(leaf, dtype), 0)


def exact_half(x: Array) -> DType | None:
    """A 16-bit type that holds each of these float32 numbers."""
    if not (x.view(np.uint32) << 16).any():
        return dtypes.BY_NAME["bfloat16"]
    with np.errstate(over="ignore"):
        return FLOAT16 if np.array_equal(x.astype(FLOAT16), x) else None


@rule(Op(Product, "x", Constant("w")))
def scale_after_the_product(match: Match[Product], x: Tensor, w: Tensor) -> Tensor | None:
    """Floats times int8 weights that have one scale for each column."""
    found = Codes.of(w)
    if (
        found is None
        or found.codes.dtype not in BYTES
        or (scales := column_scales(match.prim, found)) is None
    ):
        return None
    if not _fits_int8(found) or not np.isfinite(scales.numpy()).all():
        return None
    centred = tn.cast(found.codes, INT32) - tn.cast(found.zero, INT32)
    return apply(match.prim, x, tn.cast(tn.cast(centred, INT8), FLOAT32)) * scales


def _fits_int8(w: Codes) -> bool:
    """Whether the codes do, less their zero points. Symmetric weights need not be read for that."""
    zero = w.zero.numpy()
    if w.codes.dtype == INT8 and not zero.any():
        return True
    centred = np.subtract(w.codes.numpy(), zero, dtype=np.int16)
    return bool(centred.min() >= -128 and centred.max() <= 127)
