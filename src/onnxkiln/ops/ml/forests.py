"""From the attributes of the tree operators to a `Forest`, refusing what is not one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from onnxkiln.base.dtypes import FLOAT64, INT64, Array, DType
from onnxkiln.errors import ModelError
from onnxkiln.ir.trees import Forest, Mode

Attributes: TypeAlias = Mapping[str, Any]
Namer: TypeAlias = Callable[[int], str]
"""What messages call the entry at a position of a table, such as `node 3 of tree 1`."""

_LEAF = len(Mode)
_MODES = {f"BRANCH_{mode.name}": mode.value for mode in Mode if mode != Mode.MEMBER} | {"LEAF": _LEAF}


@dataclass(frozen=True)
class Ensemble:
    forest: Forest
    width: int
    """How many features the splits need."""
    widest: str
    """The split that reads the last of them."""


@dataclass(frozen=True)
class _Table:
    """Attributes that hold one value for each node, or for each vote."""

    attributes: Attributes
    length: int
    name: Namer

    def column(self, key: str, dtype: DType = INT64, *, optional: bool = False) -> Array:
        values = vector(self.attributes, key, dtype)
        if optional and not values.size:
            return np.zeros(self.length, dtype)
        if len(values) != self.length:
            short = len(values) < self.length
            detail = f": {self.name(len(values))} has none" if short else ""
            if self.length and not short:
                detail = f": they go on past {self.name(self.length - 1)}"
            raise ModelError(f"the attribute '{key}' has {len(values)} values, not {self.length}{detail}")
        return values

    def refuse(self, faulty: Array, fault: str, values: Any = None) -> None:
        """Name the first faulty entry, if there is one. Its value fills the fault's `{}`."""
        if faulty.any():
            position = int(faulty.argmax())
            detail = None if values is None else values[position]
            raise ModelError(f"{self.name(position)} {fault.format(detail)}")

    def targets(self, key: str, count: int) -> Array:
        targets = self.column(key)
        self.refuse((targets < 0) | (targets >= count), f"votes for target {{}}, of {count}", targets)
        return targets


def vector(attributes: Attributes, key: str, dtype: DType) -> Array:
    """An attribute, or its twin that holds the same as a tensor for the sake of float64."""
    values, twin = (np.ravel(attributes.get(name, ())) for name in (key, f"{key}_as_tensor"))
    if values.size and twin.size:
        raise ModelError(f"it has both '{key}' and '{key}_as_tensor'; expected one of them")
    values = twin if twin.size else values
    if values.dtype.kind in "Oc":
        raise ModelError(f"the attribute '{key}' does not hold real numbers")
    return np.asarray(values, dtype)


def target_count(attributes: Attributes, key: str) -> int:
    """`n_targets`, or else as many as the votes under `key` need."""
    count = attributes.get("n_targets", int(vector(attributes, key, INT64).max(initial=0)) + 1)
    if not 0 < count < 2**31:
        raise ModelError(f"it has {count} targets")
    return int(count)


def _checked(forest: Forest, name: Namer) -> Ensemble:
    splits = _Table({}, len(forest.children), name)
    splits.refuse(forest.features < 0, "reads feature {}", forest.features)
    if sum(map(len, forest.levels)) < splits.length:
        raise ModelError(f"{name(_on_a_cycle(forest))} is its own descendant: the tree has a cycle")
    if not splits.length:
        return Ensemble(forest, 0, "no node")
    widest = int(forest.features.argmax())
    return Ensemble(forest, int(forest.features[widest]) + 1, name(widest))


def _on_a_cycle(forest: Forest) -> int:
    """Every split that has no level has a parent that has none, so climbing must come round."""
    left_out = np.ones(len(forest.children), bool)
    for level in forest.levels:
        left_out[level] = False
    splits = np.flatnonzero(left_out)
    parents = dict(zip(forest.children[splits].ravel().tolist(), splits.repeat(2).tolist()))
    split, seen = int(splits[0]), set()
    while split not in seen:
        seen.add(split)
        split = parents[split]
    return split


def _starts(owners: Array, count: int) -> Array:
    """Where each owner's items start once they are sorted by owner, and where the last ones end."""
    return np.concatenate([[0], np.bincount(owners, minlength=count).cumsum()])


def _identified(attributes: Attributes, prefix: str) -> tuple[_Table, Array, Array]:
    """A table whose entries go by the ids of a tree and a node, and those ids."""
    trees, nodes = (vector(attributes, f"{prefix}_{kind}ids", INT64) for kind in ("tree", "node"))

    def name(position: int) -> str:
        node = f"node {nodes[position]}" if position < len(nodes) else f"entry {position}"
        return f"{node} of tree {trees[position]}"

    table = _Table(attributes, len(trees), name)
    return table, trees, nodes if len(nodes) == len(trees) else table.column(f"{prefix}_nodeids")


def _finder(table: _Table, trees: Array, nodes: Array) -> Callable[[Array, Array], Array]:
    """A function from the ids of trees and nodes to their positions in the table, or -1."""

    def fits(ids: Array) -> Array:
        return np.asarray(ids.astype(np.int32) == ids)

    table.refuse(~(fits(trees) & fits(nodes)), "has an id that does not fit in 32 bits")
    keys = (trees << 32) + nodes
    order = np.argsort(keys, kind="stable")
    ascending = keys[order]

    def find(trees: Array, nodes: Array) -> Array:
        wanted = (trees << 32) + nodes
        found = order.take(ascending.searchsorted(wanted), mode="clip")
        return np.where((keys[found] == wanted) & fits(trees) & fits(nodes), found, -1)

    repeated = np.zeros(table.length, bool)
    repeated[order[1:]] = ascending[1:] == ascending[:-1]
    table.refuse(repeated, "is defined twice")
    return find


def _roots(trees: Array, children: Array) -> Array:
    """The position of the first node in each tree that is no node's child."""
    orphan = np.ones(len(trees), bool)
    orphan[children] = False
    orphans = np.flatnonzero(orphan)
    return np.sort(orphans[np.unique(trees[orphans], return_index=True)[1]])


def from_ids(attributes: Attributes, prefix: str, targets: int) -> Ensemble:
    """The older encoding: splits and leaves in one table, linked by ids, and votes under `prefix`."""
    nodes, trees, ids = _identified(attributes, "nodes")
    if not nodes.length:
        raise ModelError("the attribute 'nodes_treeids' is empty: there are no trees")
    find = _finder(nodes, trees, ids)
    words = attributes.get("nodes_modes", ())
    codes = np.fromiter(map(_MODES.get, words, repeat(-1)), np.int8, len(words))
    modes = _Table({"nodes_modes": codes}, nodes.length, nodes.name).column("nodes_modes")
    nodes.refuse(modes < 0, "has the unknown mode '{}'", words)
    nodes.column("nodes_hitrates", FLOAT64, optional=True)  # only a hint about speed
    is_leaf = modes == _LEAF
    splits = np.flatnonzero(~is_leaf)
    links = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    branches = _Table({}, len(splits), lambda split: nodes.name(splits[split]))

    def child(key: str) -> Array:
        wanted = nodes.column(key)[splits]
        found = find(trees[splits], wanted)
        branches.refuse(found < 0, "has the child {}, which the tree does not have", wanted)
        return found

    children = np.stack([child("nodes_falsenodeids"), child("nodes_truenodeids")], 1)
    votes, *voter_ids = _identified(attributes, prefix)
    voters = find(*voter_ids)
    votes.refuse(voters < 0, "has a vote, but is not among the nodes")
    cast = np.flatnonzero(is_leaf[voters])  # old converters also wrote weights for splits
    cast = cast[np.argsort(voters[cast], kind="stable")]
    forest = Forest(
        roots=links[_roots(trees, children)],
        features=nodes.column("nodes_featureids")[splits],
        modes=modes[splits],
        thresholds=nodes.column("nodes_values", FLOAT64)[splits],
        nan_answers=nodes.column("nodes_missing_value_tracks_true", optional=True)[splits] != 0,
        children=links[children],
        member_starts=np.zeros(len(splits) + 1, INT64),
        members=np.empty(0),
        vote_starts=_starts(~links[voters[cast]], nodes.length - len(splits)),
        vote_targets=votes.targets(f"{prefix}_ids", targets)[cast],
        vote_weights=votes.column(f"{prefix}_weights", FLOAT64)[cast],
        targets=targets,
    )
    return _checked(forest, branches.name)


def _positional_namer(attributes: Attributes, roots: Array) -> Namer:
    """Splits carry no tree's number, so search down from the roots, trusting no link."""

    def below(side: str) -> Array:
        links, is_leaf = (vector(attributes, f"nodes_{side}{kind}", INT64) for kind in ("nodeids", "leafs"))
        return np.where(is_leaf[: len(links)], -1, links[: len(is_leaf)])

    def name(split: int) -> str:
        sides = [below("false"), below("true")]
        count = min(map(len, sides))
        unseen = np.ones(count, bool)
        level, trees = roots, np.arange(len(roots))
        while level.size:
            if split in level:
                return f"node {split} of tree {trees[level == split][0]}"
            level, first = np.unique(level, return_index=True)
            going = (level >= 0) & (level < count)
            going[going] = unseen[level[going]]
            level, trees = level[going], trees[first[going]]
            unseen[level] = False
            level, trees = np.concatenate([side[level] for side in sides]), np.tile(trees, 2)
        return f"node {split}"

    return name


def _sets(listed: Array, modes: Array) -> tuple[Array, Array]:
    """Each split's members, from a list in which NaN ends a set."""
    owners, ends = np.flatnonzero(modes == Mode.MEMBER), np.isnan(listed)
    count = int(ends.sum()) + int(listed.size and not ends[-1])
    if count != len(owners):
        raise ModelError(f"the attribute 'membership_values' has {count} sets, for {len(owners)} nodes")
    splits, members = owners[ends.cumsum()[~ends]], listed[~ends]
    return _starts(splits, len(modes)), members[np.lexsort((members, splits))]


def from_positions(attributes: Attributes) -> Ensemble:
    """The newer encoding: a table of splits and one of leaves, linked by position."""
    roots = vector(attributes, "tree_roots", INT64)
    nodes = _Table(attributes, len(attributes["nodes_featureids"]), _positional_namer(attributes, roots))
    leaves = _Table(attributes, len(attributes["leaf_targetids"]), "leaf {}".format)
    trees = _Table({}, len(roots), "tree {}".format)
    trees.refuse((roots < 0) | (roots >= nodes.length), "starts at node {}, which does not exist", roots)
    modes = nodes.column("nodes_modes")
    nodes.refuse((modes < 0) | (modes >= len(Mode)), "has the unknown mode {}", modes)
    nodes.column("nodes_hitrates", FLOAT64, optional=True)  # only a hint about speed

    def child(side: str) -> Array:
        wanted, is_leaf = nodes.column(f"nodes_{side}nodeids"), nodes.column(f"nodes_{side}leafs") != 0
        dangling = (wanted < 0) | (wanted >= np.where(is_leaf, leaves.length, nodes.length))
        nodes.refuse(dangling, "has the child {}, which does not exist", wanted)
        return np.where(is_leaf, ~wanted, wanted)

    targets = target_count(attributes, "leaf_targetids")
    member_starts, members = _sets(vector(attributes, "membership_values", FLOAT64), modes)
    forest = Forest(
        roots=roots,
        features=nodes.column("nodes_featureids"),
        modes=modes,
        thresholds=nodes.column("nodes_splits", FLOAT64),
        nan_answers=nodes.column("nodes_missing_value_tracks_true", optional=True) != 0,
        children=np.stack([child("false"), child("true")], 1),
        member_starts=member_starts,
        members=members,
        vote_starts=np.arange(leaves.length + 1),
        vote_targets=leaves.targets("leaf_targetids", targets),
        vote_weights=leaves.column("leaf_weights", FLOAT64),
        targets=targets,
    )
    return _checked(forest, nodes.name)
