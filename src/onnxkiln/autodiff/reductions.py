"""Rules for the primitives that combine elements. Those that tie for an extreme share its cotangent."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.autodiff.moves import padded_on
from onnxkiln.base.dtypes import INT64
from onnxkiln.dims import Size
from onnxkiln.ir.elementwise import Cumulate, Reduce
from onnxkiln.ir.indexing import Scatter
from onnxkiln.tensor import Item, Tensor


def of_reduce(prim: Reduce, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    (x,), g = xs, tn.unsqueeze(g, *prim.axes)
    if prim.op == "add":
        return tn.broadcast_to(g, x.shape)
    if prim.op == "mul":
        return g * _product_of_others(x, prim.axes)
    wins = _equal(x, tn.unsqueeze(y, *prim.axes))
    return tn.where(wins, g / tn.reduce_sum(tn.cast(wins, g.dtype), prim.axes, keepdims=True), 0)


def _equal(x: Tensor, extreme: Tensor) -> Tensor:
    return tn.equal(x, extreme) | tn.is_nan(x)


def _product_of_others(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Without dividing, so that a zero does no harm."""
    axis, *rest = axes
    others = _product_before(x, axis) * tn.flip(_product_before(tn.flip(x, axis), axis), axis)
    return others * _product_of_others(tn.reduce_prod(x, axis, keepdims=True), rest) if rest else others


def _product_before(x: Tensor, axis: int) -> Tensor:
    return _delayed(tn.cumulate("mul", x, axis), axis)


def _delayed(products: Tensor, axis: int) -> Tensor:
    return tn.narrow(padded_on(products, axis, 1, 0, fill=1), axis, 0, products.shape[axis])


def of_cumulate(prim: Cumulate, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    (x,), axis = xs, prim.axis
    n = x.shape[axis]
    if prim.op == "add":
        return tn.flip(tn.cumulate("add", tn.flip(g, axis), axis), axis)
    if prim.op != "mul":
        latest = tn.cumulate("max", tn.where(_equal(x, y), tn.along(tn.iota(n), axis, x.rank), 0), axis)
        return tn.scatter(tn.full(x.shape, 0, g.dtype), tn.element_indices(latest, axis), g, "add")

    def step(counter: Size, states: list[Item]) -> tuple[None, list[Item], list[Tensor]]:
        total = states[0] + tn.at(g, axis, n - 1 - counter)
        return None, [total * tn.at(x, axis, n - 1 - counter)], [total]

    _, (totals,) = tn.loop(n, None, [tn.full(x.shape[:axis] + x.shape[axis + 1 :], 0, g.dtype)], step)
    return tn.move_axis(tn.flip(totals, 0), 0, axis) * _delayed(y, axis)


def of_scatter(prim: Scatter, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    x, updates, *indices = xs

    def seen(whole: Tensor) -> Tensor:
        """A tensor like the result, at the places of the operand's elements."""
        return tn.gather(whole, indices) if position else whole

    def combined(parts: Sequence[Tensor], combiner: str) -> Tensor:
        return tn.scatter(parts[0], indices, parts[1], combiner)

    if prim.combiner == "add":
        return seen(g)
    if prim.combiner is None and position == 0:
        return tn.scatter(g, indices, tn.scalar(0, g.dtype))
    if prim.combiner is None:
        return tn.where(_is_last(x, updates, indices), seen(g), 0)
    if prim.combiner != "mul":
        wins = [_equal(x, y), _equal(updates, tn.gather(y, indices))]
        return tn.where(wins[position], seen(g / combined([tn.cast(w, g.dtype) for w in wins], "add")), 0)
    # The product of the others, with the zeros counted apart. A lone zero stays a factor, for its derivative.
    are_zero = [tn.equal(part, 0) for part in (x, updates)]
    factors = [tn.where(is_zero, 1, part) for is_zero, part in zip(are_zero, xs)]
    zeros = [tn.where(is_zero, part, 0) for is_zero, part in zip(are_zero, xs)]
    counts = [tn.cast(is_zero, INT64) for is_zero in are_zero]
    count, zero = (seen(combined(parts, "add")) - parts[position] for parts in (counts, zeros))
    others = seen(g * combined(factors, "mul")) / factors[position]
    return others * tn.where(count > 1, 0, tn.where(count > 0, zero, 1))


def _is_last(x: Tensor, updates: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """For each update, whether no later one overwrites it."""
    shape = updates.shape[: indices[0].rank]
    numbers = tn.reshape(tn.iota(dims.product(shape)), shape)
    last = tn.scatter(tn.full(x.shape[: len(indices)], 0, INT64), indices, numbers)
    return tn.unsqueeze(tn.equal(tn.gather(last, indices), numbers), *range(len(shape), updates.rank))
