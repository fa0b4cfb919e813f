"""Finding elements among constant keys, in a time that does not grow with the number of keys."""

import random

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT64, INT64, STRING, UINT64, Array
from onnxkiln.errors import OperandError
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.host import look_up

_SMALL_TABLE = 256
_SPARSEST = 8
"""Integer keys index a table directly if it takes no more than so many entries for each."""
_MOST_ROUNDS = 64
_NAN_BITS = 0x7FF8 << 48


def key_positions(x: Tensor, keys: Array) -> Tensor:
    """Where each element last occurs among the keys, or `len(keys)` if it does not. NaN finds NaN."""
    if x.dtype.kind != keys.dtype.kind:
        raise OperandError(f"cannot look up {dtypes.describe(x.dtype)} among {dtypes.NAMES[keys.dtype]} keys")
    if x.dtype == STRING:
        return look_up(x, keys.tolist())
    if keys.dtype.kind == "i" and keys.min() >= 0 and keys.max() < _SMALL_TABLE + _SPARSEST * len(keys):
        return _tabulated_positions(tn.cast(x, INT64), keys)
    if keys.dtype.kind != "f":
        return _hashed_positions(tn.cast(x, UINT64), keys.astype(UINT64))
    # Adding 0 gives both zeros the same bits.
    codes = np.where(np.isnan(keys), np.uint64(_NAN_BITS), (keys.astype(FLOAT64) + 0.0).view(UINT64))
    bits = tn.bitcast(tn.cast(tn.where(tn.equal(x, 0), 0, x), FLOAT64), UINT64)
    return _hashed_positions(tn.where(tn.is_nan(x), _NAN_BITS, bits), codes)


def _last_positions(keys: Array) -> tuple[Array, Array]:
    """The distinct keys, and where each last occurs."""
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    return distinct, len(keys) - 1 - from_end


def _tabulated_positions(x: Tensor, keys: Array) -> Tensor:
    """The table's length is a power of two, so that many encoders share one kernel."""
    length = max(1 << int(keys.max()).bit_length(), _SMALL_TABLE)
    table = np.full(length + 1, len(keys), INT64)
    distinct, positions = _last_positions(keys)
    table[distinct] = positions
    return tn.pick(tn.constant(table), tn.where((x >= 0) & (x < length), x, length))


def _hashed_positions(x: Tensor, keys: Array) -> Tensor:
    """A perfect hash. The top bits of one product give a bucket, whose own multiplier gives the slot."""
    distinct, positions = _last_positions(keys)
    bits, draws = (len(distinct) + _SMALL_TABLE).bit_length(), random.Random(0)
    shift, multipliers = 64 - bits, None
    while multipliers is None:
        first = draws.getrandbits(64) | 1
        buckets = distinct * np.uint64(first) >> np.uint64(shift)
        multipliers = _multipliers(distinct, buckets, bits, draws)
    slots = distinct * multipliers[buckets] >> np.uint64(shift - 1)
    held, answers = np.zeros(2 << bits, UINT64), np.full((2 << bits) + 1, len(keys), INT64)
    held[slots], answers[slots] = distinct, positions

    multiplier = tn.pick(tn.constant(multipliers), tn.cast(x * first >> shift, INT64))
    slot = tn.cast(x * multiplier >> (shift - 1), INT64)
    # Arithmetic, since a C compiler may turn a choice into a branch, which misses would make unpredictable.
    is_absent = tn.cast(~tn.equal(tn.pick(tn.constant(held), slot), x), INT64)
    return tn.pick(tn.constant(answers), slot + is_absent * ((2 << bits) - slot))


def _multipliers(keys: Array, buckets: Array, bits: int, draws: random.Random) -> Array | None:
    """For each bucket, one that sends its keys to slots of their own. None if a bucket is too full."""
    multipliers, is_taken = np.zeros(1 << bits, UINT64), np.zeros(2 << bits, bool)
    for _ in range(_MOST_ROUNDS):
        multipliers[buckets] = multiplier = np.uint64(draws.getrandbits(64) | 1)
        slots = (keys * multiplier >> np.uint64(63 - bits)).astype(INT64)
        clashes = is_taken[slots] | (np.bincount(slots)[slots] > 1)
        waits = np.isin(buckets, buckets[clashes])
        if not waits.any():
            return multipliers
        is_taken[slots[~waits]] = True
        keys, buckets = keys[waits], buckets[waits]
    return None
