"""Apply recorded primitives again, to other tensors and with other sizes.

This is tensor code, so it computes in the NumPy engine and records primitives under a trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from onnxkiln import dims
from onnxkiln.base import stopping
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.errors import UnsupportedError
from onnxkiln.ir import constants
from onnxkiln.ir.control import Check, Guard, Host, If, Loop, Read
from onnxkiln.ir.graph import Node, Prim, Region, Value
from onnxkiln.ir.kernels import NonZero
from onnxkiln.tensor import flow, trace
from onnxkiln.tensor.core import Tensor, apply, constant
from onnxkiln.tensor.lookup import nonzero


@dataclass(kw_only=True)
class Replay:
    """A symbol or a value that has no entry here stands for itself."""

    sizes: dict[Symbol, Size] = field(default_factory=dict)
    values: dict[Value, Tensor] = field(default_factory=dict)
    weights: dict[Value, Tensor] = field(default_factory=dict)
    """The lazy constants that the NumPy engine has computed."""

    def size(self, size: Size) -> Size:
        return dims.substitute(size, self.sizes)

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.size, shape))

    def get(self, value: Value) -> Tensor:
        if value in self.values:
            return self.values[value]
        if value.recipe is None or trace.current() is not None:
            return Tensor(value)
        if value not in self.weights:
            self.weights[value] = constant(constants.evaluate(value))
        return self.weights[value]

    def compute(self, prim: Prim, operands: Sequence[Tensor], **sized: object) -> Tensor:
        """Apply a recorded primitive. `sized` are fields that are in the new sizes already."""
        blank = replace(prim, **dict.fromkeys(sized, ()))
        return apply(replace(blank.with_sizes(self.size), **sized), *operands)

    def guard(self, condition: Size) -> None:
        if not trace.assume(condition):
            trace.require(condition, "an axis is empty, or is broadcast")

    def repeat(self, node: Node) -> None:
        stopping.check()
        prim, operands = node.prim, [self.get(x) for x in node.inputs]
        results: Sequence[Tensor] = ()
        match prim:
            case Check(condition, message, details):
                trace.require(self.size(condition), message, *self.shape(details))
            case Guard(condition):
                self.guard(self.size(condition))
            case Read(fresh):
                self.sizes.update(zip(fresh, operands[0].sizes()))
            case NonZero():
                results = [nonzero(operands[0])]
            case Host():
                results = self._on_host(prim, node, operands)
            case If():
                results = flow.cond(operands[0], *(partial(self.run, region) for region in node.regions))
            case Loop(ragged=()):
                results = self.loop(prim, node, operands)
            case Loop():
                error = UnsupportedError("its iterations may add unequal numbers of elements to a sequence")
                error.node = node.origin
                raise error
            case _:
                results = [self.compute(prim, operands)]
        self.bind(node.outputs, results, prim.defines)

    def bind(self, values: Sequence[Value], tensors: Sequence[Tensor], fresh: Sequence[Symbol] = ()) -> None:
        """The `fresh` symbols in the values' shapes take the tensors' lengths."""
        for value, x in zip(values, tensors):
            self.values[value] = x
            for length, actual in zip(value.shape, x.shape) if fresh else ():
                if isinstance(symbol := dims.lone_atom(length), Symbol) and symbol in fresh:
                    self.sizes[symbol] = actual

    def run(self, region: Region) -> list[Tensor]:
        for node in region.nodes:
            self.repeat(node)
        return [self.get(y) for y in region.results]

    def loop(self, prim: Loop, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        limit = None if prim.limit is None else self.size(prim.limit)
        finals, stacks = flow.loop(limit, operands[0], operands[1:], partial(self.iteration, node))
        return [*finals, *stacks]

    def iteration(
        self, node: Node, counter: Size, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        assert isinstance(node.prim, Loop)
        self.sizes[node.prim.counter] = counter
        self.bind(node.regions[0].params, states, node.prim.fresh)
        going, *results = self.run(node.regions[0])
        return going, results[: len(states)], results[len(states) :]

    def _on_host(self, prim: Host, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        if (tracer := trace.current()) is None:
            return [constant(array) for array in prim.function(*(x.numpy() for x in operands))]
        fresh = tuple(tracer.fresh() for _ in prim.fresh)
        self.sizes.update((old, new.dim) for old, new in zip(prim.fresh, fresh))
        facts = [(y.dtype, self.shape(y.shape)) for y in node.outputs]
        copy = tracer.record(replace(prim, fresh=fresh), [x.value for x in operands], facts)
        return [Tensor(y) for y in copy.outputs]
