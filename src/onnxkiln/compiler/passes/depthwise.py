"""Depthwise convolutions. Each channel has its own few taps, so they are reductions and not products."""

from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, INT32
from onnxkiln.compiler.passes.integers import centred_bytes, magnitude
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.kernels import Conv
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply

_LARGEST_EXACT = 2**24
"""float32 holds every integer up to here."""


@dataclass(frozen=True)
class Whole(Cast):
    """A cast of floats that are known to be integers of the type."""


@rule(Op(Cast, Op(Whole, "x"), dtype=FLOAT32))
def stay_in_floats(match: Match[Cast], x: Tensor) -> Tensor:
    return x


@rule(Op(Cast, Op(Map, Op(Whole, "x"), Constant("bias"), op="add"), dtype=FLOAT32))
def add_in_floats(match: Match[Cast], x: Tensor, bias: Tensor) -> Tensor | None:
    return x + tn.cast(bias, FLOAT32) if magnitude(bias.value) <= _LARGEST_EXACT else None


@rule(Op(Conv, "x", "w"))
def as_reduction(match: Match[Conv], x: Tensor, w: Tensor) -> Tensor | None:
    """It stays a product if one channel has enough features to fill a vector.

    Small integers are summed in float32, which is exact for them, and has a fused multiply-add.
    """
    conv = match.prim
    fills_vectors = dims.ge(w.shape[0], conv.groups * match.target.lanes(w.dtype)) == 1
    if w.shape[1] != 1 or conv.groups == 1 or fills_vectors:
        return None
    taps = dims.bounds(dims.product(w.shape[2:]))[1]
    if w.dtype != INT32 or magnitude(x.value) * magnitude(w.value) * taps > _LARGEST_EXACT:
        return _channels_first(conv, _sums(conv, x, w))
    w = tn.cast(w, FLOAT32)
    if (found := centred_bytes(x)) is not None and found[1].size == 1:
        codes, zero = found
        totals = tn.reshape(tn.reduce_sum(w, range(1, w.rank)), [conv.groups, w.shape[0] // conv.groups])
        sums = _sums(conv, codes, w) - tn.cast(zero, FLOAT32) * totals
    else:
        sums = _sums(conv, x, w)
    return apply(Whole(INT32), _channels_first(conv, sums))


def _sums(conv: Conv, x: Tensor, w: Tensor) -> Tensor:
    """[batch, *positions, channels, features of each], in the type of the weights."""
    taps, rank = w.shape[2:], w.rank - 2
    patches = tn.unsqueeze(tn.windows(x, taps, conv.strides, conv.dilations), 2)
    patches = tn.cast(tn.transpose(patches, [0, *range(3, patches.rank), 1, 2]), w.dtype)
    w = tn.reshape(tn.move_axis(w, 0, -1), [*taps, conv.groups, w.shape[0] // conv.groups])
    return tn.reduce_sum(patches * w, range(1 + rank, 1 + 2 * rank))


def _channels_first(conv: Conv, sums: Tensor) -> Tensor:
    batch, features, *positions = conv.shape
    return tn.move_axis(tn.reshape(sums, [batch, *positions, features]), -1, 1)


RULES = (as_reduction, stay_in_floats, add_in_floats)
