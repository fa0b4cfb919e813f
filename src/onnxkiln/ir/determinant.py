"""The determinant."""

from dataclasses import dataclass

import numpy as np

from onnxkiln.base.dtypes import FLOAT64, Array
from onnxkiln.ir.graph import Fact, Prim, Value


@dataclass(frozen=True)
class Determinant(Prim):
    """Of each of [count, n, n] matrices, by Gaussian elimination with partial pivoting.

    It is computed and given in float64, so that partial products stay in range.
    """

    def infer(self, *inputs: Value) -> Fact:
        return FLOAT64, inputs[0].shape[:1]

    def compute(self, *inputs: Array) -> Array:
        # `numpy.linalg.det` goes through logarithms and reciprocals, which miss exact results such as 0.
        rest = inputs[0].astype(FLOAT64)
        each, product = np.arange(len(rest)), np.ones(len(rest))
        while rest.size:
            best = np.argmax(abs(rest[:, :, 0]), 1)
            top = rest[each, best]
            rest[each, best] = rest[:, 0]
            pivot = top[:, 0]
            product *= np.where(best == 0, pivot, -pivot)
            factors = rest[:, 1:, :1] / np.where(pivot == 0, 1, pivot)[:, None, None]
            rest = rest[:, 1:, 1:]
            rest -= factors * top[:, None, 1:]
        return product
