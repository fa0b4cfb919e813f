"""Lazy constants: large ones that are known by their recipe, and computed only when someone needs them."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxkiln.base.dtypes import Array, DType
from onnxkiln.ir.graph import Fact, Prim, Value

_LARGEST_IN_A_KEY = 1 << 12


@dataclass(frozen=True)
class Stored(Prim):
    """A tensor that is still in the model's file.

    Computing it reads the file each time, so the compiler never holds all the weights. `np.asarray` reads
    it once and keeps it.
    """

    dtype: DType
    shape: tuple[int, ...]
    read: Callable[[int, int], Array] = field(repr=False)
    """The elements from one flat index up to another."""
    _kept: list[Array] = field(default_factory=list, repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def infer(self, *inputs: Value) -> Fact:
        return self.dtype, self.shape

    def compute(self, *inputs: Array) -> Array:
        array = self._kept[0] if self._kept else self.read(0, math.prod(self.shape)).reshape(self.shape)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if not self._kept:
            array = np.require(self.compute(), requirements="A")  # else NumPy copies it for each product
            array.flags.writeable = False
            self._kept[:] = [array]
        return np.array(self._kept[0], dtype, copy=copy)


def ingredients(constants: Iterable[Value], seen: set[Value] | None = None) -> Iterator[Value]:
    """The constants and all that they are computed from, each once, and after its own operands."""
    seen = set() if seen is None else seen
    pending = [(value, False) for value in constants][::-1]
    while pending:
        value, is_expanded = pending.pop()
        if is_expanded:
            yield value
        elif value not in seen:
            seen.add(value)
            pending.append((value, True))
            pending += [(operand, False) for operand in reversed(operands_of(value))]


def provenances(constants: Sequence[Value], known: dict[Hashable, int]) -> list[int]:
    """For each, a number that is equal only for equal contents, and the same in each trace of one model."""
    found: dict[Value, int] = {}
    for value in ingredients(constants):
        if value.recipe is not None:
            key: Hashable = (value.recipe.prim, *(found[x] for x in value.recipe.inputs))
        else:
            assert value.data is not None
            contents = value.data.tobytes() if value.data.nbytes <= _LARGEST_IN_A_KEY else object()
            key = (value.dtype, value.shape, contents)
        found[value] = known.setdefault(key, len(known))
    return [found[value] for value in constants]


def operands_of(constant: Value) -> tuple[Value, ...]:
    return () if constant.recipe is None else constant.recipe.inputs


def evaluate(constant: Value) -> Array:
    return next(evaluate_each([constant])) if constant.data is None else constant.data


def evaluate_each(constants: Sequence[Value]) -> Iterator[Array]:
    """The contents of each in turn. What they share is computed once, and dropped after its last use."""
    uses = Counter(constants)
    uses.update(operand for value in ingredients(constants) for operand in operands_of(value))
    arrays: dict[Value, Array] = {}
    done: set[Value] = set()

    def take(value: Value) -> Array:
        uses[value] -= 1
        return arrays[value] if uses[value] else arrays.pop(value)

    for constant in constants:
        for value in ingredients([constant], done):
            if value.recipe is not None:
                with np.errstate(all="ignore"):
                    operands = map(take, value.recipe.inputs)
                    arrays[value] = np.asarray(value.recipe.prim.compute(*operands), value.dtype)
            else:
                assert value.data is not None
                arrays[value] = value.data
        yield take(constant)
