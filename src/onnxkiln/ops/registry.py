"""Which function implements an operator at an opset, and how a node's parts bind to its parameters."""

import importlib
import inspect
import json
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.errors import ModelError, UnsupportedError
from onnxkiln.tensor import Item, Tensor

ML = "ai.onnx.ml"
REVIEWED_OPSETS = {"": 29, ML: 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The newest opset of each domain whose operators have been read against these definitions."""

Function = TypeVar("Function", bound=Callable[..., Any])


class Body(Protocol):
    """A graph attribute. It sees the values around its node."""

    @property
    def input_count(self) -> int: ...

    @property
    def output_count(self) -> int: ...

    def __call__(self, *inputs: Item) -> list[Item]: ...


@dataclass(frozen=True)
class Operator:
    since: int
    function: Callable[..., Any]
    widen: bool
    prepare: Callable[..., Mapping[str, Any]] = dict
    custom: bool = False
    """Whether a user registered it, so that it may be different the next time."""

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def checked(self, attributes: Mapping[str, object]) -> Mapping[str, Any]:
        """A node's attributes as the function takes them."""
        attributes = self.prepare(**attributes)
        if attributes and not any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            for name in attributes:
                if name not in self._parameters:
                    raise UnsupportedError(f"the attribute '{name}' is not supported")
        return attributes

    def __call__(self, inputs: Sequence[Item], attributes: Mapping[str, Any], outputs: int) -> Sequence[Item]:
        inputs = list(inputs)
        while inputs and inputs[-1] is None and len(inputs) > self._required:
            inputs.pop()
        narrow = self._narrow_type(inputs)
        if narrow is not None:
            inputs = [tn.widen(x) if isinstance(x, Tensor) and x.dtype == narrow else x for x in inputs]
        keywords = {name: self._bound(name, value) for name, value in attributes.items()}
        if "outputs" in self._parameters:
            keywords["outputs"] = outputs
        returned = self.function(*inputs, **keywords)
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) < outputs:
            raise ModelError(f"it has {outputs} outputs, but can only give {len(results)}")
        if narrow is not None:
            return [tn.cast_lazily(x, narrow) if x.dtype == dtypes.FLOAT32 else x for x in results[:outputs]]
        return results[:outputs]

    @cached_property
    def _required(self) -> int:
        return sum(
            p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in self._parameters.values()
        )

    def _narrow_type(self, inputs: Sequence[Item]) -> dtypes.DType | None:
        if self.widen and dtypes.widened(dtype := inputs[0].dtype) == dtypes.FLOAT32 != dtype:
            return dtype  # type: ignore[no-any-return]
        return None

    def _bound(self, name: str, value: Any) -> Any:
        """An attribute that a later opset made an input arrives as that input would."""
        parameter = self._parameters.get(name)
        if parameter is None or parameter.kind is parameter.KEYWORD_ONLY:
            return value
        array = np.asarray(value)
        if not isinstance(value, np.ndarray):
            array = array.astype(dtypes.FLOAT32 if array.size and array.dtype.kind == "f" else dtypes.INT64)
        return tn.constant(array)


INDEX = Path(__file__).with_name("index.json")
"""The modules that define each operator, by domain and name. scripts/tables.py writes it."""

_OPERATORS: dict[tuple[str, str], list[Operator]] = {}
_DEFINERS: dict[tuple[str, str], set[str]] = {}
_CUSTOM: dict[tuple[str, str], list[Operator]] = {}


def op(
    name: str,
    since: int = 1,
    *,
    domain: str = "",
    widen: bool = False,
    prepare: Callable[..., Mapping[str, Any]] = dict,
) -> Callable[[Function], Function]:
    """Define an operator from opset `since` on.

    Inputs are the positional parameters, and attributes the keyword-only ones. A parameter named
    `outputs` receives the node's number of outputs. Several outputs are returned as a tuple.
    With `widen`, inputs of the first input's type arrive as float32 if that type is a narrower
    float, and float32 results are rounded back to it. `prepare` turns the attributes into the
    function's keywords once, when the model is read, for those too large to parse on every run.
    It receives lists of numbers as arrays.
    """

    def register(function: Function) -> Function:
        _DEFINERS.setdefault((domain, name), set()).add(_module_being_imported())
        versions = _OPERATORS.setdefault((domain, name), [])
        versions.append(Operator(since, function, widen, prepare))
        versions.sort(key=lambda operator: operator.since)
        return function

    return register


def _module_being_imported() -> str:
    """It need not be the function's own module, nor that of the helper that registers it."""
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals["__name__"]).removeprefix(f"{__package__}.")


@cache
def all_operators() -> Mapping[tuple[str, str], list[Operator]]:
    for module in pkgutil.walk_packages([str(INDEX.parent)], f"{__package__}."):
        importlib.import_module(module.name)
    return _OPERATORS


def index_text() -> str:
    lines = (
        f'"{domain}:{name}": {json.dumps(sorted(_DEFINERS[domain, name]))}'
        for domain, name in sorted(all_operators())
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


@cache
def _index() -> dict[str, list[str]]:
    return dict(json.loads(INDEX.read_bytes()))


@cache
def _built_in(domain: str, name: str) -> list[Operator]:
    """An operator that the index lacks is looked for in every module."""
    for module in _index().get(f"{domain}:{name}", ()):
        importlib.import_module(f"{__package__}.{module}")
    is_found = f"{domain}:{name}" in _index() and (domain, name) in _OPERATORS
    return (_OPERATORS if is_found else all_operators()).get((domain, name), [])


def add_custom(domain: str, name: str, operator: Operator) -> None:
    others = [o for o in _CUSTOM.get((domain, name), []) if o.since != operator.since]
    _CUSTOM[domain, name] = sorted([*others, operator], key=lambda o: o.since)


def find(domain: str, name: str, opset: int) -> Operator | None:
    """The newest definition at or below the opset."""
    versions = _CUSTOM.get((domain, name)) or _built_in(domain, name)
    return next((o for o in reversed(versions) if o.since <= opset), None)


def choice(name: str, value: object, *allowed: object) -> None:
    """Refuse an attribute's value unless it is one of those that the operator knows."""
    if value not in allowed:
        raise ModelError(
            f"the attribute '{name}' is {value!r}; expected one of {', '.join(map(repr, allowed))}"
        )


def type_choice(name: str, code: int | str, *allowed: str) -> dtypes.DType:
    """The element type that an attribute gives by its code or, in the first opsets, by its name.

    If any types are named as allowed, it must be one of those.
    """
    dtype = dtypes.BY_NAME.get(code.lower()) if isinstance(code, str) else dtypes.BY_CODE.get(code)
    if allowed:
        choice(name, code if dtype is None else dtypes.NAMES[dtype], *allowed)
    if dtype is None:
        raise ModelError(f"the attribute '{name}' is {code!r}, which is not an element type")
    return dtype
