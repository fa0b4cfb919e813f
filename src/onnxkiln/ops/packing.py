"""Pack and Unpack: small codes, in groups, as a stream of bits that is cut into words."""

from dataclasses import dataclass
from typing import Self

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import UINT8, UINT32, UINT64, DType
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError
from onnxkiln.ops.registry import op, type_choice
from onnxkiln.tensor import Tensor


@dataclass(frozen=True)
class _Digits:
    """Numbers written with `count` digits each, least significant first, along the last axis."""

    radix: int
    count: int

    @classmethod
    def of_codes(cls, bits: int | None, radix: int | None, group_size: int | None) -> Self:
        if bits is not None and radix is None and group_size is None:
            if not 1 <= bits <= 8:
                raise ModelError(f"bits is {bits}; expected 1 to 8")
            return cls(1 << bits, 1)
        if bits is not None or radix is None or group_size is None:
            raise ModelError("expected either the attribute 'bits', or both 'radix' and 'group_size'")
        if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
            raise ModelError(
                f"radix is {radix} and group_size is {group_size};"
                " expected a radix of 2 to 256, to a positive power that fits in int64"
            )
        return cls(radix, group_size)

    @property
    def bits(self) -> "_Digits":
        """The same numbers in binary."""
        return _Digits(2, (self.radix**self.count - 1).bit_length())

    @property
    def _places(self) -> Tensor:
        dtype = UINT32 if self.bits.count <= 32 else UINT64
        return tn.constant([self.radix**place for place in range(self.count)], dtype)

    def joined(self, digits: Tensor) -> Tensor:
        """Zeros complete the last number."""
        *outer, length = digits.shape
        numbers, places = dims.ceil_div(length, self.count), self._places
        padded = tn.pad(digits, [(0, numbers * self.count - length)])
        return tn.reduce_sum(
            tn.cast(tn.reshape(padded, [*outer, numbers, self.count]), places.dtype) * places, -1
        )

    def split(self, numbers: Tensor, length: Size) -> Tensor:
        """The first `length` digits."""
        places = self._places
        column = tn.cast(tn.unsqueeze(numbers, -1), places.dtype)
        if self.radix == 2:
            digits = column >> tn.constant(range(self.count), places.dtype) & 1
        else:
            digits = column / places % self.radix
        row = tn.reshape(tn.cast(digits, UINT8), [*numbers.shape[:-1], numbers.shape[-1] * self.count])
        return tn.narrow(row, -1, 0, length)


def _word(dtype: DType) -> _Digits:
    return _Digits(2, 8 * dtype.itemsize)


@op("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Tensor:
    group = _Digits.of_codes(bits, radix, group_size)
    dtype = type_choice("output_type", output_type, "uint8", "uint32")
    groups = group.joined(tn.move_axis(x, axis, -1))
    stream = group.bits.split(groups, groups.shape[-1] * group.bits.count)
    return tn.move_axis(tn.cast(_word(dtype).joined(stream), dtype), -1, axis)


@op("Unpack", since=29)
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Tensor:
    group, word = _Digits.of_codes(bits, radix, group_size), _word(x.dtype)
    words, length = tn.move_axis(x, axis, -1), count.as_size()
    tn.require(dims.ge(length, 0), "count is {}; it cannot be negative", length)
    length = dims.maximum(length, 0)
    used = dims.ceil_div(length, group.count) * group.bits.count
    needed = dims.ceil_div(used, word.count)
    tn.require(
        dims.eq(words.shape[-1], needed), "{} codes take {} words, not {}", length, needed, words.shape[-1]
    )
    return tn.move_axis(group.split(group.bits.joined(word.split(words, used)), length), -1, axis)
