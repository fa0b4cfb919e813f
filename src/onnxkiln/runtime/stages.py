"""Run a primitive graph as several native calls, with host primitives in between."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT64, Array
from onnxkiln.compiler.tracing import needs_host
from onnxkiln.dims import Size, Symbol
from onnxkiln.errors import OnnxkilnError, OperandError
from onnxkiln.ir.control import Check, Dictionaries, FromSizes, Guard, Host, Read, assumes
from onnxkiln.ir.graph import Node, Prim, Region, Value
from onnxkiln.runtime.jit.library import dictionaries
from onnxkiln.tensor.trace import filled

Call: TypeAlias = Callable[[list[Array]], list[Array] | None]
"""From a region's parameters to its results, or to None if they break its assumptions."""


class _GuardFailed(Exception):
    """An assumption of the trace does not hold."""


@dataclass
class _State:
    arrays: dict[Value, Array] = field(default_factory=dict)
    sizes: dict[Symbol, int] = field(default_factory=dict)

    def __getitem__(self, value: Value) -> Array:
        return self.arrays[value] if value.data is None else value.data

    def number(self, size: Size) -> int:
        return dims.evaluate(size, self.sizes.__getitem__)

    def store(self, value: Value, array: Array) -> None:
        self.arrays[value] = array
        for size, length in zip(value.shape, array.shape):
            symbol = dims.lone_atom(size)
            if isinstance(symbol, Symbol) and (
                self.sizes.setdefault(symbol, length) != length or length < (symbol.low or 0)
            ):
                raise _GuardFailed


def _stages(region: Region) -> dict[int, list[Node]]:
    """Even stages run on the host and odd ones natively. Each node goes to the first that it can."""
    levels: dict[Value | Symbol, int] = {}
    stages: defaultdict[int, list[Node]] = defaultdict(list)
    last_guard = 0
    for node in region.nodes:
        needs: list[Value | Symbol] = [*node.operands(), *node.symbols()]
        level = max((levels.get(need, 0) for need in needs), default=0)
        is_on_host = level % 2 == 0
        if is_on_host != needs_host(node) and not isinstance(node.prim, Check | Guard):
            level += 1
        if assumes(node):
            last_guard = max(last_guard, level)
        elif isinstance(node.prim, Check) and level < last_guard:
            node.prim = node.prim.as_guard()
        levels.update(dict.fromkeys((*node.outputs, *node.prim.defines), level))
        stages[level].append(node)
    return stages


class Staged:
    def __init__(self, region: Region, load: Callable[[Region], Call]) -> None:
        self._params, self._results = region.params, region.results
        self.host_nodes = list(dict.fromkeys(node.origin for node in region.nodes if needs_host(node)))
        stages = _stages(region)
        self._steps: list[Callable[[_State], None]] = []
        for level, nodes in sorted(stages.items()):
            if level % 2 == 0:
                self._steps += map(_host_step, nodes)
                continue
            later = [node for other, rest in stages.items() if other > level for node in rest]
            wanted = {*region.results, *(value for node in later for value in node.operands())}
            self._steps.append(_native_stage(nodes, wanted, load))

    def __call__(self, arrays: list[Array]) -> list[Array] | None:
        state = _State()
        try:
            for param, array in zip(self._params, arrays):
                state.store(param, array)
            for step in self._steps:
                step(state)
        except _GuardFailed:
            return None
        return [state[value].copy() for value in self._results]


def _host_step(node: Node) -> Callable[[_State], None]:
    symbols = tuple(node.prim.symbols)

    @lru_cache(maxsize=16)
    def resolve(values: tuple[int, ...]) -> Prim:
        return node.prim.with_sizes(_State(sizes=dict(zip(symbols, values))).number)

    return lambda state: _on_host(node, resolve(tuple(state.sizes[symbol] for symbol in symbols)), state)


def _on_host(node: Node, prim: Prim, state: _State) -> None:
    try:
        if isinstance(prim, Guard | Check):
            if prim.condition == 0:
                raise (
                    _GuardFailed
                    if isinstance(prim, Guard)
                    else OperandError(filled(prim.message, prim.details))
                )
            return
        inputs = [state[value] for value in node.inputs]
        if isinstance(prim, Dictionaries):
            results: Sequence[Array] = [dtypes.box(dictionaries(prim.keys, *inputs))]
        else:
            results = prim.function(*inputs) if isinstance(prim, Host) else [prim.compute(*inputs)]
    except OnnxkilnError as error:
        error.node = node.origin
        raise
    for value, array in zip(node.outputs, results):
        state.store(value, np.asarray(array, value.dtype))


def _native_stage(
    nodes: list[Node], wanted: set[Value], load: Callable[[Region], Call]
) -> Callable[[_State], None]:
    """Symbols cross into a stage, and out of it, as vectors."""
    inside = list(Region(nodes=nodes).walk())
    made = {
        value for node in inside for value in (*node.outputs, *(p for b in node.regions for p in b.params))
    }
    operands = dict.fromkeys(x for node in nodes for x in node.operands() if x.data is None and x not in made)
    defined = [symbol for node in nodes for symbol in node.prim.defines]
    mentioned = frozenset().union(*(node.symbols() for node in nodes))
    given = sorted(mentioned.difference(symbol for node in inside for symbol in node.prim.defines))
    results = [value for node in nodes for value in node.outputs if value in wanted]

    incoming, outgoing = Value(INT64, (len(given) + 1,)), Value(INT64, (len(defined) + 1,))
    sizes = FromSizes(INT64, outgoing.shape, (*(symbol.dim for symbol in defined), 0))
    outgoing.node = Node(sizes, (), (outgoing,), "")
    for value in operands:
        value.node = None  # from here on it is a parameter; its own stage is built already
    body = [Node(Read(tuple(given)), (incoming,), (), ""), *nodes, outgoing.node]
    call = load(Region([incoming, *operands], body, [outgoing, *results]))

    def run(state: _State) -> None:
        arrays = [np.require(state[value], requirements=["C", "A"]) for value in operands]
        returned = call([np.array([*(state.sizes[symbol] for symbol in given), 0]), *arrays])
        if returned is None:
            raise _GuardFailed
        state.sizes.update(zip(defined, returned[0].tolist()))
        state.arrays.update(zip(results, returned[1:]))

    return run
