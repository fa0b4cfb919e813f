"""A wheel's libraries: one for each export and level, and the bridge that calls them from Python."""

from collections.abc import Mapping
from importlib import resources

from onnxkiln.exporting.wheel import windows
from onnxkiln.exporting.wheel.systems import System
from onnxkiln.runtime.jit import bridge, cache, toolchain
from onnxkiln.runtime.jit.transient import transient_folder

_OBJECT_BYTES = 16
"""`sizeof(PyObject)` in the stable ABI."""
_LINK_FLAGS = {
    "linux": ["-lm", "-pthread"],
    "macos": ["-undefined", "dynamic_lookup", "-Wl,-install_name,@rpath/library.dylib"],
}


def link_export(system: System, cpu: str, sources: Mapping[str, bytes]) -> bytes:
    """From `model.h` and `model.c`."""
    main = _packaged("exporting/wheel/entry.c")
    return _library(system, cpu, {**sources, "main.c": main})


def link_bridge(system: System) -> bytes:
    parts = map(_packaged, (*bridge.SOURCES, "exporting/wheel/cpu.c"))
    return _library(system, "baseline", {"main.c": bridge.preamble(_OBJECT_BYTES).encode() + b"".join(parts)})


def _packaged(name: str) -> bytes:
    return resources.files("onnxkiln").joinpath(name).read_bytes()


def _library(system: System, cpu: str, sources: Mapping[str, bytes]) -> bytes:
    is_windows = system.name == "windows"
    compiler = [toolchain.zig(), "cc", "-target", system.triple]
    flags = [f"-mcpu={cpu}", *toolchain.FLAGS, *(windows.compiler_flags() if is_windows else ())]
    with transient_folder() as folder, cache.toolchain_folder() as kept:
        for name, text in sources.items():
            (folder / name).write_bytes(text)
        compiled, library = folder / "main.o", folder / f"library{system.library_suffix}"
        toolchain.run([*compiler, *flags, "-c", folder / "main.c", "-o", compiled], str(folder))
        if is_windows:
            windows.link(system.triple, compiled, library)
        else:  # for the baseline CPU, or zig would build its own libraries again for each level
            linker = [*compiler, "-mcpu=baseline", "-O2", "-shared", "-s"]
            toolchain.run([*linker, compiled, "-o", library, *_LINK_FLAGS[system.name]], str(folder), kept)
        return library.read_bytes()
