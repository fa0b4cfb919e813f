"""What code generation needs to know about a CPU."""

import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile

import numpy as np

from onnxkiln.base.dtypes import INT8, UINT8, DType


@dataclass(frozen=True)
class Target:
    """Code made for one target gives right results on any CPU; the target only tunes it."""

    vector_bytes: int
    registers: int
    tile_vectors: int
    """The width of a matrix product's tile."""
    byte_sums: DType | None = None
    """The left operand's type, if an instruction adds four products of bytes with no risk of saturating."""

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def tile_rows(self, vectors: int, *, integers: bool = False) -> int:
        """The height at which a tile's sums fill the registers. With none to spare, compilers spill."""
        fitting = (self.registers - vectors - 2 - integers) // vectors
        return next(rows for rows in (8, 6, 4, 3) if rows <= fitting)


AVX512 = Target(64, 32, 4)
AVX2 = Target(32, 16, 2)
NEON = Target(16, 32, 4)
BASELINE = Target(16, 16, 2)
AVX512_VNNI = replace(AVX512, byte_sums=UINT8)
NEON_DOT = replace(NEON, byte_sums=INT8)


@cache
def cpu_features() -> tuple[str, ...]:
    features: dict[str, bool] = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return tuple(name for name, present in features.items() if present)


@cache
def cpu_identity() -> str:
    """Differs between CPUs that `-march=native` could tell apart. NumPy knows only some of the features."""
    lines: list[str] = []
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        lines += takewhile(str.strip, file)
    kept = (line for line in lines if line.startswith(("flags", "Features", "model", "CPU part")))
    return " ".join([platform.machine(), *cpu_features(), *kept])


def this_machine() -> Target:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON_DOT if "ASIMDDP" in cpu_features() else NEON
    if "AVX512_CLX" in cpu_features():
        return AVX512_VNNI
    return AVX512 if "AVX512_SKX" in cpu_features() else AVX2 if "AVX2" in cpu_features() else BASELINE
