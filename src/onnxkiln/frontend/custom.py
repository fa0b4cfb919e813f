"""A user's own operators."""

from collections.abc import Callable
from typing import Any, TypeVar

from onnxkiln.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def register_op(
    name: str, *, domain: str, since: int = 1, rule: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """A decorator that defines an operator, from opset `since` of its domain on.

    The function takes a node's inputs by position and its attributes by keyword, and returns one
    output or a tuple. Without `rule` it is written in `onnxkiln.tensor`, and compiles. With one it
    works on NumPy arrays and runs in Python. The rule takes the same arguments, with only `dtype`
    and `shape` to go by, and gives `(dtype, shape)`, or a list of these for several outputs.

    Registering again replaces the definition in sessions opened afterwards. Operators that ONNX
    or onnxkiln define cannot be replaced.
    """
    from onnxkiln.ops import registry, user

    if not (isinstance(name, str) and isinstance(domain, str) and isinstance(since, int)):
        raise InputError(
            "expected an operator's name, its domain and an opset: register_op('Op', domain='x')"
        )
    domain = "" if domain == "ai.onnx" else domain
    if (domain, name) in registry.all_operators() or (
        domain in registry.REVIEWED_OPSETS and _in_onnx(domain, name)
    ):
        raise InputError(
            f"the operator {name} of the domain '{domain or 'ai.onnx'}' is built in and cannot be replaced;"
            " give yours another name or domain"
        )

    def register(function: Function) -> Function:
        if not callable(function) or not (rule is None or callable(rule)):
            raise InputError(f"the definition of {name}, and its rule if it has one, must be functions")
        registry.add_custom(domain, name, user.operator(function, since, rule))
        return function

    return register


def _in_onnx(domain: str, name: str) -> bool:
    from onnxkiln.frontend import schemas

    return schemas.exists(domain, name)
