"""A model's packed weights. All its programs share them, and equal ones are stored once."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxkiln.base.dtypes import Array

_ALIGNMENT = 64


class Place(NamedTuple):
    segment: str
    offset: int


@dataclass(frozen=True)
class Segment:
    """The weights that one program added."""

    data: Array
    offsets: dict[bytes, int]
    """By the digest of each weight."""


@dataclass
class WeightStore:
    segments: dict[str, Segment] = field(default_factory=dict)
    """By a digest of the contents."""

    def add(self, arrays: Iterable[Array], sizes: Sequence[int]) -> tuple[Place, ...]:
        """Where each array is from now on. They are taken one at a time, so they need never all exist."""
        known = {
            digest: Place(name, offset)
            for name, segment in self.segments.items()
            for digest, offset in segment.offsets.items()
        }
        data = aligned_bytes(sum(map(_padded, sizes)))  # the part that stays unused is never touched
        digests, offsets, end = [], {}, 0
        for array in arrays:
            contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            digests.append(digest := hashlib.sha256(contents.data).digest())
            if digest not in known and digest not in offsets:
                data[end : end + array.nbytes] = contents
                offsets[digest], end = end, end + _padded(array.nbytes)
            del array, contents  # before the next is computed
        name = hashlib.sha256(b"".join(offsets)).hexdigest()[:40]
        if offsets:
            self.segments[name] = Segment(data[:end], offsets)
        return tuple(known.get(digest) or Place(name, offsets[digest]) for digest in digests)

    def addresses(self, places: Sequence[Place]) -> Array:
        starts = {name: segment.data.ctypes.data for name, segment in self.segments.items()}
        return np.array([starts[segment] + offset for segment, offset in places], np.uint64)


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def aligned_bytes(count: int) -> Array:
    memory = np.zeros(count + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:count]
