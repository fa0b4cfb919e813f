"""A model's packed weights. All its programs share them, and equal ones are stored once."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnxkiln.base.dtypes import Array

if TYPE_CHECKING:
    from onnxkiln.ir.slabs import Slabs

_ALIGNMENT = 64


class Place(NamedTuple):
    pack: str
    offset: int


@dataclass(frozen=True)
class Pack:
    """The weights that one program added."""

    data: Array
    offsets: dict[bytes, int]
    """By the digest of each weight."""

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.data.data)


@dataclass
class WeightStore:
    packs: dict[str, Pack] = field(default_factory=dict)
    """By a digest of the contents."""
    saved: set[Path] = field(default_factory=set)
    """The files that packs have been written to, or read from."""

    def add(self, arrays: Iterable[Array | Slabs], sizes: Sequence[int]) -> tuple[Place, ...]:
        """Where each array is from now on. They are taken one at a time, so they need never all exist."""
        known = {
            digest: Place(name, offset)
            for name, pack in self.packs.items()
            for digest, offset in pack.offsets.items()
        }
        data = aligned_bytes(sum(map(_padded, sizes)))  # the part that stays unused is never touched
        digests, end, remaining_sizes = [], 0, iter(sizes)
        offsets: dict[bytes, int] = {}
        for array in arrays:
            room = data[end : end + next(remaining_sizes)]
            if isinstance(array, np.ndarray):
                digest = _copy_if_new(array, room, known, offsets)
            else:
                digest = _copy_slabs_if_new(array, room, known)
            if digest not in known and digest not in offsets:
                offsets[digest], end = end, end + _padded(room.size)
            digests.append(digest)
            del array  # before the next is computed
        name = hashlib.sha256(b"".join(offsets)).hexdigest()[:40]
        if offsets:
            self.packs[name] = Pack(data[:end], offsets)
        return tuple(known.get(digest) or Place(name, offsets[digest]) for digest in digests)

    def addresses(self, places: Sequence[Place]) -> Array:
        starts = {name: pack.data.ctypes.data for name, pack in self.packs.items()}
        return np.array([starts[pack] + offset for pack, offset in places], np.uint64)


def _copy_if_new(array: Array, room: Array, *present: Collection[bytes]) -> bytes:
    """Gives the array's digest."""
    contents = _bytes_of(array)
    digest = hashlib.sha256(contents.data).digest()
    if not any(digest in digests for digests in present):
        room[:] = contents
    return digest


def _copy_slabs_if_new(slabs: Slabs, room: Array, known: Collection[bytes]) -> bytes:
    """Each pass computes the slabs again, so they are hashed ahead only if they could be known."""
    if known and (digest := _digest_of_slabs(slabs, slabs.axis)) in known:
        return digest
    return _digest_of_slabs(slabs.copied_into(room), slabs.axis)


def _digest_of_slabs(slabs: Iterable[Array], axis: int) -> bytes:
    digest = hashlib.sha256()
    for slab in slabs:
        digest.update(f"{slab.shape} along axis {axis}".encode())
        digest.update(_bytes_of(slab).data)
    return digest.digest()


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def aligned_bytes(count: int) -> Array:
    memory = np.zeros(count + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:count]
