"""The native engine: one compilation for all sizes, and a way out for each thing that prevents it.

Tracing can get stuck on a node. In order of preference, the engine then

1. specialises on the input that the node needs to know, such as `axes`;
2. cuts the graph before the node, so that a computed value becomes such an input;
3. leaves that one node to NumPy, unless it was asked to be strictly native.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, Port
from onnxkiln.compiler.tracing import Free, InputSpec, Stuck, TensorSpec, Traced, declared_spec, trace
from onnxkiln.dims import Symbol, Undecidable
from onnxkiln.errors import OperandError, ToolchainError, UnsupportedError
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.graph import Region, Value
from onnxkiln.runtime import building
from onnxkiln.runtime.interpreter import Interpreter
from onnxkiln.runtime.jit.library import Library, outcome
from onnxkiln.runtime.settings import HOST, SPECIALISED, WHOLE_GRAPH, Settings
from onnxkiln.runtime.stages import Call, Staged
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.items import leaves, mapped, shaped_like
from onnxkiln.tensor.trace import NeedsValue

Run = Callable[[Sequence[Any]], list[Any]]
Variant = Callable[[Sequence[Any]], list[Any] | None]
"""Returns None for inputs that break its assumptions."""


class Native:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph, self._settings = graph, settings
        self._declared = [declared_spec(port) for port in graph.inputs]
        self._by_contents: set[int] = set()
        self._by_length: Counter[tuple[int, int]] = Counter()
        self._variants: dict[object, Variant] = {}
        self._parts: list[tuple[Graph, Run]] = []
        self.library: Library | None = None
        """Set if one library serves the declared inputs, with nothing around it."""
        if None not in self._declared:
            self._variant(self._declared, optimistic=True)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        optimistic = True
        while not self._parts:
            variant = self._variants.get((optimistic, *self._forms(inputs)))
            if variant is None:
                with self._settings.lock:  # another thread may have changed the approach meanwhile
                    variant = self._variant(self._forms(inputs), optimistic=optimistic)
            if variant is not None:
                if (results := variant(inputs)) is not None:
                    return results
                assert optimistic
                optimistic = False
        values = dict(zip((port.name for port in self._graph.inputs), inputs))
        for graph, run in self._parts:
            given = [mapped(_contiguous, values[port.name]) for port in graph.inputs]
            values.update(zip((port.name for port in graph.outputs), results := run(given)))
        return results or []

    def _forms(self, inputs: Sequence[Any]) -> list[InputSpec]:
        return [self._form(value, position) for position, value in enumerate(inputs)]

    def _form(self, value: Any, position: int) -> InputSpec:
        if value is None or isinstance(value, list):
            return None if value is None else tuple(self._form(part, position) for part in value)
        if position in self._by_contents:
            return TensorSpec.exactly(value)
        declared = self._declared[position] or TensorSpec(value.dtype, (Free(None),) * value.ndim)
        shape = list(declared.shape)
        for axis, (length, free) in enumerate(zip(value.shape, shape)):
            # Squeeze only asks whether a length is 1, so a first question gets no more than that.
            if isinstance(free, Free) and (questions := self._by_length[position, axis]):
                shape[axis] = length if questions > 1 or length < 2 else Free(free.name, 2)
        return TensorSpec(value.dtype, tuple(shape))

    def _variant(self, specs: Sequence[InputSpec], *, optimistic: bool) -> Variant | None:
        """None if the engine had to change its approach, so that the specs are out of date."""
        key = (optimistic, *specs)
        try:
            if key not in self._variants and not self._parts:
                self._variants[key] = self._compiled(specs, optimistic)
        except Stuck as stuck:
            self._adapt(stuck)
        except (ToolchainError, UnsupportedError) as error:  # no one node is to blame
            if self._settings.strict:
                raise
            self._settings.fall_back(WHOLE_GRAPH, str(error))
            self._parts = [(self._graph, Interpreter(self._graph))]
        return self._variants.get(key)

    def _compiled(self, specs: Sequence[InputSpec], optimistic: bool) -> Variant:
        try:
            traced = trace(self._graph, specs, optimistic=optimistic)
        except OperandError:
            if not optimistic:
                raise
            trace(self._graph, specs, optimistic=False)  # raises, unless an assumption was to blame
            return lambda inputs: None
        nesting, region = traced.nesting, traced.region
        if building.is_wholly_native(region):
            plain = optimistic and list(specs) == self._declared and all(item is True for item in nesting)
            call = self._whole(region, plain=plain)
        else:
            call = self._staged(region)

        def variant(inputs: Sequence[Any]) -> list[Any] | None:
            returned = call(leaves(list(inputs)))
            return None if returned is None else shaped_like(nesting, returned)

        return variant

    def _whole(self, region: Region, *, plain: bool) -> Call:
        library = self._built(region, [port.name for port in self._graph.inputs] if plain else ())
        call = self._loaded(library)
        self.library = library if plain else self.library
        return call

    def _staged(self, region: Region) -> Call:
        staged = Staged(region, lambda part: self._loaded(self._built(part, ())))
        self._settings.notes |= dict.fromkeys(staged.host_nodes, HOST)
        return staged

    def _built(self, region: Region, names: Sequence[str]) -> Library:
        return self._settings.build(region, names, self._settings.audience)

    def _loaded(self, library: Library) -> Call:
        bound = library.bind(self._settings.threads, self._settings.memory)
        return lambda arrays: outcome(bound(arrays))

    def _adapt(self, stuck: Stuck) -> None:
        traced, cause = stuck.traced, stuck.cause
        position, node = traced.position, self._graph.nodes[traced.position]
        if isinstance(cause, NeedsValue | Undecidable):
            if self._specialise(traced, cause):
                self._settings.notes[node.label] = SPECIALISED
                return
            computed = {name for before in self._graph.nodes[:position] for name in before.outputs}
            if any(name in computed and name not in _constants(traced) for name in node.reads):
                self._cut(traced, [(position, Native), (None, Native)])
                return
        reason = cause.args[0]
        if self._settings.strict:
            error = UnsupportedError(f"it cannot be compiled, because {reason}; use engine='auto'")
            error.node = cause.node
            raise error from None
        self._settings.fall_back(node.label, reason)
        self._cut(
            traced, [(position, Native), (position + 1, lambda graph, _: Interpreter(graph)), (None, Native)]
        )

    def _specialise(self, traced: Traced, cause: NeedsValue | Undecidable) -> bool:
        """Whether knowing more of the inputs may get past the node."""
        if isinstance(cause, NeedsValue):
            params, symbols = _roots(cause.value)
        else:
            symbols = dims.symbols_of(cause.size)
            reads = (n for n in traced.region.nodes if not symbols.isdisjoint(n.prim.defines))
            params = [param for read in reads for x in read.inputs for param in _roots(x)[0]]
            symbols = symbols.intersection(traced.axes)
        return self._fix_contents(traced, params) if params else self._fix_lengths(traced, symbols)

    def _fix_contents(self, traced: Traced, params: list[Value]) -> bool:
        """Only for settings: data would cost a compilation on nearly every run."""
        node = self._graph.nodes[traced.position]
        positions = {traced.sources.get(param, -1) for param in params}
        are_settings = all(
            param in traced.sources
            and self._graph.inputs[traced.sources[param]].name in node.reads
            and len(param.shape) <= 1
            and param.dtype != dtypes.BOXED
            and not (dtypes.is_float(param.dtype) and any(node.subgraphs))
            for param in params
        )
        if not are_settings or positions <= self._by_contents:
            return False
        self._by_contents |= positions
        return True

    def _fix_lengths(self, traced: Traced, symbols: Set[Symbol]) -> bool:
        if not symbols or not symbols <= traced.axes.keys():
            return False
        self._by_length.update({place for symbol in symbols for place in traced.axes[symbol]})
        return True

    def _cut(self, traced: Traced, pieces: list[tuple[int | None, Callable[[Graph, Settings], Run]]]) -> None:
        """Replace this engine by several, each for the nodes up to a position."""
        whole, constants = self._graph, _constants(traced)
        ports = {port.name: port for port in whole.inputs}
        parts, start = [], 0
        for stop, engine in pieces:
            nodes = tuple(n for n in whole.nodes[start:stop] if not all(y in constants for y in n.outputs))
            piece = Graph((), whole.outputs if stop is None else (), nodes, constants)
            if stop is not None:
                needed = Graph((), whole.outputs, whole.nodes[stop:], constants).captures
                piece = replace(piece, outputs=tuple(Port(n, None, None) for n in needed if n in piece.names))
            piece = replace(piece, inputs=tuple(ports.get(n, Port(n, None, None)) for n in piece.captures))
            if piece.outputs:
                parts.append((piece, engine(piece, self._settings)))
            start = stop or 0
        self._parts = parts


def _contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous else array.copy()


def _constants(traced: Traced) -> dict[str, Array]:
    """The values up to where tracing stopped that depend on no input."""
    independent = set(traced.graph.initializers)
    for node in traced.graph.nodes[: traced.position]:
        if independent.issuperset(node.reads):
            independent.update(node.outputs)
    items = ((name, traced.scope.get(name)) for name in independent)
    folded = {name: x.known for name, x in items if isinstance(x, Tensor) and x.known is not None}
    return {**traced.graph.initializers, **folded}


def _roots(value: Value) -> tuple[list[Value], frozenset[Symbol]]:
    """The parameters and the symbols that a value is computed from. What is random counts as a parameter."""

    def ancestors() -> Iterator[Value]:
        pending, seen = [value], {value}
        while pending:
            yield (current := pending.pop())
            fresh = set(current.node.operands() if current.node else ()) - seen
            seen |= fresh
            pending += fresh

    found = [x for x in ancestors() if x.data is None]
    params = [x for x in found if x.node is None or not x.node.prim.pure]
    return params, frozenset().union(*(x.node.prim.symbols for x in found if x.node))
