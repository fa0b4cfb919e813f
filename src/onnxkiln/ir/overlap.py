"""Adding windows back into the image that they lie on."""

from dataclasses import dataclass

import numpy as np

from onnxkiln.base.dtypes import Array, DType
from onnxkiln.dims import Shape
from onnxkiln.ir.graph import Fact, Prim, Value, numbers


@dataclass(frozen=True)
class OverlapAdd(Prim):
    """[images, *taps, *windows] becomes [images, *lengths], summed in `dtype`, tap after tap.

    Tap `t` of window `i` adds to position `i * stride + t * dilation - crop`, if there is one.
    """

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    crops: tuple[int, ...]

    def infer(self, *inputs: Value) -> Fact:
        return self.dtype, self.shape

    def compute(self, *inputs: Array) -> Array:
        (x,), rank = inputs, len(self.strides)
        result = np.zeros(numbers(self.shape), self.dtype)
        axes = list(zip(x.shape[1 + rank :], result.shape[1:], self.strides, self.dilations, self.crops))
        for tap in np.ndindex(x.shape[1 : 1 + rank]) if x.size else ():
            sources, targets = [], []
            for t, (windows, length, stride, dilation, crop) in zip(tap, axes):
                offset = t * dilation - crop
                first = max(-(offset // stride), 0)
                last = max(min(windows, -((offset - length) // stride)), first)
                sources.append(slice(first, last))
                targets.append(slice(first * stride + offset, last * stride + offset, stride))
            result[:, *targets] += x[:, *tap, *sources]
        return result
