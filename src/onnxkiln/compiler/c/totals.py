"""The running result of a reduction, in C."""

from onnxkiln.base.dtypes import suffix
from onnxkiln.compiler.c import operations
from onnxkiln.compiler.c.writer import Writer, c_type, literal
from onnxkiln.compiler.expr import Const, Reduction
from onnxkiln.ir import scalars


class Total:
    def __init__(self, out: Writer, reduction: Reduction, *, in_vectors: bool) -> None:
        self._out, self.reduction, self.in_vectors = out, reduction, in_vectors
        dtype = reduction.dtype
        self.identity = literal(Const.of(scalars.identity(reduction.op, dtype), dtype).bits, dtype)
        kind, self._name = c_type(dtype), out.name("total")
        if in_vectors:
            kind, self.identity = f"kiln_v{suffix(dtype)}", f"kiln_splat_v{suffix(dtype)}({self.identity})"
        self._kind = kind
        out.line(f"{kind} {self._name} = {self.identity};")
        if self.reduction.in_blocks:
            out.line(f"{kind} {self._name}_aside = {self.identity};")
            out.line(f"int {self._name}_terms = 0;")

    def add(self, terms: list[str]) -> None:
        """The terms are combined in pairs first, so that only one step waits for the last total."""
        while len(terms) > 1:
            terms = [*terms[2:], self._out.define(self._kind, self._combined(terms[:2]))]
        self._update(self._combined([self._name, *terms]))

    def _combined(self, pair: list[str]) -> str:
        combine = operations.on_vectors if self.in_vectors else operations.on_scalars
        return combine(self.reduction.op, pair, self.reduction.dtype, self.reduction.dtype)

    def add_product(self, a: str, b: str) -> None:
        self._update(f"kiln_fma_v{suffix(self.reduction.dtype)}({a}, {b}, {self._name})")

    def _update(self, text: str) -> None:
        name = self._name
        self._out.line(f"{name} = {text};")
        if self.reduction.in_blocks:
            with self._out.braces(f"if (KILN_RARELY(++{name}_terms == {scalars.LONGEST_PLAIN_SUM}))"):
                kind = f"{'v' if self.in_vectors else ''}{suffix(self.reduction.dtype)}"
                self._out.line(f"{name} = kiln_set_aside_{kind}(&{name}_aside, {name}), {name}_terms = 0;")

    def finish(self) -> str:
        if self.reduction.in_blocks:
            self._out.line(f"{self._name} += {self._name}_aside;")
        return self._name
