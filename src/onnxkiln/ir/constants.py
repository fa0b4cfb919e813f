"""Lazy constants: large ones that are known by their recipe, and computed only when someone needs them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.ir.graph import Value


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
