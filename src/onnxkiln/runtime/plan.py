"""Decide how a graph runs: in one compilation for all sizes, or by a way out of whatever prevents that.

Tracing can get stuck on a node. In order of preference, the plan then

1. waits for the inputs, to specialise on the one that the node needs to know, such as `axes`;
2. cuts the graph before the node, so that a computed value becomes such an input;
3. leaves that one node to NumPy.

Planning is pure. Sessions, exports, `infer_sizes` and inspection all read its result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, Port
from onnxkiln.base.specs import InputSpec, Specialisation, declared_spec
from onnxkiln.compiler.tracing import MOST_AXES, Stuck, Traced, needs_host, trace
from onnxkiln.dims import Symbol, Undecidable
from onnxkiln.errors import OnnxkilnError, OperandError, UnsupportedError
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.constants import Stored
from onnxkiln.ir.graph import Region, Value
from onnxkiln.runtime.executable import HOST, SPECIALISED, WHOLE_GRAPH, Note
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.trace import NeedsValue


@dataclass(frozen=True)
class CompiledSegment:
    """A graph that runs as C, but for any primitives on strings and maps, which run on the host."""

    graph: Graph
    specs: tuple[InputSpec, ...]
    optimistic: bool
    """Whether the trace makes assumptions, so that its guards can fail."""
    specialisation: Specialisation
    """What gave the specs."""
    region: Region
    nesting: list[Item]
    """The graph's outputs, with True for each of the region's results."""

    @property
    def is_wholly_native(self) -> bool:
        ports = (*self.region.params, *self.region.results)
        return all(dtypes.is_numeric(x.dtype) for x in ports) and not any(map(needs_host, self.region.nodes))


@dataclass(frozen=True)
class NumpySegment:
    graph: Graph


@dataclass(frozen=True)
class DeferredSegment:
    """A graph that gets a plan of its own for each set of specs that its inputs turn out to have."""

    graph: Graph
    optimistic: bool
    specialisation: Specialisation


Segment: TypeAlias = CompiledSegment | NumpySegment | DeferredSegment


@dataclass(frozen=True)
class ExecutionPlan:
    segments: tuple[Segment, ...]
    """Each takes its inputs by name, from the plan's or from earlier ones. The last gives the outputs."""
    notes: dict[str, Note] = field(default_factory=dict)
    """For each node that is not simply native, by its label."""
    obstacle: OnnxkilnError | None = None
    """The first thing that kept the graph from being one compiled segment."""

    @property
    def whole(self) -> CompiledSegment | None:
        """The one segment, if the graph is compiled in one piece."""
        first, *others = self.segments
        return first if isinstance(first, CompiledSegment) and not others else None


def plan_execution(graph: Graph, *, optimistic: bool = True) -> ExecutionPlan:
    """For the inputs that the graph declares."""
    declared = Specialisation(tuple(map(declared_spec, graph.inputs)))
    if None in declared.declared:
        return ExecutionPlan((DeferredSegment(graph, optimistic, declared),))
    return plan_for_specs(graph, declared.declared, declared, optimistic=optimistic)


def plan_for_specs(
    graph: Graph, specs: tuple[InputSpec, ...], specialisation: Specialisation, *, optimistic: bool
) -> ExecutionPlan:
    try:
        traced = trace(graph, specs, optimistic=optimistic)
        if any(len(y.shape) > MOST_AXES for y in traced.region.results):
            raise UnsupportedError(f"an output has more than {MOST_AXES} axes")
    except OperandError:
        if not optimistic:
            raise
        return plan_for_specs(graph, specs, specialisation, optimistic=False)  # an assumption may be to blame
    except UnsupportedError as error:  # no one node is to blame
        return plan_in_numpy(graph, error)
    except Stuck as stuck:
        return replace(_way_out(stuck, specialisation, optimistic), obstacle=stuck.cause)
    segment = CompiledSegment(graph, specs, optimistic, specialisation, traced.region, traced.nesting)
    return ExecutionPlan((segment,), {node.origin: HOST for node in traced.region.nodes if needs_host(node)})


def plan_in_numpy(graph: Graph, obstacle: OnnxkilnError) -> ExecutionPlan:
    return ExecutionPlan((NumpySegment(graph),), {WHOLE_GRAPH: Note("numpy", str(obstacle))}, obstacle)


def _way_out(stuck: Stuck, specialisation: Specialisation, optimistic: bool) -> ExecutionPlan:
    traced, cause = stuck.traced, stuck.cause
    graph, position = traced.graph, traced.position
    node = graph.nodes[position]
    lacks_knowledge = isinstance(cause, NeedsValue | Undecidable)
    if isinstance(cause, NeedsValue | Undecidable) and (finer := _refine(specialisation, traced, cause)):
        return ExecutionPlan((DeferredSegment(graph, optimistic, finer),), {node.label: SPECIALISED})

    constants = _constants(traced)
    computed = {name for before in graph.nodes[:position] for name in before.outputs}.difference(constants)
    if lacks_knowledge and not computed.isdisjoint(node.reads):
        before, after = _cut(graph, constants, [position])
        pieces = [plan_execution(piece, optimistic=optimistic) for piece in (before, after) if piece.outputs]
    else:
        before, alone, after = _cut(graph, constants, [position, position + 1])
        interpreted = ExecutionPlan(
            (NumpySegment(alone),), {node.label: Note("numpy", cause.args[0], cause.node)}
        )
        pieces = [
            interpreted if piece is alone else plan_execution(piece, optimistic=optimistic)
            for piece in (before, alone, after)
            if piece.outputs
        ]
    segments = tuple(segment for piece in pieces for segment in piece.segments)
    return ExecutionPlan(segments, {label: note for piece in pieces for label, note in piece.notes.items()})


def _refine(known: Specialisation, traced: Traced, cause: NeedsValue | Undecidable) -> Specialisation | None:
    """None if knowing more of the inputs cannot get past the node."""
    if isinstance(cause, NeedsValue):
        params, symbols = _roots(cause.value)
    else:
        symbols = dims.symbols_of(cause.size)
        reads = (node for node in traced.region.nodes if not symbols.isdisjoint(node.prim.defines))
        params = [param for read in reads for x in read.inputs for param in _roots(x)[0]]
        symbols = symbols.intersection(traced.axes)
    if params:
        positions = frozenset(traced.sources.get(param, -1) for param in params)
        helps = all(_is_setting(param, traced) for param in params) and not positions <= known.by_contents
        return replace(known, by_contents=known.by_contents | positions) if helps else None
    if not symbols or not symbols <= traced.axes.keys():
        return None
    # Specialise first on 0, 1 or at least 2, which is all that Squeeze asks; then on the exact length.
    places = {place: place in known.by_length for symbol in symbols for place in traced.axes[symbol]}
    return replace(known, by_length={**known.by_length, **places})


def _is_setting(param: Value, traced: Traced) -> bool:
    """Data, unlike a setting, would cost a compilation on nearly every run."""
    node = traced.graph.nodes[traced.position]
    return (
        param in traced.sources
        and traced.graph.inputs[traced.sources[param]].name in node.reads
        and len(param.shape) <= 1
        and param.dtype != dtypes.BOXED
        and not (dtypes.is_float(param.dtype) and any(node.subgraphs))
    )


def _cut(whole: Graph, constants: dict[str, Array | Stored], positions: Sequence[int]) -> Iterator[Graph]:
    """The pieces between those positions. Each gives what the later ones need, and the last the outputs."""
    ports = {port.name: port for port in whole.inputs}
    for start, stop in zip([0, *positions], [*positions, None]):
        nodes = tuple(n for n in whole.nodes[start:stop] if not all(y in constants for y in n.outputs))
        piece = Graph((), whole.outputs if stop is None else (), nodes, constants)
        if stop is not None:
            needed = Graph((), whole.outputs, whole.nodes[stop:], constants).captures
            piece = replace(piece, outputs=tuple(Port(n, None, None) for n in needed if n in piece.names))
        yield replace(piece, inputs=tuple(ports.get(n, Port(n, None, None)) for n in piece.captures))


def _constants(traced: Traced) -> dict[str, Array | Stored]:
    """The values up to where tracing stopped that depend on no input."""
    independent = set(traced.graph.initializers)
    for node in traced.graph.nodes[: traced.position]:
        if independent.issuperset(node.reads):
            independent.update(node.outputs)
    items = ((name, traced.scope.get(name)) for name in independent.difference(traced.graph.initializers))
    folded = {name: x.numpy() for name, x in items if isinstance(x, Tensor) and x.held.is_constant}
    return {**traced.graph.initializers, **folded}


def _roots(value: Value) -> tuple[list[Value], frozenset[Symbol]]:
    """The parameters and the symbols that a value is computed from. What is random counts as a parameter."""
    ancestors, pending = {value}, [value]
    while pending:
        node = pending.pop().node
        fresh = set(node.operands() if node else ()) - ancestors
        ancestors |= fresh
        pending += fresh
    found = [x for x in ancestors if not x.is_constant]
    params = [x for x in found if x.node is None or not x.node.prim.pure]
    return params, frozenset().union(*(x.node.prim.symbols for x in found if x.node))
