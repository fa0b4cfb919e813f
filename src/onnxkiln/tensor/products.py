"""Matrix products and convolutions."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.dims import Size
from onnxkiln.errors import OperandError
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul, Product
from onnxkiln.tensor.core import Tensor, aligned, apply, broadcast_shapes, cast_lazily, same_dtype, widen
from onnxkiln.tensor.shaping import full, reshape, squeeze, unsqueeze, valid_shape, window_counts
from onnxkiln.tensor.trace import require


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `numpy.matmul`."""
    message = "cannot multiply shapes {} and {}"
    require(a.rank > 0 and b.rank > 0, message, a.shape, b.shape)
    require(dims.eq(a.shape[-1], b.shape[-min(b.rank, 2)]), message, a.shape, b.shape)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (reshape(x, (1,) * (len(batch) + 2 - x.rank) + x.shape) for x in (a, b))
    a, b = (aligned(x, batch + x.shape[-2:]) for x in (a, b))
    return _product(MatMul((*batch, a.shape[-2], b.shape[-1])), a, b)


def conv(x: Tensor, w: Tensor, strides: Sequence[int], dilations: Sequence[int], groups: int = 1) -> Tensor:
    """[batch, channels, *lengths] by [features, channels / groups, *taps]. Pad `x` first."""
    _check_window(x, w, strides, dilations, groups)
    fits = dims.all_of(dims.eq(x.shape[1], w.shape[1] * groups), dims.eq(w.shape[0] % groups, 0))
    require(
        fits, "an input of shape {} does not fit weights of shape {} in {} groups", x.shape, w.shape, groups
    )
    shape = (x.shape[0], w.shape[0], *window_counts(x.shape[2:], w.shape[2:], strides, dilations))
    return _product(Conv(shape, tuple(strides), tuple(dilations), groups), x, w)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    crops: Sequence[Size],
    lengths: Sequence[Size],
) -> Tensor:
    """[batch, channels, *positions] by [channels, features / groups, *taps], to [batch, features, *lengths].

    Position `i` and tap `t` add to output position `i * stride + t * dilation - crop`, if there is one.
    """
    _check_window(x, w, strides, dilations, groups)
    fits = dims.all_of(dims.eq(x.shape[1], w.shape[0]), dims.eq(w.shape[0] % groups, 0))
    require(
        fits, "an input of shape {} does not fit weights of shape {} in {} groups", x.shape, w.shape, groups
    )
    require(dims.all_of(*(dims.ge(n, 0) for n in lengths)), "the output would have lengths {}", lengths)
    shape = (x.shape[0], w.shape[1] * groups, *lengths)
    valid_shape(shape)
    return _product(ConvTranspose(shape, tuple(strides), tuple(dilations), groups, tuple(crops)), x, w)


def _check_window(
    x: Tensor, w: Tensor, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> None:
    if x.rank < 3 or x.rank != w.rank:
        raise OperandError(f"expected input and weights of one rank, 3 or more; found {x.rank} and {w.rank}")
    for name, steps in (("strides", strides), ("dilations", dilations)):
        if len(steps) != x.rank - 2 or min(steps) < 1:
            raise OperandError(f"expected {x.rank - 2} positive {name}, found {list(steps)}")
    if groups < 1:
        raise OperandError(f"the number of groups must be positive, not {groups}")


def _product(prim: Product, a: Tensor, b: Tensor) -> Tensor:
    dtype = same_dtype(a, b)
    if dtypes.widened(dtype).kind not in "iuf":
        raise OperandError(f"cannot multiply tensors of {dtype}")
    if a.size == 0 or b.size == 0:
        return full(prim.shape, 0, dtype)
    return cast_lazily(apply(prim, widen(a), widen(b)), dtype)
