"""Each CPU level packs weights in its own way. A wheel stores them once, and packs them when it opens."""

from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxkiln.base.dtypes import Array

_ALIGNMENT = 64


class View(NamedTuple):
    """From bytes to an array of unsigned integers, which stand for elements of any type."""

    itemsize: int
    shape: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        return x.view(f"u{self.itemsize}").reshape(self.shape)


class Reshape(NamedTuple):
    shape: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        return x.reshape(self.shape)


class Transpose(NamedTuple):
    order: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        return x.transpose(self.order)


class Pad(NamedTuple):
    """With zeros."""

    before: tuple[int, ...]
    shape: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        padded = np.zeros(self.shape, x.dtype)
        padded[tuple(slice(start, start + length) for start, length in zip(self.before, x.shape))] = x
        return padded


class Interleave(NamedTuple):
    """From [panels, columns, blocks, bytes] to [panels, blocks, bytes]: each field for all the columns."""

    fields: tuple[tuple[int, int], ...]
    """For each run of fields in a column's block: how many, and the bytes of each."""

    def __call__(self, x: Array) -> Array:
        runs, start = [], 0
        for count, size in self.fields:
            fields = np.ascontiguousarray(x[..., start : start + count * size]).view(f"u{size}")
            run = np.ascontiguousarray(fields.transpose(0, 2, 3, 1))
            runs.append(run.reshape(*run.shape[:2], -1).view(np.uint8))
            start += count * size
        return np.concatenate(runs, 2)


Step: TypeAlias = View | Reshape | Transpose | Pad | Interleave


class Piece(NamedTuple):
    """A run of the stored bytes, and the steps that pack it."""

    start: int
    size: int
    steps: tuple[Step, ...]


class Layout(NamedTuple):
    """An export's `.weights` file, as pieces that follow each other."""

    size: int
    pieces: tuple[Piece, ...]


def pack(stored: Array, steps: tuple[Step, ...]) -> Array:
    for step in steps:
        stored = step(stored)
    return stored


def assemble(layout: Layout, path: Path) -> Array:
    """The export checks the result against its checksum."""
    memory = np.empty(layout.size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
    weights = rest = memory[-memory.ctypes.data % _ALIGNMENT :][: layout.size]
    with path.open("rb") as file:
        for start, size, steps in layout.pieces:
            file.seek(start)
            packed = np.empty(size, np.uint8) if steps else rest[:size]
            file.readinto(packed.data)
            if steps:
                packed = pack(packed, steps)
                rest[: packed.nbytes].view(packed.dtype).reshape(packed.shape)[...] = packed
            rest = rest[packed.nbytes :]
    return weights
