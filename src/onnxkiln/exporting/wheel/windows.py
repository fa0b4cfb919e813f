"""Link a DLL on any system, as a session does on Windows: straight to the system's own libraries.

`zig cc` would first spend minutes on MinGW's start-up code, which no library here needs.
"""

import re
from importlib import resources
from pathlib import Path

from onnxkiln.runtime.jit import toolchain

_MACHINES = {"x86_64": "i386:x86-64", "aarch64": "arm64"}
_PYTHON_NAME = re.compile(r"\bPy[A-Za-z]*_\w+")


def compiler_flags() -> list[str]:
    """See `runtime/jit/systems.py`."""
    header = str(resources.files("onnxkiln").joinpath("runtime/jit/windows.h"))
    no_sincos = ["-fno-builtin-sin", "-fno-builtin-sinf"]
    return ["-D__CRT__NO_INLINE", "-fno-stack-protector", *no_sincos, "-include", header]


def link(triple: str, compiled: Path, library: Path) -> None:
    zig, folder = toolchain.zig(), library.parent
    imported = []
    for listing in _listings(triple, folder):
        imported.append(made := listing.with_suffix(".lib"))
        machine = _MACHINES[triple.partition("-")[0]]
        toolchain.run([zig, "dlltool", "-m", machine, "-d", listing, "-l", made], str(folder))
    flags = [
        "-lldmingw",
        "-dll",
        "-noentry",
        "-export-all-symbols",
        "-runtime-pseudo-reloc:no",
        "-timestamp:0",
    ]
    probe = "-alternatename:___chkstk_ms=__chkstk"
    toolchain.run([zig, "lld-link", *flags, probe, f"-out:{library}", compiled, *imported], str(folder))


def _listings(triple: str, folder: Path) -> list[Path]:
    """A `.def` file for each DLL that may be imported from. MinGW has the long ones, as templates."""
    zig = toolchain.zig()
    mingw = Path(zig).with_name("lib") / "libc" / "mingw"
    preprocessor = [zig, "clang", f"--target={triple}", "-E", "-P", "-xc", f"-I{mingw / 'def-include'}"]
    for name in ("ucrtbase", "kernel32"):
        template = mingw / "lib-common" / f"{name}.def.in"
        toolchain.run([*preprocessor, template, "-o", folder / f"{name}.def"], str(folder))
    bridge = resources.files("onnxkiln").joinpath("runtime/jit/bridge.c").read_text("utf-8")
    python = [f"{x} DATA" if x.endswith("_Type") else x for x in sorted(set(_PYTHON_NAME.findall(bridge)))]
    for name, symbols in {"python3": python, "ntdll": ["__chkstk"]}.items():
        (folder / f"{name}.def").write_text("\n".join([f"LIBRARY {name}.dll", "EXPORTS", *symbols, ""]))
    return sorted(folder.glob("*.def"))
