"""Leave the data of large tensors out of a serialised model, by walking protobuf's wire format.

In place of its `raw_data`, such a tensor gets a reference to where the data is.
"""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from onnxkiln.frontend.contents import BLOCK, Contents

LARGE = 1 << 16
"""From this many bytes on, a tensor stays in its file."""

_REFERENCE = struct.Struct("16sQQ")
_MARK = os.urandom(16)
"""Begins each reference. No file can know it, so no data passes for one."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_INNER = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""For each kind of message, the fields that lead to tensors."""
_LISTS = {"attribute": (7, 8, 9), "tensor": (5, 6, 7, 11)}
"""Fields that may repeat millions of times. A message that has them has no data to leave out."""
_DATA_TYPE, _RAW_DATA = 2, 9
_TYPE_BY_FIELD = {4: 1, 10: 11}
"""`float_data` of a float tensor and `double_data` of a double one are laid out as `raw_data` is."""
_DEEPEST = 100


def without_large_data(contents: Contents) -> bytes:
    """What is damaged is left as it is, for protobuf to refuse."""
    return _Walker(contents).message("model", 0, contents.size, 0)


def referenced(raw_data: bytes) -> tuple[int, int] | None:
    """The offset and the length of the data, if this is a reference."""
    if len(raw_data) != _REFERENCE.size or not raw_data.startswith(_MARK):
        return None
    _, offset, length = _REFERENCE.unpack(raw_data)
    return offset, length


class _Field(NamedTuple):
    number: int
    start: int
    value: int
    """An integer's value, or else the offset of the field's contents."""
    stop: int
    is_delimited: bool

    @property
    def is_large(self) -> bool:
        return self.is_delimited and self.stop - self.value >= LARGE


class _Opaque(Exception):
    """The message is to be kept whole."""


class _Walker:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._window, self._window_start = b"", 0

    def message(self, kind: str, start: int, stop: int, depth: int) -> bytes:
        try:
            fields = list(self._fields(kind, start, stop)) if depth < _DEEPEST else []
        except _Opaque:
            fields = []
        parts = []
        for field, replacement in self._replacements(kind, fields, depth):
            parts += [self._bytes(start, field.start), replacement]
            start = field.stop
        return b"".join([*parts, self._bytes(start, stop)])

    def _replacements(self, kind: str, fields: list[_Field], depth: int) -> Iterator[tuple[_Field, bytes]]:
        if kind != "tensor":
            for field in fields:
                if field.number in _INNER[kind] and field.is_large:
                    inner = self.message(_INNER[kind][field.number], field.value, field.stop, depth + 1)
                    yield field, _delimited(field.number, inner)
            return
        data = [field for field in fields if field.number in (_RAW_DATA, *_TYPE_BY_FIELD)]
        types = [field.value for field in fields if field.number == _DATA_TYPE]
        if len(data) != 1 or not (field := data[0]).is_large:
            return
        if field.number == _RAW_DATA or types == [_TYPE_BY_FIELD[field.number]]:
            reference = _REFERENCE.pack(_MARK, field.value, field.stop - field.value)
            yield field, _delimited(_RAW_DATA, reference)

    def _fields(self, kind: str, position: int, stop: int) -> Iterator[_Field]:
        """All those of a tensor, and the large ones of any other message."""
        lists = _LISTS.get(kind, ())
        while position < stop:
            header = self._bytes(position, min(position + 20, stop))
            tag, used = _varint(header, 0)
            number, wire_type = tag >> 3, tag & 7
            if number in lists:
                raise _Opaque
            if wire_type == _VARINT:
                value, used = _varint(header, used)
                end = position + used
            elif wire_type == _DELIMITED:
                length, used = _varint(header, used)
                value, end = position + used, position + used + length
            elif wire_type in (_FIXED32, _FIXED64) and kind != "tensor":
                value, end = position + used, position + used + (4 if wire_type == _FIXED32 else 8)
            else:
                raise _Opaque
            if end > stop or not number:
                raise _Opaque
            if kind == "tensor" or end - position >= LARGE:
                yield _Field(number, position, value, end, wire_type == _DELIMITED)
            position = end

    def _bytes(self, start: int, stop: int) -> bytes:
        if not self._window_start <= start <= stop <= self._window_start + len(self._window):
            first, end = start - start % BLOCK, min(stop + -stop % BLOCK, self._contents.size)
            self._window, self._window_start = self._contents.read(first, end - first).tobytes(), first
        return self._window[start - self._window_start : stop - self._window_start]


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if start < len(data) and data[start] < 0x80:
        return data[start], start + 1
    number = 0
    for place, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise _Opaque


def _delimited(number: int, data: bytes) -> bytes:
    header, length = bytearray([number << 3 | _DELIMITED]), len(data)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + data
