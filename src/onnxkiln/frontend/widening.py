"""The same model in float64, for the NumPy engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, FLOAT64, Port
from onnxkiln.errors import OnnxkilnError
from onnxkiln.frontend import reader
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.ops.registry import Operator, type_choice
from onnxkiln.tensor import Item, Tensor

_NARROW = ("float", "float16", "bfloat16")
"""The floats of 8 bits or fewer are a model's quantisation, and stay."""
_DOUBLE = 11
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "softmax_precision", "output_datatype")
_FLOAT32_BY_DEFAULT = {
    **dict.fromkeys(["RandomNormal", "RandomUniform", "SequenceEmpty"], "dtype"),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"], "output_datatype"),
    "LayerNormalization": "stash_type",
}
_EXACT = ("Constant", "ConstantOfShape")


def wide(value: Any) -> Any:
    """An array, a tensor or a sequence of them, with float64 for any narrower float."""
    if isinstance(value, list):
        return list(map(wide, value))
    if not _is_narrow(value):
        return value
    return tn.cast(value, FLOAT64) if isinstance(value, Tensor) else value.astype(FLOAT64)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and dtypes.NAMES.get(value.dtype) in _NARROW


def _single(item: Item) -> Item:
    return tn.cast(item, FLOAT32) if isinstance(item, Tensor) and item.dtype == FLOAT64 else item


@dataclass(frozen=True)
class Widener:
    """Every node's results are checked as it runs, so that no narrow value can pass unnoticed."""

    run: Callable[[Graph, Sequence[Item]], list[Item]]
    """Runs an operator's function body."""
    narrow: dict[str, None] = field(default_factory=dict)
    """The labels of the nodes that have kept to a narrower type so far."""

    def graph(self, graph: Graph) -> Graph:
        return replace(
            graph,
            outputs=tuple(map(_wide_port, graph.outputs)),
            nodes=tuple(map(self._node, graph.nodes)),
            initializers={name: wide(np.asarray(array)) for name, array in graph.initializers.items()},
        )

    def _node(self, node: Node) -> Node:
        attributes = {
            name: self.graph(value) if isinstance(value, Graph) else value
            for name, value in _retyped(node).items()
        }
        operator = Operator(1, partial(self._step, node), widen=False)
        return replace(node, attributes=attributes, operator=operator, schema=None)

    def _step(self, node: Node, /, *inputs: Item, **attributes: Any) -> tuple[Item, ...]:
        operands = [*inputs, *[None] * (len(node.inputs) - len(inputs))]
        if node.op_type in ("Resize", "Upsample"):
            operands[1:] = map(_single, operands[1:])  # 0.7 of 10 is 7 only at the scale's own precision
        try:
            results = self._apply(node, operands, attributes)
        except OnnxkilnError:
            if any(node.subgraphs):
                raise
            results = self._apply(node, list(map(_single, operands)), node.attributes)
            self.narrow[node.label] = None
        if node.op_type not in _EXACT and any(map(_is_narrow, results)):
            self.narrow[node.label] = None
        return tuple(map(wide, results))

    def _apply(self, node: Node, inputs: list[Item], attributes: Mapping[str, Any]) -> Sequence[Item]:
        if node.operator is not None:
            return node.operator(inputs, attributes, len(node.outputs))
        types, ranks = ([getattr(x, fact, None) for x in inputs] for fact in ("dtype", "rank"))
        body = self.graph(reader.function_body(node, types, ranks))
        return self.run(body, inputs + [None] * (len(body.inputs) - len(inputs)))


def _wide_port(port: Port) -> Port:
    narrow = isinstance(port.type, np.dtype) and dtypes.NAMES[port.type] in _NARROW
    return replace(port, type=FLOAT64) if narrow else port


def _retyped(node: Node) -> Mapping[str, Any]:
    """The attributes, with float64 wherever they name a narrower float."""
    if node.domain or node.op_type == "BitCast":
        return node.attributes
    attributes = dict(node.attributes)
    if node.op_type in _FLOAT32_BY_DEFAULT:
        attributes.setdefault(_FLOAT32_BY_DEFAULT[node.op_type], "float")
    for name in filter(attributes.get, _TYPE_ATTRIBUTES):
        if dtypes.NAMES[type_choice(name, attributes[name])] in _NARROW:
            attributes[name] = _DOUBLE
    return attributes
