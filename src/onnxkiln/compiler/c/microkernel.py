"""The GEMM microkernel, which holds sums in registers while the depth goes by, and its macrokernel."""

import itertools

from onnxkiln.base.dtypes import suffix
from onnxkiln.compiler.c.writer import Writer, c_type
from onnxkiln.compiler.kernels import Macrokernel, Microkernel
from onnxkiln.ir.scalars import LONGEST_PLAIN_SUM


def microkernel_name(micro: Microkernel) -> str:
    width = micro.vectors * micro.lanes
    parts = ["microkernel", suffix(micro.operand), f"{micro.rows}x{micro.panels * width}", f"panel{width}"]
    parts.append(f"depth{micro.outer_loops + 1}")
    traits = {f"run{micro.run}": micro.run, "strided": micro.strided, "prefetching": micro.prefetches}
    traits["long"] = micro.in_blocks
    return "_".join([*parts, *(trait for trait, holds in traits.items() if holds)])


def microkernel_signature(micro: Microkernel) -> str:
    """It sums `count` groups of rows, one below the other.

    Each row has a pointer of its own, so the rows of a convolution need no buffer to be gathered in.
    """
    return f"({_pointers(micro)}, int64_t count, const kiln_product *d)"


def microkernel_body(micro: Microkernel) -> str:
    return _Printer(micro).body()


def macrokernel_signature(macro: Macrokernel) -> str:
    return f"({_pointers(macro.microkernels[0])}, int64_t rows, int64_t panels, const kiln_product *d)"


def macrokernel_body(macro: Macrokernel) -> str:
    out, first = Writer(1), macro.microkernels[0]

    def call(micro: Microkernel, row: str, count: str) -> None:
        weights = f"(const {c_type(first.operand)} *)weights + panel * d->panel"
        sums = f"sums + {row} * d->pitch + panel * {first.vectors * first.lanes}"
        out.line(f"{microkernel_name(micro)}(a + {row}, {weights}, {sums}, {count}, d);")

    out.line("int64_t panel = 0;")
    for wide in macro.wide:
        with out.braces(
            f"for (; rows == {wide.rows} && panel + {wide.panels} <= panels; panel += {wide.panels})"
        ):
            call(wide, "0", "1")
    with out.braces("for (; panel < panels; panel++)"):
        out.line("int64_t done = 0;")
        if tall := macro.tall:
            with out.braces(f"if (rows >= {tall.rows})"):
                call(tall, "0", f"rows / {tall.rows}")
                out.line(f"done = rows / {tall.rows} * {tall.rows};")
        for micro in macro.rest:
            with out.braces(f"if (rows - done >= {micro.rows})"):
                call(micro, "done", "1")
                out.line(f"done += {micro.rows};")
    return str(out)


def _pointers(micro: Microkernel) -> str:
    return f"const {c_type(micro.operand)} *const *a, const void *weights, {c_type(micro.result)} *sums"


class _Printer:
    def __init__(self, micro: Microkernel) -> None:
        self._micro, self._out = micro, Writer(1)
        self._columns = range(micro.panels * micro.vectors)
        self._step = micro.result.itemsize // micro.operand.itemsize
        """The elements that a lane takes at a time: two for int16, four for bytes."""
        self._vector = f"v{suffix(micro.result).replace('i', 'u')}"  # unsigned, so that sums may wrap around

    def body(self) -> str:
        micro, out, operand = self._micro, self._out, c_type(self._micro.operand)
        out.line(f"const {operand} *b = weights;")
        out.line("const int64_t pitch = d->pitch;")
        if micro.prefetches:
            out.line("uintptr_t ahead = (uintptr_t)(b + d->panel);")
            out.line(f"const int64_t pace = ({micro.vectors} * KILN_VECTOR_BYTES + count - 1) / count;")
        with out.braces(f"for (; count > 0; count--, a += {micro.rows}, sums += {micro.rows} * pitch)"):
            for r in range(micro.rows):
                out.line(f"kiln_{self._vector} {', '.join(f'c{r}_{c} = {{0}}' for c in self._columns)};")
            out.line(f"const {operand} {', '.join(f'*a{r} = a[{r}]' for r in range(micro.rows))};")
            if micro.in_blocks:
                out.line(f"int64_t room = {LONGEST_PLAIN_SUM}, blocks = 0;")
            self._sum(0, "0", "b")
            if micro.in_blocks:
                with out.braces("if (blocks)"):
                    for total, place in self._totals():
                        out.line(f"{total} += kiln_load_{self._vector}({place});")
            for total, place in self._totals():
                out.line(f"kiln_store_{self._vector}({place}, {total});")
        return str(out)

    def _totals(self) -> list[tuple[str, str]]:
        """Each register of sums, and its address in the result."""
        cells = itertools.product(range(self._micro.rows), self._columns)
        return [(f"c{r}_{c}", f"sums + {r} * pitch + {c * self._micro.lanes}") for r, c in cells]

    def _sum(self, level: int, a_start: str, b_start: str) -> None:
        loop = f"d->loop[{level}]"
        if level < self._micro.outer_loops:
            with self._out.loop(k := f"k{level}", 0, f"{loop}.count"):
                self._sum(level + 1, f"{a_start} + {k} * {loop}.a", f"{b_start} + {k} * {loop}.b")
            return
        self._out.line(f"const {c_type(self._micro.operand)} *w = {b_start};")
        self._out.line(f"int64_t at = {a_start};")
        count = self._micro.run or f"{loop}.count"
        if not self._micro.in_blocks:
            self._innermost(count)
        elif self._micro.run:
            self._end_full_block()
            self._out.line(f"room -= {count};")
            self._innermost(count)
        else:
            with self._out.braces(
                f"for (int64_t left = {count}, steps; left > 0; left -= steps, room -= steps)"
            ):
                self._end_full_block()
                self._out.line("steps = kiln_min(left, room);")
                self._innermost("steps")

    def _end_full_block(self) -> None:
        with self._out.braces("if (KILN_RARELY(room <= 0))"):
            with self._out.braces("if (!blocks++)"):
                for r in range(self._micro.rows):
                    width = self._micro.panels * self._micro.vectors * self._micro.lanes
                    self._out.line(f"memset(sums + {r} * pitch, 0, {width} * sizeof *sums);")
            for total, place in self._totals():
                self._out.line(f"{total} = kiln_set_aside_{self._vector}({place}, {total});")
            self._out.line(f"room = {LONGEST_PLAIN_SUM};")

    def _innermost(self, count: int | str) -> None:
        a_step = f"d->loop[{self._micro.outer_loops}].a" if self._micro.strided else self._step
        advance = f"at += {a_step}, w += {self._micro.vectors * self._micro.lanes * self._step}"
        self._out.line(f"KILN_UNROLL({self._micro.unroll})")
        with self._out.braces(f"for (int64_t k = {count}; k > 0; k--, {advance})"):
            if self._micro.prefetches:
                self._out.line("__builtin_prefetch((const void *)ahead, 0, 2), ahead += pace;")
            self._multiply()

    def _multiply(self) -> None:
        vector, columns = self._vector, self._columns
        for c in columns:
            panel, offset = divmod(c, self._micro.vectors)
            address = f"w + {panel} * d->panel" if panel else "w"
            address += f" + {offset * self._micro.lanes * self._step}"
            self._out.line(f"const kiln_{vector} b{c} = kiln_load_{vector}({address});")
        fma = f"kiln_fma_{vector}" if self._step == 1 else f"kiln_fma_{suffix(self._micro.operand)}_groups"
        for r in range(self._micro.rows):
            spread = f"kiln_splat_{vector}(a{r}[at])" if self._step == 1 else f"kiln_splat_group(a{r} + at)"
            self._out.line(f"const kiln_{vector} x{r} = {spread};")
            self._out.line(", ".join(f"c{r}_{c} = {fma}(x{r}, b{c}, c{r}_{c})" for c in columns) + ";")
