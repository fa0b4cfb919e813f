"""Where a wheel runs: its platform tag, and the CPU levels that it has code for."""

import platform
import re
from dataclasses import dataclass
from typing import Self

from onnxkiln.errors import InputError
from onnxkiln.exporting.platforms import Platform

_LEVELS = {
    "x86_64": ("avx512-vnni", "avx512", "avx2-vnni", "avx2", "generic"),
    "aarch64": ("neon-dot", "neon"),
}
"""The fastest first."""
_LEAST_GLIBC, _LEAST_MACOS = 17, 11
_TRIPLE = re.compile(
    r"""(?P<architecture>x86_64|aarch64)-
    ( linux(-(?P<libc>gnu(\.2\.(?P<glibc>\d+))?|musl))?
    | macos(\.(?P<macos>\d+)(\.0)?)?(-none)?
    | windows(-gnu)? )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class System:
    name: str
    triple: str
    """With the oldest version of the system that the tag promises."""
    tag: str
    levels: dict[str, Platform]
    """The fastest first."""

    @classmethod
    def of(cls, wanted: Platform) -> Self:
        """A kind of CPU is the least that the wheel is for."""
        is_native = wanted.triple == "native"
        given = Platform.named("generic").triple if is_native else wanted.triple
        if (parts := _TRIPLE.fullmatch(given)) is None:
            raise InputError(
                f"there are no wheels for {given}; expected x86_64 or aarch64, and then linux-gnu,"
                " linux-musl, macos or windows"
            )
        triple, tag = _triple_and_tag(parts, wanted.system)
        levels = {}
        for level in _LEVELS[parts["architecture"]]:
            levels[level] = Platform.named(f"{triple}:{level}")
            if not is_native and levels[level].target == wanted.target:
                break
        return cls(wanted.system, triple, tag, levels)

    @property
    def library_suffix(self) -> str:
        return {"windows": ".dll", "macos": ".dylib"}.get(self.name, ".so")


def _triple_and_tag(parts: re.Match[str], system: str) -> tuple[str, str]:
    architecture = parts["architecture"]
    is_arm = architecture == "aarch64"
    if system == "windows":
        return f"{architecture}-windows-gnu", "win_arm64" if is_arm else "win_amd64"
    if system == "macos":
        version = _version(parts["macos"], _LEAST_MACOS, "macOS ")
        return (
            f"{architecture}-macos.{version}.0",
            f"macosx_{version}_0_{'arm64' if is_arm else architecture}",
        )
    if (parts["libc"] or _this_libc()) == "musl":
        return f"{architecture}-linux-musl", f"musllinux_1_2_{architecture}"
    version = _version(parts["glibc"], _LEAST_GLIBC, "glibc 2.")
    return f"{architecture}-linux-gnu.2.{version}", f"manylinux_2_{version}_{architecture}"


def _version(given: str | None, least: int, prefix: str) -> int:
    if (version := int(given or least)) < least:
        raise InputError(f"the target has {prefix}{version}; a wheel needs at least {prefix}{least}")
    return version


def _this_libc() -> str:
    return "musl" if platform.system() == "Linux" and platform.libc_ver()[0] != "glibc" else "gnu"
