"""Turn a model of whole signals into one that takes a block at a time, and carries its state.

The model is traced once, with a symbol for the signals' length. A rule for each primitive says which
positions a call can compute, and how much history that takes. The new graph is one node, which runs the
rules' actions.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT64, Array, Port
from onnxkiln.base.specs import Free, TensorSpec, declared_spec
from onnxkiln.compiler.tracing import Stuck, trace
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.errors import OnnxkilnError
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.ir.graph import Region, Value
from onnxkiln.ir.indexing import Broadcast
from onnxkiln.ops.registry import Operator
from onnxkiln.streams.along.calls import BlockRun
from onnxkiln.streams.along.inputs import checked_axes, unused, with_free_length
from onnxkiln.streams.along.lengths import Refusal
from onnxkiln.streams.along.plan import Plan
from onnxkiln.streams.along.rules import plan_blocks
from onnxkiln.streams.along.signals import Carried, Frame, Signal
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.trace import Trace, current

_POSITION = "position"


class Blockwise(NamedTuple):
    graph: Graph
    """The model's own inputs and outputs come first, and then the state's."""
    carried: dict[str, str]
    """Each new input, and the new output that feeds it next."""
    initial: dict[str, Array]
    """Each new input's first value. Its free axes have length 1."""

    @property
    def position(self) -> str | None:
        """The input that counts the steps so far, if anything depends on that."""
        return next((name for name in self.carried if name.startswith(_POSITION)), None)


def blockwise(graph: Graph, along: Mapping[str, int]) -> Blockwise:
    axes = checked_axes(graph, along)
    graph, time = with_free_length(graph, axes)
    region = _traced(graph, time)
    signals = {x: axes[port.name] for x, port in zip(region.params, graph.inputs) if port.name in axes}
    (symbol,) = dims.symbols_of(*(x.shape[axis] for x, axis in signals.items()))
    program = _Program(graph, region, plan_blocks(region, symbol, signals))

    inputs, outputs = (
        list(graph.inputs),
        [Port(y.name, *fact) for y, fact in zip(graph.outputs, program.facts)],
    )
    carried, initial = {}, {}
    for number, state in enumerate(program.states):
        name = unused(f"{state.kind}_{number}", graph.names)
        carried[name], shape = unused(f"next_{name}", graph.names), _declared(state.shape)
        lengths = [n if isinstance(n, int) else 1 for n in shape]
        initial[name] = np.broadcast_to(state.initial, lengths).copy()
        inputs.append(Port(name, state.initial.dtype, shape))
        outputs.append(Port(carried[name], state.initial.dtype, shape))
    reads, writes = (tuple(port.name for port in ports) for ports in (inputs, outputs))
    node = Node("the stream", reads, writes, {}, Operator(1, program.run, widen=False), None)
    new = Graph(
        tuple(inputs), tuple(outputs), (node,), {}, opsets=graph.opsets, often_empty=frozenset([time])
    )
    return Blockwise(new, carried, initial)


def _traced(graph: Graph, time: str) -> Region:
    specs = [
        TensorSpec(spec.dtype, tuple(Free(time, 1) if n == Free(time) else n for n in spec.shape))
        for spec in filter(None, map(declared_spec, graph.inputs))
    ]
    try:
        traced = trace(graph, specs, optimistic=True)
    except Stuck as stuck:
        raise Refusal(stuck.cause.args[0], stuck.cause.node) from stuck
    for port, item in zip(graph.outputs, traced.nesting):
        if item is not True:
            raise Refusal(f"the output '{port.name}' is not a tensor")
    return traced.region


def _declared(shape: Shape) -> tuple[int | str | None, ...]:
    def length(size: Size) -> int | str | None:
        atom = dims.lone_atom(size)
        name = atom.name if isinstance(atom, Symbol) and not atom.opaque else None
        return size if isinstance(size, int) else name

    return tuple(map(length, shape))


class _Program:
    """The function of the new graph's node: from a block and the state, to the outputs and the next state."""

    def __init__(self, graph: Graph, region: Region, plan: Plan) -> None:
        self._params, self._results, self._plan = region.params, region.results, plan
        self._frames = {
            y: self._output_frame(plan.signals[y], port.name)
            for y, port in zip(region.results, graph.outputs)
            if y in plan.signals
        }
        self._histories = {x: self._history(x) for x in plan.signals.values() if x.history}
        self._weights: dict[Value, Tensor] = {}
        self.states = list(plan.states)

        # A trial shows the outputs' shapes, and whether any size or value depends on the position.
        seen, started = Symbol("seen", opaque=True), Symbol("started", 0, 1, opaque=True)
        with Trace.extending(region).region() as trial:
            states = [Value(state.initial.dtype, state.shape) for state in self.states]
            results = self._block(list(map(Tensor, [*self._params, *states])), seen.dim, started.dim)
        self.facts = [(y.dtype, _declared(y.shape)) for y in results]
        self._counts = any(not node.symbols().isdisjoint([seen, started]) for node in trial.nodes)
        if self._counts:
            self.states.append(Carried(_POSITION, (1,), np.zeros((), INT64)))

    def _output_frame(self, signal: Signal, name: str) -> Frame:
        if signal.place.outer != 1:
            raise Refusal(f"it mixes the steps with an earlier axis in the output '{name}'", signal.origin)
        self._plan.require_complete(signal, f"the output '{name}'")
        return self._plan.common_frame([signal])

    def _history(self, signal: Signal) -> Carried:
        try:
            shape = signal.place.unfolded(signal.shape, signal.history)
            return self._plan.add_state("history", shape, signal.padding)
        except Refusal as refusal:
            refusal.node = signal.origin
            raise

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self._counts:
            return tuple(self._block(inputs, 0, 1))
        # The position is 0 before the first call, and then 1 more than the steps so far.
        position = dims.maximum(inputs[-1].as_size(), 0)
        started = dims.minimum(position, 1)
        seen = dims.maximum(position - 1, 0)
        steps = self._sizes(inputs)[self._plan.time]
        return (*self._block(inputs[:-1], seen, started), tn.from_sizes([seen + steps + 1]))

    def _sizes(self, inputs: Sequence[Tensor]) -> dict[Symbol, Size]:
        sizes: dict[Symbol, Size] = {}
        for param, x in zip(self._params, inputs):
            for length, actual in zip(param.shape, x.shape):
                if isinstance(symbol := dims.lone_atom(length), Symbol):
                    first = sizes.setdefault(symbol, actual)
                    sizes[symbol] = tn.agreed(f"the inputs' lengths '{symbol.name}'", first, actual)
        for symbol, size in sizes.items():
            if symbol != self._plan.time:
                tn.require(dims.ge(size, symbol.low or 0), f"in a stream, '{symbol.name}' cannot be 0")
        return sizes

    def _block(self, inputs: Sequence[Tensor], seen: Size, started: Size) -> list[Tensor]:
        plan, sizes = self._plan, self._sizes(inputs)
        steps = sizes[plan.time]
        sizes[plan.time] = seen + steps
        call = BlockRun(steps, seen, started, {}, self._histories, sizes=sizes, weights=self._weights)
        for state, x in zip(plan.states, inputs[len(self._params) :]):
            call.states[state] = _stretched(x, call.shape(state.shape))
        for param, x in zip(self._params, inputs):
            if param in plan.signals:
                call.write(plan.signals[param], x, steps)
            else:
                call.values[param] = x
        tracer = current() or Trace()
        for tracer.origin, action in plan.actions:
            try:
                action(call)
            except OnnxkilnError as error:
                error.node = error.node or tracer.origin
                raise
        return [*(self._output(call, y) for y in self._results), *(call.states[s] for s in plan.states)]

    def _output(self, call: BlockRun, value: Value) -> Tensor:
        if (frame := self._frames.get(value)) is None:
            return call.get(value)
        start, count = call.span(frame)
        if frame.first < 0:
            start, count = dims.maximum(start, 0), dims.clamp(start + count, 0, count)
        return call.read(self._plan.signals[value], start, count)


def _stretched(x: Tensor, shape: Shape) -> Tensor:
    """A state, whose first value has length 1 on the free axes."""
    unsure = tuple(axis for axis, (have, want) in enumerate(zip(x.shape, shape)) if have != want)
    for axis in unsure:
        fits = dims.any_of(dims.eq(x.shape[axis], 1), dims.eq(x.shape[axis], shape[axis]))
        tn.require(fits, "a state has shape {}, but this block needs {}", x.shape, shape)
    return apply(Broadcast(shape, unsure), x) if unsure else x
