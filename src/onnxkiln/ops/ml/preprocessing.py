"""Scaling, filling in and selecting numeric features."""

import math

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT32, Array
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.ml.attributes import Floats, Ints, one_of
from onnxkiln.ops.ml.scores import real, require_width, rows_of
from onnxkiln.ops.registry import ML, choice, op
from onnxkiln.tensor import Tensor


def _per_feature(values: Floats | Array, x: Tensor) -> Tensor:
    """One value for all the features of `x`, or one for each."""
    if len(values) == 1:
        return tn.cast(tn.constant(values[0]), x.dtype)
    require_width(x if x.rank else tn.flatten(x), len(values))
    return tn.cast(tn.constant(values), x.dtype)


@op("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Floats = (), scale: Floats = ()) -> Tensor:
    x = real(x)
    return tn.cast((x - _per_feature(offset or [0], x)) * _per_feature(scale or [1], x), FLOAT32)


@op("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    imputed = one_of(imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s)
    if dtypes.is_float(imputed.dtype) != dtypes.is_float(x.dtype):
        raise OperandError(
            f"cannot impute {dtypes.NAMES[imputed.dtype]} values in {dtypes.describe(x.dtype)}"
        )
    if dtypes.is_integer(x.dtype):
        if (imputed.astype(x.dtype) != imputed).any():
            raise OperandError(f"the imputed values do not all fit in {dtypes.NAMES[x.dtype]}")
        missing = tn.equal(tn.cast(x, imputed.dtype), replaced_value_int64)
    else:
        missing = tn.is_nan(x) if math.isnan(replaced_value_float) else tn.equal(x, replaced_value_float)
    return tn.where(missing, _per_feature(imputed, x), x)


@op("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    choice("norm", norm, "MAX", "L1", "L2")
    rows = real(rows_of(x))
    if norm == "MAX":  # of the values themselves, not of their sizes
        divisor = tn.reduce_max(rows, 1, keepdims=True)
    elif norm == "L1":
        divisor = tn.reduce_sum(abs(rows), 1, keepdims=True)
    else:
        divisor = tn.flat_at_zero(tn.sqrt, tn.reduce_sum(rows * rows, 1, keepdims=True))
    return tn.reshape(tn.cast(rows / tn.where(tn.equal(divisor, 0), 1, divisor), FLOAT32), x.shape)


@op("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return tn.cast(real(x) > threshold, x.dtype)


@op("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    tn.require_all(indices >= 0, "an index is negative")
    return tn.gather(rows_of(x) if x.rank < 2 else x, [tn.flatten(indices)], -1)


@op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Ints = ()) -> Tensor:
    """Each input is cut, or padded with zeros, to its declared width."""
    parts = [
        tn.reshape(x, [x.shape[0], dims.product(x.shape[1:])]) if x.rank > 2 else rows_of(x) for x in inputs
    ]
    if inputdimensions:
        if len(inputdimensions) != len(parts) or min(inputdimensions) < 0:
            raise ModelError(f"the attribute 'inputdimensions' is {inputdimensions}, for {len(parts)} inputs")
        parts = [tn.pad(x, [(0, width - x.shape[1])]) for x, width in zip(parts, inputdimensions)]
    return tn.concat([tn.cast(x, FLOAT32) for x in parts], 1)
