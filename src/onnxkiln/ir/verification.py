"""Check a primitive graph's invariants. A failure is a fault of the pass that made the graph."""

from onnxkiln import dims
from onnxkiln.dims import Symbol
from onnxkiln.ir.graph import Node, Prim, Region, Value
from onnxkiln.ir.printing import Printer


class InvalidIR(AssertionError):
    """An intermediate representation breaks one of its own rules."""


def verify_region(root: Region) -> None:
    """Each value and symbol is defined once and before its use, and each type follows its rule."""
    _verify(root, set(), set(dims.symbols_of(*(n for x in root.params for n in x.shape))))


def _verify(region: Region, outer: set[Value], known: set[Symbol]) -> None:
    values, symbols = {*outer, *region.params}, set(known)
    for node in region.nodes:
        _insist(node, all(x in values or x.is_constant for x in node.inputs), "reads an undefined value")
        symbols.update(node.prim.defines)
        unknown = node.prim.symbols - symbols - node.prim.binds
        _insist(node, not unknown, f"uses the undefined symbols {sorted(map(str, unknown))}")
        for inner in node.regions:
            _verify(inner, values, symbols | node.prim.binds)
        _insist(
            node, all(y.node is node and y not in values for y in node.outputs), "does not own its result"
        )
        if type(node.prim).infer is not Prim.infer:
            types = [(y.dtype, y.shape) for y in node.outputs]
            _insist(node, types == [node.prim.infer(*node.inputs)], "has a result of the wrong type")
        values.update(node.outputs)
    if not all(y in values or y.is_constant for y in region.results):
        raise InvalidIR("a region returns an undefined value")


def _insist(node: Node, holds: bool, complaint: str) -> None:
    if not holds:
        raise InvalidIR(f"`{Printer().node(node)}`, from {node.origin}, {complaint}")
