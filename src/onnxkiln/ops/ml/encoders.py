"""Categories. A key becomes its position in the list of keys, and the rest is indexing."""

from typing import Any

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, INT64, STRING, Array
from onnxkiln.errors import ModelError
from onnxkiln.ops.key_tables import key_positions
from onnxkiln.ops.ml.attributes import Floats, Ints, Strings, one_of
from onnxkiln.ops.registry import ML, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.lookup import pick


def _translated(x: Tensor, keys: Array, values: Array, default: Any) -> Tensor:
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys and {len(values)} values")
    table = np.concatenate([values, np.array([default], object if values.dtype == STRING else None)])
    return pick(tn.constant(table, values.dtype), key_positions(x, keys))


@op("CategoryMapper", domain=ML)
def category_mapper(
    x: Tensor,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    numbers, strings = one_of(cats_int64s=cats_int64s), one_of(cats_strings=cats_strings)
    if x.dtype == STRING:
        return _translated(x, strings, numbers, default_int64)
    return _translated(x, numbers, strings, default_string)


@op("LabelEncoder", domain=ML)
def label_encoder_1(x: Tensor, *, classes_strings: Strings = (), **defaults: Any) -> Tensor:
    strings = one_of(classes_strings=classes_strings).tolist()
    return category_mapper(x, cats_int64s=range(len(strings)), cats_strings=strings, **defaults)


@op("LabelEncoder", since=2, domain=ML)
def label_encoder(
    x: Tensor,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Array | tuple[()] = (),
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Array | tuple[()] = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Tensor:
    keys = one_of(
        keys_floats=keys_floats, keys_int64s=keys_int64s, keys_strings=keys_strings, keys_tensor=keys_tensor
    )
    values = one_of(
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    defaults = {"f": default_float, "i": default_int64, "O": default_string}
    if values.dtype.kind not in defaults:
        raise ModelError(f"the attribute 'values_tensor' cannot be {dtypes.describe(values.dtype)}")
    if default_tensor is None:
        return _translated(x, keys, values, defaults[values.dtype.kind])
    if default_tensor.size != 1 or default_tensor.dtype.kind != values.dtype.kind:
        raise ModelError(f"the attribute 'default_tensor' must be one {dtypes.NAMES[values.dtype]}")
    return _translated(x, keys, values, default_tensor.item())


@op("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Tensor:
    categories = one_of(cats_int64s=cats_int64s, cats_strings=cats_strings)
    if dtypes.is_float(x.dtype):  # NaN is in no category, though a cast would make it 0
        x = tn.cast(tn.where(tn.is_nan(x), -np.inf, x), INT64)
    positions = key_positions(x, categories)
    if not zeros:
        tn.require_all(positions < len(categories), "a value is in none of the categories, and 'zeros' is 0")
    return tn.cast(tn.equal(tn.unsqueeze(positions, -1), tn.iota(len(categories))), FLOAT32)
