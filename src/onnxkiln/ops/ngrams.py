"""TfIdfVectorizer. The pool becomes a trie, which every position of the input walks at once."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, INT64, STRING, Array
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.key_tables import key_positions
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.host import look_up

Gram = tuple[Hashable, ...]

_MANY_SKIPS = 64


@dataclass(frozen=True)
class _Level:
    """The trie's nodes at one depth. A node is a position in `keys`; the position past the end is no node."""

    keys: Array
    """Sorted. For each node, `parent * (number of tokens + 1) + token`."""
    grams: Array
    """For each position, which n-gram of the pool ends there; one past the last if none does."""


@op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    choice("mode", mode, "TF", "IDF", "TFIDF")
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ModelError("expected 1 <= min_gram_length <= max_gram_length, and max_skip_count >= 0")
    if bool(pool_int64s) == bool(pool_strings):
        raise ModelError("expected exactly one of the attributes 'pool_int64s' and 'pool_strings'")
    if x.rank not in (1, 2) or (x.dtype == STRING) != bool(pool_strings):
        raise OperandError(f"expected a vector or a matrix of {'strings' if pool_strings else 'integers'}")
    vocabulary, levels = _trie(tuple(pool_strings or pool_int64s), tuple(ngram_counts), len(ngram_indexes))
    if min(ngram_indexes) < 0 or len(weights) not in (0, len(ngram_indexes)):
        raise ModelError("expected no negative ngram_indexes, and a weight for each if there are weights")
    tokens = _tokens(x if x.rank == 2 else tn.unsqueeze(x, 0), vocabulary)

    # What is not in the pool goes to one more column, which is then dropped.
    width = max(ngram_indexes) + 1
    columns = tn.constant([*ngram_indexes, width], INT64)
    scores = tn.constant([*(weights if weights and mode != "TF" else [1] * len(ngram_indexes)), 0], FLOAT32)
    rows = tn.unsqueeze(tn.iota(tokens.shape[0]), 1)
    y = tn.full([tokens.shape[0], width + 1], 0, FLOAT32)
    for length, grams in _matches(tokens, len(vocabulary), levels[:max_gram_length], max_skip_count):
        if length >= min_gram_length:
            places = [rows, tn.pick(columns, grams)]
            y = tn.scatter(y, places, tn.pick(scores, grams), None if mode == "IDF" else "add")
    return tn.reshape(tn.narrow(y, 1, 0, width), [*x.shape[:-1], width])


def _grams(pool: Gram, starts: Sequence[int]) -> list[Gram]:
    grams = []
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool))), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ModelError(
                f"ngram_counts {list(starts)} does not divide a pool of {len(pool)} into n-grams"
            )
        grams += [pool[i : i + length] for i in range(start, end, length)]
    return grams


@lru_cache(maxsize=16)
def _trie(pool: Gram, starts: Sequence[int], count: int) -> tuple[dict[Hashable, int], list[_Level]]:
    """The number of each token, in sorted order, and the levels."""
    grams = _grams(pool, starts)
    if len(grams) != count or not grams:
        raise ModelError(f"the pool has {len(grams)} n-grams, but there are {count} ngram_indexes")
    vocabulary = {token: i for i, token in enumerate(np.unique(np.array(pool, object)))}
    numbers = {gram: i for i, gram in enumerate(grams)}
    nodes: dict[Gram, int] = {(): 0}
    levels = []
    for depth in range(len(grams[-1])):
        prefixes = {gram[: depth + 1] for gram in grams if len(gram) > depth}
        keys = {nodes[p[:-1]] * (len(vocabulary) + 1) + vocabulary[p[-1]]: p for p in prefixes}
        nodes = {keys[key]: i for i, key in enumerate(sorted(keys))}
        endings = [numbers.get(prefix, count) for prefix in nodes]
        levels.append(_Level(np.array(sorted(keys), INT64), np.array([*endings, count], INT64)))
    return vocabulary, levels


def _tokens(x: Tensor, vocabulary: dict[Hashable, int]) -> Tensor:
    """Each element's number in the vocabulary, or the vocabulary's length."""
    if x.dtype != STRING:
        return key_positions(tn.cast(x, INT64), np.array(list(vocabulary), INT64))
    return look_up(x, list(map(str, vocabulary)))


def _matches(
    tokens: Tensor, token_count: int, levels: Sequence[_Level], max_skip_count: int
) -> Iterator[tuple[int, Tensor]]:
    """For each length and each skip, the length and the number of the n-gram that starts at each position."""
    if max_skip_count > _MANY_SKIPS:  # each adds code, so it pays to know where the tokens end
        max_skip_count = min(max_skip_count, int(tokens.shape[1]))
    first, *deeper = levels
    roots = key_positions(tokens, first.keys)
    yield 1, tn.pick(tn.constant(first.grams), roots)
    for stride in range(1, max_skip_count + 2 if deeper else 1):
        nodes = roots
        for depth, level in enumerate(deeper, 1):
            count = dims.maximum(tokens.shape[1] - depth * stride, 0)
            parents, lasts = tn.narrow(nodes, 1, 0, count), tn.narrow(tokens, 1, depth * stride, count)
            nodes = key_positions(parents * (token_count + 1) + lasts, level.keys)
            yield depth + 1, tn.pick(tn.constant(level.grams), nodes)
