"""How far one array is from another that it should equal."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Difference:
    error: float
    """The largest gap between floats, over the largest finite one expected. Any other gap is infinite."""
    description: str

    def __str__(self) -> str:
        return self.description


EQUAL = Difference(0, "they are equal")


def check_tolerance(tolerance: float) -> None:
    if not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(f"the tolerance is {tolerance!r}; expected a finite number that is not negative")


def difference(found: Array, expected: Array) -> Difference:
    """Floats of different widths may be compared. NaN equals NaN."""
    if found.shape != expected.shape:
        return Difference(math.inf, f"its shape is {list(found.shape)} and not {list(expected.shape)}")
    floats = dtypes.is_float(found.dtype) and dtypes.is_float(expected.dtype)
    if not floats and found.dtype != expected.dtype:
        return Difference(math.inf, f"its type is {found.dtype} and not {expected.dtype}")
    with np.errstate(all="ignore"):
        gaps = _gaps(found, expected) if floats else np.where(found == expected, 0, math.inf)
    if not gaps.any():
        return EQUAL
    at = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    size = f", an error of {gaps[at]:.2g} of the largest value" if np.isfinite(gaps[at]) else ""
    return Difference(float(gaps[at]), f"at {list(at)} it is {found[at]} and not {expected[at]}{size}")


def _gaps(found: Array, expected: Array) -> Array:
    found, expected = found.astype(float), expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    gaps = np.nan_to_num(np.abs(found - expected) / scale, nan=math.inf, posinf=math.inf)
    return np.where((found == expected) | (np.isnan(found) & np.isnan(expected)), 0, gaps)
