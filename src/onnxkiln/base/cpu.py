"""Facts about the CPU that this process runs on."""

import ctypes
import os
import platform
import struct
import sys
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np

_CAME_WITH_AVX2 = ("BMI", "BMI2", "LZCNT")
"""NumPy looks for these only since version 2.4."""


@cache
def features() -> tuple[str, ...]:
    """By NumPy's names. It asks the CPU itself, so it sees what a hypervisor or an emulator has masked."""
    known: dict[str, bool] = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    known = dict.fromkeys(_CAME_WITH_AVX2, known.get("AVX2", False)) | known
    known.setdefault("AVXVNNI", known.get("AVX2", False) and "avx_vnni" in _description().split())
    return tuple(name for name, present in known.items() if present)


def architecture() -> str:
    """That of this process. To an emulated one, Windows reports the machine's."""
    if "SSE2" in features():
        return "x86_64"
    return "aarch64" if "ASIMD" in features() else platform.machine()


def identity() -> str:
    """Differs between CPUs that `-march=native` could tell apart. NumPy knows only some of the features."""
    return " ".join([architecture(), *features(), _description()])


@cache
def _description() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "")
    lines: list[str] = []
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        lines += takewhile(str.strip, file)
    return " ".join(line for line in lines if line.startswith(("flags", "Features", "model", "CPU part")))


def usable_cores() -> int:
    """Those that the process may run on. A Mac's efficiency cores would only hold up each kernel's end."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    fast = _sysctl_number("hw.perflevel0.logicalcpu") if sys.platform == "darwin" else 0
    return fast or os.cpu_count() or 1


@cache
def cache_bytes() -> dict[int, int]:
    """The size of each level's data cache, as far as the system tells."""
    return {"darwin": _caches_on_macos, "win32": _caches_on_windows}.get(sys.platform, _caches_on_linux)()


def _caches_on_linux() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes


def _caches_on_macos() -> dict[int, int]:
    """Those of the fastest cores. The plain names describe the efficiency cores, if there are any."""
    sizes = {
        level: _sysctl_number(f"hw.perflevel0.{name}") or _sysctl_number(f"hw.{name}")
        for level, name in {1: "l1dcachesize", 2: "l2cachesize"}.items()
    }
    return {level: size for level, size in sizes.items() if size}


def _caches_on_windows() -> dict[int, int]:
    record = struct.Struct("=8xi4xB3xii4x")  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION, where it is about a cache
    about_a_cache, for_instructions = 2, 1
    records = ctypes.create_string_buffer(1024 * record.size)
    length = ctypes.c_uint32(len(records))
    if not ctypes.CDLL("kernel32").GetLogicalProcessorInformation(records, ctypes.byref(length)):
        return {}
    sizes: dict[int, int] = {}
    for relation, level, size, kind in record.iter_unpack(records.raw[: length.value]):
        if relation == about_a_cache and kind != for_instructions:
            sizes.setdefault(level, size)
    return sizes


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    """Empty if this Mac has no such value."""
    value = ctypes.create_string_buffer(256)
    length = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(length), None, ctypes.c_size_t()
    )
    return b"" if failed else value.raw[: length.value]
