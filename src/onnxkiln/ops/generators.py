"""Operators that make their elements from positions or from random numbers."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.registry import op, type_choice
from onnxkiln.tensor import Tensor


def _numeric_type(code: int | None, like: Tensor | None = None) -> DType:
    dtype = like.dtype if code is None and like is not None else dtypes.BY_CODE.get(code or 0)
    if dtype is None or not dtypes.is_numeric(dtype):
        raise ModelError(f"expected a numeric element type, found {code if dtype is None else dtype}")
    return dtype


def _float_type(code: int | None, like: Tensor | None = None) -> DType:
    dtype = _numeric_type(code, like)
    if not dtypes.is_float(dtype):
        raise ModelError(f"expected a floating-point element type, found {dtype}")
    return dtype


@op("Range", since=11)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    for bound in (start, limit, delta):
        tn.require(dims.eq(bound.size, 1), "expected one number, found shape {}", bound.shape)
    if dtypes.is_integer(start.dtype):
        return tn.cast(_integer_range(start.as_size(), limit.as_size(), delta.as_size()), start.dtype)
    wide = _float_type(stash_type) if dtypes.is_narrow(start.dtype) else start.dtype
    return tn.cast(
        _real_range(*(tn.cast(tn.reshape(x, []), wide) for x in (start, limit, delta))), start.dtype
    )


def _integer_range(start: Size, limit: Size, delta: Size) -> Tensor:
    tn.require(dims.ne(delta, 0), "delta cannot be 0")
    rising, stride = dims.gt(delta, 0), dims.maximum(dims.maximum(delta, -delta), 1)
    if isinstance(stride, int) and stride < 2**31:
        count = dims.ceil_div(dims.maximum(dims.select(rising, limit - start, start - limit), 0), stride)
    else:  # with long steps, even a short range may span a distance that overflows
        low, high = dims.select(rising, start, limit), dims.select(rising, limit, start)
        count = dims.maximum(high // stride - low // stride + dims.gt(high % stride, low % stride), 0)
    steps = tn.iota(count)
    return steps if (start, delta) == (0, 1) else steps * delta + start


def _real_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    # In float32, 0.4 - 0.1 rounds up, which would add an element.
    count = tn.ceil((tn.cast(limit, FLOAT64) - tn.cast(start, FLOAT64)) / tn.cast(delta, FLOAT64))
    tn.require_all(abs(count) < float("inf"), "the range has no end: delta is 0, or a bound is not finite")
    steps = tn.iota(dims.maximum(tn.cast(count, INT64).as_size(), 0))
    return start + tn.cast(steps, start.dtype) * delta


@op("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise OperandError(f"expected a matrix, found shape {list(x.shape)}")
    return tn.cast(tn.equal(_diagonals(x), k), _numeric_type(dtype, x))


@op("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise OperandError(f"expected matrices, found shape {list(x.shape)}")
    edge = 0 if k is None else tn.reshape(k, [])
    kept = _diagonals(x) >= edge if upper else _diagonals(x) <= edge
    return tn.where(kept, x, tn.constant("" if x.dtype == dtypes.STRING else 0, x.dtype))


def _diagonals(x: Tensor) -> Tensor:
    """How far each element of a matrix lies above the main diagonal."""
    return tn.iota(x.shape[-1]) - tn.unsqueeze(tn.iota(x.shape[-2]), 1)


@op("OneHot", since=9)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    """The spec lets an index be negative from opset 11 on, and onnxruntime before that too."""
    if indices.dtype != dtypes.UINT64:  # whose upper half is out of range, and only looks negative in int64
        indices = tn.cast(indices, INT64)
        indices = tn.where(indices < 0, indices + tn.cast(depth, INT64).as_size(), indices)
    tn.require(dims.eq(values.size, 2), "expected an off value and an on value, found shape {}", values.shape)
    off, on = (tn.at(tn.flatten(values), 0, i) for i in range(2))
    classes = tn.along(tn.iota(tn.cast(depth, INT64).as_size()), axis, indices.rank + 1)
    return tn.where(tn.equal(tn.unsqueeze(tn.cast(indices, INT64), axis), classes), on, off)


@op("RandomNormal")
def random_normal(*, shape: Sequence[int], dtype: int = 1, **distribution: float) -> Tensor:
    return _normal(shape, _float_type(dtype), **distribution)


@op("RandomNormalLike")
def random_normal_like(x: Tensor, *, dtype: int | None = None, **distribution: float) -> Tensor:
    return _normal(x.shape, _float_type(dtype, x), **distribution)


@op("RandomUniform")
def random_uniform(*, shape: Sequence[int], dtype: int = 1, **distribution: float) -> Tensor:
    return _uniform(shape, _float_type(dtype), **distribution)


@op("RandomUniformLike")
def random_uniform_like(x: Tensor, *, dtype: int | None = None, **distribution: float) -> Tensor:
    return _uniform(x.shape, _float_type(dtype, x), **distribution)


def _normal(
    shape: Sequence[Size], dtype: DType, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return tn.cast(tn.random_normal(shape, dtype, seed) * scale + mean, dtype)


def _uniform(
    shape: Sequence[Size], dtype: DType, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return tn.cast(tn.random_uniform(shape, dtype, seed) * (high - low) + low, dtype)


@op("Bernoulli", since=15)
def bernoulli(p: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return tn.cast(tn.random_uniform(p.shape, p.dtype, seed) < tn.widen(p), _numeric_type(dtype, p))


@op("Multinomial", since=7)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    index_type = type_choice("dtype", dtype, "int32", "int64")
    if logits.rank != 2:
        raise OperandError(f"expected shape [batch, classes], found {list(logits.shape)}")
    tn.require(dims.gt(logits.shape[1], 0), "there are no classes to draw from")
    logits = tn.cast(logits, FLOAT64)
    mass = tn.cumulate("add", tn.exp(logits - tn.reduce_max(logits, 1, keepdims=True)), 1)
    draws = tn.random_uniform([logits.shape[0], sample_size], FLOAT64, seed) * tn.slice_axis(
        mass, 1, -1, None
    )
    passed = tn.unsqueeze(mass, 1) <= tn.unsqueeze(draws, 2)
    return tn.cast(tn.reduce_sum(tn.cast(passed, INT32), 2), index_type)


@op("Dropout", since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: float | None = None
) -> tuple[Tensor, ...]:
    def train() -> tuple[Tensor, Tensor]:
        wide = tn.widen(x)
        rate = tn.reshape(tn.scalar(0.5 if ratio is None else ratio, wide.dtype), [])
        tn.require_all((rate >= 0) & (rate < 1), "the ratio must be at least 0 and below 1")
        mask = tn.random_uniform(x.shape, x.dtype, seed) >= rate
        return tn.cast_lazily(wide * tn.cast(mask, wide.dtype) * (1 / (1 - rate)), x.dtype), mask

    training = tn.constant(False) if training_mode is None else training_mode
    return tuple(tn.cond(training, train, lambda: (x, tn.full(x.shape, True, BOOL))))


@op("Dropout", since=10)
def dropout_for_inference(x: Tensor, ratio: Tensor | None = None) -> tuple[Tensor, ...]:
    return dropout(x, ratio)


@op("Dropout", since=7)
def dropout_with_float_mask(x: Tensor, ratio: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return dropout_unless_test(x, ratio, is_test=1)


@op("Dropout")
def dropout_unless_test(x: Tensor, ratio: Tensor | None = None, *, is_test: int = 0) -> tuple[Tensor, Tensor]:
    y, mask = dropout(x, ratio, tn.constant(not is_test))
    return y, tn.cast(mask, x.dtype)
