"""The GEMM macrokernel, which covers a block of rows and panels with microkernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from onnxkiln.compiler.c.microkernel import microkernel_name, pointer_parameters
from onnxkiln.compiler.c.writer import Writer, c_type
from onnxkiln.compiler.kernels import Macrokernel, Microkernel


def macrokernel_signature(macro: Macrokernel) -> str:
    pointers = pointer_parameters(macro.microkernels[0])
    return f"({pointers}, int64_t rows, int64_t panels, const kiln_product *d)"


def macrokernel_body(macro: Macrokernel) -> str:
    return (_ChunkPrinter if macro.expanding else _Printer)(macro).body()


class _Printer:
    def __init__(self, macro: Macrokernel) -> None:
        self._macro, self._out, self._first = macro, Writer(1), macro.microkernels[0]

    def body(self) -> str:
        out = self._out
        out.line("int64_t panel = 0;")
        for wide in self._macro.wide:
            more = f"rows == {wide.rows} && panel + {wide.panels} <= panels"
            with out.braces(f"for (; {more}; panel += {wide.panels})"), self._depth():
                self._call(wide, "0", "1")
        with out.braces("for (; panel < panels; panel++)"), self._depth():
            out.line("int64_t done = 0;")
            self._rows()
        return str(out)

    @contextmanager
    def _depth(self) -> Iterator[None]:
        """Around the calls for one panel."""
        self._find_weights()
        yield

    def _find_weights(self, *offsets: str) -> None:
        kind, offset = c_type(self._first.weight), " + ".join(["panel * d->panel", *offsets])
        self._out.line(f"const {kind} *const b = (const {kind} *)weights + {offset};")

    def _rows(self) -> None:
        out = self._out
        if tall := self._macro.tall:
            with out.braces(f"if (rows - done >= {tall.rows})"):
                self._call(tall, "done", f"(rows - done) / {tall.rows}")
                out.line(f"done = rows - (rows - done) % {tall.rows};")
        for micro in self._macro.rest:
            with out.braces(f"if (rows - done >= {micro.rows})"):
                self._call(micro, "done", "1")
                out.line(f"done += {micro.rows};")

    def _call(self, micro: Microkernel, row: str, count: str) -> None:
        sums = f"sums + {row} * d->pitch + panel * {micro.vectors * micro.lanes}"
        weights = "expanded" if micro.in_chunks and not micro.expands else "b"
        product = "&chunk" if micro.in_chunks else "d"
        self._out.line(f"{microkernel_name(micro)}(a + {row}, {weights}, {sums}, {count}, {product});")


class _ChunkPrinter(_Printer):
    """Narrow weights go a chunk of the depth at a time, so that each is expanded once for all the rows."""

    def body(self) -> str:
        out, first = self._out, self._first
        out.line(f"_Alignas(64) float expanded[{self._macro.chunk * first.vectors * first.lanes}];")
        out.line("kiln_chunk chunk = {.panel = d->panel, .pitch = d->pitch, .expanded = expanded};")
        if tall := self._macro.tall:
            term = first.step_weights * first.weight.itemsize // first.step_terms
            out.line(f"chunk.pace = (uintptr_t)({term} / kiln_max(rows / {tall.rows}, 1) + 1);")
        return super().body()

    @contextmanager
    def _depth(self) -> Iterator[None]:
        out, first, most = self._out, self._first, self._macro.chunk
        levels = range(self._macro.outer_loops)
        out.line("chunk.adds = 0;")
        with ExitStack() as loops:
            for level in levels:
                loops.enter_context(out.loop(f"k{level}", 0, f"d->loop[{level}].count"))
            a_start, b_start = ([f"k{level} * d->loop[{level}].{side}" for level in levels] for side in "ab")
            out.line(f"const int64_t terms = d->loop[{len(levels)}].count * {first.step_terms};")
            with out.braces(f"for (int64_t k = 0; k < terms; k += {most}, chunk.adds = 1)"):
                self._find_weights(*b_start, self._weights_of("k"))
                out.line(f"chunk.at = {' + '.join([*a_start, 'k'])};")
                out.line(f"chunk.steps = kiln_min(terms - k, {most});")
                yield

    def _weights_of(self, terms: str) -> str:
        return f"{terms} / {self._first.step_terms} * {self._first.step_weights}"

    def _rows(self) -> None:
        out = self._out
        out.line(f"chunk.ahead = (uintptr_t)(b + {self._weights_of('chunk.steps')});")
        for micro in self._macro.expanding:
            with out.braces(f"if (!done && rows >= {micro.rows})"):
                self._call(micro, "0", "1")
                out.line(f"done = {micro.rows};")
        out.line("chunk.ahead += chunk.pace * (uintptr_t)chunk.steps;")
        super()._rows()
