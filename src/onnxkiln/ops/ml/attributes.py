"""How this domain spells its tables: flat lists, under one name for each element type."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxkiln.base.dtypes import FLOAT32, INT64, STRING, Array
from onnxkiln.errors import ModelError

Floats: TypeAlias = Sequence[float]
Ints: TypeAlias = Sequence[int]
Strings: TypeAlias = Sequence[str]

_ELEMENT_TYPES = {float: FLOAT32, int: INT64, str: STRING}


def one_of(**spellings: Sequence[Any] | Array) -> Array:
    """The one of these attributes that has elements, as a vector."""
    given = [value for value in spellings.values() if getattr(value, "size", None) or _is_filled(value)]
    if len(given) != 1:
        raise ModelError(f"expected exactly one of the attributes {', '.join(spellings)}; found {len(given)}")
    (value,) = given
    return value.ravel() if isinstance(value, np.ndarray) else np.array(value, _ELEMENT_TYPES[type(value[0])])


def _is_filled(value: object) -> bool:
    return isinstance(value, Sequence) and len(value) > 0


def sized(name: str, values: Floats | Array, *lengths: int) -> Array:
    """An attribute as a float64 vector, which must have one of these lengths."""
    if len(values) not in lengths:
        expected = " or ".join(map(str, sorted(set(lengths))))
        raise ModelError(f"the attribute '{name}' has {len(values)} values; expected {expected}")
    return np.asarray(values, np.float64)


def matrix(name: str, values: Floats, rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise ModelError(f"the attribute '{name}' has {len(values)} values, which do not make {rows} rows")
    return np.array(values, np.float64).reshape(rows, -1)
