"""The NumPy engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxkiln.base import limits
from onnxkiln.base.dtypes import Array
from onnxkiln.base.items import mapped
from onnxkiln.errors import OperandError
from onnxkiln.frontend.graph import Graph
from onnxkiln.frontend.walker import Walker
from onnxkiln.ir.constants import Stored
from onnxkiln.tensor import Tensor


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        """The weights are read now, so that no run depends on the model's file."""
        used = {*(name for node in graph.nodes for name in node.reads), *(y.name for y in graph.outputs)}
        self.graph = replace(graph, initializers={n: x for n, x in graph.initializers.items() if n in used})
        _read_weights(self.graph)

    def __call__(self, inputs: Sequence[Any], walker: Walker | None = None) -> list[Any]:
        results = (walker or Walker()).run_on(self.graph, inputs)
        try:
            # A result may be a view of a feed, of a weight or of another result.
            return [mapped(_copied, item) for item in results]
        except MemoryError as error:
            raise OperandError(f"an output is too large to allocate: {error}") from error


def _read_weights(graph: Graph) -> None:
    for value in (*graph.initializers.values(), *(x for n in graph.nodes for x in n.attributes.values())):
        if isinstance(value, Stored):
            np.asarray(value)
        elif isinstance(value, Graph):
            _read_weights(value)


def _copied(x: Tensor) -> Array:
    array = x.numpy()
    limits.check_memory(array.nbytes)
    return array.copy()
