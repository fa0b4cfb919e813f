"""A user's function as an operator. Nothing that it does is taken on trust."""

import operator as builtin
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import STRING, Array, DType
from onnxkiln.dims import Dim, Size
from onnxkiln.errors import ModelError, OnnxkilnError, OperandError
from onnxkiln.ops.registry import Operator
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.packed import NeedsList, PackedSequence

Function: TypeAlias = Callable[..., Any]
Promise: TypeAlias = tuple[DType, list[Size | None]]


def operator(function: Function, since: int, rule: Function | None) -> Operator:
    call = partial(_traceable, function) if rule is None else partial(_on_host, function, rule)
    return Operator(since, call, widen=False, custom=True)


def _called(function: Function, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    try:
        return function(*inputs, **attributes)
    except OnnxkilnError:
        raise
    except Exception as error:
        name = getattr(function, "__name__", "its function")
        raise OperandError(f"{name} raised {type(error).__name__}: {error}") from error


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _traceable(function: Function, /, *inputs: Item, **attributes: Any) -> tuple[Tensor, ...]:
    for item in inputs:
        if isinstance(item, PackedSequence):
            raise NeedsList(item)
    results = _as_tuple(_called(function, inputs, attributes))
    for result in results:
        if not isinstance(result, Tensor):
            raise ModelError(
                f"its function returned {type(result).__name__}; expected a Tensor or a tuple of them."
                " A NumPy function needs register_op's `rule`"
            )
        if result.dtype not in dtypes.NAMES:
            raise ModelError(f"its function returned the type {result.dtype}, which ONNX does not have")
    return results


def _on_host(function: Function, rule: Function, /, *inputs: Item, **attributes: Any) -> tuple[Tensor, ...]:
    present = [x for x in inputs if x is not None]
    if not all(isinstance(x, Tensor) and x.dtype != dtypes.BOXED for x in present):
        raise OperandError("a NumPy operator takes tensors, not sequences or maps")

    def with_gaps(items: Sequence[Any]) -> list[Any]:
        remaining = iter(items)
        return [None if x is None else next(remaining) for x in inputs]

    def call(*arrays: Array) -> tuple[Array, ...]:
        promises = _promises(rule, with_gaps([tn.constant(array) for array in arrays]), attributes)
        # A read-only view, since the array may be a weight, a feed or another node's input.
        views = [np.broadcast_to(array, array.shape) for array in arrays]
        results = _as_tuple(_called(function, with_gaps(views), attributes))
        if len(results) != len(promises):
            raise OperandError(f"its function gave {len(results)} outputs; its rule says {len(promises)}")
        return tuple(map(_kept, results, promises))

    return tuple(tn.on_host(call, present, *_promises(rule, inputs, attributes)))


def _promises(rule: Function, inputs: Sequence[Item], attributes: dict[str, Any]) -> list[Promise]:
    said = _called(rule, inputs, attributes)
    try:
        promises = [
            (np.dtype(dtype), [n if n is None or isinstance(n, Dim) else builtin.index(n) for n in shape])
            for dtype, shape in (said if isinstance(said, list) else [said])
        ]
    except (TypeError, ValueError) as error:
        raise ModelError(f"its rule gave {said!r}; expected (dtype, shape) or a list of those") from error
    for dtype, shape in promises:
        if dtype not in dtypes.NAMES:
            raise ModelError(
                f"its rule gave the type {dtype}, which ONNX does not have; strings are `object`"
            )
        if any(isinstance(n, int) and n < 0 for n in shape):
            raise OperandError(f"its rule gave the shape {shape}; a length that depends on data is None")
    return promises


def _kept(result: Any, promise: Promise) -> Array:
    """Compiled code reads the result by what the rule said, so a mismatch must stop here."""
    (dtype, shape), array = promise, np.array(result, order="C")
    if dtype == STRING and array.dtype.kind == "U":
        array = array.astype(STRING)
    fits = array.ndim == len(shape) and all(n in (None, real) for n, real in zip(shape, array.shape))
    if array.dtype != dtype or not fits:
        raise OperandError(
            f"its function gave {array.dtype} of shape {list(array.shape)};"
            f" its rule says {dtype} of shape {shape}"
        )
    return array
