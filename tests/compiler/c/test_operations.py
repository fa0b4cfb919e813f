"""C gives what NumPy gives for every scalar operation and cast, at the edges of each type."""

import itertools

import numpy as np
import pytest
from compiler.c.primitives import compile_function

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.ir.scalars import SCALARS
from onnxkiln.tensor.core import elementwise

NUMERIC = [dtype for dtype in dtypes.NAMES if dtypes.is_numeric(dtype)]
PLAIN = [dtype for dtype in NUMERIC if not dtypes.is_narrow(dtype)]
BINARY = {"add", "sub", "mul", "div", "mod", "fmod", "pow", "min", "max", "and", "or", "xor", "shl", "shr"}


def edges(dtype):
    if dtype.kind == "f":
        powers = [2.0**n * sign for n in (7, 8, 16, 31, 32, 63, 64) for sign in (1, -1)]
        return np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -7.25, *powers], dtype)
    lowest, highest = dtypes.limits(dtype)
    numbers = [lowest, lowest + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, highest - 1, highest]
    return np.array([n for n in numbers if lowest <= n <= highest], dtype)


def compare(function, *arrays, rtol=0):
    found = compile_function(function, *arrays)(*arrays)
    for name, expected in function(*map(tn.constant, arrays)).items():
        actual = found[name]
        assert actual.dtype == expected.dtype
        wide = np.float64 if dtypes.is_float(actual.dtype) else object
        with np.errstate(invalid="ignore"):  # signalling NaNs
            actual, expected = actual.astype(wide), expected.numpy().astype(wide)
        if wide is object:
            assert actual.tolist() == expected.tolist(), name
        else:
            np.testing.assert_allclose(actual, expected, rtol, err_msg=name)


@pytest.mark.parametrize("dtype", PLAIN, ids=str)
def test_scalar_operations_agree(dtype):
    a, b = (np.array(column, dtype) for column in zip(*itertools.product(edges(dtype), repeat=2)))

    def everything(a, b):
        ops = {op: rule for op, rule in SCALARS.items() if dtype.kind in rule.kinds and op != "where"}
        results = {
            op: elementwise(op, *(a, b)[: 1 + (op in BINARY or rule.predicate)]) for op, rule in ops.items()
        }
        return results | {"where": tn.where(a < b, b, a)}

    compare(everything, a, b, rtol=2e-6 if dtype == np.float32 else 1e-14)


@pytest.mark.parametrize("source", NUMERIC, ids=str)
def test_casts_agree(source):
    if dtypes.is_narrow(source):
        bits = np.dtype(f"u{source.itemsize}")
        count = 2**16 if source.itemsize == 2 else 2 ** _width(source)
        x = np.arange(count).astype(bits).view(source)
    else:
        x = edges(source)
    compare(lambda x: {str(result): tn.cast(x, result) for result in NUMERIC}, x)


def _width(dtype):
    return int(next(character for character in dtypes.NAMES[dtype] if character.isdigit()))


def test_narrow_floats_round_to_nearest_even():
    halves = np.arange(0, 2**32, 2**15, dtype=np.uint64).astype(np.uint32)
    x = np.concatenate([halves, halves[::8] + 0x1000, halves[::8] + 1, halves[8::8] - 1]).view(np.float32)
    narrow = [dtype for dtype in NUMERIC if dtypes.is_narrow(dtype) and dtypes.is_float(dtype)]
    compare(lambda x: {str(result): tn.cast(x, result) for result in narrow}, x)
