"""Matrix products whose weights are quantised in blocks, which stay so in memory."""

from dataclasses import dataclass, replace

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, INT8, UINT8, Array
from onnxkiln.compiler.formats import RECORD_TAIL, BlockFormat
from onnxkiln.compiler.indices import Local
from onnxkiln.compiler.passes.codes import Codes, beneath_moves, number_in, operands
from onnxkiln.compiler.passes.contraction import Contract, panel_width, record, variables
from onnxkiln.compiler.passes.narrow import exact_half
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.compiler.passes.quantized import BYTES
from onnxkiln.ir.elementwise import Map
from onnxkiln.ir.graph import Fact, Prim, Value, numbers
from onnxkiln.ir.kernels import MatMul
from onnxkiln.tensor import Tensor, trace

_LENGTHS = (128, 64, 32, 16)
_LARGEST_BLOCK = 4096
"""The weights in a block of a panel. A kernel expands them on its stack."""
_DEEPEST = 1 << 15
"""The blocks' sums are added up plainly, which is accurate for so many."""


@dataclass(frozen=True)
class Records(Prim):
    """From int8 codes, and a scale for each `block` of them, to the records of a `BlockFormat`."""

    length: int
    block: int

    def infer(self, *inputs: Value) -> Fact:
        *rows, depth = inputs[0].shape
        return INT8, (*rows, depth // self.length * (self.length + RECORD_TAIL))


@dataclass(frozen=True)
class PackedBlocks(Prim):
    """From codes, zero points and scales to [panels, blocks, bytes]. It is only ever a constant's recipe."""

    format: BlockFormat
    width: int
    offset: int
    """What is taken off the codes and the zero points, so that none is negative."""
    repeats: int
    """How many blocks of the format make one of the model's."""

    def infer(self, *inputs: Value) -> Fact:
        depth, columns = numbers(inputs[0].shape)
        blocks = -(-depth // self.format.length)
        return UINT8, (-(-columns // self.width), blocks, self.width * self.format.column_bytes)

    def compute(self, *inputs: Array) -> Array:
        (codes, zeros, scales), bits, length = inputs, self.format.bits, self.format.length
        depth, columns = codes.shape
        panels, blocks = -(-columns // self.width), -(-depth // length)

        def in_panels(x: Array, per_block: int) -> Array:
            """From [columns, depth] to [panels, blocks, width, per_block]."""
            whole = np.zeros((panels * self.width, blocks * per_block), x.dtype)
            whole[:columns, : x.shape[1]] = x
            return whole.reshape(panels, self.width, blocks, per_block).swapaxes(1, 2)

        def for_each_block(x: Array) -> Array:
            rows = np.repeat(np.broadcast_to(x, (len(x), columns)), self.repeats, 0)
            return in_panels(rows[:blocks].T, 1)

        offset = np.array(self.offset).astype(UINT8)
        fields = in_panels(codes.T.view(UINT8) - offset, length).reshape(
            panels, blocks, self.width, -1, 8 // bits, 4
        )
        words = fields[..., 0, :].copy()
        for field in range(1, 8 // bits):
            words |= fields[..., field, :] << (bits * field)
        parts = [for_each_block(scales.astype(self.format.scale))]
        parts += [for_each_block(zeros.view(UINT8) - offset)] * (self.format.zero is None)
        parts.append(words.view(np.uint32).swapaxes(2, 3))
        return np.concatenate(
            [np.ascontiguousarray(x).reshape(panels, blocks, -1).view(UINT8) for x in parts], 2
        )


@rule(Op(MatMul, "a", Constant("w")))
def product_in_blocks(match: Match[MatMul], a: Tensor, w: Tensor) -> Tensor | None:
    found, (depth, columns) = Codes.of(w), numbers(w.shape[-2:])
    if found is None or found.codes.dtype not in BYTES or w.size != depth * columns or depth > _DEEPEST:
        return None
    block = found.blocks[-2] or -(-depth // _LENGTHS[-2]) * _LENGTHS[-2]
    width = panel_width(columns, FLOAT32, match.target)
    length = next((n for n in _LENGTHS if block % n == 0 and n * width <= _LARGEST_BLOCK), None)
    if length is None or found.blocks[-1] not in (1, None) or depth < _LENGTHS[-1]:
        return None
    codes, zeros, scales = (tn.reshape(x, x.shape[-2:]) for x in (found.codes, found.zero, found.scale))
    if not np.isfinite(scale_data := np.ascontiguousarray(scales.numpy())).all():
        return None
    (least, most), points = _range_of(found.codes), zeros.numpy()
    least, most = min(least, int(points.min())), max(most, int(points.max()))
    zero = int(points.flat[0]) - least if points.min() == points.max() else None
    bits = next(bits for bits in (2, 4, 8) if most - least < 2**bits)
    form = BlockFormat(bits, length, exact_half(scale_data) or FLOAT32, zero)

    is_exact = bits < 8 or match.target.byte_sums == UINT8  # elsewhere, whole bytes could saturate
    if is_exact and (records := _records(a, form)) is not None:
        a, form = records, replace(form, takes_records=True)
    else:
        a = tn.pad(a, [(0, -depth % length)])
    packed = trace.lazily(
        PackedBlocks(form, width, least, int(block) // length), codes.value, zeros.value, scales.value
    )
    axes, k = variables("x", match.prim.shape[:-1]), Local("k0", packed.shape[1])
    index = (*(0 if n == 1 else axis.dim for axis, n in zip(axes, a.shape)), k.dim * form.left_step)
    prim = Contract(axes, (k,), (k.extent,), index, width, form)
    return record(prim, a, tn.unsqueeze(Tensor(packed), *range(len(axes))), columns, FLOAT32)


def _range_of(codes: Tensor) -> tuple[int, int]:
    """Codes that were unpacked from bytes are known by their mask, and need not be computed."""
    match operands(beneath_moves(codes)[0], Map, "and"):
        case [_, mask] if codes.dtype == UINT8 and (most := number_in(mask)) is not None:
            return 0, int(most)
    data = codes.numpy()
    return int(data.min()), int(data.max())


def _records(a: Tensor, form: BlockFormat) -> Tensor | None:
    """If the left operand is int8 in blocks too."""
    found = Codes.of(a)
    if found is None or found.codes.dtype != INT8 or a.shape[-1] % form.length != 0:
        return None
    *rows, block = found.blocks
    block = int(block or a.shape[-1])
    zero = operands(beneath_moves(a)[0], Map, "dequantize")[1]
    if block % form.record or not set(rows) <= {1, None} or number_in(zero) != 0 or a.shape[-1] % block != 0:
        return None
    scales = tn.broadcast_to(found.scale, [*a.shape[:-1], dims.ceil_div(a.shape[-1], block)])
    return Tensor(trace.apply(Records(form.record, block), found.codes.value, scales.value))
