"""A kernel as a C function: its parameters, and the sizes and addresses inside it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.writer import Writer, c_type, integer
from onnxkiln.compiler.indices import Local, unravel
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
    """Its sizes are named in order of use, so kernels that differ only in their symbols read the same."""

    parameters: Sequence[Buffer]
    written: Collection[Buffer]
    out: Writer = field(default_factory=lambda: Writer(1))
    _atoms: dict[Atom, str] = field(default_factory=dict)
    _texts: dict[Size, str] = field(default_factory=dict)

    def pointer(self, buffer: Buffer) -> str:
        return "sums" if buffer.kind == "stack" else f"p{self.parameters.index(buffer)}"

    def size(self, size: Size) -> str:
        if size not in self._texts:
            self._texts[size] = self._polynomial(size)
        return self._texts[size]

    def _polynomial(self, size: Size) -> str:
        text = ""
        for monomial, coefficient in dims.terms_of(size):
            factors = [self._atom(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.append(integer(abs(coefficient)))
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
            variant = "_by_constant" if isinstance(atom.args[1], int) else ""
            return f"kiln_{kind}{variant}({args[0]}, {args[1]})"
        return call_text(atom.function, args)

    def decode_task(self, loops: Sequence[Local]) -> None:
        """Give the loops' variables their values for the current `task`."""
        extents = [loop.extent for loop in loops]
        for loop, position in zip(loops, unravel(Local("task", dims.product(extents)).dim, extents)):
            self.out.line(f"const int64_t {loop.name} = {self.size(position)};")

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The arguments that follow the pointers."""
        return tuple(atom.dim for atom in self._atoms)

    @property
    def body(self) -> str:
        head = Writer(1)
        for position, buffer in enumerate(self.parameters):
            qualifier = "" if buffer in self.written else "const "
            head.line(f"{qualifier}{c_type(buffer.dtype)} *restrict p{position} = arg[{position}].p;")
        if self._atoms:
            sizes = enumerate(self._atoms.values(), len(self.parameters))
            head.line(f"const int64_t {', '.join(f'{name} = arg[{at}].i' for at, name in sizes)};")
        return f"{head}{self.out}"
