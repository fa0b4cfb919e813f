"""Programs as one C source file and one block of weights. Equal kernels and equal weights appear once."""

import hashlib
from collections import Counter

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import Array
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c import gemm, nests, tiles
from onnxkiln.compiler.c.driver import SIGNATURE, Driver
from onnxkiln.compiler.c.function import Site
from onnxkiln.compiler.c.microkernel import Microkernel
from onnxkiln.compiler.c.writer import comment, runtime_file
from onnxkiln.compiler.plan.memory import ALIGNMENT
from onnxkiln.compiler.program import Gemm, Nest, Pointer, Program, Routine, TileLoop
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size

_ALWAYS = ("kiln_run.h", "kiln_scalar.h", "kiln_vector.h", "kiln_math.h", "kiln_integer.h")
_NAMED_ORIGINS = 3
_UNIT_CHARACTERS = 60_000
"""About a second of compiling. Starting the compiler takes a tenth of that."""


class Module:
    def __init__(self, target: Target, *, timed: bool = False) -> None:
        self._target, self.timed = target, timed
        self.calls: list[Routine] = []
        self._headers = dict.fromkeys([*_ALWAYS, *["kiln_timers.h"] * timed])
        self._definitions: dict[str, str] = {}
        self._mains: list[str] = []
        self._kernels: dict[str, str] = {}
        self._names: Counter[str] = Counter()
        self._weights: dict[bytes, tuple[int, Array]] = {}
        self._offsets: dict[int, tuple[int, Array]] = {}
        self._blocks: dict[Buffer, int] = {}
        self.weights_size = 0

    def add(self, name: str, program: Program) -> None:
        body = Driver(program, self).body()
        self._mains.append(f"static int {name}{SIGNATURE} {{\n{body}}}\n")

    def source(self) -> str:
        """Everything but the public types, which the caller includes first, and the entry points."""
        return "\n".join([self._support(), *self._definitions.values(), *self._mains])

    def units(self) -> list[str]:
        """The same, in pieces that compile side by side. The first has the main functions."""
        count = round(sum(map(len, self._definitions.values())) / _UNIT_CHARACTERS)
        if count < 2 or self.timed:  # the timers are defined in a header
            return [self.source()]
        units = ["\n".join(self._mains), *[""] * count]
        for text in sorted(self._definitions.values(), key=len, reverse=True):
            units[min(range(1, count + 1), key=lambda unit: len(units[unit]))] += f"\n{text}"
        linkage = '#undef KILN_LINKAGE\n#define KILN_LINKAGE __attribute__((visibility("hidden")))\n'
        head = self._support() + linkage + "".join(f"{head};\n" for head in self._definitions)
        return [head + unit for unit in units]

    def _support(self) -> str:
        macros = {"KILN_VECTOR_BYTES": self._target.vector_bytes}
        macros |= {"KILN_FULL_RANGE_BYTES": 1} if self._target.byte_sums is not None else {}
        macros |= {"KILN_TIMERS": len(self.calls)} if self.timed else {}
        lines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return "\n".join([lines, *map(runtime_file, self._headers)])

    def copy_weights(self, buffer: memoryview) -> None:
        """The buffer has `weights_size` bytes."""
        for offset, data in self._weights.values():
            buffer[offset : offset + data.nbytes] = _bytes_of(data).data

    def include(self, header: str) -> None:
        self._headers[header] = None

    def kernel(self, step: Nest | Gemm | TileLoop) -> Routine:
        match step:
            case Nest():
                kernel = nests.render(step, self._target)
            case Gemm():
                kernel = gemm.render(step, self._target, self._tile)
            case TileLoop():
                kernel = tiles.render(step, self)
        body = kernel.function.body
        if body not in self._kernels:
            self._names[kernel.purpose] += 1
            self._kernels[body] = name = f"{kernel.purpose}_{self._names[kernel.purpose]}"
            more = len(step.origins) - _NAMED_ORIGINS
            origins = ", ".join(step.origins[:_NAMED_ORIGINS]) + f" and {more} more" * (more > 0)
            note = comment(f"{origins or 'A result'}: {kernel.summary[:120].replace('*', ' x ')}")
            self._definitions[f"KILN_KERNEL({name})"] = f"{note}\nKILN_KERNEL({name}) {{\n{body}}}\n"
        return Routine(
            self._kernels[body],
            "",
            kernel.function.args,
            kernel.tasks,
            kernel.cycles,
            kernel.flops,
            step.origins,
        )

    def call(self, routine: Routine, site: Site) -> str:
        """A statement that runs it."""
        size = site.size
        args = [
            f"{{.p = {site.pointer(arg)}}}" if isinstance(arg, Pointer) else f"{{.i = {size(arg)}}}"
            for arg in routine.args
        ]
        call = (
            f"KILN_RUN({routine.function}, {size(routine.tasks)}, {size(routine.cycles)}, {', '.join(args)})"
        )
        if not self.timed or site.copies is None:
            return f"{call};"
        self.calls.append(routine)
        costs = f"{size(routine.flops)}, {size(_traffic(routine, site))}"
        return f"KILN_TIME({len(self.calls) - 1}, {site.copies}, {costs}, {call});"

    def _tile(self, tile: Microkernel) -> str:
        text = str(tile)
        if self._definitions.setdefault(tile.head, text) != text:
            raise AssertionError(f"two different tiles are named {tile.name}")
        return tile.name

    def weight(self, data: Array) -> int:
        """Its offset among the weights."""
        if id(data) not in self._offsets:
            digest = hashlib.sha256(_bytes_of(data).data).digest()
            if digest not in self._weights:
                self._weights[digest] = self.weights_size, data
                self.weights_size += -(-data.nbytes // ALIGNMENT) * ALIGNMENT
            self._offsets[id(data)] = self._weights[digest][0], data  # holding the array keeps its id taken
        return self._offsets[id(data)][0]

    def heap_block(self, buffer: Buffer) -> int:
        """Region 0 stands in for a workspace that the caller does not give."""
        return self._blocks.setdefault(buffer, len(self._blocks) + 1)


def _traffic(routine: Routine, site: Site) -> Size:
    """A kernel reads a table only in part: at most an element for each operation."""
    buffers = (arg.buffer for arg in routine.args if isinstance(arg, Pointer) and arg.buffer.kind != "alias")
    reach = None if routine.cycles == 0 else routine.flops + 4 * routine.cycles
    counts = ((s, site.elements(s)) for s in buffers)
    return sum(s.dtype.itemsize * (n if reach is None else dims.minimum(n, reach)) for s, n in counts)


def _bytes_of(data: Array) -> Array:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
