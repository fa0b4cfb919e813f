"""Fix some of a model's lengths or inputs ahead of compiling it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np

from onnxkiln.base import feeds
from onnxkiln.base.dtypes import Port
from onnxkiln.errors import InputError
from onnxkiln.frontend.graph import Graph


def with_lengths(graph: Graph, lengths: Mapping[str, int]) -> Graph:
    """A key is a dimension's name, or `INPUT:AXIS`, which also serves for an axis that has none."""
    _check_lengths((*graph.inputs, *graph.overridable), lengths)
    if not lengths:
        return graph
    inputs, overridable, outputs = (
        tuple(_fixed(port, lengths) for port in ports)
        for ports in (graph.inputs, graph.overridable, graph.outputs)
    )
    return replace(graph, inputs=inputs, overridable=overridable, outputs=outputs)


def _check_lengths(ports: tuple[Port, ...], lengths: Mapping[str, int]) -> None:
    if not isinstance(lengths, Mapping):
        raise InputError(f"the dimensions must map names to lengths, but they are a {type(lengths).__name__}")
    axes = [
        (f"{p.name}:{i}", n) for p in ports for i, n in enumerate(p.shape or ()) if not isinstance(n, int)
    ]
    for key, length in lengths.items():
        if not any(key in names for names in axes):
            names = sorted({name or place for place, name in axes})
            raise InputError(f"the model's inputs have no dimension '{key}'; they have {names}")
        if isinstance(length, bool) or not isinstance(length, int | np.integer) or not 0 <= length < 2**63:
            raise InputError(f"the dimension '{key}' is {length!r}; expected a length")


def _fixed(port: Port, lengths: Mapping[str, int]) -> Port:
    def length(axis: int, declared: int | str | None) -> int | str | None:
        keys = () if isinstance(declared, int) else (f"{port.name}:{axis}", declared)
        return next((int(lengths[key]) for key in keys if key and key in lengths), declared)

    return replace(port, shape=tuple(starmap(length, enumerate(port.shape)))) if port.shape else port


def with_constants(graph: Graph, constants: Mapping[str, Any]) -> Graph:
    """The inputs that are given become initializers."""
    arrays = feeds.checked(constants, (), (*graph.inputs, *graph.overridable))
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"the input '{name}' is not a tensor, so it cannot be made a constant")
    inputs = tuple(port for port in graph.inputs if port.name not in arrays)
    return replace(graph, inputs=inputs, initializers={**graph.initializers, **arrays}) if arrays else graph
