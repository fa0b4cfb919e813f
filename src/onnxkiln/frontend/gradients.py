"""A Gradient node names a part of the graph around it. That part becomes its body, as a Loop has one."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from onnxkiln.base.dtypes import Port
from onnxkiln.errors import ModelError, UnsupportedError
from onnxkiln.frontend.graph import Graph, Node

DOMAIN = "ai.onnx.preview.training"

_DRAWS = ("Bernoulli", "Multinomial", "RandomNormalLike", "RandomUniformLike")
"""They have no slope against their inputs. The body reads their results, so that they draw only once."""


def is_gradient(node: Node) -> bool:
    return node.op_type == "Gradient" and node.domain == DOMAIN


def after_its_function(node: Node) -> Node:
    """A Gradient node that reads `y`, so that sorting puts it after all that it differentiates."""
    if not is_gradient(node):
        return node
    return _with_body(node, Graph((), (Port(node.attributes["y"], None, None),), (), {}))


def with_bodies(nodes: Sequence[Node], given: Collection[str]) -> tuple[Node, ...]:
    """The nodes are in order. `given` are their graph's inputs and initializers."""
    done: list[Node] = []
    for node in nodes:
        done.append(_with_body(node, _body(node, done, given)) if is_gradient(node) else node)
    return tuple(done)


def _with_body(node: Node, body: Graph) -> Node:
    return replace(node, attributes={**node.attributes, "body": body})


def _body(gradient: Node, earlier: Sequence[Node], given: Collection[str]) -> Graph:
    """It computes `y` from `xs` and `zs`, and takes from outside whatever does not depend on them."""
    xs, y = gradient.attributes["xs"], gradient.attributes["y"]
    names = [*xs, *gradient.attributes.get("zs", ())]
    _check(gradient, names, {*given, *(name for node in earlier for name in node.outputs if name)})
    replaced = {name for name, actual in zip(names, gradient.inputs) if name != actual}
    varying, nodes, between = {*xs, *replaced}, [], _between(earlier, names, y)
    for node in between:
        is_shared = node.op_type in _DRAWS and not node.domain and not replaced
        if not is_shared and not varying.isdisjoint(node.reads):
            nodes.append(node)
            varying.update(filter(None, node.outputs))
    for inner in filter(is_gradient, between):
        if hidden := _recomputed(inner) & {*xs, *replaced}:
            raise UnsupportedError(
                f"{gradient.label} cannot vary '{min(hidden)}', which {inner.label} computes for itself;"
                " name the values that it is computed from"
            )
    return _graph(names, nodes).pruned([y])


def _graph(inputs: Sequence[str], nodes: Iterable[Node]) -> Graph:
    return Graph(tuple(Port(name, None, None) for name in inputs), (), tuple(nodes), {})


def _between(nodes: Sequence[Node], inputs: Sequence[str], y: str) -> Sequence[Node]:
    """The nodes that compute `y` once the inputs are given."""
    cut = (replace(node, outputs=tuple("" if n in inputs else n for n in node.outputs)) for node in nodes)
    return _graph(inputs, cut).pruned([y]).nodes


def _recomputed(gradient: Node) -> set[str]:
    nodes = gradient.attributes["body"].nodes
    return {name for node in nodes for name in node.outputs}.union(
        *map(_recomputed, filter(is_gradient, nodes))
    )


def _check(node: Node, names: Sequence[str], defined: Collection[str]) -> None:
    count = len(node.attributes["xs"])
    if len(node.inputs) != len(names) or len(node.outputs) > count:
        raise ModelError(
            f"{node.label} has {len(node.inputs)} inputs and {len(node.outputs)} outputs;"
            f" expected {len(names)} for xs and zs, and {count} for xs"
        )
    for name in names:
        if names.count(name) > 1:
            raise ModelError(f"{node.label} names '{name}' twice in xs and zs")
    for name in (*names, node.attributes["y"]):
        if name not in defined:
            raise UnsupportedError(f"{node.label} names '{name}', which is no earlier value of its own graph")
