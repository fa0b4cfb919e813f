"""What a schema would check, for the operators of `com.microsoft`, read from a function's signature."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, get_args, get_origin

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.errors import ModelError, OperandError, UnsupportedError
from onnxkiln.ops.microsoft import MICROSOFT
from onnxkiln.ops.registry import Function, Operator, op
from onnxkiln.tensor import Item, Tensor

_TYPES = {
    "F": ("float", "double", "float16", "bfloat16"),
    "I": ("int32",),
    "A": ("int8", "uint8"),
    "B": ("int8", "uint8"),
}


def microsoft_op(name: str, types: str, *, widen: bool = True) -> Callable[[Function], Function]:
    """As `op`. `types` has a letter of `_TYPES` for each input, and inputs with one letter have one type.

    An input may be omitted if its annotation allows None. An attribute has the type of its annotation.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        formals = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        declared = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "outputs"}
        operator = Operator(1, function, widen)

        @op(name, domain=MICROSOFT, prepare=partial(_checked_attributes, declared))
        def checked(*inputs: Item, outputs: int, **attributes: Any) -> tuple[Item, ...]:
            return tuple(operator(_checked_inputs(formals, types, inputs), attributes, outputs))

        return function

    return register


def _checked_inputs(formals: Sequence[inspect.Parameter], types: str, given: Sequence[Item]) -> list[Item]:
    if len(given) > len(formals):
        raise ModelError(f"it has {len(given)} inputs; expected at most {len(formals)}")
    inputs = [*given, *[None] * (len(formals) - len(given))]
    bound: dict[str, Sequence[str]] = dict(_TYPES)
    for formal, letter, x in zip(formals, types, inputs, strict=True):
        if x is None:
            if not isinstance(None, formal.annotation):
                raise ModelError(f"the input '{formal.name}' is missing")
            continue
        found = dtypes.NAMES.get(x.dtype, "not a tensor") if isinstance(x, Tensor) else "a sequence"
        if found not in bound[letter]:
            raise OperandError(f"the input '{formal.name}' is {found}; expected {' or '.join(bound[letter])}")
        bound[letter] = [found]
    return inputs


def _checked_attributes(declared: Mapping[str, inspect.Parameter], /, **given: Any) -> dict[str, Any]:
    attributes = {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in given.items()}
    for name, value in attributes.items():
        if name not in declared:
            raise UnsupportedError(f"the attribute '{name}' is not supported")
        kind = declared[name].annotation
        kind = get_args(kind)[0] if declared[name].default is None else kind
        if not _is_a(value, kind):
            raise ModelError(
                f"the attribute '{name}' is {value!r}; expected {inspect.formatannotation(kind)}"
            )
    for name, parameter in declared.items():
        if parameter.default is parameter.empty and name not in attributes:
            raise ModelError(f"the attribute '{name}' is missing")
    return attributes


def _is_a(value: object, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(isinstance(each, get_args(kind)) for each in value)
    return isinstance(value, kind)
