"""Which of a model's nodes are random."""

from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend.graph import Node

_OPERATORS = {
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def has_random_operator(node: Node) -> bool:
    return not node.domain and node.op_type in _OPERATORS


def may_draw(node: Node) -> bool:
    """Whether a run may draw numbers here, by the node's `seed`. Dropout does so only in training mode."""
    if node.domain or node.op_type != "Dropout":
        return has_random_operator(node)
    if node.operator is not None and node.operator.since < 7 and not node.attributes.get("is_test"):
        raise UnsupportedError(
            f"{node.label} is random and takes no seed; convert the model to opset 12 or later"
        )
    return any(node.inputs[2:])
