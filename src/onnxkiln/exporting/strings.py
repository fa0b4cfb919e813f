"""Strings as indices into one table, which has every string that the model mentions.

A classical model only moves its strings, compares them with its own and looks them up. So one that it does
not mention needs no identity, and they all share the index -1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT64, STRING
from onnxkiln.compiler.passes.rebuilding import rebuild
from onnxkiln.exporting.refusals import maker, on_host, refusal
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.control import Dictionaries, Host, Lookup
from onnxkiln.ir.elementwise import Map
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.ir.indexing import Reshape
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.trace import Trace


@dataclass(frozen=True)
class Strings:
    table: list[str]
    values: frozenset[Value]
    """Those that were strings."""
    labels: dict[Value, tuple[int | str, ...]] = field(default_factory=dict)
    """For each result that was a list of dictionaries, the keys of its columns."""


def check_indexable(graph: Graph, region: Region) -> None:
    """Refuse what needs more of a string than its index."""
    foreign = {x for x in region.params if x.dtype == STRING}
    for node in region.nodes:
        if isinstance(node.prim, Host) and not isinstance(node.prim, Lookup):
            raise on_host(node.origin)
        if isinstance(node.prim, Map) and node.prim.op != "where" and foreign.issuperset(node.inputs):
            raise refusal(node.origin, "it compares two strings that both come from the inputs")
        if any("\0" in text for text in _mentioned(node)):
            raise refusal(node.origin, "one of its strings has a NUL character, which would end it in C")
        if not foreign.isdisjoint(node.inputs):
            foreign.update(y for y in node.outputs if y.dtype == STRING)
    for port, y in zip(graph.outputs, region.results):
        if y in foreign:
            reason = f"the output '{port.name}' repeats strings from the inputs, which only have indices"
            raise refusal(maker(graph, port.name), reason)


def as_indices(graph: Graph, original: Region) -> tuple[Region, Strings]:
    """A copy of the traced graph that holds no string and no dictionary."""
    operands = (x for node in original.nodes for x in node.inputs)
    leaves = (x for x in (*original.params, *original.results, *operands) if x.node is None)
    own = {x: replace(x) for x in leaves if x.dtype == STRING}
    region = rebuild(replace(original, params=[own.get(x, x) for x in original.params]), operands=own)
    tracer = Trace.extending(region)
    strings = _numbered(region)
    with tracer.region() as rewritten:
        for port, x in zip(graph.inputs, region.params):
            if x in strings.values:
                tracer.origin = f"the input '{port.name}'"
                _check_indices(Tensor(x), len(strings.table))
        for node in region.nodes:
            tracer.origin = node.origin
            if (result := _replacement(node, strings)) is not None:
                (y,) = node.outputs
                node.prim, node.inputs = Reshape(result.shape), (result.value,)
                y.dtype, y.shape = result.dtype, result.shape
            rewritten.nodes.append(node)
    region.nodes = rewritten.nodes
    return region, strings


def _numbered(region: Region) -> Strings:
    """Turn tensors of strings into int64. Labels come first, so that a class's index is its column's."""
    inner = (x for node in region.nodes for x in (*node.inputs, *node.outputs))
    values = [x for x in dict.fromkeys([*region.params, *region.results, *inner]) if x.dtype == STRING]
    keys = (key for node in region.nodes if isinstance(node.prim, Lookup) for key in node.prim.keys)
    constants = [x.data for x in (*_sources(region.results), *values) if x.data is not None]
    table = list(dict.fromkeys([*(text for data in constants for text in data.flat), *keys]))
    indices = {text: index for index, text in enumerate(table)}
    for x in values:
        x.dtype = INT64
        if x.data is not None:
            x.data = np.array([indices[text] for text in x.data.flat], INT64).reshape(x.data.shape)
    return Strings(table, frozenset(values))


def _sources(values: Sequence[Value]) -> Iterator[Value]:
    """The strings that these are picked from."""
    for x in values:
        if x.dtype == STRING:
            yield from [x] if x.node is None else _sources(x.node.inputs)


def _mentioned(node: Node) -> Iterator[str]:
    if isinstance(node.prim, Lookup | Dictionaries):
        yield from map(str, node.prim.keys)
    for x in node.inputs:
        if x.dtype == STRING and x.data is not None:
            yield from x.data.flat


def _check_indices(x: Tensor, count: int) -> None:
    low, high = tn.reduce_min(x).as_size(), tn.reduce_max(x).as_size()
    message = "its indices run from {} to {}, but those of strings run from -1 to {}"
    tn.require(dims.all_of(dims.ge(low, -1), dims.lt(high, count)), message, low, high, count - 1)


def _replacement(node: Node, strings: Strings) -> Tensor | None:
    match node.prim:
        case Lookup(keys=keys):
            positions = {key: position for position, key in enumerate(keys)}
            found = [positions.get(text, len(keys)) for text in strings.table]
            answers = tn.constant([*found, len(keys)], INT64)  # the index -1 picks the last
            return tn.gather(answers, [Tensor(node.inputs[0])])
        case Dictionaries(keys, columns):
            order = np.argsort(columns)
            strings.labels[node.outputs[0]] = tuple(keys[position] for position in order)
            scores = Tensor(node.inputs[0])
            return scores if list(columns) == sorted(columns) else tn.gather(scores, [tn.constant(order)], 1)
    return None
