"""Line up the steps of two runs, and find where they part."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.differences import EQUAL, Difference, difference
from onnxkiln.runtime.stepping import Step
from onnxkiln.tools.comparison.report import Value
from onnxkiln.tools.comparison.sides import Side


def gap(found: Any, expected: Any) -> Difference:
    """Between tensors, sequences, maps or empty optionals."""
    if isinstance(found, np.ndarray) and isinstance(expected, np.ndarray):
        return difference(found, expected)
    if isinstance(found, Mapping) and isinstance(expected, Mapping):
        if found.keys() != expected.keys():
            return Difference(math.inf, f"its keys are {list(found)} and not {list(expected)}")
        return difference(*(np.array([items[key] for key in expected]) for items in (found, expected)))
    if isinstance(found, list) and isinstance(expected, list):
        if len(found) != len(expected):
            return Difference(math.inf, f"it has {len(found)} elements and not {len(expected)}")
        at, worst = max(enumerate(map(gap, found, expected)), key=lambda p: p[1].error, default=(0, EQUAL))
        return Difference(worst.error, f"in element {at}, {worst}") if worst.error else EQUAL
    if found is None and expected is None:
        return EQUAL
    return Difference(math.inf, f"it is {type(found).__name__} and not {type(expected).__name__}")


def has_nan(value: Any) -> bool:
    if isinstance(value, list | Mapping):
        return any(map(has_nan, value.values() if isinstance(value, Mapping) else value))
    array = np.asarray(value)
    return dtypes.is_float(array.dtype) and bool(np.isnan(array).any())


def place(step: Step) -> str:
    bodies = (
        f"the {attribute} of {holder}" if attribute.endswith("branch") else f"iteration {count} of {holder}"
        for holder, attribute, count in reversed(step.path)
    )
    return " in ".join([step.label, *bodies])


def matched(
    found: Iterable[Step], expected: Iterable[Step], renamed: Mapping[str, str]
) -> Iterator[tuple[Step, Value]]:
    """The values that both runs have, in the first one's order. `renamed` gives the second one's names."""
    others = {(step.path, name): value for step in expected for name, value in step.outputs.items()}
    claimed = set(renamed.values()) - renamed.keys()
    for step in found:
        for name, value in step.outputs.items():
            key = step.path, name if step.path else renamed.get(name, name)
            if key in others and (step.path or name not in claimed):
                between = gap(value, others[key])
                yield step, Value(name, place(step), between.error, between.description)


def worst(pairs: Iterable[tuple[Step, Value]]) -> list[Value]:
    """One entry for each value, however often a loop computes it."""
    rows: dict[object, Value] = {}
    for step, value in pairs:
        key = value.name, *(body[:2] for body in step.path)
        rows[key] = max(rows.get(key, value), value, key=lambda row: row.error)
    return list(rows.values())


def first_nan(side: Side, steps: list[Step]) -> str | None:
    holders = {node.label for node in side.graph.all_nodes() if any(node.subgraphs)}
    stepped_into = {body[0] for step in steps for body in step.path}
    for step in filter(_makes_nan, steps):
        if step.label not in holders:
            return place(step)
        if step.label not in stepped_into:
            inner = (
                s for s in side.trace() if s.path and s.path[0][0] == step.label and s.label not in holders
            )
            culprit = next(filter(_makes_nan, inner), None)
            return place(step) if culprit is None else f"{place(culprit)}, as the NumPy engine runs it"
    return None


def _makes_nan(step: Step) -> bool:
    return step.op_type != "Constant" and has_nan(step.outputs) and not has_nan(step.inputs)
