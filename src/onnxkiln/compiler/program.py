"""The compiler's result: kernels, and the steps that call them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxkiln import dims
from onnxkiln.base.dtypes import UINT8
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.expr import Element, Expr
from onnxkiln.compiler.indices import Local
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.control import Check, Guard

THREADS = Symbol("threads", 1, opaque=True)
CONTEXT = Buffer("context", UINT8)


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset: Size = 0


@dataclass(frozen=True)
class Nest:
    """A kernel that evaluates a `Store` at every point of some loops."""

    loops: tuple[Local, ...]
    body: Expr
    origins: tuple[str, ...]
    ordered: bool = False
    """Whether two points may write one element, so that they must run in order."""


@dataclass(frozen=True)
class Depth:
    """One of the loops that a matrix product sums over, with its steps through the two operands."""

    count: Size
    a_stride: Size
    b_stride: Size


@dataclass(frozen=True)
class Gemm:
    """A kernel of matrix products, one for each point of `batches`.

    Row `row` of the left operand starts at `a`. The right operand starts at `b`, and is packed in
    panels of `panel_width` columns. The epilogue finds each sum in `sums` at `(row, column)`.
    """

    batches: tuple[Local, ...]
    row: Local
    column: Local
    depths: tuple[Depth, ...]
    a: Pointer
    b: Pointer
    panel_width: int
    panel_size: Size
    sums: Element
    epilogue: Expr
    origins: tuple[str, ...]


@dataclass(frozen=True)
class TileLoop:
    """A kernel that calls others, once for each value of some counters."""

    counts: dict[Symbol, Size]
    lengths: dict[Symbol, Size]
    """Symbols that are functions of the counters. Each has an upper bound."""
    steps: Shape
    """The lengths of all blocks but the last."""
    body: tuple[Nest | Gemm, ...]
    scratch: dict[Buffer, Size]
    """The buffers that matter within one block, each with the elements that it holds for every thread."""

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(origin for kernel in self.body for origin in kernel.origins))

    def largest(self, size: Size) -> Size:
        """For a size that grows with a block's lengths, and does not grow with its position."""
        bounds = {length: length.high for length in self.lengths if length.high is not None}
        return dims.substitute(size, dict.fromkeys(self.counts, 0) | bounds)


@dataclass(frozen=True)
class Routine:
    """A call of a hand-written kernel, on pointers and integers, for tasks 0 to `tasks`."""

    function: str
    header: str
    args: tuple[Pointer | Size, ...]
    tasks: Size = 1
    cycles: Size = 0
    """A rough cost of all tasks together, which decides whether threads are worth waking."""
    flops: Size = 0
    origins: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fetch:
    """Give symbols the values of consecutive elements."""

    symbols: tuple[Symbol, ...]
    source: Pointer


@dataclass(frozen=True)
class Draw:
    """Write the next 64 bits of the run's random stream, or for a seeded operator the run's number."""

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
    then: list[Step]
    otherwise: list[Step]


@dataclass(frozen=True)
class Repeat:
    """Run the body, counting from 0, at most `limit` times and for as long as `going` is not 0."""

    counter: Symbol
    limit: Size | None
    going: Symbol
    body: list[Step]


@dataclass(eq=False)
class Pool:
    """From this step on these symbols are known, and so is the size of a block of memory.

    A program's first region is its arena. The others exist only where sizes depend on data.
    """

    symbols: frozenset[Symbol]
    slots: list[Slot] = field(default_factory=list)


@dataclass(eq=False)
class Slot:
    """Buffers that are never alive together, and share an address."""

    buffers: list[Buffer]
    nbytes: Size


Kernel: TypeAlias = Nest | Gemm | TileLoop | Routine
Step: TypeAlias = Kernel | Fetch | Draw | Assign | Verify | Copy | Alias | Branch | Repeat | Pool


@dataclass(frozen=True)
class Program:
    inputs: tuple[tuple[Buffer, Shape], ...]
    outputs: tuple[tuple[Buffer, Shape], ...]
    """An output whose shape depends on data is in an `arena` buffer, not in one from the caller."""
    steps: list[Step]
    batch: tuple[Symbol, Size] | None = None
    """A symbol for the length of first axes that may be taken in slices, and the longest slice."""

    @property
    def arena(self) -> Pool:
        return next(step for step in self.steps if isinstance(step, Pool))


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from all_steps([*step.then, *step.otherwise])
        elif isinstance(step, Repeat):
            yield from all_steps(step.body)


def buffers_of(step: Step) -> list[Buffer]:
    """The buffers that a step itself reads or writes."""
    if isinstance(step, TileLoop):
        return [buffer for kernel in step.body for buffer in buffers_of(kernel)]
    parts: list[object] = [*vars(step).values(), *(step.args if isinstance(step, Routine) else ())]
    parts += [inner for part in parts if isinstance(part, Expr) for inner in part.walk()]
    found = (part.buffer if isinstance(part, Pointer | Element) else part for part in parts)
    return [part for part in found if isinstance(part, Buffer)]
