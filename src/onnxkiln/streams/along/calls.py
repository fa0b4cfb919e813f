"""One call on a block: the whole model's primitives, applied again with the block's sizes."""

from collections.abc import Mapping
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Shape, Size
from onnxkiln.ir.indexing import Concat, Reshape, Slice
from onnxkiln.streams.along.lengths import after
from onnxkiln.streams.along.signals import Carried, Frame, Signal, replaced
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.replay import Replay


@dataclass
class BlockRun(Replay):
    """Among the `values`, a signal is unfolded, with its history before it."""

    steps: Size
    """The length of the inputs' block."""
    seen: Size
    """The steps of the calls before."""
    started: Size
    """Whether there was a call before."""
    states: dict[Carried, Tensor]
    """Each is replaced by its next value in the course of the call."""
    histories: Mapping[Signal, Carried]

    def guard(self, condition: Size) -> None:
        tn.require(condition, "in a stream, free axes cannot be empty or broadcast")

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
