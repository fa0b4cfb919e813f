"""Give values their places in buffers. A value that has one is stored; the others are fused away."""

from collections import Counter
from collections.abc import Callable, Mapping

from onnxkiln.base.dtypes import FLOAT32
from onnxkiln.compiler.buffers import Buffer, BufferView
from onnxkiln.compiler.indices import ResultIndex, SourceIndex, is_bijection, nest, typical
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.compiler.passes.layout import Layouts
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size, Symbol, substitute
from onnxkiln.ir.elementwise import Cast, Map, Reduce
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import View

_SHORTEST_TRANSPOSED = 8


def view_of(
    value: Value, views: Mapping[Value, BufferView], place: Callable[[Value], BufferView]
) -> BufferView:
    """Where the value can be read, through any views. `place` is asked if what lies under them has none."""
    steps = []
    while value not in views and value.node is not None and isinstance(value.node.prim, View):
        steps.append(SourceIndex.of(value.node))
        value = value.node.inputs[0]
    view = views[value] if value in views else place(value)
    for step in reversed(steps):
        view = view.through(step)
    return view


class Placement:
    def __init__(self, root: Region, target: Target) -> None:
        self._has_vectors = not target.is_microcontroller
        self.layouts = Layouts(root)
        self.views: dict[Value, BufferView] = {}
        self.owners = root.owners()
        self.times = {node: time for time, node in enumerate(root.walk())}
        self._births = {symbol: time for node, time in self.times.items() for symbol in node.prim.defines}
        self._readers = Counter(value for node in self.times for value in node.inputs)
        self._readers.update(value for region in root.all_regions() for value in region.results)

    def is_known_at_entry(self, symbol: Symbol) -> bool:
        return symbol not in self._births

    def assign(self, value: Value, buffer: Buffer) -> Buffer:
        """Declare that the value fills a buffer in row-major order."""
        self.views[value] = BufferView.dense(buffer, value.shape)
        return buffer

    def locate(self, value: Value) -> BufferView:
        """Where the value can be read. What lies under its views gets a buffer if it has none."""
        return view_of(
            value, self.views, lambda stored: self.views.setdefault(stored, self._own_view(stored))
        )

    def preview(self, value: Value) -> BufferView:
        """What `locate` would give, with nothing decided."""
        return view_of(value, self.views, self._own_view)

    def _own_view(self, value: Value) -> BufferView:
        buffer = Buffer.weight(value) if value.is_constant else Buffer.to_hold(value)
        return BufferView.dense(buffer, value.shape, self.layouts.order(value))

    def write_in_place(
        self, value: Value, view: BufferView, region: Region
    ) -> tuple[Value, BufferView] | None:
        """Have the value's producer write straight to the view. If it cannot, say what to copy, and where."""
        alone = self._readers[value] == 1
        while value.node is not None and is_bijection(value.node):
            step, value = ResultIndex.of(value.node), value.node.inputs[0]
            view = view.through(step, *value.shape)
            alone &= self._readers[value] == 1
        node = value.node
        if (
            node is not None
            and not isinstance(node.prim, View)
            and value not in self.views
            and self.owners[node] is region
            and self._is_ready(view, node)
            and (alone or (not view.overwritten and self._keeps_vectors_whole(value, view)))
        ):
            if self._is_better_transposed(value, view):
                self.locate(value)
                return value, view
            self.views[value] = view
            return None
        return value, view

    def _is_better_transposed(self, value: Value, view: BufferView) -> bool:
        """A nest would store its vectors lane by lane. Storing them whole and transposing that is faster."""
        loops, index = nest(value.shape, self.layouts.order(value))
        if not self._has_vectors or value.dtype != FLOAT32 or self._keeps_vectors_whole(value, view):
            return False
        address = view.address(index)
        start: dict[Symbol, Size] = dict.fromkeys(loops, 0)
        first = substitute(address, start)
        along = [loop for loop in loops[:-1] if substitute(address, start | {loop: 1}) - first == 1]
        is_long = along and all(typical(loop.extent) >= _SHORTEST_TRANSPOSED for loop in (*along, loops[-1]))
        return bool(is_long) and self._is_made_by_a_nest(value)

    def _is_made_by_a_nest(self, value: Value) -> bool:
        """Not by a product, or in its epilogue, which transposes its own blocks."""
        if value.node is None or not isinstance(value.node.prim, Map | Reduce):
            return False
        pending = [value]
        while pending:
            node = pending.pop().node
            if node is not None and isinstance(node.prim, Contract):
                return False
            if node is not None and (isinstance(node.prim, Map | Cast) or is_bijection(node)):
                pending += [x for x in node.inputs if self._readers[x] == 1 and x.size == value.size]
        return True

    def _is_ready(self, view: BufferView, writer: Node) -> bool:
        return all(self._births.get(symbol, -1) < self.times[writer] for symbol in view.symbols)

    def _keeps_vectors_whole(self, value: Value, view: BufferView) -> bool:
        loops, index = nest(value.shape, self.layouts.order(value))
        address = view.address(index)
        return not loops or address - substitute(address, {loops[-1]: 0}) == loops[-1].dim
