"""A program's steps as one C function: it works out sizes, checks them, and calls the kernels."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.function import Site, call_text
from onnxkiln.compiler.c.writer import Writer, c_type, integer, string
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.program import (
    CONTEXT,
    THREADS,
    Alias,
    Assign,
    Branch,
    Copy,
    Draw,
    Fetch,
    Gemm,
    Nest,
    Pointer,
    Pool,
    Program,
    Repeat,
    Routine,
    Step,
    TileLoop,
    Verify,
    all_steps,
)
from onnxkiln.dims import Atom, Call, Size, Symbol
from onnxkiln.ir.control import Guard

if TYPE_CHECKING:
    from onnxkiln.compiler.c.module import Module

SIGNATURE = "(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size)"
_HOLE = "\x01"


class Driver:
    """With `workspace_size` given, the function stops once it has the outputs' shapes and that size."""

    def __init__(self, program: Program, module: Module) -> None:
        self._program, self._module = program, module
        self._out = Writer(1)
        self._sizes: ChainMap[object, str] = ChainMap()
        self._symbols: dict[Symbol, str] = {THREADS: "kiln_max(context->threads, 1)"}
        self._pointers: dict[Buffer, str] = {CONTEXT: "context"}
        self._declarations = Writer(1)

    def body(self) -> str:
        self._bind_inputs()
        steps = self._program.steps
        start = steps.index(self._program.arena)
        self._steps(steps[:start])
        self._enter()
        with self._slices():
            self._steps(steps[start:])
        for position, (buffer, shape) in enumerate(self._program.outputs):
            if buffer.kind != "output":
                self._out.line(f"out[{position}].data = {self._pointer(Pointer(buffer))};")
                for axis, length in enumerate(shape):
                    self._out.line(f"out[{position}].shape[{axis}] = {self._size(length)};")
        self._out.line("return KILN_OK;")
        return f"{self._declarations}{self._out}"

    def _bind_inputs(self) -> None:
        fetched = {
            s for step in all_steps(self._program.steps) if isinstance(step, Fetch) for s in step.symbols
        }
        for position, (buffer, shape) in enumerate(self._program.inputs):
            self._pointers[buffer] = f"in[{position}].data"
            for axis, length in enumerate(shape):
                given, symbol = f"in[{position}].shape[{axis}]", dims.lone_atom(length)
                wrong = f"axis {axis} of input {position} has length {_HOLE}"
                if isinstance(length, int):
                    self._fail_if(
                        f"{given} != {length}", "KILN_BAD_ARGUMENT", f"{wrong}; expected {length}", given
                    )
                elif isinstance(symbol, Symbol) and symbol not in fetched:
                    self._fail_if(f"{given} < 0", "KILN_BAD_ARGUMENT", wrong, given)
                    if symbol in self._symbols:
                        self._out.line(f"if ({given} != {self._symbols[symbol]}) return KILN_GUARD_FAILED;")
                        continue
                    self._out.line(f"{self._symbol(symbol)} = {given};")
                    if symbol.low:
                        self._out.line(f"if ({given} < {symbol.low}) return KILN_GUARD_FAILED;")

    def _fail_if(self, condition: str, status: str, message: str, *details: str) -> None:
        numbers = f"(const int64_t[]){{{', '.join(details)}}}" if details else "NULL"
        failure = f"return kiln_fail(context, {status}, {string(message)}, {numbers});"
        self._out.line(f"if ({condition}) {failure}" if condition else failure)

    @contextmanager
    def _scope(self, head: str) -> Iterator[None]:
        with self._out.braces(head):
            self._sizes = self._sizes.new_child()
            yield
            self._sizes = self._sizes.parents

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._step(step)

    def _step(self, step: Step) -> None:
        out, size = self._out, self._size
        match step:
            case Nest() | Gemm() | TileLoop():
                self._call(self._module.kernel(step), timed=not isinstance(step, TileLoop))
            case Routine():
                self._module.include(step.header)
                self._call(step)
            case Fetch(symbols, source):
                for offset, symbol in enumerate(symbols):
                    out.line(f"{self._symbol(symbol)} = ({self._pointer(source, typed=True)})[{offset}];")
            case Draw(target, seeded):
                bits = "context->run" if seeded else "kiln_draw(context)"
                out.line(f"*({self._pointer(target, typed=True)}) = {bits};")
            case Assign(values):
                names = [out.define("int64_t", size(value), "n") for value in values.values()]
                for symbol, name in zip(values, names):
                    out.line(f"{self._symbol(symbol)} = {name};")
            case Verify(Guard(condition), _):
                out.line(f"if (!{size(condition)}) return KILN_GUARD_FAILED;")
            case Verify(check, origin) if not isinstance(check, Guard):
                text = check.message.replace(_HOLE, "?").replace("{}", _HOLE, len(check.details))
                with self._scope(f"if (KILN_RARELY(!{size(check.condition)}))"):
                    message = f"{origin.replace(_HOLE, '?')}: {text}"
                    self._fail_if("", "KILN_BAD_OPERAND", message, *map(size, check.details))
            case Copy(target, source, count):
                width = target.buffer.dtype.itemsize
                if target.buffer.kind == "growing":
                    self._reserve(target.buffer, (target.offset + count) * width, target.offset * width)
                out.line(f"memcpy({self._pointer(target)}, {self._pointer(source)}, {size(count * width)});")
            case Alias(alias, source):
                out.line(f"{self._variable(alias)} = {self._pointer(Pointer(source))};")
            case Branch(condition, then, otherwise):
                for head, steps in ((f"if ({size(condition)})", then), ("else", otherwise)):
                    with self._scope(head):
                        self._steps(steps)
            case Repeat(counter, limit, going, body):
                i, bound = (
                    self._symbol(counter),
                    "" if limit is None else f" && {self._symbol(counter)} < {size(limit)}",
                )
                with self._scope(f"for ({i} = 0; {self._symbol(going)}{bound}; {i}++)"):
                    out.line("KILN_TRY(kiln_poll(context));")
                    self._steps(body)
            case Pool():
                self._pool(step)

    def _call(self, routine: Routine, *, timed: bool = True) -> None:
        self._out.line(self._module.call(routine, Site(self._pointer, self._size, "1" if timed else None)))

    def _pool(self, pool: Pool) -> None:
        (*offsets, total), base = memory.offsets(pool), "arena"
        if pool.slots and pool is not self._program.arena:
            base = self._reserve(Buffer("growing", pool.slots[0].buffers[0].dtype), total, 0)
        for slot, offset in zip(pool.slots, offsets):
            name = self._variable(slot.buffers[0])
            self._out.line(f"{name} = {base} + {self._size(offset)};")
            self._pointers.update(dict.fromkeys(slot.buffers, name))

    def _enter(self) -> None:
        """The end of planning, and the start of the run."""
        out, nbytes = self._out, self._size(memory.arena_size(self._program))
        for position, (buffer, shape) in enumerate(self._program.outputs):
            planned = buffer.kind == "output"
            lengths = [self._size(length) if planned else "-1" for length in shape]
            array = f"(const int64_t[]){{{', '.join(lengths) or 0}}}"
            if planned:
                self._pointers[buffer] = f"out[{position}].data"
            size = self._size(buffer.nbytes) if planned else "0"
            args = f"&out[{position}], {len(shape)}, {array}, {size}, !workspace_size"
            out.line(f"KILN_TRY(kiln_output(context, {args}));")
        out.line(f"if (workspace_size) return kiln_planned(context, workspace_size, {nbytes});")
        out.line("char *arena = NULL;")
        out.line(f"KILN_TRY(kiln_arena(context, &arena, {nbytes}));")

    @contextmanager
    def _slices(self) -> Iterator[None]:
        """Inside, the batch's symbol and the ports that have it stand for one slice."""
        if self._program.batch is None:
            yield
            return
        batch, length = self._program.batch
        out, name = self._out, self._symbol(batch)
        out.line(f"const int64_t items = {name}, slice = {self._size(length)};")
        with out.braces("for (int64_t item = 0; item < items; item += slice)"):
            out.line("if (item) KILN_TRY(kiln_poll(context));")
            out.line(f"{name} = kiln_min(slice, items - item);")
            self._sizes = ChainMap()
            for buffer, shape in (*self._program.inputs, *self._program.outputs):
                if shape[:1] == (batch.dim,):
                    here, each = out.name("at"), self._size(buffer.nbytes // batch.dim)
                    out.line(f"char *{here} = (char *){self._pointers[buffer]} + item * {each};")
                    self._pointers[buffer] = here
            yield

    def _reserve(self, buffer: Buffer, nbytes: Size, kept: Size) -> str:
        name = self._variable(buffer)
        block = self._module.heap_block(buffer)
        self._out.line(
            f"KILN_TRY(kiln_reserve(context, {block}, &{name}, {self._size(nbytes)}, {self._size(kept)}));"
        )
        return name

    def _variable(self, buffer: Buffer) -> str:
        if buffer not in self._pointers:
            self._pointers[buffer] = self._declarations.name("m")
            self._declarations.line(f"char *{self._pointers[buffer]} = NULL;")
        return self._pointers[buffer]

    def _pointer(self, pointer: Pointer, *, typed: bool = False) -> str:
        buffer = pointer.buffer
        name = (
            self._variable(buffer)
            if buffer.data is None
            else f"KILN_WEIGHTS({self._module.weight(buffer.data)})"
        )
        if typed or pointer.offset != 0:
            return f"({c_type(buffer.dtype)} *){name} + {self._size(pointer.offset)}"
        return name

    def _symbol(self, symbol: Symbol) -> str:
        if symbol not in self._symbols:
            self._symbols[symbol] = self._declarations.name("s")
            self._declarations.line(f"int64_t {self._symbols[symbol]} = 0;")
        return self._symbols[symbol]

    def _size(self, size: Size) -> str:
        """Arithmetic here saturates, since sizes may come from data: what overflows then fails a check."""
        if isinstance(size, int):
            return integer(size)
        if (atom := dims.lone_atom(size)) is not None:
            return self._atom(atom)
        if size not in self._sizes:
            terms = (
                reduce("kiln_times({}, {})".format, [*map(self._atom, m), *[integer(c)] * (c != 1 or not m)])
                for m, c in dims.terms_of(size)
            )
            self._sizes[size] = self._out.define("int64_t", reduce("kiln_plus({}, {})".format, terms), "n")
        return self._sizes[size]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._symbol(atom)
        if atom not in self._sizes:
            assert isinstance(atom, Call)
            text = call_text(atom.function, [self._size(arg) for arg in atom.args])
            self._sizes[atom] = self._out.define("int64_t", text, "n")
        return self._sizes[atom]
