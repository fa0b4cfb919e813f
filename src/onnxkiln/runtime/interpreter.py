"""The NumPy engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxkiln.base import limits
from onnxkiln.base.dtypes import Array
from onnxkiln.base.items import mapped
from onnxkiln.errors import OperandError
from onnxkiln.frontend.graph import Graph
from onnxkiln.frontend.walker import Walker
from onnxkiln.tensor import Tensor


@dataclass(frozen=True)
class Interpreter:
    graph: Graph

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        results = Walker().run_on(self.graph, inputs)
        try:
            # A result may be a view of a feed, of a weight or of another result.
            return [mapped(_copied, item) for item in results]
        except MemoryError as error:
            raise OperandError(f"an output is too large to allocate: {error}") from error


def _copied(x: Tensor) -> Array:
    array = x.numpy()
    limits.check_memory(array.nbytes)
    return array.copy()
