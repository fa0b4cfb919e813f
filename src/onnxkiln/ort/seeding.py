"""The process's seed, for random operators that have none of their own."""

from numbers import Integral

from onnxkiln.errors import InputError

_seed: int | None = None


def set_seed(seed: int | None, /) -> None:
    """Make the random operators of sessions that open from now on repeatable. None undoes that."""
    global _seed
    if seed is not None and not (isinstance(seed, Integral) and -(2**63) <= seed < 2**63):
        raise InputError(f"the seed is {seed!r:.100}; expected an integer of 64 bits, or None")
    _seed = None if seed is None else int(seed) % 2**64


def current() -> int | None:
    return _seed
