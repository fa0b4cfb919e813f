"""Made-up inputs, for timing a model or comparing two ways of running it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import STRING, Array, OptionalType, Port
from onnxkiln.errors import InputError


def made_up(
    ports: Sequence[Port],
    given: Mapping[str, Array],
    seed: int = 0,
    lengths: tuple[int, int] = (1, 1),
    words: Sequence[str] = (),
) -> dict[str, Array]:
    """The inputs that are not given.

    A named length is that of the given inputs. Other free axes get `lengths`: one for a first axis, and one
    for the rest. Integers are 0 or 1, since they are most often indices or masks. Strings are from `words`.
    """
    known: dict[str, int] = {
        label: length
        for port in ports
        for label, length in zip(port.shape or (), getattr(given.get(port.name), "shape", ()))
        if isinstance(label, str)
    }

    def length(axis: int, declared: int | str | None) -> int:
        usual = lengths[min(axis, 1)]
        if isinstance(declared, str):
            return known.setdefault(declared, usual)
        return usual if declared is None else declared

    generator = np.random.default_rng(seed)
    missing = (port for port in ports if port.name not in given and not isinstance(port.type, OptionalType))
    return {port.name: _random(port, length, generator, words) for port in missing}


def _random(
    port: Port,
    length: Callable[[int, int | str | None], int],
    generator: np.random.Generator,
    words: Sequence[str],
) -> Array:
    dtype = port.type if isinstance(port.type, np.dtype) else None
    if dtype is None or port.shape is None or not (dtypes.is_numeric(dtype) or (dtype == STRING and words)):
        reason = "it is not a tensor of numbers with a declared rank"
        raise InputError(f"cannot make up the input '{port.name}', because {reason}")
    shape = [length(axis, declared) for axis, declared in enumerate(port.shape)]
    try:
        if dtypes.is_float(dtype):
            return np.asarray(generator.standard_normal(shape)).astype(dtype)
        choices = np.array(words if dtype == STRING else [0, 1], dtype)
        return np.asarray(choices[generator.integers(0, len(choices), shape)], dtype)
    except ValueError as error:
        raise InputError(f"cannot make up the input '{port.name}' of shape {shape}: {error}") from error
