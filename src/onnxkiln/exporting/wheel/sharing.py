"""One store for the weights of all levels, so that a wheel is not several times its model's size.

A packed weight is a lazy constant, whose recipe mostly just moves elements. The store keeps what those moves
start from, which is the same for every level, and the wheel repeats them.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from onnxkiln.base.dtypes import UINT8, Array
from onnxkiln.compiler.c.module import Module
from onnxkiln.compiler.passes.blocks import PackedBlocks
from onnxkiln.exporting.programs import Programs
from onnxkiln.exporting.wheel.runtime import weights as steps
from onnxkiln.exporting.wheel.runtime.weights import Layout, Piece, Step
from onnxkiln.ir.constants import evaluate, evaluate_each
from onnxkiln.ir.graph import Node, Value, numbers
from onnxkiln.ir.indexing import Pad, Reshape, Transpose

_HEADER_BYTES = _ALIGNMENT = 64
_LEAST_SHARED_BYTES = 1 << 12
_WORD_BYTES = 4


@dataclass
class Store:
    parts: list[bytes] = field(default_factory=list)
    _starts: dict[bytes, int] = field(default_factory=dict)
    """By the digest of each part."""
    _size: int = 0

    def add(self, programs: Programs, file: bytes) -> Layout:
        """Take in an export's `.weights` file. Whatever is not recognised in it is stored as it is."""
        pieces, done = [], 0
        for offset, constant, packed in _weights_in(programs, file):
            if packed.size >= _LEAST_SHARED_BYTES:
                pieces += [self._piece(file[done:offset]), self._piece(*_unpacked(constant, packed))]
                done = offset + packed.size
        pieces.append(self._piece(file[done:]))
        return Layout(len(file), tuple(piece for piece in pieces if piece.size))

    def _piece(self, data: bytes, packing: tuple[Step, ...] = ()) -> Piece:
        if (digest := hashlib.sha256(data).digest()) not in self._starts:
            self._starts[digest] = self._size
            self._size += len(data)
            self.parts.append(data)
        return Piece(self._starts[digest], len(data), packing)


def _weights_in(programs: Programs, file: bytes) -> Iterator[tuple[int, Value, Array]]:
    """After its header the file has them in the order of their first use, and equal ones only once."""
    module = Module(programs.target)
    for program in filter(None, (programs.first, programs.second)):
        module.add("main", program)
    offset, constants, seen = _HEADER_BYTES, module.definitions.weights, set[bytes]()
    for constant, packed in zip(constants, map(_bytes_of, evaluate_each(constants))):
        if (digest := hashlib.sha256(packed.data).digest()) not in seen and file.startswith(
            packed.data, offset
        ):
            seen.add(digest)
            yield offset, constant, packed
            offset += -(-packed.size // _ALIGNMENT) * _ALIGNMENT


def _unpacked(constant: Value, packed: Array) -> tuple[bytes, tuple[Step, ...]]:
    """What to store, and the steps that give the packed bytes from it."""
    moves: list[Step] = []
    while (recipe := constant.recipe) and (move := _move(recipe)) is not None:
        moves.insert(0, move)
        constant = recipe.inputs[0]
    if recipe and isinstance(prim := recipe.prim, PackedBlocks):
        source = replace(prim, width=1).compute(*evaluate_each(recipe.inputs))
        moves[:0] = _into_panels(prim, source.shape)
    elif all(isinstance(move, steps.Reshape) for move in moves):
        return packed.tobytes(), ()
    else:
        source = evaluate(constant)
    stored, packing = _bytes_of(source), (steps.View(source.itemsize, source.shape), *moves)
    assert np.array_equal(_bytes_of(steps.pack(stored, packing)), packed)
    return stored.tobytes(), packing


def _move(recipe: Node) -> Step | None:
    match recipe.prim:
        case Reshape(shape):
            return steps.Reshape(numbers(shape))
        case Transpose(_, order):
            return steps.Transpose(order)
        case Pad(shape, before, "constant") if not _bytes_of(evaluate(recipe.inputs[1])).any():
            return steps.Pad(numbers(before), numbers(shape))
    return None


def _into_panels(prim: PackedBlocks, shape: tuple[int, ...]) -> list[Step]:
    """From panels of one column. See `BlockFormat`."""
    (columns, *column), form = shape, prim.format
    panels, words = -(-columns // prim.width), (form.column_bytes - form.head_bytes) // _WORD_BYTES
    zero_points = [(1, 1)] if form.zero is None else []
    return [
        steps.Pad((0, 0, 0), (panels * prim.width, *column)),
        steps.Reshape((panels, prim.width, *column)),
        steps.Interleave(((1, form.scale.itemsize), *zero_points, (words, _WORD_BYTES))),
    ]


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(UINT8)
