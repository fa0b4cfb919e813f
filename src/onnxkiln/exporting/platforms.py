"""What `--target` names: a kind of CPU to tune for, and a platform to cross-compile for."""

import platform
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from onnxkiln.compiler import target
from onnxkiln.compiler.target import Target
from onnxkiln.errors import InputError


class _Kind(NamedTuple):
    target: Target
    architecture: str | None
    cpu: str
    """zig's name for the least CPU of this kind."""


_KINDS = {
    "generic": _Kind(target.BASELINE, None, "baseline"),
    "avx2": _Kind(target.AVX2, "x86_64", "x86_64_v3"),
    "avx2-vnni": _Kind(target.AVX2_VNNI, "x86_64", "x86_64_v3+avxvnni"),
    "avx512": _Kind(target.AVX512, "x86_64", "x86_64_v4"),
    "avx512-vnni": _Kind(target.AVX512_VNNI, "x86_64", "x86_64_v4+avx512vnni"),
    "neon": _Kind(target.NEON, "aarch64", "baseline"),
    "neon-dot": _Kind(target.NEON_DOT, "aarch64", "baseline+dotprod"),
}
_USUAL_KINDS = {"x86_64": "avx2", "aarch64": "neon"}
# Weights are little-endian.
_TRIPLE = re.compile(
    r"(x86_64|x86|aarch64|arm|riscv64|riscv32|wasm32|powerpc64le|loongarch64)"
    r"-(linux|windows|macos|ios|freebsd|netbsd|openbsd|wasi)[0-9.]*(-[a-z0-9_.]+)?"
)


@dataclass(frozen=True)
class Platform:
    target: Target
    triple: str
    cpu: str

    @classmethod
    def named(cls, text: str | None) -> Self:
        """From `KIND`, `TRIPLE` or `TRIPLE:KIND`; None is this machine."""
        if text is None:
            return cls(target.this_machine(), "native", "native")
        triple, _, name = f"{text}".partition(":")
        if not name and triple in _KINDS:
            here = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")
            triple, name = f"{_KINDS[triple].architecture or here}-{_this_system()}", triple
        architecture = triple.partition("-")[0]
        kind = _KINDS.get(name or _USUAL_KINDS.get(architecture, "generic"))
        if kind is None or not _TRIPLE.fullmatch(triple):
            raise InputError(
                f"the target is {text!r}; expected a kind of CPU ({', '.join(_KINDS)}), a little-endian"
                " platform such as aarch64-linux-gnu or wasm32-wasi, or PLATFORM:KIND"
            )
        if kind.architecture not in (None, architecture):
            raise InputError(f"the target is {text!r}, but {name} is a kind of {kind.architecture}")
        return cls(kind.target, triple, kind.cpu + ("+simd128" if architecture == "wasm32" else ""))

    @property
    def system(self) -> str:
        return _this_system() if self.triple == "native" else self.triple.split("-")[1].partition(".")[0]


def _this_system() -> str:
    return platform.system().lower().replace("darwin", "macos")
