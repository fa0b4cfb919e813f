"""Between tensors and Python's dictionaries."""

from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any, cast

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, INT64, STRING, Array, DType, MapType
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ir.control import Dictionaries
from onnxkiln.ops.ml.attributes import Ints, Strings, one_of
from onnxkiln.ops.ml.scores import require_width, rows_of
from onnxkiln.ops.registry import ML, choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply


@op("ZipMap", domain=ML)
def zip_map(x: Tensor, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Tensor:
    """A dictionary for each row, with its keys in ascending order."""
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    require_width(rows_of(x), len(labels))
    order = np.argsort(labels, kind="stable")
    scores = tn.gather(rows_of(x), [tn.constant(order)], 1)
    return apply(Dictionaries(tuple(labels[order].tolist()), tuple(order.tolist())), scores)


def _as_row(
    x: Tensor,
    key: DType,
    values: Callable[[Mapping[Any, Any]], Iterable[Any]],
    dtype: DType,
    width: int | None,
) -> Tensor:
    """[1, width]: the values that a function takes from a map, whose keys are of this type."""

    def convert(boxed: Array) -> Array:
        mapping = cast(Mapping[Any, Any], dtypes.unbox(boxed))
        kinds = str if key == STRING else (int, np.integer)
        if not all(issubclass(kind, kinds) for kind in set(map(type, mapping))):
            found = next(each for each in mapping if not isinstance(each, kinds))
            raise OperandError(f"the map has the key {found!r}; expected {dtypes.NAMES[key]} keys")
        try:
            return np.fromiter(values(mapping), dtype)[None]
        except (TypeError, ValueError, OverflowError) as error:
            raise OperandError(
                f"cannot convert the map's values to {dtypes.NAMES[dtype]}: {error}"
            ) from error

    return tn.on_host(convert, [x], (dtype, (1, width)))[0]


@op("DictVectorizer", domain=ML)
def dict_vectorizer(x: Tensor, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> Tensor:
    """Keys outside the vocabulary are dropped, as scikit-learn drops them."""
    vocabulary = one_of(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary)
    kind = dtypes.content_type(x.dtype)
    if not isinstance(kind, MapType) or not isinstance(kind.value, np.dtype):
        raise OperandError("expected a map of numbers or strings, declared as an input of the model")
    keys, absent = vocabulary.tolist(), "" if kind.value == STRING else 0
    return _as_row(
        x, vocabulary.dtype, lambda given: map(given.get, keys, repeat(absent)), kind.value, len(keys)
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else f"{np.float32(value):f}"


# For each `cast_to`: the type, the conversion, and what stands for an absent key.
_CASTS: dict[str, tuple[DType, Callable[[Any], Any], Any]] = {
    "TO_FLOAT": (FLOAT32, float, 0),
    "TO_INT64": (INT64, int, 0),
    "TO_STRING": (STRING, _text, "0.f"),
}


@op("CastMap", domain=ML)
def cast_map(x: Tensor, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Tensor:
    choice("cast_to", cast_to, *_CASTS)
    choice("map_form", map_form, "DENSE", "SPARSE")
    dtype, convert, absent = _CASTS[cast_to]
    if map_form == "DENSE":
        return _as_row(x, INT64, lambda given: map(convert, map(given.get, sorted(given))), dtype, None)
    if max_map < 1:
        raise ModelError(f"the attribute 'max_map' is {max_map}; expected a positive length")

    def spread(given: Mapping[Any, Any]) -> Iterable[Any]:
        row = [absent] * max_map
        for key, value in given.items():
            if not 0 <= key < max_map:
                raise OperandError(f"the map has the key {key}, but 'max_map' is {max_map}")
            row[key] = convert(value)
        return row

    return _as_row(x, INT64, spread, dtype, max_map)
