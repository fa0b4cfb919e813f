"""The instructions that code is compiled for.

They are a standard level, and its integer dot product if the code calls for that. `-march=native` would let
the compiler use any of some fifty features, so that the loss of any one would make the code unfit to run.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from functools import cache
from importlib import resources
from typing import NamedTuple

from onnxkiln.base import cpu


class InstructionSet(NamedTuple):
    features: frozenset[str]
    zig_name: str
    flags: tuple[str, ...]
    """For GCC and Clang. Their names for the levels are too recent to rely on."""

    def extended(self, features: str, zig_name: str, flags: str) -> "InstructionSet":
        return InstructionSet(self.features | set(features.split()), zig_name, (*self.flags, *flags.split()))


_X86_V1 = InstructionSet(frozenset({"SSE2"}), "x86_64", ("-march=x86-64", "-mtune=native"))
_X86_V2 = _X86_V1.extended("SSE3 SSSE3 SSE41 SSE42 POPCNT", "x86_64_v2", "-msse4.2 -mpopcnt")
_X86_V3 = _X86_V2.extended(
    "AVX AVX2 FMA3 F16C BMI BMI2 LZCNT", "x86_64_v3-movbe", "-mavx2 -mfma -mf16c -mbmi -mbmi2 -mlzcnt"
)
_X86_V4 = _X86_V3.extended(
    "AVX512F AVX512_SKX", "x86_64_v4-movbe", "-mavx512f -mavx512cd -mavx512vl -mavx512bw -mavx512dq"
)
_ARM = InstructionSet(frozenset({"ASIMD"}), "baseline", ("-march=armv8-a",))

_WITH_DOT_PRODUCT = {
    _X86_V3: _X86_V3.extended("AVXVNNI", f"{_X86_V3.zig_name}+avxvnni", "-mavxvnni"),
    _X86_V4: _X86_V4.extended("AVX512VNNI", f"{_X86_V4.zig_name}+avx512vnni", "-mavx512vnni"),
    _ARM: _ARM.extended("ASIMDDP", "baseline+dotprod", "-march=armv8.2-a+dotprod"),
}
_LEVELS = (_X86_V4, _X86_V3, _X86_V2, _X86_V1, _ARM)
_DOT_PRODUCT = re.compile(r"\bkiln_fma_\w+_groups\b")


def best(*, dot_product: bool = True) -> InstructionSet:
    """The most that this CPU can run."""
    present = set(cpu.features())
    level = next((level for level in _LEVELS if level.features <= present), None) or of_this_cpu_alone()
    extended = _WITH_DOT_PRODUCT.get(level, level)
    return extended if dot_product and extended.features <= present else level


def of_this_cpu_alone() -> InstructionSet:
    """For code that may use anything. Its one feature is the CPU's identity."""
    name = f"the CPU model {hashlib.sha256(cpu.identity().encode()).hexdigest()[:16]}"
    flag = "-march=native" if cpu.architecture() == "x86_64" else "-mcpu=native"
    return InstructionSet(frozenset({name}), "native", (flag,))


def lacking(features: Collection[str]) -> list[str]:
    return sorted(set(features) - set(cpu.features()) - of_this_cpu_alone().features)


def calls_for_dot_product(units: Iterable[str]) -> bool:
    """Every unit has the header that defines the functions, so only a further mention counts."""
    return any(len(_DOT_PRODUCT.findall(unit)) > _mentions_in_header() for unit in units)


@cache
def _mentions_in_header() -> int:
    header = resources.files("onnxkiln").joinpath("compiler/c/runtime/kiln_integer.h")
    return len(_DOT_PRODUCT.findall(header.read_text()))
