"""An export as a static or shared library, for any platform that the bundled compiler knows."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from onnxkiln.exporting import folders
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.platforms import Platform
from onnxkiln.runtime.jit import cache, toolchain

_SHARED = {"windows": "{}.dll", "macos": "lib{}.dylib"}


def warn_of_stale(folder: Path, name: str, files: Mapping[str, bytes]) -> None:
    """Sources from different exports refuse to build together, but a library cannot tell."""
    for file in (pattern.format(name) for pattern in ("lib{}.a", "lib{}.so", *_SHARED.values())):
        if file not in files and (folder / file).exists():
            warnings.warn(
                f"{folder / file} is not from this export, and may hold another model", stacklevel=3
            )


def compiler_for(platform: Platform) -> list[str]:
    """The bundled compiler, with its flags."""
    zig, cpu = toolchain.zig(), f"-mcpu={platform.cpu}"
    if not platform.target.is_microcontroller:
        return [zig, "cc", "-target", platform.triple, cpu, *toolchain.FLAGS]
    # The firmware brings its own C library. Any library's headers declare the few functions that are used.
    headers = Path(zig).parent / "lib" / "libc" / "include"
    return [
        *(zig, "cc", "-target", platform.triple.replace("arm-none", "thumb-freestanding"), cpu),
        *(flag for flag in toolchain.FLAGS if flag != "-fPIC"),
        *(f"-isystem{headers / part}" for part in ("arm-linux-musl", "generic-musl")),
        *("-DKILN_NO_HEAP", "-fhosted", "-fshort-enums", "-ffunction-sections", "-fdata-sections"),
        *("-fno-stack-protector", "-fno-unwind-tables"),
    ]


def built(choices: Choices, sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """The library's files. A DLL comes with its import library."""
    name, platform, zig = choices.name, choices.platform, toolchain.zig()
    compiler = compiler_for(platform)
    with folders.unpacked(name, sources) as (folder, source), cache.toolchain_folder() as kept:
        (made := folder / "made").mkdir()
        if choices.library == "static":
            toolchain.run(
                [*compiler, "-c", source, "-o", compiled := folder / f"{name}.o"], str(folder), kept
            )
            toolchain.run([zig, "ar", "rcsD", made / f"lib{name}.a", compiled], str(folder), kept)
        else:
            library = made / _SHARED.get(platform.system, "lib{}.so").format(name)
            naming = {
                "windows": f"-Wl,--out-implib,{made / name}.lib",
                "macos": f"-Wl,-install_name,@rpath/{library.name}",
            }.get(platform.system, f"-Wl,-soname,{library.name}")
            links = ["-lm", "-pthread"] if choices.threads > 1 else ["-lm"]
            toolchain.run(
                [*compiler, "-shared", "-s", naming, source, "-o", library, *links], str(folder), kept
            )
        return {path.name: path.read_bytes() for path in sorted(made.iterdir())}
