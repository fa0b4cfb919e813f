"""The determinant's derivative, which is the matrix of cofactors."""

from collections.abc import Sequence

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT64
from onnxkiln.dims import Size
from onnxkiln.ir.determinant import Determinant
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.core import apply


def of_determinant(prim: Determinant, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    x = tn.cast(xs[0], FLOAT64)
    (cofactors,) = tn.cond(
        tn.reduce_max(tn.equal(y, 0)),
        lambda: [_by_definition(x)],
        lambda: [tn.unsqueeze(y, 1, 2) * tn.move_axis(_inverse(x), 1, 2)],
    )
    return tn.unsqueeze(g, 1, 2) * tn.reshape(cofactors, x.shape)


def _identity(n: Size) -> Tensor:
    return tn.cast(tn.equal(tn.unsqueeze(tn.iota(n), 1), tn.iota(n)), FLOAT64)


def _inverse(x: Tensor) -> Tensor:
    """Gauss-Jordan elimination with partial pivoting, on [count, n, n]."""
    count, n, _ = x.shape
    rows = tn.reshape(tn.iota(n), [1, n, 1])

    def eliminate(k: Size, states: list[Item]) -> tuple[None, list[Item], list[Tensor]]:
        (both,) = states
        best = tn.argmax(tn.where(rows >= k, abs(tn.narrow(both, 2, k, 1)), -1), 1, keepdims=True)
        top = tn.take_along(both, tn.broadcast_to(best, [count, 1, 2 * n]), 1)
        both = tn.where(tn.equal(rows, best), tn.narrow(both, 1, k, 1), both)
        top = top / tn.narrow(top, 2, k, 1)
        return None, [tn.where(tn.equal(rows, k), top, both - tn.narrow(both, 2, k, 1) * top)], []

    (both,), _ = tn.loop(n, None, [tn.concat([x, tn.broadcast_to(_identity(n), x.shape)], 2)], eliminate)
    return tn.narrow(both, 2, n, n)


def _by_definition(x: Tensor) -> Tensor:
    """For singular matrices: cofactor `i, j` is the determinant with row `i` replaced by unit vector `j`."""
    count, n, _ = x.shape

    def of_row(i: Size, _: list[Item]) -> tuple[None, list[Item], list[Tensor]]:
        is_replaced = tn.unsqueeze(tn.equal(tn.iota(n), i), 1)
        matrices = tn.where(is_replaced, tn.unsqueeze(_identity(n), 1), tn.unsqueeze(x, 1))
        determinants = apply(Determinant(), tn.reshape(matrices, [count * n, n, n]))
        return None, [], [tn.reshape(determinants, [count, n])]

    _, (cofactors,) = tn.loop(n, None, [], of_row)
    return tn.move_axis(cofactors, 0, 1)
