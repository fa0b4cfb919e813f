"""Matrix products and determinants."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT64, INT64
from onnxkiln.dims import Size
from onnxkiln.errors import OperandError
from onnxkiln.ir.determinant import Determinant
from onnxkiln.ops.broadcasting import exactly, fitted
from onnxkiln.ops.registry import op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply

op("MatMul")(tn.matmul)


def _require_rank(name: str, x: Tensor, rank: int) -> None:
    if x.rank != rank:
        raise OperandError(f"{name} has shape {list(x.shape)}; expected rank {rank}")


def _swapped(x: Tensor, flag: int) -> Tensor:
    return tn.move_axis(x, -1, -2) if flag and x.rank > 1 else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    # Through int64, a negative factor wraps around for the unsigned types.
    return x * (factor if dtypes.is_float(x.dtype) else tn.scalar(tn.constant(factor, INT64), x.dtype))


@op("Gemm", since=29, widen=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    _require_rank("B", b, 2)
    y = tn.matmul(_swapped(a, transA), _swapped(b, transB))
    if dtypes.is_integer(y.dtype) and not all(f.is_integer() and abs(f) < 2**63 for f in (alpha, beta)):
        y = tn.cast(y, FLOAT64)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y += _scaled(tn.cast(fitted(c, y.shape), y.dtype), beta)
    return tn.cast(y, a.dtype)


@op("Gemm", since=7, widen=True)
def gemm_7(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    _require_rank("A", a, 2)
    return gemm(a, b, c, **attributes)


@op("Gemm", widen=True)
def gemm_1(a: Tensor, b: Tensor, c: Tensor, *, broadcast: int = 0, **attributes: Any) -> Tensor:
    y = gemm_7(a, b, c, **attributes)
    if not broadcast and attributes.get("beta") != 0:
        exactly("without broadcast=1, C", c, y.shape)
    return y


def _iterate(
    count: Size, states: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> Sequence[Tensor]:
    """The states after `states = step(i, *states)` for each `i` below `count`."""
    if count == 0:  # a loop would still trace the step, which has nothing to index
        return states
    return tn.loop(count, None, states, lambda i, current: (None, step(i, *current), []))[0]


@op("GroupedMatMul", since=29, widen=True)
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    """One product for each group, over just the tokens that chose it."""
    for name, operand, rank in (("input", x, 2), ("weights", weights, 3), ("group_indices", groups, 2)):
        _require_rank(name, operand, rank)
    weights = _swapped(weights, transB)
    count, depth, width = weights.shape
    tokens = tn.agreed("the rows of input and of group_indices", x.shape[0], groups.shape[0])
    tn.agreed("the contracted lengths of input and of weights", x.shape[1], depth)
    bias = None if bias is None else exactly("bias", bias, (count, width))
    choices = tn.flatten(tn.cast(groups, INT64))
    tn.require_all((choices >= 0) & (choices < count), "a group index is out of range")

    def serve(group: Size, y: Tensor) -> list[Tensor]:
        slots = tn.nonzero(tn.equal(choices, group))
        rows = tn.matmul(tn.gather(x, [slots / groups.shape[1]]), tn.at(weights, 0, group))
        return [tn.scatter(y, [slots], rows if bias is None else rows + tn.at(bias, 0, group))]

    (y,) = _iterate(count, [tn.full([choices.size, width], 0, x.dtype)], serve)
    return tn.reshape(y, [tokens, groups.shape[1], width])


@op("Det", since=11)
def det(x: Tensor) -> Tensor:
    square = x.rank >= 2 and dims.eq(x.shape[-2], x.shape[-1])
    tn.require(square, "expected square matrices, found shape {}", x.shape)
    if not dtypes.is_float(x.dtype):
        raise OperandError(f"expected matrices of floats, found {dtypes.NAMES[x.dtype]}")
    batch, n = dims.product(x.shape[:-2]), tn.agreed("the matrices' sides", *x.shape[-2:])
    products = apply(Determinant(), tn.reshape(tn.widen(x), [batch, n, n]))
    return tn.reshape(tn.cast_lazily(products, x.dtype), x.shape[:-2])
