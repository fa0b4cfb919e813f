"""Give values their homes. A value that has one is written to memory; the others are fused away."""

from collections import Counter
from functools import partial

from onnxkiln.compiler.buffers import Buffer, BufferView
from onnxkiln.compiler.indices import is_bijection, nest, result_index, source_index
from onnxkiln.compiler.passes.layout import Layouts
from onnxkiln.dims import Symbol, substitute
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import View


class Placement:
    def __init__(self, root: Region) -> None:
        self.layouts = Layouts(root)
        self.homes: dict[Value, BufferView] = {}
        self.owners = root.owners()
        self._times = {node: time for time, node in enumerate(root.walk())}
        self._births = {symbol: time for node, time in self._times.items() for symbol in node.prim.defines}
        self._readers = Counter(value for node in self._times for value in node.inputs)
        self._readers.update(value for region in root.all_regions() for value in region.results)

    def is_known_at_entry(self, symbol: Symbol) -> bool:
        return symbol not in self._births

    def settle(self, value: Value, buffer: Buffer) -> Buffer:
        """Declare that the value fills a buffer in row-major order."""
        self.homes[value] = BufferView.dense(buffer, value.shape)
        return buffer

    def locate(self, value: Value, *, commit: bool = True) -> BufferView:
        """Where the value can be read, through any views. What lies under them gets a home if it has none."""
        if value in self.homes:
            return self.homes[value]
        if value.node is not None and isinstance(value.node.prim, View):
            return self.locate(value.node.inputs[0], commit=commit).through(partial(source_index, value.node))
        buffer = Buffer.fresh(value) if value.data is None else Buffer.weight(value.data)
        home = BufferView.dense(buffer, value.shape, self.layouts.order(value))
        if commit:
            self.homes[value] = home
        return home

    def move_in(self, value: Value, home: BufferView, region: Region) -> tuple[Value, BufferView] | None:
        """Have the value's producer write straight to `home`. If it cannot, say what to copy, and where."""
        alone = self._readers[value] == 1
        while value.node is not None and is_bijection(value.node):
            view, value = value.node, value.node.inputs[0]
            home = home.through(partial(result_index, view), *value.shape)
            alone &= self._readers[value] == 1
        node = value.node
        if (
            node is not None
            and not isinstance(node.prim, View)
            and value not in self.homes
            and self.owners[node] is region
            and self._is_ready(home, node)
            and (alone or (not home.overwritten and self._keeps_vectors_whole(value, home)))
        ):
            self.homes[value] = home
            return None
        return value, home

    def _is_ready(self, home: BufferView, writer: Node) -> bool:
        return all(self._births.get(symbol, -1) < self._times[writer] for symbol in home.symbols)

    def _keeps_vectors_whole(self, value: Value, home: BufferView) -> bool:
        loops, index = nest(value.shape, self.layouts.order(value))
        address = home.address(index)
        return not loops or address - substitute(address, {loops[-1]: 0}) == loops[-1].dim
