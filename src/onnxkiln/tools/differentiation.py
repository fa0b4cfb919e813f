"""`onnxkiln.gradient`: a model that also gives derivatives, through ONNX's Gradient operator."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnxkiln import dims
from onnxkiln.autodiff.activity import NoDerivative
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Port, Type
from onnxkiln.errors import InputError
from onnxkiln.frontend import editing, gradients
from onnxkiln.frontend.graph import Graph
from onnxkiln.frontend.messages import ModelProto
from onnxkiln.frontend.protos import defined_in, names_in
from onnxkiln.frontend.source import Model, Source, read_graph
from onnxkiln.inference.facts import Facts, infer


def gradient(model: Model, *, of: str, wrt: str | Sequence[str], cotangent: str | None = None) -> ModelProto:
    """The model with one more output for each name in `wrt`: `x_grad`, the gradient of the sum of `of`.

    `wrt` may name inputs, weights and inner values. `cotangent` is the name for a new input like `of`,
    which weights its elements in that sum. The result holds all its weights, and may be differentiated again.
    """
    source, wrt = (
        Source.of(model),
        list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt],
    )
    graph, proto = source.graph, editing.self_contained(source)
    facts, taken = infer(graph), names_in(proto.graph)
    target, *variables = _ports([of, *wrt], defined_in(proto.graph), facts)
    if not wrt or len(set(wrt)) < len(wrt):
        raise InputError(f"wrt must name one value or more, each once; found {wrt}")
    weights: list[str] = []
    if cotangent is not None:
        if not cotangent or cotangent in taken:
            raise InputError(f"the cotangent needs a name that the model does not have; found {cotangent!r}")
        taken.add(cotangent)
        weights, weighted = [cotangent], _unused(of, "_weighted", taken)
        proto.graph.input.append(editing.declared(replace(target, name=cotangent)))
        _add_product(proto, of, cotangent, weighted, graph.opsets[""], taken)
    results = {name: _unused(name, "_grad", taken) for name in wrt}
    needed = graph.pruned([of])
    for xs in _independent_groups(graph, wrt):
        zs = _other_inputs(needed, xs) + weights
        names = {"xs": xs, "y": weighted if weights else of} | ({"zs": zs} if zs else {})
        outputs = [results[name] for name in xs]
        editing.add_node(proto, "Gradient", xs + zs, outputs, gradients.DOMAIN, opset=1, **names)
    proto.graph.output.extend(editing.declared(replace(x, name=results[x.name])) for x in variables)
    for error in infer(read_graph(proto)).refusals:
        if isinstance(error, NoDerivative):
            raise error
    return proto


def _add_product(proto: ModelProto, x: str, weights: str, y: str, opset: int, taken: set[str]) -> None:
    if opset >= 7:  # from there on Mul broadcasts, and would hide weights of a wrong shape
        shape, given, weights = _unused(x, "_shape", taken), weights, _unused(weights, "_checked", taken)
        editing.add_node(proto, "Shape", [x], [shape], opset=opset)
        editing.add_node(proto, "Reshape", [given, shape], [weights], opset=opset)
    editing.add_node(proto, "Mul", [x, weights], [y], opset=opset)


def _ports(names: Sequence[str], defined: Sequence[str], facts: Facts) -> list[Port]:
    ports, known = [], set(defined)
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise InputError(f"the model's main graph has no value {name!r}")
        kind, shape = facts.types.get(name), facts.shapes.get(name)
        if not isinstance(kind, np.dtype) or not dtypes.is_float(kind) or not _is_standard(kind):
            found = "of an unknown type" if kind is None else dtypes.describe(kind)
            raise InputError(f"a gradient takes float16, float32 and float64, but '{name}' is {found}")
        ports.append(Port(name, kind, None if shape is None else tuple(map(_declarable, shape))))
    return ports


def _declarable(size: dims.Size) -> int | str | None:
    if isinstance(size, int):
        return size
    symbol = dims.lone_atom(size)
    return symbol.name if isinstance(symbol, dims.Symbol) and not symbol.opaque else None


def _unused(name: str, suffix: str, taken: set[str]) -> str:
    """The suffix is repeated until the name is new."""
    while name in taken:
        name += suffix
    taken.add(name)
    return name


def _independent_groups(graph: Graph, names: Sequence[str]) -> list[list[str]]:
    """A Gradient node cuts the graph at its variables, so none of them may be computed from another."""
    inner = {name for node in graph.nodes for name in node.outputs}
    sources = {
        name: {x for node in graph.pruned([name]).nodes for x in node.reads} if name in inner else set()
        for name in names
    }
    groups: list[list[str]] = []
    for name in names:
        for group in groups:
            if not any(other in sources[name] or name in sources[other] for other in group):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _other_inputs(graph: Graph, xs: Sequence[str]) -> list[str]:
    """Those that the output still needs when it is given `xs`, as far as the schema takes their types.

    The node reads the others from the graph around it.
    """
    needed = {port.name for port in graph.outputs}.difference(xs)
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(name for name in node.reads if name not in xs)
    return [port.name for port in graph.inputs if port.name in needed and _is_standard(port.type)]


def _is_standard(kind: Type | None) -> bool:
    return isinstance(kind, np.dtype) and (kind == dtypes.FLOAT16 or not dtypes.is_narrow(kind))
