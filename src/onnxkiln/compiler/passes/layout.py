"""Choose the order of each value's axes in memory, and so the order of the loops that compute it.

A value keeps the order of the operand it mostly comes from. Products write their columns last, so
a network of convolutions stays channel-last from end to end, and no rule has to say so. Padding makes
a copy anyway, so on the way to a product it already puts last the axis that the product sums over.
"""

from collections.abc import Sequence

from onnxkiln.compiler.indices import SourceIndex, typical
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.compiler.passes.parts import Tiled
from onnxkiln.ir.elementwise import Bitcast, Cast, Map, Reduce
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Concat, Gather, Pad, Scatter, View, Windows
from onnxkiln.ir.kernels import Conv, ConvTranspose

Strides = tuple[float, ...]

_FEWEST_CHANNELS = 8
"""With fewer, vectors are better spent along a row of pixels."""


class Layouts:
    def __init__(self, region: Region) -> None:
        self._strides: dict[Value, Strides] = {}
        wanted = _wanted_last(region)
        for node in region.walk():
            if len(node.outputs) == 1 and (strides := self._inherited(node)) is not None:
                (value,) = node.outputs
                self._strides[value] = strides
                if not isinstance(node.prim, View):
                    last = wanted.get(value) if isinstance(node.prim, Pad) else None
                    order = sorted(self.order(value), key=lambda axis: axis == last)
                    self._strides[value] = _dense(value, order)

    def order(self, value: Value) -> list[int]:
        """The axes, outermost first. One with no stride of its own follows the axis before it."""
        keys, key = [], float("inf")
        for step in self._of(value):
            keys.append(key := step or key)
        return sorted(range(len(keys)), key=lambda axis: -keys[axis])

    def _of(self, value: Value) -> Strides:
        return self._strides.get(value) or _dense(value, range(len(value.shape)))

    def _inherited(self, node: Node) -> Strides | None:
        (value,) = node.outputs
        rank = len(value.shape)
        match node.prim:
            case View():
                units = [tuple(int(a == axis) for a in range(rank)) for axis in range(rank + 1)]
                steps = self._of(node.inputs[0])
                *moved, origin = (
                    sum(typical(i) * step for i, step in zip(SourceIndex.of(node)(unit), steps))
                    for unit in units
                )
                return tuple(0 if n == 1 else abs(at - origin) for n, at in zip(value.shape, moved))
            case Map() | Concat():
                leader = max(reversed(node.inputs), key=self._authority)
                steps = self._of(leader)
                whole = sum(map(bool, steps)) == sum(length != 1 for length in value.shape)
                return (0,) * (rank - len(steps)) + steps if whole else None
            case Tiled(order=order):
                return _dense(value, order)
            case Conv() | ConvTranspose():  # as it will most likely be, once it is lowered
                return _dense(value, [0, *range(2, rank), 1])
            case Cast() | Bitcast() | Pad() | Scatter():
                return self._of(node.inputs[0])
            case Reduce(_, axes):
                return tuple(step for axis, step in enumerate(self._of(node.inputs[0])) if axis not in axes)
            case Gather() if len(node.inputs[0].shape) == 1:
                return self._of(node.inputs[1])
            case Gather(_, axis) if len(node.inputs) == 2:
                steps, count = self._of(node.inputs[0]), len(node.inputs[1].shape)
                return steps[:axis] + (steps[axis],) * count + steps[axis + 1 :]
        return None

    def _authority(self, value: Value) -> tuple[int, bool]:
        """Among operands with most axes, one that is not row-major was laid out so for a reason."""
        steps = [step for step in self._of(value) if step]
        return len(steps), steps != sorted(steps, reverse=True)


def _wanted_last(region: Region) -> dict[Value, int]:
    """For values that lead to the left operand of a product: the axis that becomes its depth, if long."""
    wanted: dict[Value, int] = {}
    for node in reversed(list(region.walk())):
        if isinstance(node.prim, Contract) and node.prim.slides:
            if (image := pooled_image(node.inputs[1])) is not None:
                wanted.setdefault(image, 1)
        elif isinstance(node.prim, Contract):
            wanted[node.inputs[0]] = len(node.inputs[0].shape) - 1
        elif len(node.outputs) == 1 and (axis := wanted.get(node.outputs[0])) is not None:
            for x, own in _sources_of_axis(node, axis):
                if own >= 0 and typical(x.shape[own]) >= _FEWEST_CHANNELS:
                    wanted.setdefault(x, own)
    return wanted


def pooled_image(x: Value) -> Value | None:
    """The operand of a pool or a depthwise convolution that leads to `x`, if it is faster channels-last."""
    while x.node is not None and isinstance(prim := x.node.prim, Map | Cast | Pad | Reduce | View):
        x = max(x.node.inputs, key=lambda operand: typical(operand.size))
        if isinstance(prim, Windows):
            is_image = len(prim.strides) == len(x.shape) - 2 > 1
            is_light = prim.strides[-1] == 1 and typical(prim.shape[-1]) <= 3 and typical(x.shape[-1]) >= 32
            return x if is_image and not is_light and typical(x.shape[1]) >= 2 * _FEWEST_CHANNELS else None
    return None


def _sources_of_axis(node: Node, axis: int) -> list[tuple[Value, int]]:
    rank = len(node.outputs[0].shape)
    match node.prim:
        case View():
            origin, moved = (
                SourceIndex.of(node)(tuple(n * (a == axis) for a in range(rank))) for n in (0, 1)
            )
            changed = [own for own, (i, j) in enumerate(zip(origin, moved)) if i != j]
            return [(node.inputs[0], own) for own in changed[-1:]]
        case Map() | Cast() | Pad():
            return [(x, axis + len(x.shape) - rank) for x in node.inputs]
        case Reduce(_, axes):
            (x,) = node.inputs
            return [(x, [own for own in range(len(x.shape)) if own not in axes][axis])]
    return []


def _dense(value: Value, order: Sequence[int]) -> Strides:
    strides, step = [0.0] * len(value.shape), 1.0
    for axis in reversed(order):
        if value.shape[axis] != 1:
            strides[axis] = step
            step *= max(typical(value.shape[axis]), 2)
    return tuple(strides)
