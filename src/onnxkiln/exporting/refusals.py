"""How an export says no: with the node to blame, the reason, and a way out."""

from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend.graph import Graph


def refusal(node: str | None, reason: str, way_out: str = "cut it off the graph") -> UnsupportedError:
    subject = "it" if node else "the model"
    error = UnsupportedError(
        f"{subject} cannot be exported, because {reason}; {way_out}, or run the model with InferenceSession"
    )
    error.node = node
    return error


def on_host(node: str) -> UnsupportedError:
    return refusal(node, "it runs in Python, as strings, maps, images and NumPy operators of your own do")


def maker(graph: Graph, name: str) -> str | None:
    """The label of the node that computes a value."""
    return next((node.label for node in graph.nodes if name in node.outputs), None)
