"""What code generation needs to know about a CPU."""

import platform
from dataclasses import dataclass, replace

from onnxkiln.base import cpu
from onnxkiln.base.dtypes import INT8, UINT8, DType

_PRIVATE_CACHES = (256 << 10, 2 << 20)
"""The range of second-level caches that one core has to itself. A larger one is shared."""


@dataclass(frozen=True)
class Target:
    """Code made for one target gives right results on any CPU; the target only tunes it."""

    vector_bytes: int
    registers: int
    panel_vectors: int
    """The usual width of a matrix product's microkernel."""
    l2_bytes: int
    """One core's second-level cache, from which all blocking is derived."""
    byte_sums: DType | None = None
    """The left operand's type, if an instruction adds four products of bytes with no risk of saturating."""
    byte_pairs: bool = True
    """Otherwise, whether bytes are still the faster left operand for weights with which no pair saturates."""
    unrolls: bool = True
    """Whether a microkernel gains from taking several steps of the depth in one iteration."""
    is_microcontroller: bool = False
    """Whether it has one core, no vector registers and little memory. Loops are then scalar and not divided,
    and a vector, where products and routines have one, is so many scalar registers."""

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def tile_bytes(self) -> int:
        """For a tile's largest value. The one made from it, and some weights, must fit in the cache too."""
        return self.l2_bytes // 4

    @property
    def cached_weight_bytes(self) -> int:
        """Larger weights are not expected to stay in the cache from one block of rows to the next."""
        return self.l2_bytes // 2

    @property
    def slice_bytes(self) -> int:
        """The working memory of a slice of a batch, for each thread, that is still mostly in some cache."""
        return 4 * self.l2_bytes

    def microkernel_rows(self, vectors: int, *, integers: bool = False) -> int:
        """The height at which the sums fill the registers. With none to spare, compilers spill."""
        if self.is_microcontroller and integers:
            return 2  # their registers are few, and hold the addresses too
        fitting = (self.registers - vectors - 2 - integers) // vectors
        return next((rows for rows in (8, 6, 4, 3) if rows <= fitting), 2)


AVX512 = Target(64, 32, 4, 1 << 20)
AVX2 = Target(32, 16, 2, 1 << 19)
NEON = Target(16, 32, 4, 1 << 19)
BASELINE = Target(16, 16, 2, 1 << 19)
AVX2_VNNI = replace(AVX2, byte_sums=UINT8)
AVX512_VNNI = replace(AVX512, byte_sums=UINT8)
NEON_DOT = replace(NEON, byte_sums=INT8)
WASM = replace(BASELINE, registers=14, byte_pairs=False, unrolls=False)
"""Its one exact dot product is of int16s. On x86, V8 keeps registers for itself, and it puts all of an
iteration's loads first, so unrolling spills."""
CORTEX_M = Target(16, 8, 1, 8 << 10, INT8, unrolls=False, is_microcontroller=True)
"""It has no second-level cache, but tiles and slices of that size keep its working memory small."""


def this_machine() -> Target:
    usual, (least, most) = _family(), _PRIVATE_CACHES
    return replace(usual, l2_bytes=min(max(cpu.cache_bytes().get(2, usual.l2_bytes), least), most))


def _family() -> Target:
    features = cpu.features()
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON_DOT if "ASIMDDP" in features else NEON
    if "AVX512_CLX" in features:
        return AVX512_VNNI
    if "AVX512_SKX" in features:
        return AVX512
    if "AVX2" in features and "avx_vnni" in cpu.identity().split():
        return AVX2_VNNI
    return AVX2 if "AVX2" in features else BASELINE
