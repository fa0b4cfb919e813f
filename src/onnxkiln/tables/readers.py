"""What reads a model's inputs: the encoders that list categories, and the trees."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from onnxkiln.base.dtypes import STRING, Array
from onnxkiln.session import InferenceSession, source_of
from onnxkiln.tables.categories import Categories

if TYPE_CHECKING:
    from onnxkiln.frontend.graph import Graph, Node

_MOVERS = frozenset(
    {"ArrayFeatureExtractor", "Cast", "Concat", "Expand", "FeatureVectorizer", "Flatten", "Gather"}
    | {
        "GatherElements",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
        "Where",
    }
)
_KEYS = ("cats_strings", "classes_strings", "keys_strings", "keys_tensor")

Listed = Mapping[tuple[str, int], Categories]
"""By an input's name and a position in its rows."""

_listed: WeakKeyDictionary[InferenceSession, dict[Any, Listed]] = WeakKeyDictionary()


def listed_categories(session: InferenceSession, feeds: Mapping[str, Array]) -> Listed:
    """The categories among which the model looks up each string of a row. Only the feeds' shapes count."""
    if all(x.dtype != STRING for x in feeds.values()):
        return {}
    known, shapes = _listed.setdefault(session, {}), tuple(x.shape[1:] for x in feeds.values())
    if shapes not in known:
        known[shapes] = _find_categories(session, feeds)
    return known[shapes]


def may_take_codes(session: InferenceSession, name: str) -> bool:
    """Whether an input feeds trees of LightGBM or XGBoost, which train on a pandas category's codes.

    scikit-learn trains on the values, and its own trees never split by equality.
    """
    from onnxkiln.ir.trees import Mode

    source = source_of(session)
    trees = [node for node in _readers(source.graph, [name]) if node.op_type.startswith("TreeEnsemble")]
    if source.metadata["producer_name"] != "skl2onnx":
        return bool(trees)
    return any(
        np.isin(node.attributes["ensemble"].forest.modes, [Mode.EQ, Mode.MEMBER]).any() for node in trees
    )


def _readers(graph: Graph, names: Collection[str]) -> Iterator[Node]:
    """The nodes that compute with these inputs' values, behind those that only move them."""
    carriers = set(names)
    for node in graph.nodes:
        if carriers.intersection(node.inputs):
            if node.op_type in _MOVERS:
                carriers.update(filter(None, node.outputs))
            else:
                yield node


def _find_categories(session: InferenceSession, feeds: Mapping[str, Array]) -> Listed:
    """Feed a row with a marker at each position, and see which markers reach each encoder."""
    source = source_of(session)
    texts = [name for name, x in feeds.items() if x.dtype == STRING]
    encoders = [(node.inputs[0], keys) for node in _readers(source.graph, texts) if (keys := _keys(node))]
    if not encoders:
        return {}
    places: dict[str, tuple[str, int]] = {}
    probe = {}
    for port in source.graph.inputs:
        row = feeds[port.name].shape[1:]
        rows = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
        probe[port.name] = np.zeros((rows, *row), feeds[port.name].dtype)
        if port.name in texts:
            markers = {f"\0{len(places) + n}": (port.name, n) for n in range(math.prod(row))}
            probe[port.name][:] = np.array(list(markers), object).reshape(row)
            places |= markers
    arrivals = InferenceSession(source, engine="numpy").run([name for name, _ in encoders], probe)
    lists: dict[tuple[str, int], list[Sequence[str]]] = {}
    for (_, keys), arrived in zip(encoders, arrivals):
        for marker in places.keys() & set(arrived.ravel().tolist()):
            lists.setdefault(places[marker], []).append(keys)
    return {place: Categories(each) for place, each in lists.items()}


def _keys(node: Node) -> list[str]:
    lists = (np.asarray(node.attributes.get(name, ()), object).ravel().tolist() for name in _KEYS)
    return next((keys for keys in lists if keys and isinstance(keys[0], str)), [])
