"""Facts about the CPU that this process runs on."""

import platform
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np


@cache
def features() -> tuple[str, ...]:
    known: dict[str, bool] = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return tuple(name for name, present in known.items() if present)


@cache
def identity() -> str:
    """Differs between CPUs that `-march=native` could tell apart. NumPy knows only some of the features."""
    lines: list[str] = []
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        lines += takewhile(str.strip, file)
    kept = (line for line in lines if line.startswith(("flags", "Features", "model", "CPU part")))
    return " ".join([platform.machine(), *features(), *kept])


@cache
def cache_bytes() -> dict[int, int]:
    """The size of each level's data cache, as far as the system tells."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes
