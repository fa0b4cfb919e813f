"""What a schema would check, for the operators of `com.microsoft`, read from a function's signature."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, TypedDict, get_args, get_origin

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.errors import ModelError, OperandError, UnsupportedError
from onnxkiln.ops.microsoft import MICROSOFT
from onnxkiln.ops.registry import Function, Operator, op
from onnxkiln.tensor import Item, Tensor

_FLOATS = ("float", "double", "float16", "bfloat16")
_BYTES = ("int8", "uint8")
_SMALL_FLOATS = ("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float4e2m1")
_TYPES = {
    "F": _FLOATS,
    "I": ("int32",),
    "A": _BYTES,
    "B": _BYTES,
    "C": _BYTES,
    "U": ("uint8",),
    "L": ("bool",),
    "N": ("int32", "int64"),
    "Q": ("int4", "uint4", *_BYTES, "int16", "uint16"),
    "D": ("int4", "uint4", *_BYTES, "int16", "uint16", "int32"),
    "T": ("int4", "uint4", "uint8", *_SMALL_FLOATS),
    "K": (*_FLOATS, *_BYTES, *_SMALL_FLOATS),
    "S": _FLOATS,
    "Z": ("uint8", *_FLOATS),
}


class WindowAttributes(TypedDict, total=False):
    auto_pad: str
    dilations: list[int]
    kernel_shape: list[int]
    pads: list[int]
    strides: list[int]


class ConvAttributes(WindowAttributes, total=False):
    group: int


class PoolAttributes(WindowAttributes, total=False):
    ceil_mode: int


def microsoft_op(name: str, types: str, *, widen: bool = True) -> Callable[[Function], Function]:
    """As `op`. `types` has a letter of `_TYPES` for each input, and inputs with one letter have one type.

    An input may be omitted if its annotation allows None. The letters left over for `*inputs` repeat.
    An attribute has the type of its annotation, and `**attributes` unpacks a TypedDict of optional ones.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        formals = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        operator = Operator(1, function, widen)

        @op(name, domain=MICROSOFT, prepare=partial(_checked_attributes, _declared(parameters)))
        def checked(*inputs: Item, outputs: int, **attributes: Any) -> tuple[Item, ...]:
            return tuple(operator(_checked_inputs(formals, types, inputs), attributes, outputs))

        return function

    return register


def refuse(**features: object) -> None:
    """Name the first of these inputs and attributes that is in use."""
    for name, value in features.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"'{name}' is not supported; optimise the model without it")


def _declared(parameters: Iterable[inspect.Parameter]) -> dict[str, inspect.Parameter]:
    declared = {}
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY and p.name != "outputs":
            declared[p.name] = p
        elif p.kind is p.VAR_KEYWORD:
            for name, kind in get_args(p.annotation)[0].__annotations__.items():
                declared[name] = inspect.Parameter(name, p.KEYWORD_ONLY, default=None, annotation=kind | None)
    return declared


def _checked_inputs(formals: Sequence[inspect.Parameter], types: str, given: Sequence[Item]) -> list[Item]:
    repeated = types[len(formals) :]
    if len(given) > len(formals) and not repeated:
        raise ModelError(f"it has {len(given)} inputs; expected at most {len(formals)}")
    inputs = [*given, *[None] * (len(formals) - len(given))]
    slots = [(f"'{p.name}'", letter, isinstance(None, p.annotation)) for p, letter in zip(formals, types)]
    positions = range(len(formals), len(inputs))
    slots += [(f"at position {i}", letter, False) for i, letter in zip(positions, cycle(repeated))]
    bound: dict[str, Sequence[str]] = dict(_TYPES)
    for (name, letter, is_optional), x in zip(slots, inputs, strict=True):
        if x is None:
            if not is_optional:
                raise ModelError(f"the input {name} is missing")
            continue
        found = dtypes.NAMES.get(x.dtype, "not a tensor") if isinstance(x, Tensor) else "a sequence"
        if found not in bound[letter]:
            raise OperandError(f"the input {name} is {found}; expected {' or '.join(bound[letter])}")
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
