"""A host program: primitives on strings and maps, which run in Python, and native calls between them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Size, Symbol
from onnxkiln.errors import OnnxkilnError, OperandError
from onnxkiln.ir.control import Check, Dictionaries, Guard, Host, filled
from onnxkiln.ir.graph import Node, Prim, Value
from onnxkiln.runtime.jit.library import dictionaries

Function: TypeAlias = Callable[[list[Array]], list[Array] | None]
"""From a region's parameters to its results, or to None if a guard fails."""

_Code = TypeVar("_Code")
_Other = TypeVar("_Other")


@dataclass(frozen=True)
class NativeCall(Generic[_Code]):
    """Its code takes the symbols as a vector before the inputs, and gives one before the outputs."""

    code: _Code
    given: tuple[Symbol, ...]
    inputs: tuple[Value, ...]
    defined: tuple[Symbol, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class HostProgram(Generic[_Code]):
    """The code of each native call is at first a region, then a library, and at last a `Function`."""

    params: tuple[Value, ...]
    steps: tuple[Node | NativeCall[_Code], ...]
    results: tuple[Value, ...]

    def native_code(self) -> Iterator[_Code]:
        return (step.code for step in self.steps if isinstance(step, NativeCall))

    def with_code(self, change: Callable[[_Code], _Other]) -> "HostProgram[_Other]":
        steps = tuple(
            step
            if isinstance(step, Node)
            else NativeCall(change(step.code), step.given, step.inputs, step.defined, step.outputs)
            for step in self.steps
        )
        return HostProgram(self.params, steps, self.results)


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


def bind(program: HostProgram[Function], wanted: Collection[int] | None = None) -> Function:
    """A result that is not wanted may be left empty, which spares the dictionaries of a ZipMap."""
    results = {y for position, y in enumerate(program.results) if wanted is None or position in wanted}
    needed, steps = set(results), []
    for step in reversed(program.steps):
        if isinstance(step, NativeCall):
            steps.append(_native_step(step))
        elif step.prim.defines or not step.outputs or not needed.isdisjoint(step.outputs):
            steps.append(_host_step(step))
        else:
            continue
        needed.update(step.inputs)
    steps.reverse()
    # A native call's outputs are new arrays. Any other result may be a feed, a constant or a view.
    new = {y for step in program.steps if isinstance(step, NativeCall) for y in step.outputs}
    new -= {y for y, count in Counter(program.results).items() if count > 1}

    def run(arrays: list[Array]) -> list[Array] | None:
        state = _State()
        try:
            for param, array in zip(program.params, arrays):
                state.store(param, array)
            for step in steps:
                step(state)
        except _GuardFailed:
            return None
        return [
            state[y] if y in new else state[y].copy() if y in results else np.empty(0)
            for y in program.results
        ]

    return run


def _host_step(node: Node) -> Callable[[_State], None]:
    symbols = tuple(node.prim.symbols)

    @lru_cache(maxsize=16)
    def resolve(values: tuple[int, ...]) -> Prim:
        return node.prim.with_sizes(_State(sizes=dict(zip(symbols, values))).number)

    return lambda state: _on_host(node, resolve(tuple(state.sizes[symbol] for symbol in symbols)), state)


def _on_host(node: Node, prim: Prim, state: _State) -> None:
    try:
        if isinstance(prim, Guard | Check):
            if prim.condition != 0:
                return
            raise (
                _GuardFailed if isinstance(prim, Guard) else OperandError(filled(prim.message, prim.details))
            )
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


def _native_step(call: NativeCall[Function]) -> Callable[[_State], None]:
    def run(state: _State) -> None:
        arrays = [np.require(state[value], requirements=["C", "A"]) for value in call.inputs]
        returned = call.code([np.array([*(state.sizes[symbol] for symbol in call.given), 0]), *arrays])
        if returned is None:
            raise _GuardFailed
        state.sizes.update(zip(call.defined, returned[0].tolist()))
        state.arrays.update(zip(call.outputs, returned[1:]))

    return run
