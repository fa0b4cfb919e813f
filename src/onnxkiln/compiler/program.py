"""A program: the steps that a run takes, on buffers.

The passes after planning keep its steps, and refine its kernels. A kernel is at first a `FusionGroup`, then
a `Nest` or a `Gemm`, and at last the `Launch` of a scheduled `Kernel`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnxkiln import dims
from onnxkiln.base.dtypes import UINT8
from onnxkiln.compiler.buffers import Buffer, BufferView
from onnxkiln.compiler.expr import Element, Store
from onnxkiln.compiler.kernels import Gemm, Kernel, Nest, Pointer
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.control import Check, Guard
from onnxkiln.ir.graph import Node, Value

THREADS = Symbol("threads", 1, opaque=True)
CONTEXT = Buffer("context", UINT8)


@dataclass(frozen=True)
class FusedProduct:
    """A product whose elements its fusion group finishes one for one, as they are made."""

    node: Node
    a: BufferView
    b: BufferView
    path: tuple[Node, ...]
    """The nodes from the product to the group's value."""


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """Nodes that become one kernel, which writes a value to a view. Nothing between them is stored."""

    value: Value
    target: BufferView
    nodes: tuple[Node, ...]
    origin: str
    copies: bool = False
    """Whether the value is read from its own buffer if it has one, and not computed here."""
    scatter: Node | None = None
    """If set, the value is this node's updates, and its indices say where they go."""
    product: FusedProduct | None = None


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    pointers: tuple[Pointer, ...]
    """One for each of its parameters."""
    origins: tuple[str, ...]


@dataclass(frozen=True)
class TileLoop:
    """Run some kernels once for each value of some counters, on one tile at a time."""

    counts: dict[Symbol, Size]
    lengths: dict[Symbol, Size]
    """Symbols that are functions of the counters. Each has an upper bound."""
    steps: Shape
    """The lengths of all tiles but the last."""
    body: tuple[Step, ...]
    result: Buffer
    scratch: dict[Buffer, Size] = field(default_factory=dict)
    """From the memory pass: each buffer that matters within one tile, and its elements for each thread."""

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(origin for step in self.body for origin in getattr(step, "origins", ())))

    def largest(self, size: Size) -> Size:
        """For a size that grows with a tile's lengths, and does not grow with its position."""
        bounds = {length: length.high for length in self.lengths if length.high is not None}
        return dims.substitute(size, dict.fromkeys(self.counts, 0) | bounds)


@dataclass(frozen=True)
class Routine:
    """A call of a hand-written kernel, on pointers and integers, for tasks 0 to `tasks`."""

    function: str
    header: str
    """Its file, after any that this needs, with spaces between."""
    args: tuple[Pointer | Size, ...]
    tasks: Size = 1
    cycles: Size = 0
    """As in a `Cost`."""
    origins: tuple[str, ...] = ()
    in_place: bool = False
    """Whether its first argument, the result, may have the address of its second."""


@dataclass(frozen=True)
class Fetch:
    """Give symbols the values of consecutive elements."""

    symbols: tuple[Symbol, ...]
    source: Pointer


@dataclass(frozen=True)
class Draw:
    """Write the next 64 bits of the run's random stream or, for an operator with a seed, the run's number."""

    target: Pointer
    seeded: bool = False


@dataclass(frozen=True)
class Assign:
    """Give symbols new values, all at once."""

    values: dict[Symbol, Size]


@dataclass(frozen=True)
class Verify:
    test: Check | Guard
    origin: str


@dataclass(frozen=True)
class Copy:
    """Copy elements, first making room if the target is a growing buffer."""

    target: Pointer
    source: Pointer
    count: Size


@dataclass(frozen=True)
class Alias:
    alias: Buffer
    source: Buffer


@dataclass(frozen=True)
class Branch:
    condition: Size
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Repeat:
    """Run the body, counting from 0, at most `limit` times and for as long as `going` is not 0."""

    counter: Symbol
    limit: Size | None
    going: Symbol
    body: tuple[Step, ...]


@dataclass(frozen=True)
class Slot:
    """Buffers that are never alive together, and share an address."""

    buffers: tuple[Buffer, ...]
    nbytes: Size


@dataclass(frozen=True, eq=False)
class Allocate:
    """From this step on these symbols are known, and so is the size of the buffers that depend on them.

    A program's first allocation is its arena. The others exist only where sizes depend on data.
    """

    symbols: frozenset[Symbol]
    slots: tuple[Slot, ...] = ()
    """From the memory pass."""


KernelStep: TypeAlias = FusionGroup | Nest | Gemm | Launch | TileLoop | Routine
Step: TypeAlias = KernelStep | Fetch | Draw | Assign | Verify | Copy | Alias | Branch | Repeat | Allocate


@dataclass(frozen=True)
class Program:
    inputs: tuple[tuple[Buffer, Shape], ...]
    outputs: tuple[tuple[Buffer, Shape], ...]
    """An output whose shape depends on data is in an `arena` buffer, not in one from the caller."""
    steps: tuple[Step, ...]
    batch: Symbol | None = None
    """The length of first axes whose items are computed independently."""
    longest_slice: Size | None = None
    """From the memory pass: how many of those items to take at a time, if the batch is sliced."""

    @property
    def arena(self) -> Allocate:
        return next(step for step in self.steps if isinstance(step, Allocate))


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Those inside branches, loops and tile loops too."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from all_steps([*step.then, *step.otherwise])
        elif isinstance(step, Repeat | TileLoop):
            yield from all_steps(step.body)


def map_steps(steps: Sequence[Step], change: Callable[[Step], Step]) -> tuple[Step, ...]:
    """Change each step, and those inside it first."""

    def visit(step: Step) -> Step:
        if isinstance(step, Branch):
            then, otherwise = map_steps(step.then, change), map_steps(step.otherwise, change)
            step = replace(step, then=then, otherwise=otherwise)
        elif isinstance(step, Repeat | TileLoop):
            step = replace(step, body=map_steps(step.body, change))
        return change(step)

    return tuple(visit(step) for step in steps)  # `map` would take a stray StopIteration for the end


def buffers_of(step: Step) -> list[Buffer]:
    """The buffers that a step reads or writes. Those of a branch or a loop belong to the steps inside it."""
    match step:
        case Launch(_, pointers):
            return [pointer.buffer for pointer in pointers]
        case TileLoop():
            return [buffer for inner in step.body for buffer in buffers_of(inner)]
        case Nest() | Gemm():
            operands = [step.a.buffer, step.b.buffer] if isinstance(step, Gemm) else []
            elements = (expr for expr in step.body.walk() if isinstance(expr, Element))
            return [*operands, *(x.buffer for x in elements if x.buffer.kind != "stack")]
        case Routine():
            return [arg.buffer for arg in step.args if isinstance(arg, Pointer)]
        case Fetch(_, Pointer(buffer)) | Draw(Pointer(buffer)):
            return [buffer]
        case Copy(target, source):
            return [target.buffer, source.buffer]
        case Alias(alias, source):
            return [alias, source]
    return []


def buffers_written_by(step: Step) -> list[Buffer]:
    match step:
        case FusionGroup():
            return [step.target.buffer]
        case Launch(kernel, pointers):
            return [p.buffer for p, own in zip(pointers, kernel.parameters) if own in kernel.written]
        case TileLoop():
            return [buffer for inner in step.body for buffer in buffers_written_by(inner)]
        case Nest() | Gemm():
            return [expr.target.buffer for expr in step.body.walk() if isinstance(expr, Store)]
        case Routine():  # which does not say, so any that can be
            return [buffer for buffer in buffers_of(step) if buffer.kind not in ("input", "weight")]
        case Draw(Pointer(buffer)) | Copy(Pointer(buffer)) | Alias(buffer):
            return [buffer]
    return []
