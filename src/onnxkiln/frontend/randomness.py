"""Which of a model's nodes are random, and seeds for them."""

from dataclasses import replace
from random import Random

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


def lacks_seed(node: Node) -> bool:
    return may_draw(node) and "seed" not in node.attributes


def seeded(node: Node, seeds: Random) -> Node:
    """With a seed of its own, if it draws numbers and has none."""
    return replace(node, attributes={**node.attributes, "seed": seeds.random()}) if lacks_seed(node) else node
