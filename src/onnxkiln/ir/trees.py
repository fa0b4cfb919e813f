"""Ensembles of decision trees."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.ir.graph import Fact, Prim, Value

_PAIRS_AT_ONCE = 1 << 17
"""How many walks of a row down a tree the NumPy kernel takes together."""


class Mode(IntEnum):
    """What a split asks of its feature."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


# By mode, the answer for a feature that is below the threshold, equal to it, above it, or unordered.
ANSWERS = np.array(
    [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]], bool
)


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Splits and leaves in flat arrays. A link is the number of a split, or `~number` of a leaf.

    Several links may lead to one split or leaf. Real numbers are float64.
    """

    roots: Array
    """A link for each tree."""
    features: Array
    modes: Array
    thresholds: Array
    nan_answers: Array
    """The split's answer when its feature is NaN, whatever the mode."""
    children: Array
    """[splits, 2]: the links for the answers false and true."""
    member_starts: Array
    """Split `i` has the set `members[member_starts[i] : member_starts[i + 1]]`, in ascending order."""
    members: Array
    vote_starts: Array
    """Leaf `i` casts the votes `vote_starts[i] : vote_starts[i + 1]`."""
    vote_targets: Array
    vote_weights: Array
    targets: int

    @cached_property
    def levels(self) -> list[Array]:
        """The splits in groups, each later than all its parents. Those on or below a cycle are left out."""
        parents = np.bincount(self.children[self.children >= 0], minlength=len(self.children))
        level, levels = np.flatnonzero(parents == 0), []
        while level.size:
            levels.append(level)
            links = self.children[level]
            below, counts = np.unique(links[links >= 0], return_counts=True)
            parents[below] -= counts
            level = below[parents[below] == 0]
        return levels

    @cached_property
    def _memberships(self) -> Array:
        splits = np.repeat(np.arange(len(self.children)), np.diff(self.member_starts))
        return _pairs(splits, self.members)

    def answers(self, splits: Array, values: Array) -> Array:
        thresholds = self.thresholds[splits]
        order = 3 - (values >= thresholds) - 3 * (values < thresholds) - (values == thresholds)
        answers = ANSWERS[self.modes[splits], order]
        if self.members.size:
            asked = _pairs(splits, values)
            answers |= self._memberships.take(self._memberships.searchsorted(asked), mode="clip") == asked
        return np.where(np.isnan(values), self.nan_answers[splits], answers)

    def leaves(self, x: Array) -> Array:
        """[rows, trees]: where each row ends up."""
        links = np.tile(self.roots, len(x))
        walking = np.flatnonzero(links >= 0)
        while walking.size:
            splits = links[walking]
            answers = self.answers(splits, x[walking // len(self.roots), self.features[splits]])
            links[walking] = following = self.children[splits, answers.view(np.uint8)]
            walking = walking[following >= 0]
        return ~links.reshape(len(x), len(self.roots))

    def votes(self, leaves: Array) -> tuple[Array, Array]:
        """For each vote of these leaves: its leaf's position among them, and its own number."""
        starts = self.vote_starts[leaves]
        counts = self.vote_starts[leaves + 1] - starts
        voters = np.repeat(np.arange(len(leaves)), counts)
        return voters, np.arange(len(voters)) + (starts - np.cumsum(counts) + counts)[voters]


def _pairs(first: Array, second: Array) -> Array:
    """As complex numbers, which NumPy orders by the first part and then by the second."""
    return np.stack([first, second], -1, dtype=np.float64).view(np.complex128)[:, 0]


@dataclass(frozen=True)
class Trees(Prim):
    """[rows, features] to [rows, targets]: the votes of the leaves that each row reaches, combined.

    Votes combine tree by tree, in the operand's type. A target that gets no vote is 0.
    """

    forest: Forest
    combiner: str
    """`add`, `min` or `max`."""

    def infer(self, *inputs: Value) -> Fact:
        (x,) = inputs
        return x.dtype, (x.shape[0], self.forest.targets)

    def compute(self, *inputs: Array) -> Array:
        (x,), forest = inputs, self.forest
        adding = self.combiner == "add"
        combine: np.ufunc = np.add if adding else np.fmin if self.combiner == "min" else np.fmax
        result = np.full((len(x), forest.targets), 0 if adding else np.nan, x.dtype)
        step = _PAIRS_AT_ONCE // (len(forest.roots) + 1) + 1
        for first in range(0, len(x), step):
            voters, votes = forest.votes(forest.leaves(x[first : first + step]).ravel())
            cells = (first + voters // len(forest.roots)) * forest.targets + forest.vote_targets[votes]
            combine.at(result.reshape(-1), cells, forest.vote_weights[votes].astype(x.dtype))
        return result if adding else np.where(np.isnan(result), 0, result)
