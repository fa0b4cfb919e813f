"""Settle by shapes alone the two usual runs in which a guard fails: a wrong shape, and an empty batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, DType
from onnxkiln.dims import Shape, Size
from onnxkiln.errors import OperandError
from onnxkiln.ir.control import Check, Dictionaries, Host, Lookup, filled
from onnxkiln.ir.graph import Region
from onnxkiln.ir.indexing import Bound


@dataclass(frozen=True)
class ShapeRule:
    """What a trace without assumptions says about lengths."""

    inputs: tuple[Shape, ...]
    checks: tuple[tuple[Check, str], ...]
    """Those that every run makes on the inputs' lengths, each with its node."""
    outputs: tuple[tuple[DType, Shape], ...]
    is_idle: Size
    """Whether every output is empty and no other check could fail, so that there is nothing to compute."""

    @staticmethod
    def of(root: Region) -> "ShapeRule":
        known = dims.symbols_of(*(length for x in root.params for length in x.shape))
        tests = ((node.prim, node.origin) for node in root.nodes if isinstance(node.prim, Check))
        checks = tuple((check, origin) for check, origin in tests if check.symbols <= known)
        outputs = []
        for y in root.results:
            rows = y.node.inputs[0] if y.node and isinstance(y.node.prim, Dictionaries) else y
            outputs.append((y.dtype, rows.shape[:1] if rows is not y else y.shape))
        conditions = [dims.eq(dims.product(shape), 0) for _, shape in outputs]
        outermost = set(root.nodes)
        for node in root.walk():
            if isinstance(node.prim, Check) and not (node in outermost and node.prim.symbols <= known):
                conditions.append(node.prim.condition)
            elif isinstance(node.prim, Bound | Host) and not isinstance(node.prim, Lookup):
                conditions.append(dims.eq(dims.total(x.size for x in node.inputs), 0))
        distinct = dict.fromkeys(conditions)
        is_decidable = dims.symbols_of(*distinct, *(n for _, shape in outputs for n in shape)) <= known
        is_idle = dims.ge(dims.total(distinct), len(distinct)) if is_decidable else 0
        return ShapeRule(tuple(x.shape for x in root.params), checks, tuple(outputs), is_idle)

    def settle(self, arrays: Sequence[Array]) -> list[Array] | None:
        """Raise for shapes that the model refuses, give outputs that are all empty, or else give None."""
        pairs = (pair for shape, array in zip(self.inputs, arrays) for pair in zip(shape, array.shape))
        lengths = {dims.lone_atom(size): length for size, length in pairs}
        number = dims.evaluator(lengths.__getitem__)
        for check, origin in self.checks:
            if not number(check.condition):
                error = OperandError(filled(check.message, [number(detail) for detail in check.details]))
                error.node = origin
                raise error
        if not number(self.is_idle):
            return None
        return [
            dtypes.box([]) if dtype == dtypes.BOXED else np.empty([number(n) for n in shape], dtype)
            for dtype, shape in self.outputs
        ]
