"""What inference can still say where it cannot trace: of optionals, and of sequences of unknown length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL, INT64, OptionalType, SequenceType, Type
from onnxkiln.ir.graph import Value
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.packed import Outline, common_outline
from onnxkiln.tensor.trace import Trace


@dataclass(frozen=True)
class Unknown:
    """A tensor of unknown rank, a sequence of unknown length, or an optional that may be empty."""

    type: Type | None
    outline: Outline | None = None
    """Of every tensor inside."""


def stand_in(kind: Type | None, outline: Outline | None, tracer: Trace) -> Item:
    if not isinstance(kind, np.dtype) or outline is None:
        return Unknown(kind, outline)
    return Tensor(Value(kind, tuple(tracer.fresh().dim if n is None else n for n in outline)))


def outcome(operator: str, inputs: Sequence[Item], attributes: Mapping[str, Any], tracer: Trace) -> Item:
    """The output of a node that could not be traced, or None if no rule here knows it."""
    match operator, inputs:
        case "OptionalHasElement", _:
            return stand_in(BOOL, (), tracer)
        case "SequenceLength" | "Size", _:
            return stand_in(INT64, (), tracer)
        case "Identity" | "SequenceErase", [Unknown() as same, *_]:
            return same
        case "OptionalGetElement", [Unknown(kind, outline)]:
            return stand_in(kind.element if isinstance(kind, OptionalType) else kind, outline, tracer)
        case "SequenceAt", [Unknown(SequenceType(kind), outline), _]:
            return stand_in(kind, outline, tracer)
        case "SequenceAt", [[Tensor() as first, *others], _]:
            return stand_in(first.dtype, _common(first.shape, *(x.shape for x in others)), tracer)
        case "SequenceInsert", [Unknown() as sequence, Tensor() as x, *_] if sequence.outline is not None:
            return replace(sequence, outline=_common(sequence.outline, x.shape))
        case "SplitToSequence", [Tensor() as x, *split]:
            along = [None] if any(s is not None for s in split) else [1] * bool(attributes.get("keepdims", 1))
            axis = tn.normal_axis(attributes.get("axis", 0), x.rank)
            return Unknown(SequenceType(x.dtype), (*x.shape[:axis], *along, *x.shape[axis + 1 :]))
        case "ConcatFromSequence", [Unknown(SequenceType(kind), tuple(outline))]:
            added = bool(attributes.get("new_axis"))
            axis = tn.normal_axis(attributes["axis"], len(outline) + added)
            return stand_in(kind, (*outline[:axis], None, *outline[axis + 1 - added :]), tracer)
    return None


def _common(first: Outline, *others: Outline) -> Outline | None:
    if any(len(other) != len(first) for other in others):
        return None
    return common_outline(first, *others)
