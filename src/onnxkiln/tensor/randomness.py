"""Random numbers as a hash of a key and a position, so they fuse, and no thread count changes them."""

import math
import struct
from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from onnxkiln.dims import Size
from onnxkiln.ir.kernels import Entropy, RunNumber
from onnxkiln.tensor.arithmetic import cos, log, sqrt
from onnxkiln.tensor.core import Tensor, apply, cast, constant, scalar
from onnxkiln.tensor.flow import iterations
from onnxkiln.tensor.shaping import iota, reshape

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _mixed(x: Tensor) -> Tensor:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _key(seed: float | None) -> Tensor:
    if seed is None:
        return apply(Entropy())
    key = constant(struct.unpack("Q", struct.pack("d", seed))[0], UINT64) ^ _mixed(apply(RunNumber()))
    for counter in iterations():
        key = _mixed(key) + scalar(counter, UINT64)
    return _mixed(key)


def _unit(key: Tensor, shape: Sequence[Size], dtype: DType) -> Tensor:
    bits = _mixed(key + cast(iota(dims.product(shape)) + 1, UINT64) * _GOLDEN_RATIO)
    precision, whole, real = (53, INT64, FLOAT64) if dtype == FLOAT64 else (24, INT32, FLOAT32)
    return reshape(cast(cast(bits >> (64 - precision), whole), real) * 2.0**-precision, shape)


def random_uniform(shape: Sequence[Size], dtype: DType, seed: float | None = None) -> Tensor:
    """Uniform on [0, 1): float64 if `dtype` is, and otherwise float32.

    With a seed, the numbers depend only on it, on the run's number and on the enclosing loops' counters.
    """
    return _unit(_key(seed), shape, dtype)


def random_normal(shape: Sequence[Size], dtype: DType, seed: float | None = None) -> Tensor:
    """Standard normal, by the Box-Muller transform. Types and seeds are as for `random_uniform`."""
    key = _key(seed)
    radius = sqrt(-2 * log(1 - _unit(key, shape, dtype)))
    return radius * cos(2 * math.pi * _unit(_mixed(~key), shape, dtype))
