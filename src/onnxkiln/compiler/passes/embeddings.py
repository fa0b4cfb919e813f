"""Embedding tables that stay as narrow as the model has them."""

from dataclasses import replace

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import UINT8
from onnxkiln.compiler.passes.codes import producer
from onnxkiln.compiler.passes.patterns import Constant, Match, Op, rule
from onnxkiln.ir import constants
from onnxkiln.ir.elementwise import Bitcast, Cast, Map
from onnxkiln.ir.graph import Value
from onnxkiln.ir.indexing import Gather, Move, Pad, Reshape, Slice, Transpose
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.trace import SMALL


@rule(Op(Gather, Constant("table"), "indices", axis=0))
def gather_before_expanding(match: Match[Gather], table: Tensor, indices: Tensor) -> Tensor | None:
    """An embedding table stays as the model has it, and only the rows that are used are dequantised."""
    if table.rank < 2 or int(table.size) <= SMALL or 2 * table.value.nbytes < 3 * _source_bytes(table.value):
        return None
    if not _has_rows_apart(table) and dtypes.bits(table.dtype) not in (2, 4):
        return None
    return tn.reshape(_gathered(table, tn.reshape(indices, [indices.size])), match.prim.shape)


def _source_bytes(value: Value) -> int:
    sources = (x for x in constants.ingredients([value]) if not constants.operands_of(x))
    return sum(int(x.size) * dtypes.bits(x.dtype) for x in sources) // 8


def _gathered(table: Tensor, indices: Tensor) -> Tensor:
    """The table's own recipe, applied to some rows of its ingredients."""
    node, shape = producer(table), (indices.size, *table.shape[1:])
    if node is not None and _has_rows_apart(table):
        prim = replace(node.prim, shape=shape) if isinstance(node.prim, Map | Move) else node.prim
        inputs = map(Tensor, node.inputs)
        rank = table.rank if isinstance(prim, Map) else len(node.inputs[0].shape)
        parts = (_gathered(x, indices) if x.rank == rank and x.shape[0] != 1 else x for x in inputs)
        return apply(prim, *parts)
    if dtypes.bits(table.dtype) in (2, 4):
        return _gathered_from_bytes(table, indices)
    return apply(Gather(shape, 0), table, indices)


def _has_rows_apart(table: Tensor) -> bool:
    """Whether the recipe makes each row from the same row of its operands."""
    node = producer(table)
    if node is None or table.shape[0] == 1:
        return False
    if isinstance(node.prim, Map | Cast | Bitcast):
        return True
    match node.prim:
        case Transpose(_, order):
            is_untouched = order[0] == 0
        case Slice(_, starts, steps):
            is_untouched = (starts[0], steps[0]) == (0, 1)
        case _:
            is_untouched = isinstance(node.prim, Reshape | Pad)
    return is_untouched and node.inputs[0].shape[:1] == table.shape[:1]


def _gathered_from_bytes(table: Tensor, indices: Tensor) -> Tensor:
    """Elements of 2 or 4 bits take a byte each elsewhere. Here a byte holds one from each part of a row."""
    bits, length = dtypes.bits(table.dtype), int(table.size // table.shape[0])
    count, mask = 8 // bits, 2**bits - 1
    width = dims.ceil_div(length, count)
    codes = tn.pad(
        tn.reshape(tn.bitcast(table, UINT8), [table.shape[0], length]), [(0, count * width - length)]
    )
    shifts = tn.constant(np.arange(count)[:, None] * bits, UINT8)
    packed = tn.reduce_sum(
        (tn.reshape(codes, [table.shape[0], count, width]) & mask) << shifts, 1, keepdims=True
    )
    rows = (apply(Gather((indices.size, 1, width), 0), packed, indices) >> shifts) & mask
    rows = tn.narrow(tn.reshape(rows, [indices.size, count * width]), 1, 0, length)
    return tn.bitcast(tn.reshape(rows, [indices.size, *table.shape[1:]]), table.dtype)
