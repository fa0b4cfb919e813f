"""One call on a block: the whole model's primitives, applied again with the block's sizes.

It is tensor code, so it computes in the NumPy engine and records primitives under a trace.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir import constants
from onnxkiln.ir.control import Check, Guard, If, Loop, Read
from onnxkiln.ir.graph import Node, Prim, Region, Value
from onnxkiln.ir.indexing import Concat, Reshape, Slice
from onnxkiln.ir.kernels import NonZero
from onnxkiln.streams.along_lengths import after
from onnxkiln.streams.along_signals import Frame, Signal, State, replaced
from onnxkiln.tensor import Tensor, trace
from onnxkiln.tensor.core import apply


@dataclass
class Call:
    steps: Size
    """The length of the inputs' block."""
    seen: Size
    """The steps of the calls before."""
    started: Size
    """Whether there was a call before."""
    sizes: dict[Symbol, Size]
    states: dict[State, Tensor]
    """Each is replaced by its next value in the course of the call."""
    histories: Mapping[Signal, State]
    weights: dict[Value, Tensor]
    """The lazy constants that the NumPy engine has computed, in any call."""
    values: dict[Value, Tensor] = field(default_factory=dict)
    """A signal is here unfolded, with its history before it."""

    def size(self, size: Size) -> Size:
        return dims.substitute(size, self.sizes)

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.size, shape))

    def get(self, value: Value) -> Tensor:
        if not value.is_constant:
            return self.values[value]
        if value.data is not None or trace.current() is not None:
            return Tensor(value)
        if value not in self.weights:
            self.weights[value] = tn.constant(constants.evaluate(value))
        return self.weights[value]

    def start(self, frame: Frame) -> Size:
        return after(frame.end, self.seen) - (1 - self.started) * (after(frame.end, 0) - frame.first)

    def span(self, frame: Frame) -> tuple[Size, Size]:
        """The first position of this call, and their number."""
        start = self.start(frame)
        return start, dims.maximum(after(frame.end, self.seen + self.steps) - start, 0)

    def write(self, signal: Signal, block: Tensor, count: Size) -> None:
        axis = signal.place.time
        block = reshaped(block, self.shape_of(signal, count, folded=False))
        if signal.history:
            state = self.histories[signal]
            block = joined(self.states[state], block, axis)
            self.states[state] = part(block, axis, count, signal.history)
        self.values[signal.value] = block

    def read(self, signal: Signal, start: Size, count: Size, blank: Array | None = None) -> Tensor:
        """These positions of a signal. `blank` stands for any that are below 0."""
        axis, offset = signal.place.time, start - self.start(signal.frame) + signal.history
        block = part(self.values[signal.value], axis, offset, count)
        if blank is not None:
            is_real = tn.along(tn.iota(count) + start >= 0, axis, block.rank)
            block = tn.where(is_real, block, tn.constant(blank))
        return reshaped(block, self.shape_of(signal, count))

    def shape_of(self, signal: Signal, count: Size, *, folded: bool = True) -> Shape:
        place = signal.place._replace(
            outer=self.size(signal.place.outer), inner=self.size(signal.place.inner)
        )
        shape = self.shape(replaced(signal.shape, place.axis, 0))
        if folded:
            return place.folded(shape, count)
        return replaced(self.shape(signal.place.unfolded(signal.shape, 0)), signal.place.time, count)

    def compute(self, prim: Prim, operands: Sequence[Tensor], **sized: object) -> Tensor:
        """Apply one of the model's primitives. `sized` are fields that are in this call's sizes already."""
        blank = replace(prim, **dict.fromkeys(sized, ()))
        return apply(replace(blank.with_sizes(self.size), **sized), *operands)

    def repeat(self, node: Node) -> None:
        """Run a node that has no signal among its operands or its results."""
        prim, operands = node.prim, [self.get(x) for x in node.inputs]
        results: Sequence[Tensor] = ()
        match prim:
            case Check(condition, message, details):
                tn.require(self.size(condition), message, *self.shape(details))
            case Guard(condition):
                tn.require(self.size(condition), "in a stream, free axes cannot be empty or broadcast")
            case Read(fresh):
                self.sizes.update(zip(fresh, operands[0].sizes()))
            case NonZero():
                results = [tn.nonzero(operands[0])]
            case If():
                results = tn.cond(operands[0], *(partial(self._region, region) for region in node.regions))
            case Loop(_, _, limit):
                most = None if limit is None else self.size(limit)
                finals, stacks = tn.loop(most, operands[0], operands[1:], partial(self._iteration, node))
                results = [*finals, *stacks]
            case _:
                results = [self.compute(prim, operands)]
        self.bind(node.outputs, results, prim.defines)

    def bind(self, values: Sequence[Value], tensors: Sequence[Tensor], fresh: Sequence[Symbol] = ()) -> None:
        for value, x in zip(values, tensors):
            self.values[value] = x
            for length, actual in zip(value.shape, x.shape) if fresh else ():
                if isinstance(symbol := dims.lone_atom(length), Symbol) and symbol in fresh:
                    self.sizes[symbol] = actual

    def _region(self, region: Region) -> list[Tensor]:
        for node in region.nodes:
            self.repeat(node)
        return [self.get(y) for y in region.results]

    def _iteration(
        self, node: Node, counter: Size, states: list[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        assert isinstance(node.prim, Loop)
        self.sizes[node.prim.counter] = counter
        self.bind(node.regions[0].params, states, node.prim.fresh)
        going, *results = self._region(node.regions[0])
        return going, results[: len(states)], results[len(states) :]


# The plan has proved what the tensor API would check or assume.


def part(x: Tensor, axis: int, start: Size, count: Size) -> Tensor:
    if start == 0 and count == x.shape[axis]:
        return x
    starts: Shape = (0,) * x.rank
    return apply(Slice(replaced(x.shape, axis, count), replaced(starts, axis, start), (1,) * x.rank), x)


def joined(a: Tensor, b: Tensor, axis: int) -> Tensor:
    return apply(Concat(replaced(b.shape, axis, a.shape[axis] + b.shape[axis]), axis), a, b)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else apply(Reshape(shape), x)
