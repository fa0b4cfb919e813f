"""The contents of a model's files, read in parts, and never different from one reading to the next."""

import hashlib
import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import TypeAlias

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import ModelError

BLOCK = 1 << 16
"""Each block has a digest of its own, so that a part of a file can be checked without the rest."""
_HASHED_AT_ONCE = 16 * BLOCK
_ALIGNMENT = 64


def _block_digests(data: memoryview) -> list[bytes]:
    return [hashlib.sha256(data[start : start + BLOCK]).digest() for start in range(0, len(data), BLOCK)]


class Memory:
    """Contents that are in memory already. Its parts are views."""

    is_held = True

    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(_block_digests(memoryview(self._data)))).digest()

    def read(self, offset: int, count: int) -> Array:
        return np.frombuffer(self._data, np.uint8, count, offset)

    def whole(self) -> bytes:
        return self._data


class File:
    """Contents that stay on disk. They are read and not mapped, since mapped pages count as our memory.

    A file that is `hashed` has each part checked against its digests. Any other must keep its size and time.
    """

    def __init__(self, path: Path, *, hashed: bool, hold: bool) -> None:
        self._path, self._file = path, path.open("rb", buffering=0) if hold else None
        if self._file is not None:
            weakref.finalize(self, self._file.close)
            _HELD.add(self)
        self._blocks: list[bytes] | None = None
        with self._opened() as file:
            self._stamp = _stamp_of(file)
        self.size = self._stamp[0]
        if hashed:
            starts = range(0, self.size, _HASHED_AT_ONCE)
            parts = (self.read(start, min(_HASHED_AT_ONCE, self.size - start)) for start in starts)
            self._blocks = [digest for part in parts for digest in _block_digests(part.data)]

    @property
    def is_held(self) -> bool:
        """Whether the file stays open, so that it can be read after it is deleted."""
        return self._file is not None

    @cached_property
    def digest(self) -> bytes:
        assert self._blocks is not None
        return hashlib.sha256(b"".join(self._blocks)).digest()

    def read(self, offset: int, count: int) -> Array:
        """Bytes in new memory, aligned for any element type."""
        first, last = offset // BLOCK, -(-(offset + count) // BLOCK)
        start, stop = first * BLOCK, min(last * BLOCK, self.size)
        memory = np.empty(stop - start + _ALIGNMENT, np.uint8)
        blocks = memory[-(memory.ctypes.data + offset - start) % _ALIGNMENT :][: stop - start]
        try:
            with self._opened() as file:
                is_same = _fill(blocks.data, file, start) and (
                    _stamp_of(file) == self._stamp
                    if self._blocks is None
                    else _block_digests(blocks.data) == self._blocks[first:last]
                )
        except OSError as error:
            raise ModelError(f"cannot read the file {self._path}: {error.strerror}") from error
        if not is_same:
            raise ModelError(f"the file {self._path} has changed since it was opened; open the model again")
        return blocks[offset - start :][:count]

    def whole(self) -> bytes:
        return self.read(0, self.size).tobytes()

    def _opened(self) -> AbstractContextManager[FileIO]:
        return nullcontext(self._file) if self._file else self._path.open("rb", buffering=0)


Contents: TypeAlias = Memory | File

_HELD: weakref.WeakSet[File] = weakref.WeakSet()


def has_spare_handles() -> bool:
    """A model may have a file for each tensor, and most of the process's handles are the user's."""
    return sys.platform == "win32" or len(_HELD) < os.sysconf("SC_OPEN_MAX") // 4


def _stamp_of(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _fill(buffer: memoryview, file: FileIO, offset: int) -> bool:
    """False if the file ends first."""
    while buffer:
        if not (count := _read_at(buffer[: 1 << 30], file, offset)):
            return False
        buffer, offset = buffer[count:], offset + count
    return True


if sys.platform == "win32":
    _SEEKING = threading.Lock()

    def _read_at(buffer: memoryview, file: FileIO, offset: int) -> int:
        with _SEEKING:
            file.seek(offset)
            return file.readinto(buffer)

else:

    def _read_at(buffer: memoryview, file: FileIO, offset: int) -> int:
        """It leaves the file's position alone, which threads and forked processes share."""
        return os.preadv(file.fileno(), [buffer], offset)
