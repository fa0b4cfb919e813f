"""What one compilation may take for granted about its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, DType, Port


@dataclass(frozen=True)
class Free:
    """An axis that may have any length from `least` up."""

    name: str | None
    least: int = 0


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    shape: tuple[int | Free, ...]
    contents: bytes | tuple[str, ...] | None = None
    """Numbers are bytes, so that NaN equals itself and the two zeros differ."""

    @staticmethod
    def exactly(array: Array) -> "TensorSpec":
        contents = tuple(array.flat) if array.dtype.hasobject else array.tobytes()
        return TensorSpec(array.dtype, array.shape, contents)

    @property
    def has_free_axes(self) -> bool:
        return any(isinstance(length, Free) for length in self.shape)


InputSpec: TypeAlias = "TensorSpec | tuple[InputSpec, ...] | None"
"""For a tensor, a sequence or an empty optional."""


def declared_spec(port: Port) -> TensorSpec | None:
    """None if the declaration leaves the type, the rank or the number of tensors open."""
    if port.type is not None and dtypes.is_boxed(port.type):
        return TensorSpec(dtypes.boxed(port.type), ())
    if not isinstance(port.type, np.dtype) or port.shape is None:
        return None
    return TensorSpec(port.type, tuple(n if isinstance(n, int) else Free(n) for n in port.shape))


@dataclass(frozen=True)
class Specialisation:
    """How much a compilation is told about the inputs of a run, beyond their types and ranks."""

    declared: tuple[TensorSpec | None, ...]
    by_contents: frozenset[int] = frozenset()
    """The positions of the inputs whose values it knows."""
    by_length: Mapping[tuple[int, int], bool] = field(default_factory=dict)
    """For an input's position and axis: True for the exact length, and False for 0, 1 or at least 2."""

    def specs_for(self, inputs: Sequence[Any]) -> tuple[InputSpec, ...]:
        return tuple(self._spec_for(value, position) for position, value in enumerate(inputs))

    def _spec_for(self, value: Any, position: int) -> InputSpec:
        if value is None or isinstance(value, list):
            return None if value is None else tuple(self._spec_for(part, position) for part in value)
        if position in self.by_contents:
            return TensorSpec.exactly(value)
        declared = self.declared[position] or TensorSpec(value.dtype, (Free(None),) * value.ndim)
        shape = list(declared.shape)
        for axis, (length, free) in enumerate(zip(value.shape, shape)):
            if isinstance(free, Free) and (is_exact := self.by_length.get((position, axis))) is not None:
                shape[axis] = length if is_exact or length < 2 else Free(free.name, 2)
        return TensorSpec(value.dtype, tuple(shape))
