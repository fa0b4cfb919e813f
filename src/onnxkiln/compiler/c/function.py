"""A kernel as a C function: its parameters, and the sizes and addresses inside it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.writer import Writer, c_type, integer
from onnxkiln.compiler.indices import Local
from onnxkiln.compiler.program import Pointer
from onnxkiln.dims import Atom, Call, Size


def call_text(function: str, args: list[str]) -> str:
    """One of `dims`' functions, for any int64 arguments."""
    templates = {
        "//": "kiln_floor_div({}, {})",
        "%": "kiln_floor_mod({}, {})",
        "min": "kiln_min({}, {})",
        "max": "kiln_max({}, {})",
        "broadcast": "kiln_broadcast({}, {})",
        ">=": "(int64_t)({} >= 0)",
        "==": "(int64_t)({} == 0)",
        "select": "({} != 0 ? {} : {})",
    }
    return templates[function].format(*args)


@dataclass
class Function:
    """Parameters are named in order of use, so kernels that differ only in their operands read the same."""

    out: Writer = field(default_factory=lambda: Writer(1))
    _buffers: dict[Buffer, str] = field(default_factory=dict)
    _atoms: dict[Atom, str] = field(default_factory=dict)
    _written: set[Buffer] = field(default_factory=set)

    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        if buffer.kind == "local":
            return "sums"
        if writes:
            self._written.add(buffer)
        return self._buffers.setdefault(buffer, f"p{len(self._buffers)}")

    def size(self, size: Size) -> str:
        text = ""
        for monomial, coefficient in dims.terms_of(size):
            factors = [
                *map(self._atom, monomial),
                *[integer(abs(coefficient))] * (abs(coefficient) != 1 or not monomial),
            ]
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return "0" if not text else text[3:] if text[1] == "+" else f"-{text[3:]}"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Local):
            return atom.name
        if not any(isinstance(symbol, Local) for symbol in atom.symbols):
            return self._atoms.setdefault(atom, f"n{len(self._atoms)}")
        assert isinstance(atom, Call)
        args = [self.size(arg) for arg in atom.args]
        if atom.function in ("//", "%") and all(map(dims.proves_nonnegative, atom.args)):
            kind = "quotient" if atom.function == "//" else "remainder"
            return f"kiln_{kind}{'_by_constant' * isinstance(atom.args[1], int)}({args[0]}, {args[1]})"
        return call_text(atom.function, args)

    @property
    def args(self) -> tuple[Pointer | Size, ...]:
        return (*map(Pointer, self._buffers), *(atom.dim for atom in self._atoms))

    @property
    def body(self) -> str:
        head = Writer(1)
        for position, (buffer, name) in enumerate(self._buffers.items()):
            qualifier = "" if buffer in self._written else "const "
            head.line(f"{qualifier}{c_type(buffer.dtype)} *restrict {name} = arg[{position}].p;")
        if self._atoms:
            sizes = enumerate(self._atoms.values(), len(self._buffers))
            head.line(
                f"const int64_t {', '.join(f'{name} = arg[{position}].i' for position, name in sizes)};"
            )
        return f"{head}{self.out}"


@dataclass(frozen=True)
class Rendered:
    """A kernel's text, and how to call it."""

    function: Function
    purpose: str
    """What its name is made from."""
    summary: str
    tasks: Size
    cycles: Size
    flops: Size


@dataclass(frozen=True)
class Site:
    """A place that kernels are called from: how it spells their arguments, and how a profile counts them."""

    pointer: Callable[[Pointer], str]
    size: Callable[[Size], str]
    copies: str | None = "1"
    """A C expression for the calls that this one is timed for; None if it is not timed."""
    elements: Callable[[Buffer], Size] = attrgetter("count")
    """How much of a buffer one call can reach."""
