"""The operators of `com.microsoft` that the converters of classical models emit.

No schema guards them, so each checks its own inputs and attributes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT64, INT32, STRING, Array
from onnxkiln.errors import ModelError, OperandError, UnsupportedError
from onnxkiln.ops import re2
from onnxkiln.ops.registry import op
from onnxkiln.tensor import Item, Tensor

MICROSOFT = "com.microsoft"

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
Kind = TypeVar("Kind")
Words = TypeVar("Words", Tensor, Array)


def _tensors(inputs: Sequence[Item], count: int, *kinds: str) -> list[Tensor]:
    if len(inputs) != count:
        raise ModelError(f"it has {len(inputs)} inputs; expected {count}")
    tensors = [x for x in inputs if isinstance(x, Tensor) and dtypes.NAMES.get(x.dtype) in kinds]
    if len(tensors) != count:
        raise OperandError(f"expected only tensors of {' or '.join(kinds)} as inputs")
    return tensors


def _typed(name: str, value: object, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        found = "missing" if value is None else repr(value)
        raise ModelError(f"the attribute '{name}' is {found}; expected {kind.__name__}")
    return value


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """As a matrix product, in float64 because its terms cancel for rows that are close."""
    a, b = tn.cast(a, FLOAT64), tn.cast(b, FLOAT64)
    norms = tn.reduce_sum(a * a, 1, keepdims=True) + tn.reduce_sum(b * b, 1)
    return tn.maximum(norms - 2 * tn.matmul(a, tn.transpose(b, (1, 0))), 0)


_METRICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sqeuclidean": _squared_distances,
    "euclidean": lambda a, b: tn.flat_at_zero(tn.sqrt, _squared_distances(a, b)),
    "cityblock": lambda a, b: tn.reduce_sum(abs(tn.unsqueeze(a, 1) - b), 2),
}


@op("CDist", domain=MICROSOFT)
def cdist(*inputs: Item, metric: object = "sqeuclidean") -> Tensor:
    a, b = _tensors(inputs, 2, "float", "double")
    if (distances := _METRICS.get(_typed("metric", metric, str))) is None:
        raise UnsupportedError(f"the metric {metric!r} is not supported, only {', '.join(_METRICS)}")
    if a.rank != 2 or b.rank != 2:
        raise OperandError(f"expected two matrices, found shapes {list(a.shape)} and {list(b.shape)}")
    dtype, width = tn.same_dtype(a, b), tn.agreed("the number of features", a.shape[1], b.shape[1])
    return tn.cast(distances(*(tn.reshape(x, (x.shape[0], width)) for x in (a, b))), dtype)


@op("Solve", domain=MICROSOFT)
def solve(*inputs: Item, lower: object = 0, transposed: object = 0) -> Tensor:
    """SciPy's `solve`, which skl2onnx emits for Gaussian process classifiers with a constant matrix."""
    a, b = _tensors(inputs, 2, "float", "double")
    _typed("lower", lower, int)  # in SciPy it means nothing for a general matrix
    dtype, matrix = tn.same_dtype(a, b), a.numpy().astype(FLOAT64)
    if a.rank != 2 or b.rank not in (1, 2):
        raise OperandError(f"cannot solve a system of shapes {list(a.shape)} and {list(b.shape)}")
    try:
        inverse = np.linalg.inv(matrix.T if _typed("transposed", transposed, int) else matrix)
    except np.linalg.LinAlgError as error:
        raise OperandError(f"the matrix of shape {list(a.shape)} has no inverse") from error
    return tn.cast(tn.matmul(tn.constant(inverse), tn.cast(b, FLOAT64)), dtype)


def _rotated(x: Words, bits: int) -> Words:
    return (x << bits) | (x >> (32 - bits))


def _scrambled(word: Words) -> Words:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def _murmur(state: Words, words: Iterable[Words], length: int) -> Words:
    """MurmurHash3_x86_32 of `length` bytes, given as little-endian words of which the last may be partial."""
    for position, word in enumerate(words):
        state = state ^ _scrambled(word)
        if position < length // 4:
            state = _rotated(state, 13) * 5 + 0xE6546B64
    state = state ^ length
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * factor
    return state


def _hashed_texts(seed: int, texts: Array) -> Array:
    """Texts of one length are hashed together."""
    encoded = [text.encode(errors="surrogatepass") for text in texts.flat]
    by_length = defaultdict(list)
    for position, data in enumerate(encoded):
        by_length[len(data)].append(position)
    hashes = np.full(len(encoded), seed, _UINT32)
    for length, positions in by_length.items():
        padded = b"".join(encoded[position] + bytes(-length % 4) for position in positions)
        words = np.frombuffer(padded, "<u4").reshape(len(positions), -1).T
        hashes[positions] = _murmur(hashes[positions], words, length)
    return hashes.reshape(texts.shape)


@op("MurmurHash3", domain=MICROSOFT)
def murmur_hash3(*inputs: Item, positive: object = 1, seed: object = 0) -> Tensor:
    (x,) = _tensors(inputs, 1, "int32", "uint32", "int64", "uint64", "float", "double", "string")
    start = _typed("seed", seed, int) % 2**32
    if x.dtype == STRING:
        (hashes,) = tn.on_host(partial(_hashed_texts, start), [x], (_UINT32, x.shape))
    else:
        length = x.dtype.itemsize
        bits = tn.bitcast(x, _UINT32 if length == 4 else _UINT64)
        words = [tn.cast(bits >> shift, _UINT32) for shift in range(0, 8 * length, 32)]
        hashes = _murmur(tn.scalar(start, _UINT32), words, length)
    return hashes if _typed("positive", positive, int) == 1 else tn.bitcast(hashes, INT32)


def _matches(pattern: str, shortest: int, text: str) -> list[str]:
    search, tokens, position = re2.longest_search(pattern), [], 0
    while position < len(text) and (found := search(text, position)):
        if len(found[0]) >= shortest:
            tokens.append(found[0])
        position = found.end() if len(found[0]) >= shortest else found.start() + 1
    return tokens


def _between(pattern: str, text: str) -> Iterable[str]:
    """A separator that matches nothing takes the next character instead."""
    search, position = re2.longest_search(pattern), 0
    while position < len(text) and (found := search(text, position)):
        yield text[position : found.start()]
        position = max(found.end(), found.start() + 1)
    yield text[position:]


def _separated(patterns: Sequence[str], shortest: int, text: str) -> list[str]:
    tokens = [text]
    for pattern in patterns:
        tokens = [part for token in tokens for part in _between(pattern, token) if len(part) >= shortest]
    return tokens


def _splitter(separators: object, tokenexp: object, shortest: int) -> Callable[[str], list[str]]:
    if shortest < 1:
        raise ModelError(f"the attribute 'mincharnum' is {shortest}; expected a positive number")
    if bool(separators) == bool(tokenexp):
        raise ModelError("expected exactly one of the attributes separators, tokenexp")
    listed = [tokenexp] if tokenexp else _typed("separators", separators, list)
    patterns = [_typed("tokenexp" if tokenexp else "separators", pattern, str) for pattern in listed]
    for pattern in patterns:
        re2.compiled(pattern)
    if tokenexp != "." and separators != [""]:
        return (
            partial(_matches, patterns[0], shortest) if tokenexp else partial(_separated, patterns, shortest)
        )
    if shortest > 1:
        raise ModelError(f"the attribute 'mincharnum' is {shortest}, but every token is one character")
    return list


@op("Tokenizer", domain=MICROSOFT)
def tokenizer(
    *inputs: Item,
    mark: object = None,
    mincharnum: object = None,
    pad_value: object = None,
    separators: object = None,
    tokenexp: object = None,
) -> Tensor:
    (x,) = _tensors(inputs, 1, "string")
    if x.rank not in (1, 2):
        raise OperandError(f"expected shape [C] or [N, C], found {list(x.shape)}")
    split = _splitter(separators, tokenexp, _typed("mincharnum", mincharnum, int))
    marked, padding = _typed("mark", mark, int), _typed("pad_value", pad_value, str)

    def tokenize(texts: Array) -> Array:
        rows = list(map(split, texts.flat))
        if marked and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        width = max(map(len, rows), default=0)
        table = np.array([row + [padding] * (width - len(row)) for row in rows], STRING)
        return table.reshape(*texts.shape, width)

    return tn.on_host(tokenize, [x], (STRING, [*x.shape, None]))[0]
