"""Which values vary with a function's arguments, and whether a derivative can be followed to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxkiln.autodiff import rules
from onnxkiln.base import dtypes
from onnxkiln.errors import UnsupportedError
from onnxkiln.ir.control import Host, If, Loop
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.kernels import Entropy
from onnxkiln.ir.trees import Trees


class NoDerivative(UnsupportedError):
    """Whatever its sizes are, the function cannot be differentiated."""


@dataclass
class Activity:
    active: set[Value]
    """The floats that have a derivative with respect to the arguments."""
    blocked: dict[Value, Node] = field(default_factory=dict)
    """The values that vary with the arguments by way of a node with no derivative, and that node."""

    @staticmethod
    def of(function: Region) -> Activity:
        """Refuses a function whose result is blocked."""
        activity = Activity(set(function.params))
        activity._visit(function)
        if (culprit := activity.blocked.get(function.results[0])) is not None:
            raise _refusal(culprit, f"{_described(culprit)} has no derivative, but the gradient needs one")
        for node in function.walk():
            if isinstance(node.prim, Entropy):
                raise _refusal(node, "it needs a seed, so that the gradient sees the same random numbers")
        return activity

    def _visit(self, region: Region) -> None:
        for node in region.nodes:
            if isinstance(node.prim, If):
                for branch in node.regions:
                    self._visit(branch)
                    self._pass_on(branch.results, node.outputs)
            elif isinstance(node.prim, Loop):
                self._visit_loop(node)
            else:
                self._visit_primitive(node)

    def _visit_loop(self, node: Node) -> None:
        (body,) = node.regions
        self._pass_on(node.inputs[1:], body.params)
        self._visit(body)
        while self._pass_on(body.results[1:], body.params):
            self._visit(body)
        self._pass_on([*body.params, *body.results[1 + len(body.params) :]], node.outputs)

    def _visit_primitive(self, node: Node) -> None:
        sources = [node.inputs[i] for i in rules.followed(node)]
        culprit = next((self.blocked[x] for x in sources if x in self.blocked), None)
        is_active = not self.active.isdisjoint(sources)
        for y in node.outputs:
            if culprit is not None:
                self.blocked.setdefault(y, culprit)
            elif is_active and rules.covers(node.prim) and dtypes.is_float(y.dtype):
                self.active.add(y)
            elif is_active:
                self.blocked.setdefault(y, node)

    def _pass_on(self, sources: Sequence[Value], targets: Sequence[Value]) -> bool:
        """Whether anything changed."""
        before = len(self.active), len(self.blocked)
        for source, target in zip(sources, targets):
            if source in self.active:
                self.active.add(target)
            if source in self.blocked:
                self.blocked.setdefault(target, self.blocked[source])
        return before != (len(self.active), len(self.blocked))


def _described(node: Node) -> str:
    if isinstance(node.prim, Trees):
        return "a decision tree"
    if isinstance(node.prim, Host):
        return "a function that runs in Python"
    return "a conversion to integers or to quantised codes"


def _refusal(node: Node, message: str) -> NoDerivative:
    error = NoDerivative(message)
    error.node = node.origin
    return error
