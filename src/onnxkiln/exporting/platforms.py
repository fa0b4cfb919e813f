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
    triple: str | None = None
    """Its usual platform, if that is not this machine's system."""


_WITH_FLOATS = {
    "m4": "cortex_m4+vfp4d16sp",
    "m7": "cortex_m7-fp64+fp_armv8d16sp",
    "m33": "cortex_m33+dsp+fp_armv8d16sp",
    "m55": "cortex_m55-mve_fp-mve-fp64+dsp+fp_armv8d16sp",
}
"""Each with the least floating-point unit that it comes with."""
_KINDS = {
    "generic": _Kind(target.BASELINE, None, "baseline"),
    "avx2": _Kind(target.AVX2, "x86_64", "x86_64_v3"),
    "avx2-vnni": _Kind(target.AVX2_VNNI, "x86_64", "x86_64_v3+avxvnni"),
    "avx512": _Kind(target.AVX512, "x86_64", "x86_64_v4"),
    "avx512-vnni": _Kind(target.AVX512_VNNI, "x86_64", "x86_64_v4+avx512vnni"),
    "neon": _Kind(target.NEON, "aarch64", "baseline"),
    "neon-dot": _Kind(target.NEON_DOT, "aarch64", "baseline+dotprod"),
    "simd128": _Kind(target.WASM, "wasm32", "baseline", "wasm32-wasi"),
    **{
        f"cortex-{core}": _Kind(target.CORTEX_M, "arm", f"cortex_{core}", "arm-none-eabi")
        for core in ("m0", "m0plus", "m3", "m23")
    },
    **{
        f"cortex-{core}": _Kind(target.CORTEX_M, "arm", cpu, "arm-none-eabihf")
        for core, cpu in _WITH_FLOATS.items()
    },
}
_USUAL_KINDS = {"x86_64": "avx2", "aarch64": "neon", "wasm32": "simd128"}
# Weights are little-endian.
_TRIPLE = re.compile(
    r"(x86_64|x86|aarch64|arm|riscv64|riscv32|wasm32|powerpc64le|loongarch64)"
    r"-(linux|windows|macos|ios|freebsd|netbsd|openbsd|wasi)[0-9.]*(-[a-z0-9_.]+)?|arm-none-eabi(hf)?"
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
            usual, name = _KINDS[triple], triple
            triple = usual.triple or f"{usual.architecture or here}-{_this_system()}"
        architecture = triple.partition("-")[0]
        kind = _KINDS.get(name or _USUAL_KINDS.get(architecture, "generic"))
        if kind is None or not _TRIPLE.fullmatch(triple):
            raise InputError(
                f"the target is {text!r}; expected a kind of CPU ({', '.join(_KINDS)}), a little-endian"
                " platform such as aarch64-linux-gnu or wasm32-wasi, or PLATFORM:KIND"
            )
        if kind.architecture not in (None, architecture):
            raise InputError(f"the target is {text!r}, but {name} is a kind of {kind.architecture}")
        if kind.target.is_microcontroller or triple.startswith("arm-none"):
            return cls(kind.target, triple, _core(text, triple, kind))
        return cls(kind.target, triple, kind.cpu + ("+simd128" if architecture == "wasm32" else ""))

    @property
    def system(self) -> str:
        return _this_system() if self.triple == "native" else self.triple.split("-")[1].partition(".")[0]


def _core(text: str, triple: str, kind: _Kind) -> str:
    """With `arm-none-eabi`, the code does not use a floating-point unit."""
    if not kind.target.is_microcontroller or not triple.startswith("arm-none"):
        raise InputError(
            f"the target is {text!r}; a microcontroller is a core such as cortex-m4, alone or after"
            " arm-none-eabi: or arm-none-eabihf:"
        )
    if triple not in ("arm-none-eabi", kind.triple):
        raise InputError(f"the target is {text!r}, but that core has no floating-point unit")
    return kind.cpu if triple.endswith("hf") else f"{kind.cpu}+soft_float"


def _this_system() -> str:
    return platform.system().lower().replace("darwin", "macos")
