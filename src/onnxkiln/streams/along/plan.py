"""What is known about a model's values, and the actions of a call, as the rules build them up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir import constants
from onnxkiln.ir.graph import Node, Value
from onnxkiln.ir.indexing import Pad, View
from onnxkiln.ir.kernels import ConvTranspose
from onnxkiln.streams.along.calls import BlockRun
from onnxkiln.streams.along.lengths import LONG, Refusal, earliest, is_timed, so_far, upper_bound
from onnxkiln.streams.along.signals import Carried, Frame, Place, Signal, replaced

Action: TypeAlias = Callable[[BlockRun], None]


@dataclass
class Plan:
    time: Symbol
    """The length of the inputs in the whole model's trace."""
    live: set[Value]
    signals: dict[Value, Signal] = field(default_factory=dict)
    summaries: dict[Value, Refusal] = field(default_factory=dict)
    """Values of the whole signal so far, each with the error for a signal that reads it."""
    conditions: list[Size] = field(default_factory=list)
    """What the whole model asks of its length, such as to be even."""
    states: list[Carried] = field(default_factory=list)
    actions: list[tuple[str, Action]] = field(default_factory=list)

    def long(self, size: Size) -> Size:
        return dims.substitute(size, {self.time: LONG.dim})

    def shape(self, value: Value) -> Shape:
        return tuple(map(self.long, value.shape))

    def operands(self, node: Node) -> list[Signal]:
        return [self.signals[x] for x in dict.fromkeys(node.operands()) if x in self.signals]

    def common_frame(self, signals: Sequence[Signal]) -> Frame:
        """The positions that all of them have. Those that are ahead wait in their histories."""
        frame = Frame.up_to(earliest([x.frame.end for x in signals]))
        for x in signals:
            reserve_history(x, frame)
        return frame

    def add_signal(
        self, node: Node, place: Place, frame: Frame, fill: Array | None = None, output: int = 0
    ) -> Signal:
        value = node.outputs[output]
        shape = self.shape(value)
        if is_timed(*replaced(shape, place.axis, 0)):
            raise Refusal("it relates every step to every other")
        if not is_timed(shape[place.axis]):
            raise Refusal("it gives the axis a fixed length")
        self.signals[value] = Signal(value, shape, place, frame, node.origin, self.operands(node), fill)
        return self.signals[value]

    def add_state(self, kind: str, shape: Shape, initial: Array) -> Carried:
        if any(symbol.opaque for symbol in dims.symbols_of(*shape)):
            raise Refusal("the shape of its state depends on data")
        self.states.append(Carried(kind, shape, initial))
        return self.states[-1]

    def is_late(self, signal: Signal) -> bool:
        """Whether the whole run has positions that the calls so far have not given."""
        place = signal.place
        length = so_far(signal.shape[place.axis] // (place.outer * place.inner))
        return upper_bound(length - signal.frame.end, self.conditions) > 0

    def require_complete(self, signal: Signal, reader: str) -> None:
        """Refuse a signal that lags behind its input, naming the first node that makes it lag."""
        if not self.is_late(signal):
            return
        while source := next(filter(self.is_late, signal.sources), None):
            signal = source
        prim = signal.value.node.prim if signal.value.node else None
        if isinstance(prim, ConvTranspose):
            reason = f"later steps would add to the end of its result, which is not cropped before {reader}"
        elif isinstance(prim, Pad):
            reason = f"it looks ahead: its padding at the end of the axis reaches {reader}"
        else:
            reason = f"it looks ahead: what it puts at the end of the axis reaches {reader}"
        raise Refusal(reason, signal.origin)


def reserve_history(
    signal: Signal, reader: Frame, lowest: Callable[[Size], Size] = lambda start: start
) -> None:
    """Keep enough history for a reader whose block at `start` needs the positions from `lowest(start)`."""
    at_first = signal.frame.first - int(lowest(reader.first))
    signal.history = max(signal.history, at_first, upper_bound(signal.frame.end - lowest(reader.end)))


def uniform(value: Value) -> Array | None:
    """The one number that fills a value, if that is known."""
    while value.node is not None and isinstance(value.node.prim, View):
        (value,) = value.node.inputs
    if not value.is_constant or value.size == 0 or value.dtype.hasobject:
        return None
    array = constants.evaluate(value)
    first = np.array(array.flat[0], value.dtype)
    return first if array.tobytes() == first.tobytes() * array.size else None
