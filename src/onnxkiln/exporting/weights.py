"""The weights: an array in the C file while they are small, and otherwise a file of their own."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln.errors import UnsupportedError
from onnxkiln.ir.constants import evaluate_each
from onnxkiln.ir.graph import Value
from onnxkiln.runtime.jit.weights import WeightStore

_USUALLY_EMBEDDED = 1 << 20
_MOST_PARSED = 1 << 25
_FORMAT_VERSION = 1
# The magic, the format's version, the size of what follows and the fingerprint: 64 bytes in all.
_HEADER = struct.Struct("<8sQQ32s8x")
_WORDS_PER_LINE = 5


@dataclass(frozen=True)
class Weights:
    file: bytes | None
    """None if they are embedded."""
    known: bytes
    """What the C file holds: the weights themselves, or the header that their file must have."""
    offsets: tuple[int, ...]
    """For each of the numbers that the code gives to `KILN_WEIGHT`."""
    checksum: int = 0
    """Of what follows the file's header."""

    @staticmethod
    def of(constants: Sequence[Value], code: str, place: str) -> "Weights":
        store, sizes = WeightStore(), [int(x.nbytes) for x in constants]
        offsets = tuple(at.offset for at in store.add(evaluate_each(constants), sizes))
        data = b"".join(pack.data.data for pack in store.packs.values())
        del store
        if place == "embedded" and len(data) > _MOST_PARSED:
            raise UnsupportedError(
                f"the weights take {len(data):,} bytes, and a C compiler should not be given more"
                f" than {_MOST_PARSED:,}; keep them in a file"
            )
        if place == "embedded" or (place == "auto" and len(data) <= _USUALLY_EMBEDDED):
            return Weights(None, data, offsets)
        # Some weights end up as literals in the code, so it belongs to one set of weights only.
        fingerprint = hashlib.sha256(f"{code}{offsets}".encode())
        fingerprint.update(data)
        header = _HEADER.pack(b"KILNWGTS", _FORMAT_VERSION, len(data), fingerprint.digest())
        return Weights(header + data, header, offsets, _checksum(data))

    def initializer(self) -> str:
        return _lines([f"{word:#x}," for (word,) in struct.iter_unpack("<Q", self.known or bytes(8))])

    def offset_table(self) -> str:
        return _lines([f"{offset}," for offset in self.offsets or [0]])


def _lines(words: Sequence[str]) -> str:
    starts = range(0, len(words), _WORDS_PER_LINE)
    return "\n".join("  " + " ".join(words[start : start + _WORDS_PER_LINE]) for start in starts)


def _checksum(data: bytes) -> int:
    """Each word is folded and multiplied by an odd number of its own, so no change to one goes unnoticed."""
    words = np.frombuffer(data, "<u8")
    return int(np.dot(words ^ words >> 29, np.arange(1, 2 * len(words), 2, dtype=np.uint64)))
