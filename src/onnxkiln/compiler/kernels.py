"""Kernels: what each computes, and the schedule that says how."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from onnxkiln import dims
from onnxkiln.base.dtypes import FLOAT32, DType
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.expr import Element, Expr, VectorLoop
from onnxkiln.compiler.formats import BlockFormat
from onnxkiln.compiler.indices import Local
from onnxkiln.dims import Size


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset: Size = 0


@dataclass(frozen=True)
class Nest:
    """Evaluate a `Store` at every point of some loops."""

    loops: tuple[Local, ...]
    body: Expr
    origins: tuple[str, ...] = field(compare=False)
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
    """Matrix products, one for each point of `batches`.

    Row `row` of the left operand starts at `a`. The right operand starts at `b`, and is packed in
    panels of `panel_width` columns. The body, or epilogue, finds each sum in `sums` at `(row, column)`.
    """

    batches: tuple[Local, ...]
    row: Local
    column: Local
    depths: tuple[Depth, ...]
    a: Pointer
    b: Pointer
    panel_width: int
    panel_size: Size
    format: BlockFormat | None
    slides: bool
    """Whether the right operand is not packed, but has its panels side by side."""
    weight_bytes: int
    """The size of the right operand if it is a weight, and otherwise 0."""
    sums: Element
    body: Expr
    origins: tuple[str, ...] = field(compare=False)

    @property
    def depth(self) -> Size:
        if self.slides:
            return dims.product(depth.count for depth in self.depths)
        steps = self.panel_size // self.panel_width
        return steps if self.format is None else steps // self.format.column_bytes * self.format.length


@dataclass(frozen=True)
class NestSchedule:
    task_loops: tuple[Local, ...]
    """The outer loops that threads share and then, if the innermost is cut too, a loop over its chunks."""
    chunk: int
    """The length of those chunks, or 0."""
    vector: VectorLoop | None
    """For the innermost loop."""


@dataclass(frozen=True)
class TransposeSchedule:
    """A task copies one tile. A row of it is a run in the target, and a column is a run in the source."""

    task_loops: tuple[Local, ...]
    target: Pointer
    target_pitch: Size
    source: Pointer
    source_pitch: Size
    rows: Size
    columns: Size


@dataclass(frozen=True)
class Microkernel:
    """Sums of `rows` rows by `panels` panels, held in registers while the depth goes by."""

    operand: DType
    weight: DType
    format: BlockFormat | None
    result: DType
    lanes: int
    vectors: int
    """The width of a panel."""
    outer_loops: int
    run: int | None
    """The length of the innermost loop of the depth, if it is short enough to be unrolled whole."""
    strided: bool
    """Whether that loop skips elements of the left operand."""
    in_blocks: bool
    """Whether the depth may be so long that the sums are set aside, in the result, after each block of it."""
    rows: int
    panels: int
    unroll: int
    prefetches: bool
    """Whether it fetches the next panel from memory meanwhile."""
    slides: bool = False
    """Whether the innermost loop has a step of its own through the right operand."""
    unused: int = 0
    """The vectors at the panel's end that it leaves out, because they are padding."""
    in_chunks: bool = False
    """Whether a call takes one chunk of the depth, and adds to the sums of those before it."""
    keeps: bool = False
    """Whether it leaves the chunk's weights in float32, for the microkernels that follow."""
    chains: int = 1
    """For a product of one row: the partial sums that the terms are dealt to, so that no step waits."""

    @property
    def expands(self) -> bool:
        """Whether it turns narrow weights into floats."""
        return self.operand == FLOAT32 and self.weight != FLOAT32

    @property
    def columns(self) -> int:
        return (self.panels * self.vectors - self.unused) * self.lanes

    @property
    def step_terms(self) -> int:
        """The terms of a sum in one step of the innermost loop."""
        return self.format.length if self.format else self.result.itemsize // self.operand.itemsize

    @property
    def step_weights(self) -> int:
        """The elements of a panel in one such step."""
        return self.vectors * self.lanes * (self.format.column_bytes if self.format else self.step_terms)


@dataclass(frozen=True)
class Macrokernel:
    """The microkernels that cover a block of rows and panels."""

    wide: tuple[Microkernel, ...]
    """For a block of just as many rows as one of these has."""
    tall: Microkernel | None
    """For as many rows as it can take, one panel at a time."""
    rest: tuple[Microkernel, ...]
    """For the rows that are left: each is used once at most, the highest first."""
    expanding: tuple[Microkernel, ...] = ()
    """If the weights are narrow: the highest of these that fits goes first, and expands them for the rest."""
    chunk: int = 0
    """How many terms of the depth are expanded at a time."""
    outer_loops: int = 0
    """Those of the depth that the chunks lie in."""

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        return (*self.wide, *self.expanding, *([self.tall] if self.tall else []), *self.rest)


@dataclass(frozen=True)
class GemmSchedule:
    """A task is a block of rows by a block of columns."""

    block_rows: int
    most_rows: int
    """The last block may have more rows than the others."""
    block_columns: int
    row_block: Local
    column_block: Local
    task_loops: tuple[Local, ...]
    """Those two and the product's batches, if they have more than one step, outermost first."""
    macrokernel: Macrokernel
    last_panel: Macrokernel | None
    """For that one alone, if so much of it is padding that narrower microkernels pay."""
    vector: VectorLoop | None
    """For the columns of the epilogue."""
    column_step: Size | None
    """If a block is finished on the stack and then transposed into place: the step between columns."""
    row_step: Size | None
    """If blocks of whole panels are summed straight into the result: the step between its rows."""


Schedule: TypeAlias = NestSchedule | TransposeSchedule | GemmSchedule


@dataclass(frozen=True)
class Cost:
    tasks: Size
    cycles: Size
    """A rough figure for all tasks together, which decides whether threads are worth waking."""
    flops: Size


@dataclass(frozen=True, eq=False)
class Kernel:
    """A scheduled function of its parameters, which any number of steps may launch."""

    name: str
    """What it does, as the start of a name in C."""
    parameters: tuple[Buffer, ...]
    written: frozenset[Buffer]
    work: Nest | Gemm
    schedule: Schedule
    cost: Cost
