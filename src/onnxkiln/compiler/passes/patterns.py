"""Rewrite rules: a pattern of primitives, and a function that computes the same result in a better way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from onnxkiln.compiler.passes.rebuilding import rebuild
from onnxkiln.compiler.target import Target
from onnxkiln.ir.graph import Node, Prim, Region, Value
from onnxkiln.tensor import Tensor

_COMMUTATIVE = {"add", "mul", "min", "max", "eq", "and", "or", "xor"}

_Prim = TypeVar("_Prim", bound=Prim, covariant=True)
_Captures: TypeAlias = dict[str, Value]


@dataclass(frozen=True)
class Constant:
    """Matches a constant, lazy or not, and captures it under a name."""

    name: str


class Op:
    """Matches the result of a primitive of this class whose operands match and whose fields are as given.

    An operand that is a string matches any value, and captures it under that name. One name used twice
    must be one value. The operands of a commutative `Map` match in either order. Below the top of a
    pattern, an `Op` also matches the recipe of a lazy constant.
    """

    def __init__(self, kind: type[Prim], *operands: "Pattern", **fields: object) -> None:
        self.kind, self.operands, self.fields = kind, operands, fields


Pattern: TypeAlias = Op | Constant | str


@dataclass(frozen=True)
class Match(Generic[_Prim]):
    """What a rule's function is told, beside the values that its pattern captured."""

    prim: _Prim
    """At the top of the pattern."""
    target: Target


@dataclass(frozen=True)
class Rule:
    pattern: Op
    function: Callable[..., Tensor | None]
    """Takes a `Match`, and each captured value as a `Tensor` by keyword. It returns None to decline."""


def rule(pattern: Op) -> Callable[[Callable[..., Tensor | None]], Rule]:
    return lambda function: Rule(pattern, function)


def apply_rules(rules: Sequence[Rule], root: Region, target: Target) -> Region:
    """At each node the first rule that does not decline wins. The rules also see the nodes that they make."""

    def replace(node: Node) -> Tensor | None:
        for each in rules:
            for captures in _node_matches(each.pattern, node, {}):
                tensors = {name: Tensor(value) for name, value in captures.items()}
                if (result := each.function(Match[Any](node.prim, target), **tensors)) is not None:
                    return result
        return None

    return rebuild(root, replace)


def _node_matches(pattern: Op, node: Node, captures: _Captures) -> Iterator[_Captures]:
    prim = node.prim
    if not isinstance(prim, pattern.kind) or len(node.inputs) != len(pattern.operands):
        return
    if all(getattr(prim, name) == wanted for name, wanted in pattern.fields.items()):
        yield from _all_match(pattern.operands, node.inputs, captures)
        if len(node.inputs) == 2 and getattr(prim, "op", None) in _COMMUTATIVE:
            yield from _all_match(pattern.operands, node.inputs[::-1], captures)


def _all_match(
    patterns: Sequence[Pattern], values: Sequence[Value], captures: _Captures
) -> Iterator[_Captures]:
    if not patterns:
        yield captures
        return
    for more in _value_matches(patterns[0], values[0], captures):
        yield from _all_match(patterns[1:], values[1:], more)


def _value_matches(pattern: Pattern, value: Value, captures: _Captures) -> Iterator[_Captures]:
    if isinstance(pattern, Op):
        if (producer := value.node or value.recipe) is not None:
            yield from _node_matches(pattern, producer, captures)
    elif isinstance(pattern, str) or value.is_constant:
        name = pattern if isinstance(pattern, str) else pattern.name
        if captures.get(name, value) is value:
            yield captures | {name: value}
