"""A forest as tables for the kernels of `kiln_trees.h`, which says what each field means.

Trees are data, never code, so the time to compile does not grow with the forest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxkiln.base.dtypes import INT32, INT64, Array, DType
from onnxkiln.ir.trees import ANSWERS, Forest, Mode, Trees

ROWS_PER_BLOCK = 256
_WORDS_PER_SET = ROWS_PER_BLOCK // 64
_MOST_SETS = 4096
_MOST_SWEPT_LEAVES = 2048
_SPARE_LEAF_SETS = 3
_MOST_WEIGHTS_PER_VOTE = 16

# Rough costs, in cycles.
_WALKED_SPLIT = 5
_SWEPT_SPLIT = 5
_SWEPT_TREE = 150
_RANKED_VALUE = 20


@dataclass(frozen=True)
class Packed:
    """A kernel's arguments are the output, the input, the tables, the input's shape, and the numbers."""

    kernel: str
    tables: tuple[Array, ...]
    numbers: tuple[int, ...]
    cycles_per_row: int
    scratch_words: int | None = None
    """The 64-bit words for each task, if the kernel's last arguments are its scratch and its task count."""


def pack(prim: Trees, dtype: DType) -> Packed:
    forest = prim.forest
    if prim.combiner == "add" and _is_ordered(forest):
        trees = _ordered(forest, dtype)
        if (votes := _dense_votes(trees, dtype)) is not None:
            return _pack_ordered(trees, votes)
    return _pack_any(prim, dtype)


def _records(*fields: tuple[Any, Any]) -> Array:
    """The bytes of an array of C structs, from each field's type and values."""
    layout = np.dtype([("", kind) for kind, _ in fields], align=True)
    records = np.zeros(len(fields[0][1]), layout)
    for name, (_, values) in zip(layout.names or (), fields):
        records[name] = values
    return records.view(f"u{layout.alignment}")


def _integers(*fields: Any) -> Array:
    return _records(*((INT32, values) for values in fields))


def _starts(counts: Any) -> Array:
    return np.concatenate([[0], np.cumsum(counts, dtype=INT64)])


def _rounded(values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def _pack_any(prim: Trees, dtype: DType) -> Packed:
    forest = prim.forest
    answers = (ANSWERS @ [1, 2, 4, 8])[forest.modes] + 16 * forest.nan_answers
    fields = (
        forest.features,
        answers,
        *forest.children.T,
        forest.member_starts[:-1],
        forest.member_starts[1:],
    )
    tables = (
        forest.roots.astype(INT32),
        _records((np.float64, forest.thresholds), *((INT32, values) for values in fields)),
        forest.members,
        forest.vote_starts.astype(INT32),
        forest.vote_targets.astype(INT32),
        _rounded(forest.vote_weights, dtype),
    )
    numbers = (forest.targets, len(forest.roots), {"add": 0, "min": -1, "max": 1}[prim.combiner])
    return Packed("any_trees", tables, numbers, 2 * _WALKED_SPLIT * len(forest.roots) * len(forest.levels))


def _is_ordered(forest: Forest) -> bool:
    """Whether every split compares by order, and is the root or the child of exactly one other."""
    links = np.concatenate([forest.roots, forest.children.ravel()])
    parents = np.bincount(links[links >= 0], minlength=len(forest.children))
    return bool(parents.size and (parents == 1).all() and (forest.modes <= Mode.GT).all())


def _infinite_key(size: int) -> Array:
    return np.array(np.inf, f"f{size}").view(f"i{size}")


def _cuts(forest: Forest, dtype: DType) -> tuple[Array, Array, Array]:
    """Each split as the question `key(sign * x) > cut`: its sign, its cut, and its children for no and yes.

    A positive number's key is its bits, and negating a number inverts its key: so -0 has the key -1.
    The answer is exact for every `x` of this type. For NaN it is no, so the sign sets where NaN goes.
    """
    _, equal, above, _ = ANSWERS[forest.modes].T
    signs = np.where(above != forest.nan_answers, 1, -1)
    thresholds = signs * forest.thresholds
    nearest, infinity = _rounded(thresholds, dtype), _infinite_key(dtype.itemsize)
    says_yes = np.where(equal != forest.nan_answers, nearest >= thresholds, nearest > thresholds)
    sizes = np.abs(nearest).view(infinity.dtype)
    negative = np.where(sizes == 0, says_yes, np.signbit(nearest))  # both zeros give one answer
    cuts = np.where(negative, ~sizes, sizes) - says_yes
    # No number is ordered with NaN, so they all get the model's answer false.
    cuts = np.where(np.isnan(thresholds), np.where(forest.nan_answers, ~infinity - 1, infinity), cuts)
    return signs, cuts, np.where(forest.nan_answers[:, None], forest.children[:, ::-1], forest.children)


@dataclass(frozen=True)
class _Ordered:
    """A forest whose leaves are numbered from left to right, on through all the trees.

    A slot holds a link. Slots `2 * i` and `2 * i + 1` are the sides of split `i`, and the roots come last.
    """

    forest: Forest
    signs: Array
    cuts: Array
    links: Array
    """By slot."""
    leftmost: Array
    """The first leaf below each slot."""
    tree_starts: Array
    """The first leaf of each tree, and the number of leaves."""
    mean_depth: float

    @cached_property
    def leaf_trees(self) -> Array:
        return np.repeat(np.arange(len(self.forest.roots)), np.diff(self.tree_starts))

    @cached_property
    def split_starts(self) -> Array:
        """Where each tree starts in `by_tree`. It has one split fewer than it has leaves."""
        return np.asarray(self.tree_starts - np.arange(len(self.tree_starts)))

    @cached_property
    def by_tree(self) -> Array:
        """The splits, tree by tree and level by level, so that neighbours seldom wait for each other."""
        splits = np.concatenate(self.forest.levels)
        return splits[np.argsort(self.leaf_trees[self.leftmost[2 * splits]], kind="stable")]

    def in_tree(self, leaves: Array) -> Array:
        return np.asarray(leaves - self.tree_starts[self.leaf_trees[leaves]])


def _ordered(forest: Forest, dtype: DType) -> _Ordered:
    signs, cuts, children = _cuts(forest, dtype)
    links = np.concatenate([children.ravel(), forest.roots])
    slots = np.empty(len(children), INT64)
    slots[links[links >= 0]] = np.flatnonzero(links >= 0)
    sizes, leftmost = np.ones_like(links), np.empty_like(links)
    for level in reversed(forest.levels):
        sizes[slots[level]] = sizes[2 * level] + sizes[2 * level + 1]
    tree_starts = _starts(sizes[children.size :])
    leftmost[children.size :] = tree_starts[:-1]
    for level in forest.levels:
        leftmost[2 * level] = leftmost[slots[level]]
        leftmost[2 * level + 1] = leftmost[2 * level] + sizes[2 * level]
    return _Ordered(forest, signs, cuts, links, leftmost, tree_starts, sizes[slots].sum() / tree_starts[-1])


@dataclass(frozen=True)
class _Votes:
    """For each tree, a matrix of weights: its leaves by the range of targets that it votes for."""

    starts: Array
    first_targets: Array
    widths: Array
    weights: Array


def _dense_votes(trees: _Ordered, dtype: DType) -> _Votes | None:
    """None if the matrices would be almost all zeros."""
    forest, is_leaf = trees.forest, trees.links < 0
    voters, votes = forest.votes(~trees.links[is_leaf])
    leaves = trees.leftmost[is_leaf][voters]
    owners, targets = trees.leaf_trees[leaves], forest.vote_targets[votes]
    last = np.zeros(len(forest.roots), INT64)
    np.maximum.at(last, owners, targets)
    first = last.copy()
    np.minimum.at(first, owners, targets)
    widths = last - first + 1
    starts = _starts(np.diff(trees.tree_starts) * widths)
    if starts[-1] > min(_MOST_WEIGHTS_PER_VOTE * (len(votes) + trees.tree_starts[-1]), 2**31 - 1):
        return None
    cells = starts[owners] + trees.in_tree(leaves) * widths[owners] + targets - first[owners]
    weights = np.bincount(cells, forest.vote_weights[votes], starts[-1])
    return _Votes(starts[:-1], first, widths, _rounded(weights, dtype))


def _nodes(trees: _Ordered) -> Array:
    """A node for each slot, so that a split's two sides are neighbours."""
    is_leaf, splits = trees.links < 0, np.maximum(trees.links, 0)
    cuts, infinity = trees.cuts[splits], _infinite_key(trees.cuts.itemsize)
    return _records(
        (cuts.dtype, np.where(trees.signs[splits] > 0, cuts + 1, ~infinity)),
        (cuts.dtype, np.where(is_leaf, 0, infinity - cuts)),
        (INT32, trees.forest.features[splits]),
        (INT32, np.where(is_leaf, np.arange(len(splits)), 2 * splits)),
    )


@dataclass(frozen=True)
class _Grove:
    """Trees whose features are ranked together."""

    tree_count: int
    scales: Array
    """A row for each: sign, feature, number of cuts, shift, and where its low and high sets start."""
    cuts: Array
    steps: Array
    set_count: int


def _grove(trees: _Ordered, chosen: range) -> _Grove:
    splits = trees.by_tree[trees.split_starts[chosen.start] : trees.split_starts[chosen.stop]]
    signs, sign = np.unique(trees.signs[splits], return_inverse=True)
    keys, scale = np.unique(trees.forest.features[splits] * len(signs) + sign, return_inverse=True)
    values, value = np.unique(trees.cuts[splits], return_inverse=True)
    pairs, pair = np.unique(scale * len(values) + value, return_inverse=True)
    counts = np.bincount(pairs // len(values))
    ranks = pair - _starts(counts)[scale] + 1
    shifts = np.frexp(counts)[1] // 2  # two digits of about the same length need the fewest sets
    starts = _starts((1 << shifts) + (counts >> shifts) + 2)
    lows, highs = starts[:-1], starts[:-1] + (1 << shifts)
    high, low = np.divmod(ranks, 1 << shifts[scale])
    sides = (trees.in_tree(trees.leftmost[2 * splits + side]) for side in (0, 1))
    steps = np.stack([highs[scale] + high, lows[scale] + low, *sides], 1)
    return _Grove(
        tree_count=len(chosen),
        scales=np.stack([signs[keys % len(signs)], keys // len(signs), counts, shifts, lows, highs], 1),
        cuts=values[pairs % len(values)],
        steps=(steps * _WORDS_PER_SET).astype(np.uint16),
        set_count=starts[-1],
    )


def _groves(trees: _Ordered, chosen: range) -> Iterator[_Grove]:
    """Few groves that each fit the sets, except where a tree does not fit them alone."""
    grove = _grove(trees, chosen)
    if grove.set_count <= _MOST_SETS or len(chosen) == 1:
        yield grove
        return
    size = math.ceil(len(chosen) / math.ceil(grove.set_count / _MOST_SETS))
    for start in range(0, len(chosen), size):
        yield from _groves(trees, chosen[start : start + size])


def _sweep_tables(groves: list[_Grove]) -> tuple[Array, ...]:
    if not groves:
        return (np.zeros(0, INT32),) * 4
    tree_starts = _starts([grove.tree_count for grove in groves])
    scale_starts = _starts([len(grove.scales) for grove in groves])
    signs, features, counts, *digits = np.concatenate([grove.scales for grove in groves]).T
    return (
        _integers(tree_starts[:-1], tree_starts[1:], scale_starts[:-1], scale_starts[1:]),
        _integers(signs, features, _starts(counts)[:-1], counts, *digits),
        np.concatenate([grove.cuts for grove in groves]),
        np.concatenate([grove.steps for grove in groves]).ravel(),
    )


def _pack_ordered(trees: _Ordered, votes: _Votes) -> Packed:
    count, leaves = len(trees.forest.roots), np.diff(trees.tree_starts)
    groves = list(_groves(trees, range(count))) if leaves.max() <= _MOST_SWEPT_LEAVES else []
    walk = _WALKED_SPLIT * (trees.mean_depth + 1) * count
    sweep = _SWEPT_SPLIT * len(trees.cuts) + _SWEPT_TREE * count
    ranking = _RANKED_VALUE * sum(len(grove.scales) for grove in groves)
    swept_row = ranking + sweep / ROWS_PER_BLOCK
    if groves and all(grove.set_count <= _MOST_SETS for grove in groves) and swept_row < walk:
        fewest_swept, cycles = math.ceil(sweep / (walk - ranking)), swept_row
    else:
        groves, fewest_swept, cycles = [], ROWS_PER_BLOCK + 1, walk
    roots = len(trees.links) - count + np.arange(count)
    tables = (
        _integers(roots, votes.starts, votes.first_targets, votes.widths, trees.split_starts[:-1], leaves),
        votes.weights,
        _nodes(trees),
        trees.in_tree(trees.leftmost).astype(INT32),
        *_sweep_tables(groves),
    )
    scale_sets = int(max((grove.set_count for grove in groves), default=0))
    sets = scale_sets + int(leaves.max()) + _SPARE_LEAF_SETS if groves else 0
    sets += sets % 2  # so that tasks share no cache line
    numbers = (trees.forest.targets, count, len(groves), fewest_swept, scale_sets, sets)
    cycles_per_row = math.ceil(cycles + votes.widths.sum())
    return Packed("ordered_trees", tables, numbers, cycles_per_row, sets * _WORDS_PER_SET)
