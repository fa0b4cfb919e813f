"""What a model could have declared about its outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from onnxkiln.base.dtypes import Port, Type
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.errors import OnnxkilnError

if TYPE_CHECKING:
    from onnxkiln.frontend.graph import Graph


def have_gaps(outputs: Sequence[Port], inputs: Sequence[Port]) -> bool:
    """Whether a type is missing, or a tensor has a length that is neither a number nor one of the inputs'."""
    names = _axis_names(inputs)
    shapes = [port.shape for port in outputs if isinstance(port.type, np.dtype)]
    is_vague = any(not isinstance(n, int) and n not in names for shape in shapes for n in shape or ())
    return is_vague or None in shapes or any(port.type is None for port in outputs)


def completed_outputs(graph: Graph) -> tuple[Port, ...]:
    """Nothing is concluded from an initializer that may be overridden."""
    from onnxkiln.inference.facts import infer

    graph = graph.fed({port.name for port in graph.overridable})
    try:
        facts = infer(graph.pruned([port.name for port in graph.outputs]))
    except OnnxkilnError:
        return graph.outputs  # a run will say what is wrong
    names: dict[Size, str] = {Symbol(name).dim: name for name in _axis_names(graph.inputs)}
    return tuple(_completed(y, facts.types[y.name], facts.shapes[y.name], names) for y in graph.outputs)


def _axis_names(ports: Sequence[Port]) -> Collection[str]:
    return {n for port in ports for n in port.shape or () if isinstance(n, str)}


def _completed(port: Port, kind: Type | None, inferred: Shape | None, names: Mapping[Size, str]) -> Port:
    """As in onnxruntime, a number goes before a name, and of two alike the declared one stays."""
    port = replace(port, type=kind) if port.type is None else port
    if inferred is None or (port.shape is not None and len(port.shape) != len(inferred)):
        return port
    shape: list[int | str | None] = []
    for found, declared, dim_param in zip_longest(inferred, port.shape or (), port.dim_params):
        if isinstance(found, int) and not isinstance(declared, int):
            shape.append(found)
        else:
            shape.append(declared if declared is not None or dim_param else names.get(found))
    return replace(port, shape=tuple(shape))
