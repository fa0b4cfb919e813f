"""Microkernels for weights in a `BlockFormat`, which they unpack in registers."""

from onnxkiln.compiler.c.microkernel import MicrokernelPrinter
from onnxkiln.compiler.formats import RECORD_TAIL, BlockFormat
from onnxkiln.compiler.kernels import Microkernel

_CACHE_LINE = 64


def microkernel_body(micro: Microkernel) -> str:
    if micro.format is None:
        return MicrokernelPrinter(micro).body()
    return (_RecordPrinter if micro.format.takes_records else _FloatPrinter)(micro, micro.format).body()


class _BlockPrinter(MicrokernelPrinter):
    def __init__(self, micro: Microkernel, form: BlockFormat) -> None:
        super().__init__(micro)
        self._format, self._width = form, micro.vectors * micro.lanes
        self._in_a_word = 32 // form.bits

    def _innermost(self, count: int | str) -> None:
        advance = f"w += {self._micro.step_weights}"
        self._out.line("KILN_UNROLL(1)")
        with self._out.braces(f"for (int64_t k = {count}; k > 0; k--, {advance})"):
            if self._micro.prefetches and self._micro.panels > 1:
                self._fetch_next_panels()
            self._block()

    def _fetch_next_panels(self) -> None:
        """A panel of so few bits is too short a stream for the CPU to follow by itself."""
        for panel in range(self._micro.panels):
            for offset in range(0, self._micro.step_weights, _CACHE_LINE):
                address = f"(uintptr_t)w + (uintptr_t)(ahead + {panel} * d->panel + {offset})"
                self._out.line(f"__builtin_prefetch((const void *)({address}), 0, 3);")

    def _block(self) -> None:
        raise NotImplementedError

    def _scale(self, column: int) -> str:
        scale = self._format.scale
        return f"kiln_expand_{scale}({self._weights(column, self._micro.lanes * scale.itemsize)})"

    def _zero(self, column: int) -> str:
        if self._format.zero is not None:
            return f"kiln_splat_i32_lanes({self._format.zero})"
        start = self._width * self._format.scale.itemsize
        return f"kiln_load_u8_lanes({self._weights(column, self._micro.lanes, start)})"

    def _load_words(self, word: str) -> None:
        for c in self._columns:
            address = self._weights(c, 4 * self._micro.lanes, self._width * self._format.head_bytes)
            self._out.line(f"const kiln_vu32 q{c} = kiln_load_vu32({address} + {word} * {4 * self._width});")


class _FloatPrinter(_BlockPrinter):
    def _block(self) -> None:
        out, bits = self._out, self._format.bits
        for c in self._columns:
            out.line(f"const kiln_vf32 s{c} = {self._scale(c)};")
            out.line(f"const kiln_vi32 z{c} = {self._zero(c)};")
        out.line("KILN_UNROLL(1)")
        with out.loop("word", 0, self._format.length // self._in_a_word):
            self._load_words("word")
            for code in range(self._in_a_word):
                shift = 8 * (code % 4) + bits * (code // 4)
                with out.braces():
                    weights = [f"kiln_expand_code(q{c}, {shift}, {bits}, z{c}, s{c})" for c in self._columns]
                    self._multiply(weights, f"at + {code}")
            out.line(f"at += {self._in_a_word};")


class _RecordPrinter(_BlockPrinter):
    """Each record's products are summed in integers, and then scaled."""

    def __init__(self, micro: Microkernel, form: BlockFormat) -> None:
        super().__init__(micro, form)
        self._prefetches_in_a_step = form.length // self._in_a_word

    def _block(self) -> None:
        out, form, rows = self._out, self._format, range(self._micro.rows)
        words = form.record // self._in_a_word
        out.line("KILN_UNROLL(1)")
        with out.loop("record", 0, form.length // form.record):
            for r in rows:
                out.line(f"kiln_vu32 {', '.join(f'p{r}_{c} = {{0}}' for c in self._columns)};")
            out.line(f"KILN_UNROLL({words})")
            with out.loop("word", 0, words):
                self._word(f"(record * {words} + word)")
            for c in self._columns:
                out.line(f"const kiln_vf32 s{c} = {self._scale(c)};")
                out.line(f"const kiln_vf32 z{c} = __builtin_convertvector({self._zero(c)}, kiln_vf32);")
                for r in rows:
                    out.line(f"c{r}_{c} = kiln_add_record(c{r}_{c}, p{r}_{c}, a{r} + at, z{c}, s{c});")
            out.line(f"at += {RECORD_TAIL};")

    def _word(self, word: str) -> None:
        out, bits = self._out, self._format.bits
        self._prefetch()
        self._load_words(word)
        for shift in range(0, 8, bits):
            with out.braces():
                for c in self._columns:
                    out.line(f"const kiln_vu32 b{c} = q{c} >> {shift} & {(2**bits - 1) * 0x01010101:#x}u;")
                for r in range(self._micro.rows):
                    out.line(f"const kiln_vu32 x{r} = kiln_splat_group(a{r} + at);")
                    sums = (f"p{r}_{c} = kiln_fma_codes(b{c}, x{r}, p{r}_{c})" for c in self._columns)
                    out.line(", ".join(sums) + ";")
            out.line("at += 4;")
