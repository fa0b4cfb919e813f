"""Find the integer codes that a value was made from, through the views and padding in between."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.compiler.indices import matching_runs
from onnxkiln.dims import Shape, Size
from onnxkiln.ir.elementwise import Map
from onnxkiln.ir.graph import Node, Prim, Value
from onnxkiln.ir.indexing import Broadcast, Pad, Reshape, Slice, Transpose, View
from onnxkiln.tensor import Tensor, trace
from onnxkiln.tensor.core import apply

Moves: TypeAlias = Callable[[Tensor, tn.Operand], Tensor]
"""Moves another tensor in the same way. The second argument takes the place of the padding's zeros."""


def producer(x: Tensor | Value) -> Node | None:
    """The node of a value, or the recipe of a lazy constant."""
    value = x.value if isinstance(x, Tensor) else x
    return value.node or value.recipe


def operands(x: Tensor, kind: type[Prim], op: str | None = None) -> list[Tensor]:
    """Those of the primitive that made `x`. There are none if it is of another kind."""
    node = producer(x)
    if node is None or not isinstance(node.prim, kind) or getattr(node.prim, "op", None) != op:
        return []
    return list(map(Tensor, node.inputs))


@contextmanager
def on_behalf_of(node: Node) -> Iterator[None]:
    """What a rule makes meanwhile is part of this node, and not of the one that it matched."""
    tracer = trace.current()
    assert tracer is not None
    matched, tracer.origin = tracer.origin, node.origin
    yield
    tracer.origin = matched


def number_in(x: Tensor) -> float | None:
    """The one element of a constant."""
    return x.numpy().item() if x.value.is_constant and x.size == 1 else None


def beneath_moves(x: Tensor) -> tuple[Tensor, Moves]:
    """What `x` is a view of, perhaps padded with zeros."""
    prims: list[Prim] = []
    while (node := producer(x)) and (isinstance(node.prim, View) or _pads_with_zeros(node)):
        prims.append(node.prim)
        x = Tensor(node.inputs[0])

    def move(y: Tensor, fill: tn.Operand) -> Tensor:
        for prim in reversed(prims):
            is_filled = isinstance(prim, Pad) and prim.mode == "constant"
            y = apply(prim, y, *[tn.reshape(tn.scalar(fill, y.dtype), [])] if is_filled else ())
        return y

    return x, move


def _pads_with_zeros(node: Node) -> bool:
    return isinstance(node.prim, Pad) and all(number_in(Tensor(fill)) == 0 for fill in node.inputs[1:])


def _repeated(x: Tensor, shape: Shape) -> Tensor:
    """A constant stays one, however large it gets."""
    if x.shape == shape or not x.value.is_constant or dims.symbols_of(*shape):
        return tn.broadcast_to(x, shape)
    return Tensor(trace.lazily(Broadcast(shape), x.value))


@dataclass(frozen=True)
class Codes:
    """A float32 value as `(codes - zero) * scale`. All three have its rank, and the last two one shape."""

    codes: Tensor
    zero: Tensor
    scale: Tensor
    blocks: tuple[Size | None, ...]
    """For each axis: how many neighbouring codes share a scale, or None if they all do."""

    @classmethod
    def of(cls, x: Tensor) -> Self | None:
        leaf, move = beneath_moves(x)
        if not (found := operands(leaf, Map, "dequantize")) or found[0].shape != leaf.shape:
            return None
        codes, zero, scale = found
        if zero.size == scale.size == 1:
            ones = [1] * x.rank
            return cls(move(codes, zero), tn.reshape(zero, ones), tn.reshape(scale, ones), (None,) * x.rank)
        if x.value is leaf.value:
            shape = tn.broadcast_shapes((1,) * x.rank, zero.shape, scale.shape)
            zero, scale = (_repeated(each, shape) for each in (zero, scale))
            return cls(codes, zero, scale, tuple(None if n == 1 else 1 for n in shape))
        node = producer(x)
        assert node is not None
        source = cls.of(Tensor(node.inputs[0]))
        return source and source._through(node.prim)

    def is_shared_but_along(self, *axes: int) -> bool:
        """Whether each position along these axes has at most a scale of its own, and nothing else varies."""
        own = [axis % len(self.blocks) for axis in axes]
        return all(block is None or (block == 1 and axis in own) for axis, block in enumerate(self.blocks))

    def _through(self, prim: Prim) -> Self | None:
        blocks, shape = self.blocks, self.scale.shape
        match prim:
            case Transpose(_, order):
                zero, scale = (tn.transpose(x, order) for x in (self.zero, self.scale))
                return type(self)(apply(prim, self.codes), zero, scale, tuple(blocks[i] for i in order))
            case Slice(new, starts, steps) if set(starts) == {0} and set(steps) == {1}:
                keeps = (b is None or -(-n // b) == own for n, b, own in zip(new, blocks, shape))
                return replace(self, codes=apply(prim, self.codes)) if all(keeps) else None
            case Reshape(new) if (reshaped := self._reshaped(new)) is not None:
                zero, scale = (tn.reshape(x, reshaped[0]) for x in (self.zero, self.scale))
                return type(self)(apply(prim, self.codes), zero, scale, tuple(reshaped[1]))
        return None

    def _reshaped(self, new: Shape) -> tuple[list[Size], list[Size | None]] | None:
        """The scales' shape and the blocks. An axis with scales may only take in one that shares them."""
        old, shape = self.codes.shape, list[Size]([1] * len(new))
        blocks: list[Size | None] = [None] * len(new)
        for before, after in matching_runs(old, new):
            sources = [axis for axis in range(len(old))[before] if old[axis] != 1]
            targets = [axis for axis in range(len(new))[after] if new[axis] != 1]
            match [self.blocks[axis] for axis in sources], targets:
                case found, _ if not any(block is not None for block in found):
                    continue
                case [block], [axis]:
                    blocks[axis] = block
                case [1, None], [axis]:
                    blocks[axis] = old[sources[1]]
                case _:
                    return None
            shape[axis] = self.scale.shape[sources[0]]
        return shape, blocks
