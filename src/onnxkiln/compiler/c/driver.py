"""A program's steps as one C function: it works out sizes, checks them, and calls the kernels."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from onnxkiln import dims
from onnxkiln.base.dtypes import UINT8
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.definitions import Call, Caller, Definitions
from onnxkiln.compiler.c.function import call_text
from onnxkiln.compiler.c.tiles import tile_loop_call
from onnxkiln.compiler.c.writer import Writer, c_type, integer, string
from onnxkiln.compiler.kernels import Pointer
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.program import (
    CONTEXT,
    THREADS,
    Alias,
    Allocate,
    Assign,
    Branch,
    Copy,
    Draw,
    Fetch,
    Launch,
    Program,
    Repeat,
    Routine,
    Step,
    TileLoop,
    Verify,
    all_steps,
)
from onnxkiln.dims import Atom, Size, Symbol
from onnxkiln.ir.control import Check, Guard

SIGNATURE = "(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size)"
_HOLE = "\x01"
_LONGEST_SUM = 16
"""The terms of one expression. C compilers limit how deep calls may nest."""


class Driver:
    """With `workspace_size` given, the function stops once it has the outputs' shapes and that size."""

    def __init__(self, program: Program, definitions: Definitions) -> None:
        self._program, self._definitions = program, definitions
        self._arena, self._out = program.arena, Writer(1)
        self._sizes: ChainMap[object, str] = ChainMap()
        self._symbols: dict[Symbol, str] = {THREADS: "kiln_max(context->threads, 1)"}
        self._pointers: dict[Buffer, str] = {CONTEXT: "context"}
        self._declarations = Writer(1)
        # One array of each kind serves all steps, so that the stack does not grow with the model.
        self._most_args = self._most_numbers = 1

    def body(self) -> str:
        self._bind_inputs()
        steps = self._program.steps
        start = next(position for position, step in enumerate(steps) if step is self._arena)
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
        self._declarations.line(f"kiln_arg arg[{self._most_args}];")
        self._declarations.line(f"int64_t numbers[{self._most_numbers}] = {{0}};")
        return f"{self._declarations}{self._out}"

    def _bind_inputs(self) -> None:
        fetched = {
            s for step in all_steps(self._program.steps) if isinstance(step, Fetch) for s in step.symbols
        }
        for position, (buffer, shape) in enumerate(self._program.inputs):
            self._pointers[buffer] = f"in[{position}].data"
            for axis, length in enumerate(shape):
                given, symbol = f"in[{position}].shape[{axis}]", dims.lone_atom(length)
                refusal = f"return kiln_bad_length(context, {position}, {axis}, {given}"
                if isinstance(length, int):
                    self._out.line(f"if ({given} != {length}) {refusal}, {length});")
                elif isinstance(symbol, Symbol) and symbol not in fetched:
                    self._out.line(f"if ({given} < 0) {refusal}, -1);")
                    if symbol in self._symbols:
                        self._out.line(f"if ({given} != {self._symbols[symbol]}) return KILN_GUARD_FAILED;")
                        continue
                    self._out.line(f"{self._symbol(symbol)} = {given};")
                    if symbol.low:
                        self._out.line(f"if ({given} < {symbol.low}) return KILN_GUARD_FAILED;")

    def _fill_numbers(self, texts: Sequence[str]) -> None:
        self._most_numbers = max(self._most_numbers, len(texts))
        if texts:
            self._out.line(", ".join(f"numbers[{i}] = {text}" for i, text in enumerate(texts)) + ";")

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
            case Launch() | Routine():
                self._call(self._definitions.call_for(step))
            case TileLoop():
                self._call(tile_loop_call(step, self._definitions), timed=False)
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
            case Verify(Check(condition, message, details), origin):
                text = message.replace(_HOLE, "?").replace("{}", _HOLE, len(details))
                text = string(f"{origin.replace(_HOLE, '?')}: {text}")
                with self._scope(f"if (KILN_RARELY(!{size(condition)}))"):
                    self._fill_numbers([size(detail) for detail in details])
                    numbers = "numbers" if details else "NULL"
                    out.line(f"return kiln_fail(context, KILN_BAD_OPERAND, {text}, {numbers});")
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
            case Allocate():
                self._allocate(step)
            case _:
                raise AssertionError(f"{type(step).__name__} has not been scheduled")

    def _call(self, call: Call, *, timed: bool = True) -> None:
        self._most_args = max(self._most_args, len(call.args))
        caller = Caller(self._out, "arg", self._pointer, self._size, "1" if timed else None)
        self._definitions.print_call(call, caller)

    def _allocate(self, step: Allocate) -> None:
        start = "arena"
        if step.slots and step is not self._arena:
            start = self._reserve(Buffer("growing", UINT8), memory.allocation_size(step), 0)
        for slot in step.slots:
            name = self._variable(slot.buffers[0])
            self._out.line(f"{name} = {start};")
            self._pointers.update(dict.fromkeys(slot.buffers, name))
            if slot is not step.slots[-1]:
                start = f"{name} + {self._size(slot.nbytes)}"
        self._place_outputs({buffer for slot in step.slots for buffer in slot.buffers})

    def _place_outputs(self, allocated: set[Buffer]) -> None:
        for position, (buffer, shape) in enumerate(self._program.outputs):
            if buffer in allocated and dims.symbols_of(*shape) <= dims.symbols_of(buffer.count):
                slot = self._pointers.pop(buffer)
                self._fill_numbers([self._size(length) for length in shape])
                name = self._variable(buffer)
                self._out.line(f"{name} = kiln_place_output(context, {position}, numbers, {slot});")

    def _enter(self) -> None:
        """The end of planning, and the start of the run."""
        out, nbytes = self._out, self._size(memory.arena_size(self._program))
        for position, (buffer, shape) in enumerate(self._program.outputs):
            planned = buffer.kind == "output"
            lengths = [self._size(length) if planned else "-1" for length in shape]
            if planned:
                self._pointers[buffer] = f"out[{position}].data"
            size = self._size(buffer.nbytes) if planned else "0"
            self._fill_numbers(lengths)
            args = f"&out[{position}], {len(shape)}, numbers, {size}, !workspace_size"
            out.line(f"KILN_TRY(kiln_output(context, {args}));")
        out.line(f"if (workspace_size) return kiln_planned(context, workspace_size, {nbytes});")
        out.line("char *arena = NULL;")
        out.line(f"KILN_TRY(kiln_arena(context, &arena, {nbytes}));")

    @contextmanager
    def _slices(self) -> Iterator[None]:
        """Inside, the batch's symbol and the ports that have it stand for one slice."""
        batch, length = self._program.batch, self._program.longest_slice
        if batch is None or length is None:
            yield
            return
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
        sizes = f"{self._size(nbytes)}, {self._size(kept)}"
        self._out.line(
            f"KILN_TRY(kiln_reserve(context, {self._definitions.allocation(buffer)}, &{name}, {sizes}));"
        )
        return name

    def _variable(self, buffer: Buffer) -> str:
        if buffer not in self._pointers:
            self._pointers[buffer] = self._declarations.name("m")
            self._declarations.line(f"char *{self._pointers[buffer]} = NULL;")
        return self._pointers[buffer]

    def _pointer(self, pointer: Pointer, *, typed: bool = False) -> str:
        buffer = pointer.buffer
        if buffer.constant is None:
            text = self._variable(buffer)
        else:
            text = f"KILN_WEIGHT({self._definitions.weight(buffer.constant)})"
        if pointer.offset != 0:
            text = f"kiln_offset({text}, {self._size(pointer.offset * buffer.dtype.itemsize)})"
        return f"({c_type(buffer.dtype)} *){text}" if typed else text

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
            terms = [self._term(monomial, coefficient) for monomial, coefficient in dims.terms_of(size)]
            while True:
                name = self._out.define(
                    "int64_t", reduce("kiln_plus({}, {})".format, terms[:_LONGEST_SUM]), "n"
                )
                if len(terms := [name, *terms[_LONGEST_SUM:]]) == 1:
                    break
            self._sizes[size] = name
        return self._sizes[size]

    def _term(self, atoms: Sequence[Atom], coefficient: int) -> str:
        factors = [self._atom(atom) for atom in atoms]
        if coefficient != 1 or not factors:
            factors.append(integer(coefficient))
        return reduce("kiln_times({}, {})".format, factors)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._symbol(atom)
        if atom not in self._sizes:
            assert isinstance(atom, dims.Call)
            text = call_text(atom.function, [self._size(arg) for arg in atom.args])
            self._sizes[atom] = self._out.define("int64_t", text, "n")
        return self._sizes[atom]
