"""Rewrite rules that keep a quantised network in integers.

A quantised file says what to compute in floats, between `dequantize` and `quantize`. These rules give each
layer's codes to within one step of that, without the floats ever being in memory.
"""

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, Array
from onnxkiln.compiler.expr import COSTLY
from onnxkiln.compiler.passes.codes import Codes, beneath_moves, number_in, on_behalf_of, operands, producer
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.dims import Size
from onnxkiln.ir.elementwise import Bitcast, Cast, Map, Reduce
from onnxkiln.ir.graph import Node, Value
from onnxkiln.ir.indexing import Concat, Gather, Pad, View
from onnxkiln.ir.kernels import Conv, ConvTranspose, MatMul, Product
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply

BYTES = (INT8, UINT8)
_DEEPEST_SUM = 2**31 // 255**2
"""Up to here, int32 holds any sum of products of bytes."""
_FARTHEST = 20
"""How many primitives back a rule looks for the codes that a value comes from."""

_QUANTIZED = Op(Map, Op(Map, "x", Constant("scale"), op="div"), "zero", op="quantize")


def depth_of(prim: Product, b: Tensor) -> Size:
    """The most terms in one of a product's sums."""
    if isinstance(prim, MatMul):
        return b.shape[-2]
    return dims.product(b.shape[1:]) if isinstance(prim, Conv) else b.size // b.shape[1]


def column_scales(prim: Product, w: Codes) -> Tensor | None:
    """The scales of the right operand, to broadcast over the result, unless they vary within a sum."""
    if isinstance(prim, MatMul):
        return w.scale if w.is_shared_but_along(*range(w.codes.rank - 2), -1) else None
    if not w.is_shared_but_along(0 if isinstance(prim, Conv) else 1):
        return None
    scales = tn.reshape(w.scale, [w.scale.size])
    if isinstance(prim, ConvTranspose) and scales.size != 1:
        scales = tn.reshape(tn.broadcast_to(scales, [prim.groups, scales.size]), [prim.shape[1]])
    return tn.along(scales, 1, len(prim.shape))


@rule(Op(Product, "a", "b"))
def product_of_codes(match: Match[Product], a: Tensor, b: Tensor) -> Tensor | None:
    """The sums are taken in integers, and scaled afterwards."""
    prim, left = match.prim, Codes.of(a)
    if left is None or (right := Codes.of(b)) is None or dims.le(depth_of(prim, b), _DEEPEST_SUM) != 1:
        return None
    rows = range(a.rank - 1) if isinstance(prim, MatMul) else ()
    if left.codes.dtype not in BYTES or right.codes.dtype not in BYTES or not left.is_shared_but_along(*rows):
        return None
    if (scales := column_scales(prim, right)) is None:
        return None
    return tn.cast(apply(prim, _centred(a), _centred(b)), FLOAT32) * (left.scale * scales)


def _centred(x: Tensor) -> Tensor:
    leaf, move = beneath_moves(x)
    codes, zero, _ = operands(leaf, Map, "dequantize")
    return move(tn.cast(codes, INT32) - tn.cast(zero, INT32), 0)


@rule(_QUANTIZED)
def codes_through_moves(match: Match[Map], x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    """Whatever only moves or selects elements does so on the codes: Concat, Resize, MaxPool and the like."""
    node = producer(x)
    if node is None or x.shape != match.prim.shape or not _is_per_tensor(scale, zero) or not _is_moved(x):
        return None
    scale, zero = tn.reshape(scale, []), tn.reshape(zero, [])
    if found := operands(x, Map, "dequantize"):
        codes, *own = found
        is_same = codes.dtype == zero.dtype and [*map(number_in, own)] == [number_in(zero), number_in(scale)]
        return codes if is_same and codes.shape == x.shape else None
    moved = map(Tensor, node.inputs)
    with on_behalf_of(node):
        return apply(node.prim, *(tn.quantize(y / scale, zero) if y.dtype == FLOAT32 else y for y in moved))


def _is_per_tensor(scale: Tensor, zero: Tensor) -> bool:
    """The range leaves out scales with which a code's value could overflow, or lose digits."""
    return 2.0**-100 < (number_in(scale) or 0) < 2.0**100 and number_in(zero) is not None


def _is_moved(x: Tensor, reach: int = _FARTHEST) -> bool:
    """Whether each element is that of a `dequantize`, or a constant."""
    if (node := x.value.node) is None or not reach:
        return False
    if operands(x, Map, "dequantize"):
        return _is_per_tensor(Tensor(node.inputs[2]), Tensor(node.inputs[1]))
    selects = isinstance(node.prim, Reduce) and node.prim.op in ("min", "max")
    if not (selects or isinstance(node.prim, View | Pad | Concat | Gather)):
        return False
    floats = (Tensor(each) for each in node.inputs if each.dtype == FLOAT32)
    return all(
        not np.isnan(y.numpy()).any() if y.value.is_constant else _is_moved(y, reach - 1) for y in floats
    )


@rule(Op(Map, "steps", Constant("zero"), op="quantize"))
def activation_by_table(match: Match[Map], steps: Tensor, zero: Tensor) -> Tensor | None:
    """A costly function of one byte has only 256 results."""
    tabulator = _Tabulator()
    values = tabulator.values_of(steps.value, _FARTHEST) if zero.size == 1 else None
    source, costly = tabulator.source, tabulator.costly
    if values is None or costly is None or source is None or source.shape != match.prim.shape:
        return None
    table = tn.quantize(tn.constant(values), tn.reshape(zero, []))
    indices = tn.cast(tn.bitcast(Tensor(source), UINT8), INT64)
    with on_behalf_of(costly):
        return apply(Gather(source.shape, 0), table, indices)


class _Tabulator:
    """Evaluates an elementwise function for all the bit patterns of the one byte that it depends on."""

    def __init__(self) -> None:
        self.source: Value | None = None
        self.costly: Node | None = None
        """What makes a table worth having."""
        self._done: dict[Value, Array | None] = {}

    def values_of(self, value: Value, reach: int) -> Array | None:
        if value not in self._done:
            self._done[value] = self._compute(value, reach) if reach else None
        return self._done[value]

    def _compute(self, value: Value, reach: int) -> Array | None:
        x, node = Tensor(value), value.node
        if value.is_constant:
            return x.numpy().reshape(()) if value.size == 1 else None
        match operands(x, Gather):
            case [table, indices] if table.value.is_constant and table.shape == (256,):
                self.costly, at = node, self.values_of(indices.value, reach - 1)
                return None if at is None else table.numpy()[at]
        if value.dtype in BYTES and not operands(x, Bitcast):
            self.source = self.source or value
            return np.arange(256, dtype=UINT8).view(value.dtype) if self.source is value else None
        if node is None or not isinstance(node.prim, Map | Cast | Bitcast):
            return None
        if isinstance(node.prim, Map) and node.prim.op in COSTLY:
            self.costly = node
        found = [array for each in node.inputs if (array := self.values_of(each, reach - 1)) is not None]
        with np.errstate(all="ignore"):
            return (
                np.asarray(node.prim.compute(*found), value.dtype) if len(found) == len(node.inputs) else None
            )


@rule(_QUANTIZED)
def requantize(match: Match[Map], x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    """The division joins the scales of what comes before. A float that is fed is still divided."""
    if not _is_per_tensor(scale, zero) or not _comes_from_integers(x, _FARTHEST):
        return None
    return tn.quantize(_divided(x, scale), zero)


def _comes_from_integers(x: Tensor, reach: int) -> bool:
    node = x.value.node
    if operands(x, Map, "dequantize") or any(dtypes.is_integer(y.dtype) for y in operands(x, Cast)):
        return True
    if node is None or not reach or not isinstance(node.prim, Map | View | Reduce | Pad):
        return False
    varying = [Tensor(each) for each in node.inputs if not each.is_constant]
    return bool(varying) and _comes_from_integers(varying[0], reach - 1)


def _divided(x: Tensor, divisor: Tensor) -> Tensor:
    """`x / divisor`, folded into the constants that `x` is made with. The divisor is positive."""
    node = x.value.node
    op = node.prim.op if node is not None and isinstance(node.prim, Map) else None
    match op, operands(x, Map, op):
        case _ if x.value.is_constant:
            return x / divisor
        case "dequantize", [codes, zero, scale]:
            return tn.dequantize(codes, zero, scale / divisor)
        case "mul", [y, factor] if factor.value.is_constant:
            return y * (factor / divisor)
        case "add", [y, bias] if (steps := _in_steps(bias, y)) is not None:
            sums, factor = operands(y, Map, "mul")
            return (sums + steps) * (factor / divisor)
        case "add" | "sub" | "min" | "max", [a, b] if node and all(map(_has_a_scale, (a, b))):
            with on_behalf_of(node):
                return apply(node.prim, _divided(a, divisor), _divided(b, divisor))
    return x * (1 / divisor)


def _has_a_scale(x: Tensor) -> bool:
    return x.value.is_constant or any(operands(x, Map, op) for op in ("dequantize", "add", "max", "mul"))


def _in_steps(bias: Tensor, scaled: Tensor) -> Tensor | None:
    """A bias as a whole number of the steps that it is added to, which is how quantisers store it."""
    found = operands(scaled, Map, "mul")
    if not (found and found[1].value.is_constant and bias.value.is_constant):
        return None
    with np.errstate(all="ignore"):
        steps = bias.numpy().astype(np.float64) / found[1].numpy()
        is_whole = np.abs(steps - np.rint(steps)) <= 2.0**-21 * np.abs(steps)
    return tn.constant(np.rint(steps), FLOAT32) if (is_whole & (np.abs(steps) < 2**31)).all() else None


RULES = (product_of_codes, codes_through_moves, activation_by_table, requantize)
