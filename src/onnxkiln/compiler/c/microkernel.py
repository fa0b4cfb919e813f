"""The GEMM microkernel, which holds sums in registers while the depth goes by."""

import itertools

from onnxkiln.base.dtypes import suffix
from onnxkiln.compiler.c.writer import Writer, c_type
from onnxkiln.compiler.kernels import Microkernel
from onnxkiln.ir.scalars import LONGEST_PLAIN_SUM


def microkernel_name(micro: Microkernel) -> str:
    width = micro.vectors * micro.lanes
    parts = ["microkernel", suffix(micro.operand), f"{micro.rows}x{micro.columns}", f"panel{width}"]
    parts += [f"by_{micro.format or micro.weight}"] * (micro.weight != micro.operand or bool(micro.format))
    parts.append(f"depth{micro.outer_loops + 1}")
    traits = {f"run{micro.run}": micro.run, "strided": micro.strided, "prefetching": micro.prefetches}
    traits |= {
        "long": micro.in_blocks,
        "chunk": micro.in_chunks,
        "keeping": micro.keeps,
        "sliding": micro.slides,
    }
    traits[f"chains{micro.chains}"] = micro.chains > 1
    return "_".join([*parts, *(trait for trait, holds in traits.items() if holds)])


def microkernel_signature(micro: Microkernel) -> str:
    """It sums `count` groups of rows, one below the other.

    Each row has a pointer of its own, so the rows of a convolution need no buffer to be gathered in.
    """
    product = "kiln_chunk" if micro.in_chunks else "kiln_product"
    return f"({pointer_parameters(micro)}, int64_t count, const {product} *d)"


def pointer_parameters(micro: Microkernel) -> str:
    return f"const {c_type(micro.operand)} *const *a, const void *weights, {c_type(micro.result)} *sums"


class MicrokernelPrinter:
    """For weights that are multiplied as they are stored."""

    def __init__(self, micro: Microkernel) -> None:
        self._micro, self._out = micro, Writer(1)
        self._columns = range(micro.columns // micro.lanes)
        self._vector = f"v{suffix(micro.result).replace('i', 'u')}"  # unsigned, so that sums may wrap around
        self._prefetches_in_a_step = 1

    def body(self) -> str:
        micro, out, operand = self._micro, self._out, c_type(self._micro.operand)
        out.line(f"const {c_type(micro.weight)} *b = weights;")
        out.line("const int64_t pitch = d->pitch;")
        if micro.prefetches and micro.panels > 1:
            out.line(f"const int64_t ahead = {micro.panels} * d->panel;")
        elif micro.prefetches and micro.in_chunks:
            out.line("uintptr_t ahead = d->ahead, pace = d->pace;")
        elif micro.prefetches:
            out.line("uintptr_t ahead = (uintptr_t)(b + d->panel);")
            step = micro.step_weights * micro.weight.itemsize // self._prefetches_in_a_step
            out.line(f"const int64_t pace = ({step} + count - 1) / count;")
        with out.braces(f"for (; count > 0; count--, a += {micro.rows}, sums += {micro.rows} * pitch)"):
            for r in range(micro.rows * micro.chains):
                out.line(f"kiln_{self._vector} {', '.join(f'c{r}_{c} = {{0}}' for c in self._columns)};")
            out.line(f"const {operand} {', '.join(f'*a{r} = a[{r}]' for r in range(micro.rows))};")
            if micro.in_blocks:
                out.line(f"int64_t room = {LONGEST_PLAIN_SUM}, blocks = 0;")
            self._sum(0, "0", "b")
            for r in range(micro.chains - 1, 0, -1):
                out.line(", ".join(f"c{r & r - 1}_{c} += c{r}_{c}" for c in self._columns) + ";")
            if micro.in_blocks or micro.in_chunks:
                with out.braces("if (blocks)" if micro.in_blocks else "if (d->adds)"):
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
        count = self._micro.run or f"{loop}.count"
        if self._micro.in_chunks:
            a_start, count = "d->at", f"d->steps / {self._micro.step_terms}"
        self._out.line(f"const {c_type(self._micro.weight)} *w = {b_start};")
        self._out.line(f"int64_t at = {a_start};")
        if self._micro.keeps:
            self._out.line("float *restrict kept = d->expanded;")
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
                    self._out.line(f"memset(sums + {r} * pitch, 0, {self._micro.columns} * sizeof *sums);")
            for total, place in self._totals():
                self._out.line(f"{total} = kiln_set_aside_{self._vector}({place}, {total});")
            self._out.line(f"room = {LONGEST_PLAIN_SUM};")

    def _innermost(self, count: int | str) -> None:
        micro = self._micro
        a_step = f"d->loop[{micro.outer_loops}].a" if micro.strided else micro.step_terms
        b_step = f"d->loop[{micro.outer_loops}].b" if micro.slides else micro.step_weights
        advance = f"at += {a_step}, w += {b_step}"
        self._out.line(f"KILN_UNROLL({micro.unroll})")
        if micro.chains > 1:
            self._innermost_in_chains(count, advance)
            return
        with self._out.braces(f"for (int64_t k = {count}; k > 0; k--, {advance})"):
            self._multiply(
                [self._load(self._weights(c, micro.lanes * micro.step_terms)) for c in self._columns]
            )

    def _innermost_in_chains(self, count: int | str, advance: str) -> None:
        """Each chain has the registers that a further row would."""
        micro, out, vector = self._micro, self._out, self._vector
        with out.braces(f"for (int64_t k = {count}; k > 0; k -= {micro.chains})"):
            for r in range(micro.chains):
                out.line(f"const kiln_{vector} x{r} = kiln_splat_{vector}(a0[at]);")
                for c in self._columns:
                    weights = self._load(self._weights(c, micro.lanes))
                    out.line(f"c{r}_{c} = kiln_fma_{vector}(x{r}, {weights}, c{r}_{c});")
                out.line(f"{advance};")

    def _weights(self, column: int, vector: int, start: int = 0) -> str:
        """The address for one vector of columns, in a part of the step where each takes so many elements."""
        panel, offset = divmod(column, self._micro.vectors)
        return f"w{f' + {panel} * d->panel' * bool(panel)} + {start + offset * vector}"

    def _load(self, address: str) -> str:
        if self._micro.expands:
            return f"kiln_expand_{self._micro.weight}({address})"
        is_widened = self._micro.weight.itemsize < self._micro.operand.itemsize
        return f"kiln_load_{'byte_pairs' if is_widened else self._vector}({address})"

    def _prefetch(self) -> None:
        if self._micro.prefetches and self._micro.panels == 1:
            self._out.line("__builtin_prefetch((const void *)ahead, 0, 2), ahead += pace;")

    def _multiply(self, weights: list[str], at: str = "at") -> None:
        """One vector of weights for each of the columns, by one term of each row."""
        micro, out, vector = self._micro, self._out, self._vector
        self._prefetch()
        for c, text in enumerate(weights):
            out.line(f"const kiln_{vector} b{c} = {text};")
            if micro.keeps:
                out.line(f"kiln_store_vf32(kept, b{c}), kept += {micro.lanes};")
        in_groups = micro.operand != micro.result
        fma = f"kiln_fma_{suffix(micro.operand)}_groups" if in_groups else f"kiln_fma_{vector}"
        for r in range(micro.rows):
            spread = f"kiln_splat_group(a{r} + {at})" if in_groups else f"kiln_splat_{vector}(a{r}[{at}])"
            out.line(f"const kiln_{vector} x{r} = {spread};")
            out.line(", ".join(f"c{r}_{c} = {fma}(x{r}, b{c}, c{r}_{c})" for c in self._columns) + ";")
