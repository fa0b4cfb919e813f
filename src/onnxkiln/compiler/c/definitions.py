"""What a module's main functions call and refer to. Equal functions are defined once."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c import kernels, macrokernel, microkernel, operations
from onnxkiln.compiler.c.expansion import microkernel_body
from onnxkiln.compiler.c.function import Function
from onnxkiln.compiler.c.writer import Writer, comment
from onnxkiln.compiler.expr import Apply
from onnxkiln.compiler.kernels import (
    Cost,
    Gemm,
    GemmSchedule,
    Kernel,
    Macrokernel,
    Nest,
    NestSchedule,
    Pointer,
    TransposeSchedule,
)
from onnxkiln.compiler.program import Launch, Routine
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size
from onnxkiln.ir.graph import Value
from onnxkiln.tensor.trace import identity_of

_ALWAYS = ("kiln_run.h", "kiln_scalar.h", "kiln_vector.h", "kiln_math.h", "kiln_integer.h")
_TRANSPOSE = "kiln_transpose.h"
_NAMED_ORIGINS = 3


@dataclass(frozen=True)
class Call:
    """Of a kernel that has its name in C."""

    function: str
    args: tuple[Pointer | Size, ...]
    cost: Cost
    origins: tuple[str, ...]


@dataclass(frozen=True)
class Caller:
    """A function that calls kernels: how it spells their arguments, and how a profile counts them."""

    out: Writer
    array: str
    """Its array of `kiln_arg`."""
    pointer: Callable[[Pointer], str]
    size: Callable[[Size], str]
    copies: str | None = "1"
    """A C expression for the calls that each one is timed for; None if they are not timed."""
    elements: Callable[[Buffer], Size] = attrgetter("count")
    """How much of a buffer one call can reach."""


class Definitions:
    def __init__(self, target: Target, *, timed: bool) -> None:
        self.target, self.timed = target, timed
        self.headers = dict.fromkeys([*_ALWAYS, "kiln_timers.h"] if timed else _ALWAYS)
        self.functions: dict[str, str] = {}
        """Each one's text, by its head."""
        self.weights: list[Value] = []
        self.timed_calls: list[Call] = []
        self._names: dict[tuple[str, str], str] = {}
        self._serials: Counter[str] = Counter()
        self._kernels: dict[Kernel, tuple[str, tuple[Size, ...]]] = {}
        self._macrokernels: dict[Macrokernel, str] = {}
        self._weights: dict[Hashable, int] = {}
        self._allocations: dict[Buffer, int] = {}

    def weight(self, constant: Value) -> int:
        """Its number, for `KILN_WEIGHT`."""
        number = self._weights.setdefault(identity_of(constant), len(self.weights))
        if number == len(self.weights):
            self.weights.append(constant)
        return number

    def allocation(self, buffer: Buffer) -> int:
        """Its number among a context's allocations. 0 is for a workspace that the caller does not give."""
        return self._allocations.setdefault(buffer, len(self._allocations) + 1)

    def call_for(self, step: Launch | Routine) -> Call:
        if isinstance(step, Routine):
            self.headers.update(dict.fromkeys(step.header.split()))
            return Call(step.function, step.args, Cost(step.tasks, step.cycles, 0), step.origins)
        if step.kernel not in self._kernels:
            function = self._print(step.kernel)
            summary = kernels.describe(step.kernel.work)
            name = self.define_kernel(step.kernel.name, function.body, step.origins, summary)
            self._kernels[step.kernel] = name, function.sizes
        name, sizes = self._kernels[step.kernel]
        return Call(name, (*step.pointers, *sizes), step.kernel.cost, step.origins)

    def _print(self, kernel: Kernel) -> Function:
        function = Function(kernel.parameters, kernel.written)
        for expr in kernel.work.body.walk():
            if isinstance(expr, Apply):
                self.headers.update(dict.fromkeys(operations.headers_for(expr.op, expr.dtype)))
        match kernel.work, kernel.schedule:
            case Nest() as nest, NestSchedule() as schedule:
                kernels.print_nest(function, nest, schedule, self.target)
            case Nest(), TransposeSchedule() as tiling:
                self.headers[_TRANSPOSE] = None
                kernels.print_transpose(function, tiling)
            case Gemm() as gemm, GemmSchedule() as blocking:
                if blocking.column_step is not None:
                    self.headers[_TRANSPOSE] = None
                if gemm.format or blocking.macrokernel.expanding:
                    self.headers["kiln_narrow.h"] = None
                macros = filter(None, [blocking.macrokernel, blocking.last_panel])
                kernels.print_gemm(function, gemm, blocking, [*map(self._macrokernel, macros)], self.target)
        return function

    def define_kernel(self, stem: str, body: str, origins: Sequence[str], summary: str) -> str:
        if (stem, body) not in self._names:
            self._names[stem, body] = name = self._new_name(stem)
            more = f" and {len(origins) - _NAMED_ORIGINS} more" if len(origins) > _NAMED_ORIGINS else ""
            nodes = ", ".join(origins[:_NAMED_ORIGINS]) or "A result"
            self._define(f"KILN_KERNEL({name})", body, f"{nodes}{more}: {summary[:120].replace('*', ' x ')}")
        return self._names[stem, body]

    def _macrokernel(self, macro: Macrokernel) -> str:
        if macro not in self._macrokernels:
            for micro in macro.microkernels:
                head = f"{microkernel.microkernel_name(micro)}{microkernel.microkernel_signature(micro)}"
                self._define(f"KILN_FUNCTION void {head}", microkernel_body(micro))
            self._macrokernels[macro] = name = self._new_name("macrokernel")
            head = f"KILN_FUNCTION void {name}{macrokernel.macrokernel_signature(macro)}"
            self._define(head, macrokernel.macrokernel_body(macro))
        return self._macrokernels[macro]

    def _new_name(self, stem: str) -> str:
        self._serials[stem] += 1
        return f"{stem}_{self._serials[stem]}"

    def _define(self, head: str, body: str, note: str = "") -> None:
        text = (f"{comment(note)}\n" if note else "") + f"{head} {{\n{body}}}\n"
        if self.functions.setdefault(head, text) != text:
            raise AssertionError(f"two different functions have the head {head}")

    def print_call(self, call: Call, caller: Caller) -> None:
        size, array = caller.size, caller.array
        args = [
            f"{array}[{i}].p = {caller.pointer(arg)}"
            if isinstance(arg, Pointer)
            else f"{array}[{i}].i = {size(arg)}"
            for i, arg in enumerate(call.args)
        ]
        cost = f"{size(call.cost.tasks)}, {size(call.cost.cycles)}"
        launch = f"kiln_launch(context, {call.function}, {cost}, {array})"
        if self.timed and caller.copies is not None:
            counts = f"{size(call.cost.flops)}, {size(_traffic(call, caller))}"
            launch = f"KILN_TIME({len(self.timed_calls)}, {caller.copies}, {counts}, {launch})"
            self.timed_calls.append(call)
        caller.out.line(f"{', '.join(args)};")
        caller.out.line(f"{launch};")


def _traffic(call: Call, caller: Caller) -> Size:
    """In bytes. A kernel reads a table only in part: at most an element for each operation."""
    buffers = (arg.buffer for arg in call.args if isinstance(arg, Pointer) and arg.buffer.kind != "alias")
    reach = None if call.cost.cycles == 0 else call.cost.flops + 4 * call.cost.cycles
    counts = ((buffer, caller.elements(buffer)) for buffer in buffers)
    return sum(x.dtype.itemsize * (n if reach is None else dims.minimum(n, reach)) for x, n in counts)
