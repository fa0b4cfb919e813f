"""Rough feeds: what real data has, and normal noise lacks. Each kind is made from a tame array."""

import numpy as np

from onnxkiln.base import dtypes


def holes(x, rng):
    """A box of zeros, through all of an image's channels."""
    spatial = range(2, x.ndim) if x.ndim > 2 else [rng.integers(x.ndim)]
    box = [slice(None)] * x.ndim
    for axis in spatial:
        start = rng.integers(x.shape[axis] // 2 + 1)
        box[axis] = slice(start, start + (x.shape[axis] + 1) // 2)
    x = x.copy()
    x[tuple(box)] = 0
    return x


def mask(x, rng):
    return holes(np.ones_like(x), rng)


def _with_a_few(x, rng, strange):
    x = x.copy()
    x.flat[rng.integers(x.size, size=2)] = rng.choice(strange, 2)
    return x


def outliers(x, rng):
    return _with_a_few(x, rng, [-9999, -9999, 6e4, 1e12])


def missing_values(x, rng):
    return _with_a_few(x, rng, [np.nan, np.nan, np.inf, -np.inf])


def offset(x, rng):
    return x + rng.choice([100, 100, -300, 1e4])


def whole_numbers(x, rng):
    """As the pixels of a photograph are."""
    return np.clip(np.rint(128 + 50 * x), 0, 255)


def one_value(x, rng):
    """Equal terms all round the same way, so that a plain sum drifts fastest."""
    return np.full_like(x, rng.uniform(0.1, 3))


KINDS = (holes, mask, outliers, missing_values, offset, whole_numbers, one_value)


def roughened(feeds, kind, rng):
    """Only the floats change."""
    with np.errstate(over="ignore"):
        return {
            name: kind(x.astype(float), rng).astype(x.dtype) if dtypes.is_float(x.dtype) else x
            for name, x in feeds.items()
        }
