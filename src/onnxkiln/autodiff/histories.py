"""The states that a loop went through, kept for the way back."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT64
from onnxkiln.dims import Size
from onnxkiln.ir.control import Loop
from onnxkiln.ir.graph import Node
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.replay import Replay


@dataclass(frozen=True)
class History:
    trips: Size
    stacks: Sequence[Tensor]
    """A row for each trip: the state or, if its shape changes, its offset in `joined` and its lengths."""
    joined: dict[int, Tensor]
    """By the state's position: its elements on all trips, as one vector."""

    def states_at(self, trip: Size) -> list[Tensor]:
        states = [tn.at(stack, 0, trip) for stack in self.stacks]
        for i, elements in self.joined.items():
            offset, *shape = (dims.maximum(size, 0) for size in states[i].sizes())
            states[i] = tn.reshape(tn.narrow(elements, 0, offset, dims.product(shape)), shape)
        return states


def recorded_loop(
    replay: Replay, prim: Loop, node: Node, operands: Sequence[Tensor]
) -> tuple[list[Tensor], History]:
    """The loop's outputs, and its history."""
    condition, *first = operands
    params, count = node.regions[0].params, len(first)
    changing = [i for i, x in enumerate(params) if not dims.symbols_of(*x.shape).isdisjoint(prim.fresh)]

    def step(counter: Size, carried: list[Item]) -> tuple[Tensor, list[Item], list[Tensor]]:
        kept = carried[:count]
        going, following, rows = replay.iteration(node, counter, kept)
        for i, elements in zip(changing, carried[count:]):
            following.append(tn.concat([elements, tn.flatten(kept[i])], 0))
            kept[i] = tn.from_sizes([elements.size, *kept[i].shape])
        return going, following, [tn.scalar(counter, INT64), *kept, *rows]

    limit = None if prim.limit is None else replay.size(prim.limit)
    empty = [tn.full([0], 0, first[i].dtype) for i in changing]
    finals, (counters, *stacks) = tn.loop(limit, condition, [*first, *empty], step)
    history = History(counters.shape[0], stacks[:count], dict(zip(changing, finals[count:])))
    return [*finals[:count], *stacks[count:]], history
