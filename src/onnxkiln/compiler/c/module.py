"""Programs as C source. Each weight has a number, and whoever builds the text defines `KILN_WEIGHT`."""

from onnxkiln.base.dtypes import UINT8
from onnxkiln.compiler.c.definitions import Definitions
from onnxkiln.compiler.c.driver import SIGNATURE, Driver
from onnxkiln.compiler.c.writer import runtime_file
from onnxkiln.compiler.program import Program
from onnxkiln.compiler.target import Target

_UNIT_CHARACTERS = 12_000
"""With less to compile than this, a further C compiler would spend most of its time on the headers."""
_LONGEST_OPTIMISED_MAIN = 24_000


class Module:
    def __init__(self, target: Target, *, timed: bool = False) -> None:
        self.definitions = Definitions(target, timed=timed)
        self._mains: list[str] = []

    def add(self, name: str, program: Program) -> None:
        body = Driver(program, self.definitions).body()
        attributes = "KILN_UNOPTIMISED " if len(body) > _LONGEST_OPTIMISED_MAIN else ""
        self._mains.append(f"static {attributes}int {name}{SIGNATURE} {{\n{body}}}\n")

    def generated(self) -> str:
        """The kernels and the main functions, without the support code that they rely on."""
        return "\n".join([*self.definitions.functions.values(), *self._mains])

    def source(self) -> str:
        """Everything but the public types, which the caller includes first, and the entry points."""
        return f"{self._support()}\n{self.generated()}"

    def units(self, most: int) -> list[str]:
        """The same, in pieces that compile side by side. The first has the main functions."""
        functions = self.definitions.functions
        count = min(most, sum(map(len, functions.values())) // _UNIT_CHARACTERS)
        if count < 2 or self.definitions.timed:  # the timers are defined in a header
            return [self.source()]
        mains = "\n".join(self._mains)
        units, loads = [[mains], *([] for _ in range(1, count))], [0] * count
        loads[0] = min(len(mains), _LONGEST_OPTIMISED_MAIN)
        for text in sorted(functions.values(), key=len, reverse=True):
            lightest = loads.index(min(loads))
            units[lightest].append(text)
            loads[lightest] += len(text)
        linkage = '#undef KILN_LINKAGE\n#define KILN_LINKAGE __attribute__((visibility("hidden")))\n'
        head = self._support() + linkage + "".join(f"{head};\n" for head in functions)
        return [head + "\n".join(unit) for unit in units]

    def _support(self) -> str:
        definitions, target = self.definitions, self.definitions.target
        macros = {"KILN_VECTOR_BYTES": target.vector_bytes}
        if target.byte_sums == UINT8:
            macros["KILN_FULL_RANGE_BYTES"] = 1
        if definitions.timed:
            macros["KILN_TIMERS"] = len(definitions.timed_calls)
        lines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return "\n".join([lines, *map(runtime_file, definitions.headers)])
