"""Parts of an outer tensor that a loop's body reads, such as the steps of a sequence.

Adding each part's cotangent into one for the whole tensor would make a loop's cost quadratic. So the
cotangents are stacked with their indices, and scattered once when the loop has ended.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.autodiff.moves import cut_axes, places, spread
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Gather, Slice
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.replay import Replay


@dataclass(frozen=True)
class Lookup:
    node: Node
    axis: int

    @property
    def table(self) -> Value:
        return self.node.inputs[0]

    def rows(self, replay: Replay, g: Tensor) -> list[Tensor]:
        if isinstance(prim := self.node.prim, Slice):
            return [g, places(prim.with_sizes(replay.size), self.axis)]
        return [g, *map(replay.get, self.node.inputs[1:])]

    def total(self, replay: Replay, stacks: Iterator[Tensor]) -> Tensor:
        """The table's cotangent. Takes the stacks of this lookup's rows from the iterator."""
        g, *indices = islice(stacks, max(len(self.node.inputs), 2))
        lengths = replay.get(self.table).shape[self.axis : self.axis + len(indices)]
        return spread(tn.move_axis(g, 0, self.axis), indices, self.axis, lengths)


def lookups_in(loop: Node, active: Container[Value]) -> list[Lookup]:
    """Those whose parts have one shape on every trip."""
    own = loop.regions[0].defined()
    inner = {symbol for node in Region(nodes=[loop]).walk() for symbol in node.prim.defines}
    found = []
    for node in loop.regions[0].nodes:
        if not isinstance(prim := node.prim, Slice | Gather) or dims.symbols_of(*prim.shape) & inner:
            continue
        table = node.inputs[0]
        axes = cut_axes(prim, table.shape) if isinstance(prim, Slice) else [prim.axis]
        if table in active and table not in own and len(axes) == 1:
            found.append(Lookup(node, *axes))
    return found
