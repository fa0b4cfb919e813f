"""DequantizePacked: GGUF's block formats.

Every tensor here has a row for each block. A decoder takes the blocks' bytes, as uint32 so that
bit fields can be joined, and gives their elements as float32.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import resources

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT16, FLOAT32, INT8, UINT32, Array
from onnxkiln.errors import ModelError
from onnxkiln.ops.registry import choice, op, type_choice
from onnxkiln.tensor import Tensor

_Decoder = Callable[[Tensor], Tensor]
_FORMATS: dict[str, tuple[int, int, _Decoder]] = {}

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@op("DequantizePacked", since=29)
def dequantize_packed(x: Tensor, *, format: str, output_dtype: int = 1, shape: Sequence[int]) -> Tensor:
    choice("format", format, *_FORMATS)
    dtype = type_choice("output_dtype", output_dtype, "float", "float16", "bfloat16", "double")
    elements, size, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ModelError(
            f"shape is {list(shape)}; {format} needs a last length that is a multiple of {elements}"
        )
    blocks = dims.product(shape) // elements
    fits = x.rank == 1 and dims.eq(x.size, blocks * size)
    tn.require(fits, "shape {} takes a vector of {} bytes, not {}", shape, blocks * size, x.shape)
    return tn.cast(tn.reshape(decode(tn.cast(tn.reshape(x, [blocks, size]), UINT32)), shape), dtype)


def _format(name: str, elements: int, size: int) -> Callable[[_Decoder], _Decoder]:
    """Define a format whose blocks hold this many elements in `size` bytes."""

    def register(decode: _Decoder) -> _Decoder:
        _FORMATS[f"gguf:{name}"] = elements, size, decode
        return decode

    return register


def _at(b: Tensor, start: int, stop: int | None = None, step: int = 1) -> Tensor:
    return tn.slice_axis(b, 1, start, stop, step)


def _rows(x: Tensor) -> Tensor:
    return tn.reshape(x, [x.shape[0], dims.product(x.shape[1:])])


def _runs(x: Tensor, length: int) -> Tensor:
    return tn.reshape(x, [x.shape[0], x.shape[1] // length, length])


def _shifts(bits: int, count: int) -> Tensor:
    return tn.constant(range(0, bits * count, bits), UINT32)


def _fields(x: Tensor, bits: int, run: int = 1, count: int = 0) -> Tensor:
    """Cut numbers into `count` fields each, by default a byte's worth.

    Each run of numbers gives all its lowest fields first, then all the next ones, and so on.
    """
    shifts = tn.unsqueeze(_shifts(bits, count or 8 // bits), 1)
    return _rows(tn.unsqueeze(_runs(x, run), 2) >> shifts & (1 << bits) - 1)


def _words(x: Tensor, count: int, bits: int = 8) -> Tensor:
    """Little-endian numbers of `count` fields each."""
    return tn.reduce_sum(_runs(x, count) << _shifts(bits, count), 2)


def _real(x: Tensor) -> Tensor:
    return tn.cast(x, FLOAT32)


def _signed(x: Tensor) -> Tensor:
    return _real(tn.cast(x, INT8))


def _as_half(bits: Tensor) -> Tensor:
    return _real(tn.bitcast(tn.cast(bits, dtypes.BY_NAME["uint16"]), FLOAT16))


def _half(b: Tensor, start: int) -> Tensor:
    return _as_half(_words(_at(b, start, start + 2), 2))


def _spread(x: Tensor, elements: int = 256) -> Tensor:
    """A number for each part of a block becomes one for each element."""
    return _rows(tn.broadcast_to(tn.unsqueeze(x, 2), [*x.shape, elements // x.shape[1]]))


def _lookup(table: Sequence[float] | Array, index: Tensor) -> Tensor:
    return _rows(tn.gather(tn.constant(table, FLOAT32), [index]))


@cache
def _codebook(name: str) -> Array:
    text = resources.files(__package__).joinpath("gguf_codebooks.txt").read_text()
    levels, rows = text.partition(f"\n{name}\n")[2].partition("\n\n")[0].split("\n", 1)
    values = levels.split()
    return np.array([[values[int(digit)] for digit in row] for row in rows.split()], FLOAT32)


def _signs(b: Tensor) -> Tensor:
    return 1 - 2 * _real(_fields(b, 1))


def _even_signs(sevens: Tensor) -> Tensor:
    """Seven bits give eight signs, of which an even number are negative."""
    table = [[1 - 2 * (bit & 1) for bit in (*(i >> k for k in range(7)), i.bit_count())] for i in range(128)]
    return _lookup(np.array(table), sevens)


def _five_bits(b: Tensor, start: int) -> Tensor:
    return _real(_fields(_at(b, start + 4), 4, 16) | _fields(_at(b, start, start + 4), 1) << 4)


_format("q1_0", 128, 18)(lambda b: _half(b, 0) * -_signs(_at(b, 2)))
_format("q2_0", 64, 18)(lambda b: _half(b, 0) * (_real(_fields(_at(b, 2), 2)) - 1))
_format("q4_0", 32, 18)(lambda b: _half(b, 0) * (_real(_fields(_at(b, 2), 4, 16)) - 8))
_format("q4_1", 32, 20)(lambda b: _half(b, 0) * _real(_fields(_at(b, 4), 4, 16)) + _half(b, 2))
_format("q5_0", 32, 22)(lambda b: _half(b, 0) * (_five_bits(b, 2) - 16))
_format("q5_1", 32, 24)(lambda b: _half(b, 0) * _five_bits(b, 4) + _half(b, 2))
_format("q8_0", 32, 34)(lambda b: _half(b, 0) * _signed(_at(b, 2)))
_format("q8_1", 32, 36)(lambda b: _half(b, 0) * _signed(_at(b, 4)))
_format("q8_k", 256, 292)(lambda b: tn.bitcast(_words(_at(b, 0, 4), 4), FLOAT32) * _signed(_at(b, 4, 260)))
_format("tq2_0", 256, 66)(lambda b: _half(b, 64) * (_real(_fields(_at(b, 0, 64), 2, 32)) - 1))
_format("iq4_nl", 32, 18)(lambda b: _half(b, 0) * _lookup(_NONLINEAR, _fields(_at(b, 2), 4, 16)))


@_format("q2_k", 256, 84)
def _q2_k(b: Tensor) -> Tensor:
    scales, offsets = _half(b, 80) * _real(_at(b, 0, 16) & 15), _half(b, 82) * _real(_at(b, 0, 16) >> 4)
    return _spread(scales) * _real(_fields(_at(b, 16, 80), 2, 32)) - _spread(offsets)


@_format("q3_k", 256, 110)
def _q3_k(b: Tensor) -> Tensor:
    scales = _fields(_at(b, 96, 104), 4, 8) | _fields(_at(b, 104, 108), 2, 4) << 4
    codes = _fields(_at(b, 32, 96), 2, 32) | _fields(_at(b, 0, 32), 1, 32) << 2
    return _spread(_half(b, 108) * (_real(scales) - 32)) * (_real(codes) - 4)


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> Tensor:
    """Twelve bytes hold eight scales and eight offsets. The last four of each borrow spare top bits."""

    def factors(half: int, firsts: Tensor, nibbles: Tensor) -> Tensor:
        return _spread(_half(b, half) * _real(tn.concat([firsts & 63, nibbles | firsts >> 6 << 4], 1)))

    shared = _at(b, 12, 16)
    return factors(0, _at(b, 4, 8), shared & 15) * _real(codes) - factors(2, _at(b, 8, 12), shared >> 4)


@_format("q4_k", 256, 144)
def _q4_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(b, _fields(_at(b, 16), 4, 32))


@_format("q5_k", 256, 176)
def _q5_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(b, _fields(_at(b, 48), 4, 32) | _fields(_at(b, 16, 48), 1, 32) << 4)


@_format("q6_k", 256, 210)
def _q6_k(b: Tensor) -> Tensor:
    codes = _fields(_at(b, 0, 128), 4, 64) | _fields(_at(b, 128, 192), 2, 32) << 4
    return _spread(_half(b, 208) * _signed(_at(b, 192, 208))) * (_real(codes) - 32)


@_format("tq1_0", 256, 54)
def _tq1_0(b: Tensor) -> Tensor:
    def trits(start: int, stop: int, count: int) -> Tensor:
        """A byte is a fraction of 256, whose leading digits in base 3 are the codes."""
        powers = tn.constant([[3**place] for place in range(count)], UINT32)
        return _rows((tn.unsqueeze(_at(b, start, stop), 1) * powers & 255) * 3 >> 8)

    return _half(b, 52) * (_real(tn.concat([trits(0, 32, 5), trits(32, 48, 5), trits(48, 52, 4)], 1)) - 1)


@_format("mxfp4", 32, 17)
def _mxfp4(b: Tensor) -> Tensor:
    halved_scales = [2.0 ** (exponent - 128) for exponent in range(256)]
    return _lookup(halved_scales, _at(b, 0, 1)) * _lookup(_DOUBLED_FP4, _fields(_at(b, 1), 4, 16))


@_format("nvfp4", 64, 36)
def _nvfp4(b: Tensor) -> Tensor:
    """The scales are E4M3 with the sign ignored. The byte 127 means 0, and 255 is not NaN."""
    halved = [(i % 8 + 8 * (i >= 8)) * 2.0 ** (max(i // 8, 1) - 11) for i in range(128)]
    scales = _lookup([*halved[:127], 0, *halved], _at(b, 0, 4))
    return _spread(scales, 64) * _lookup(_DOUBLED_FP4, _fields(_at(b, 4), 4, 8))


@_format("iq4_xs", 256, 136)
def _iq4_xs(b: Tensor) -> Tensor:
    scales = _fields(_at(b, 4, 8), 4) | _fields(_at(b, 2, 4), 2) << 4
    return _spread(_half(b, 0) * (_real(scales) - 32)) * _lookup(_NONLINEAR, _fields(_at(b, 8), 4, 16))


def _from_codebook(name: str, b: Tensor, index: Tensor, signs: Tensor, scales: Tensor, unit: float) -> Tensor:
    return _spread(_half(b, 0) * (_real(scales) + 0.5) * unit) * _lookup(_codebook(name), index) * signs


@_format("iq2_xxs", 256, 66)
def _iq2_xxs(b: Tensor) -> Tensor:
    words = _words(_at(b, 2), 4)
    index, extras = _fields(_at(words, 0, step=2), 8, count=4), _at(words, 1, step=2)
    return _from_codebook("iq2_xxs", b, index, _even_signs(_fields(extras, 7, count=4)), extras >> 28, 0.25)


@_format("iq2_xs", 256, 74)
def _iq2_xs(b: Tensor) -> Tensor:
    words = _words(_at(b, 2, 66), 2)
    return _from_codebook("iq2_xs", b, words & 511, _even_signs(words >> 9), _fields(_at(b, 66), 4), 0.25)


@_format("iq2_s", 256, 82)
def _iq2_s(b: Tensor) -> Tensor:
    index = _at(b, 2, 34) | _fields(_at(b, 66, 74), 2) << 8
    return _from_codebook("iq2_s", b, index, _signs(_at(b, 34, 66)), _fields(_at(b, 74), 4), 0.25)


@_format("iq3_xxs", 256, 98)
def _iq3_xxs(b: Tensor) -> Tensor:
    extras = _words(_at(b, 66), 4)
    signs = _even_signs(_fields(extras, 7, count=4))
    return _from_codebook("iq3_xxs", b, _at(b, 2, 66), signs, extras >> 28, 0.5)


@_format("iq3_s", 256, 110)
def _iq3_s(b: Tensor) -> Tensor:
    index = _at(b, 2, 66) | _fields(_at(b, 66, 74), 1) << 8
    return _from_codebook("iq3_s", b, index, _signs(_at(b, 74, 106)), _fields(_at(b, 106), 4), 2)


def _shifted_ternary(unit: Tensor, scales: Tensor, index: Tensor, downward: Tensor) -> Tensor:
    levels = _lookup(_codebook("iq1_s"), index) + _spread(0.125 - 0.25 * _real(downward))
    return _spread(unit * (2 * _real(scales) + 1)) * levels


@_format("iq1_s", 256, 50)
def _iq1_s(b: Tensor) -> Tensor:
    extras = _words(_at(b, 34), 2)
    index = _at(b, 2, 34) | _fields(extras, 3, count=4) << 8
    return _shifted_ternary(_half(b, 0), extras >> 12 & 7, index, extras >> 15)


@_format("iq1_m", 256, 56)
def _iq1_m(b: Tensor) -> Tensor:
    """The block's float16 scale is scattered over the top nibbles of four words."""
    extras, words = _fields(_at(b, 32, 48), 4), _words(_at(b, 48), 2)
    unit, index = _as_half(_words(words >> 12, 4, bits=4)), _at(b, 0, 32) | (extras & 7) << 8
    return _shifted_ternary(unit, _fields(words, 3, count=4), index, extras >> 3)
