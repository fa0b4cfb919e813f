"""Run a model in two ways, or two models, and find where they part."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.differences import TOLERANCE, check_tolerance
from onnxkiln.base.feeds import checked
from onnxkiln.errors import InputError, OnnxkilnError
from onnxkiln.frontend.graph import Graph
from onnxkiln.frontend.source import Model, Source
from onnxkiln.ort.options import SessionOptions, adopted, thread_count
from onnxkiln.runtime.stepping import Step
from onnxkiln.session import ENGINES
from onnxkiln.tools.comparison import values
from onnxkiln.tools.comparison.report import Comparison, Value
from onnxkiln.tools.comparison.sides import SIDES, Side


def compare(
    model: Model,
    feeds: Mapping[str, Any],
    other: Model = None,
    *,
    engine: str = "auto",
    against: str | None = None,
    tolerance: float = TOLERANCE,
    threads: int = 0,
) -> Comparison:
    """Run `model` in `engine`, and measure each of its values against a reference.

    The reference is `other`, or else the same model, run as `against` says: in an engine, in `"onnxruntime"`,
    or in `"float64"`. By default that is `engine` for another model, and `"numpy"` for the same one.
    The outputs agree if no error is above `tolerance` times the largest magnitude in the reference's value.
    """
    against = against or ("numpy" if other is None else engine)
    _check_sides(engine, against, alone=other is None)
    check_tolerance(tolerance)
    threads = thread_count(adopted(SessionOptions(intra_op_num_threads=threads)))
    source = Source.of(model)
    given = checked(feeds, source.graph.inputs, source.graph.overridable)
    if other is None:
        names, second, refed = (engine, against), source, given
    else:
        names, second = (f"the first model ({engine})", f"the second model ({against})"), Source.of(other)
        refed = _refed(feeds, source.graph, second.graph)
    tested = SIDES[engine](names[0], source, given, threads)
    return _compared(tested, SIDES[against](names[1], second, refed, threads), tolerance)


def _check_sides(engine: str, against: str, *, alone: bool) -> None:
    for name, value, allowed in (("engine", engine, ENGINES), ("against", against, tuple(SIDES))):
        if value not in allowed:
            raise InputError(f"{name} is {value!r}; expected one of {', '.join(map(repr, allowed))}")
    if alone and engine == against:
        raise InputError(f"both sides are the same model in {engine}; compare against something else")


def _paired(what: str, ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """By name where both have it, and the rest by position."""
    left, right = [n for n in ours if n not in theirs], [n for n in theirs if n not in ours]
    if len(left) != len(right):
        raise InputError(
            f"the models' {what} cannot be paired: one has {list(ours)}, and the other {list(theirs)}"
        )
    return {name: name for name in ours} | dict(zip(left, right))


def _refed(feeds: Mapping[str, Any], first: Graph, second: Graph) -> dict[str, Any]:
    """The first model's feeds for the second, which may have other names and floats of other widths."""
    names = _paired("inputs", *([port.name for port in graph.inputs] for graph in (first, second)))
    refed = {names.get(name, name): value for name, value in feeds.items()}
    for port in second.inputs:
        value = refed.get(port.name)
        if isinstance(value, np.ndarray) and isinstance(port.type, np.dtype):
            floats = dtypes.is_float(value.dtype) and dtypes.is_float(port.type)
            refed[port.name] = value.astype(port.type) if floats else value
    return checked(refed, second.inputs, second.overridable)


def _compared(tested: Side, reference: Side, tolerance: float) -> Comparison:
    names = _paired("outputs", tested.output_names, reference.output_names)
    found, expected = tested.outputs(), reference.outputs()
    producers = {name: node.label for node in tested.graph.nodes for name in node.outputs}
    outputs = []
    for name, theirs in names.items():
        gap = values.gap(found[name], expected[theirs])
        outputs.append(
            Value(name, producers.get(name, "no node"), gap.error, gap.description, is_output=True)
        )
    wrong = [value.name for value in outputs if value.error > tolerance]

    ours, others = _steps(tested), _steps(reference)
    pairs = list(values.matched(ours, others, names))
    # A node that feeds only outputs which agree cannot be the cause of those which differ.
    suspects = {node.label for node in tested.graph.pruned(wrong or list(names)).all_nodes()}
    first = next((value for step, value in pairs if value.error > tolerance and step.label in suspects), None)
    inner = values.worst((step, value) for step, value in pairs if step.path or value.name not in names)
    nans = {side.name: values.first_nan(side, steps) for side, steps in ((tested, ours), (reference, others))}

    notes = [*tested.notes(), *reference.notes(), *_caveats(names, found, wrong)]
    if wrong and pairs and first is None:
        notes.append("No node diverges once inner values are asked for, which changes how nodes are fused.")
    return Comparison(
        (tested.name, reference.name),
        float(tolerance),
        not wrong,
        (*inner, *outputs),
        first,
        {side: node for side, node in nans.items() if node},
        tuple(dict.fromkeys(notes)),
    )


def _steps(side: Side) -> list[Step]:
    """The verdict does not rest on these, so it stands even where they cannot be had."""
    try:
        return side.steps()
    except OnnxkilnError as error:
        side.remarks.append(
            f"Only the outputs are compared, since {side.name} shows no inner values: {error}"
        )
        return []


def _caveats(names: Mapping[str, str], found: Mapping[str, Any], wrong: Sequence[str]) -> Iterator[str]:
    for name, theirs in names.items():
        if name != theirs:
            yield f"The output '{name}' is compared with '{theirs}'."
        if name not in wrong and values.has_nan(found[name]):
            yield f"The output '{name}' has NaN in the same places on both sides."
        if name not in wrong and getattr(found[name], "size", None) == 0:
            yield f"The output '{name}' is empty on both sides."
