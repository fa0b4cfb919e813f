"""How a product's weights are stored when they are quantised in blocks."""

from dataclasses import dataclass

from onnxkiln.base.dtypes import DType

LONGEST_RECORD = 32
"""Codes of 4 bits times bytes add up in 16 bits for this many terms."""
RECORD_TAIL = 8


@dataclass(frozen=True)
class BlockFormat:
    """Each column's weights are `(code - zero) * scale`, with a scale for each `length` of the depth.

    A block of a panel holds its columns' scales, then their zero points if those differ, then the codes, a
    32-bit word of each column at a time. Code `4 * i + j` of a word is field `i` of its byte `j`, so one
    shift and one mask give four neighbouring codes as bytes.
    """

    bits: int
    length: int
    scale: DType
    zero: int | None
    """The zero point of every block, if they share one."""
    takes_records: bool = False
    """Whether the left operand is quantised too. It is then a row of records: `record` int8 codes, and as
    float32 their scale and their sum."""

    @property
    def record(self) -> int:
        return min(self.length, LONGEST_RECORD)

    @property
    def left_step(self) -> int:
        """The elements of the left operand that go with one block."""
        return self.length // self.record * (self.record + RECORD_TAIL) if self.takes_records else self.length

    @property
    def head_bytes(self) -> int:
        """For one column of a block, before the codes."""
        return self.scale.itemsize + (self.zero is None)

    @property
    def column_bytes(self) -> int:
        return self.head_bytes + self.length * self.bits // 8

    def __str__(self) -> str:
        zero = "zeros" if self.zero is None else f"zero{self.zero}"
        return f"q{self.bits}x{self.length}_{self.scale}_{zero}"
