"""The GEMM microkernel: sums held in registers while the depth goes by."""

import itertools
from dataclasses import dataclass

from onnxkiln.base.dtypes import DType, suffix
from onnxkiln.compiler.c.writer import Writer, c_type
from onnxkiln.ir.scalars import LONGEST_PLAIN_SUM


@dataclass(frozen=True)
class Microkernel:
    """A C function that sums `rows` rows by `panels` panels, for `count` such tiles, one below the other.

    Each row has a pointer of its own, so the rows of a convolution need no buffer to be gathered in.
    """

    operand: DType
    result: DType
    lanes: int
    rows: int
    vectors: int
    """The width of a panel."""
    panels: int
    pitch: int
    """The distance between rows of the result."""
    outer_loops: int
    run: int | None
    """The length of the innermost loop, if it is short enough to be unrolled whole."""
    strided: bool
    prefetches: bool
    """Whether it fetches the next panel from memory meanwhile, evenly over all its tiles."""
    in_blocks: bool
    """Whether the depth may be so long that the sums are set aside, in the result, after each block."""

    @property
    def name(self) -> str:
        width = self.vectors * self.lanes
        parts = ["tile", suffix(self.operand), f"{self.rows}x{self.panels * width}", f"panel{width}"]
        parts += [f"pitch{self.pitch}", f"depth{self.outer_loops + 1}", *[f"run{self.run}"] * bool(self.run)]
        traits = {"strided": self.strided, "prefetching": self.prefetches, "blocks": self.in_blocks}
        return "_".join([*parts, *(trait for trait, holds in traits.items() if holds)])

    @property
    def _step(self) -> int:
        """The elements that a lane takes at a time: two for int16, four for bytes."""
        return self.result.itemsize // self.operand.itemsize

    @property
    def _vector(self) -> str:
        return f"v{suffix(self.result).replace('i', 'u')}"  # unsigned, so that sums may wrap around

    @property
    def head(self) -> str:
        pointers = f"const {c_type(self.operand)} *const *a, const void *weights, {c_type(self.result)} *sums"
        return f"KILN_FUNCTION void {self.name}({pointers}, int64_t count, const kiln_depths *d)"

    def __str__(self) -> str:
        out, operand, columns = Writer(), c_type(self.operand), range(self.panels * self.vectors)
        with out.braces(self.head):
            out.line(f"const {operand} *b = weights;")
            if self.prefetches:
                out.line("uintptr_t ahead = (uintptr_t)(b + d->panel);")
                out.line(f"const int64_t pace = ({self.vectors} * KILN_VECTOR_BYTES + count - 1) / count;")
            with out.braces(
                f"for (; count > 0; count--, a += {self.rows}, sums += {self.rows * self.pitch})"
            ):
                for r in range(self.rows):
                    out.line(f"kiln_{self._vector} {', '.join(f'c{r}_{c} = {{0}}' for c in columns)};")
                out.line(f"const {operand} {', '.join(f'*a{r} = a[{r}]' for r in range(self.rows))};")
                if self.in_blocks:
                    out.line(f"int64_t room = {LONGEST_PLAIN_SUM}, blocks = 0;")
                self._sum(out, 0, "0", "b")
                if self.in_blocks:
                    with out.braces("if (blocks)"):
                        for total, place in self._totals():
                            out.line(f"{total} += kiln_load_{self._vector}({place});")
                for total, place in self._totals():
                    out.line(f"kiln_store_{self._vector}({place}, {total});")
        return str(out)

    def _totals(self) -> list[tuple[str, str]]:
        """Each register of sums, and its address in the result."""
        cells = itertools.product(range(self.rows), range(self.panels * self.vectors))
        return [(f"c{r}_{c}", f"sums + {r * self.pitch + c * self.lanes}") for r, c in cells]

    def _sum(self, out: Writer, level: int, a_start: str, b_start: str) -> None:
        loop = f"d->loop[{level}]"
        if level < self.outer_loops:
            with out.loop(k := f"k{level}", 0, f"{loop}.count"):
                self._sum(out, level + 1, f"{a_start} + {k} * {loop}.a", f"{b_start} + {k} * {loop}.b")
            return
        out.line(f"const {c_type(self.operand)} *w = {b_start};")
        out.line(f"int64_t at = {a_start};")
        count = self.run or f"{loop}.count"
        if not self.in_blocks:
            self._innermost(out, count)
        elif self.run:
            self._end_full_block(out)
            out.line(f"room -= {count};")
            self._innermost(out, count)
        else:
            with out.braces(f"for (int64_t left = {count}, steps; left > 0; left -= steps, room -= steps)"):
                self._end_full_block(out)
                out.line("steps = kiln_min(left, room);")
                self._innermost(out, "steps")

    def _end_full_block(self, out: Writer) -> None:
        with out.braces("if (KILN_RARELY(room <= 0))"):
            with out.braces("if (!blocks++)"):
                for r in range(self.rows):
                    width = self.panels * self.vectors * self.lanes
                    out.line(f"memset(sums + {r * self.pitch}, 0, {width} * sizeof *sums);")
            for total, place in self._totals():
                out.line(f"{total} = kiln_set_aside_{self._vector}({place}, {total});")
            out.line(f"room = {LONGEST_PLAIN_SUM};")

    def _innermost(self, out: Writer, count: int | str) -> None:
        a_step = f"d->loop[{self.outer_loops}].a" if self.strided else self._step
        advance = f"at += {a_step}, w += {self.vectors * self.lanes * self._step}"
        out.line(f"KILN_UNROLL({self.run or (4 if self.rows * self.vectors >= 8 else 2)})")
        with out.braces(f"for (int64_t k = {count}; k > 0; k--, {advance})"):
            if self.prefetches:
                out.line("__builtin_prefetch((const void *)ahead, 0, 2), ahead += pace;")
            self._multiply(out)

    def _multiply(self, out: Writer) -> None:
        vector, columns = self._vector, range(self.panels * self.vectors)
        for c in columns:
            panel, offset = divmod(c, self.vectors)
            address = "w" + f" + {panel} * d->panel" * bool(panel) + f" + {offset * self.lanes * self._step}"
            out.line(f"const kiln_{vector} b{c} = kiln_load_{vector}({address});")
        fma = f"kiln_fma_{vector}" if self._step == 1 else f"kiln_fma_{suffix(self.operand)}_groups"
        for r in range(self.rows):
            spread = f"kiln_splat_{vector}(a{r}[at])" if self._step == 1 else f"kiln_splat_group(a{r} + at)"
            out.line(f"const kiln_{vector} x{r} = {spread};")
            out.line(", ".join(f"c{r}_{c} = {fma}(x{r}, b{c}, c{r}_{c})" for c in columns) + ";")
