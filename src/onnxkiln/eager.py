"""ONNX's operators as functions of NumPy arrays. Modules from `compile --to python` are written in these."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes, runs
from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import InputError, OnnxkilnError, OperandError
from onnxkiln.frontend import archives, calls
from onnxkiln.frontend.walker import Walker
from onnxkiln.tensor import Item, Tensor, flow, trace
from onnxkiln.tensor.packed import PackedSequence

__all__ = ["Map", "Opset", "counted", "load_weights", "slices", "trips"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Opset:
    """The operators of one domain at one version: `Opset(17).Relu(x)`, or `Opset(17)["Relu"](x)`.

    Inputs go by position, with None for an omitted one, and attributes by keyword. With `outputs=N` above 1
    the result is a tuple. A sequence is a list, and a graph is a function.
    """

    def __init__(self, version: int, domain: str = "") -> None:
        self._version, self._domain = version, "" if domain == "ai.onnx" else domain

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return self[op_type]

    def __getitem__(self, op_type: str) -> Callable[..., Any]:
        return partial(self._call, op_type)

    def _call(self, op_type: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = ["" if x is None else f"#{i}" for i, x in enumerate(inputs)]
        attributes = {k: _Body(v, outputs) if callable(v) else v for k, v in attributes.items()}
        try:
            node = calls.node_for(op_type, self._domain, self._version, names, attributes, outputs)
            results = tuple(map(_value, Walker().step(node, dict(zip(names, map(_item, inputs))))))
        except OnnxkilnError as error:
            error.node = op_type
            raise
        return results[0] if outputs == 1 else results


class Map(dict[Any, Any]):
    """A dictionary with its ONNX type, such as `map(string,tensor(float))`, which Python's numbers lack."""

    def __init__(self, items: Mapping[Any, Any], type: str) -> None:
        super().__init__(items)
        self._type = dtypes.parse(type)


def counted(run: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make each call a run of its own, in which a random operator with a seed draws other numbers."""
    numbers = itertools.count()

    @wraps(run)
    def numbered(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with runs.numbered(next(numbers)):
            return run(*args, **kwargs)

    return numbered


def trips(limit: Array | int | None = None) -> Iterator[Array]:
    """A Loop's counter. A random operator with a seed draws other numbers on each trip."""
    for count in itertools.count() if limit is None else range(np.asarray(limit).item()):
        with flow.iteration(count):
            yield np.array(count, np.int64)


def slices(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """What a Scan's body sees: the arrays in step, along their first axes."""
    if len({x.shape[:1] for x in arrays}) != 1 or not arrays[0].ndim:
        raise OperandError(f"scanned inputs must be equally long; found shapes {[x.shape for x in arrays]}")
    for count in trips(len(arrays[0])):
        yield tuple(x[int(count), ...] for x in arrays)


def load_weights(module_file: str) -> dict[str, Array]:
    """The read-only arrays in the `.npz` file beside a module."""
    return archives.unpacked(Path(module_file).with_suffix(".npz"))


@dataclass(frozen=True)
class _Body:
    function: Callable[..., Any]
    output_count: int

    @property
    def input_count(self) -> int:
        return len(inspect.signature(self.function).parameters)

    @property
    def inputs(self) -> list[Port]:
        return [Port("", None, None)] * self.input_count

    @property
    def outputs(self) -> list[Port]:
        return [Port("", None, None)] * self.output_count

    def __call__(self, *inputs: Item) -> list[Item]:
        results = self.function(*map(_value, inputs))
        return list(map(_item, results if isinstance(results, tuple) else [results]))


class _Rounded(np.ndarray[Any, Any]):
    """A result in a 16-bit float. The next operator takes it unrounded, as a session's next node would."""

    unrounded: Tensor | None = None
    """Not set in a view or a copy."""


def _item(value: Any) -> Item:
    if value is None or isinstance(value, Tensor | PackedSequence):
        return value
    if isinstance(value, _Rounded) and (x := value.unrounded) is not None:
        is_unchanged = (x.shape, x.numpy().tobytes()) == (value.shape, value.tobytes())
        if is_unchanged and x.dtype == value.dtype:
            return x
    if isinstance(value, Map):
        return tn.constant(dtypes.box(value, dtypes.boxed(value._type)))
    if isinstance(value, Mapping) or (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        return tn.constant(dtypes.box(value))
    if isinstance(value, list):
        return list(map(_item, value))
    if (x := tn.constant(value)).dtype not in dtypes.NAMES:
        raise InputError(f"an input is of type {x.dtype}, which ONNX does not have")
    return x


def _value(item: Item) -> Any:
    if trace.current() is not None:  # a Gradient is recording its body
        return item
    if item is None or isinstance(item, list):
        return item and list(map(_value, item))
    if item.is_unrounded:
        array = item.numpy().view(_Rounded)
        array.unrounded = tn.cast_lazily(tn.constant(tn.widen(item).numpy().copy()), item.dtype)
        return array
    return dtypes.unbox(item.numpy()) if item.dtype == dtypes.BOXED else item.numpy().copy()
