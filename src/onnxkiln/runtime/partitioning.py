"""Turn a primitive graph that is not wholly native into a host program, with few native calls."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from onnxkiln.base.dtypes import INT64
from onnxkiln.compiler.passes.rebuilding import rebuild
from onnxkiln.compiler.tracing import needs_host
from onnxkiln.dims import Symbol
from onnxkiln.ir.control import Check, FromSizes, Guard, Read, assumes
from onnxkiln.ir.graph import Node, Region, Value
from onnxkiln.runtime.host import HostProgram, NativeCall
from onnxkiln.tensor.trace import contents


def partition(root: Region) -> HostProgram[Region]:
    variables = _Variables()
    levels = _levels(root)
    last_read = {x: level for level, nodes in levels for node in nodes for x in node.operands()}
    last_read |= dict.fromkeys(root.results, levels[-1][0] + 1 if levels else 0)
    steps: list[Node | NativeCall[Region]] = []
    for level, nodes in levels:
        if level % 2 == 0:
            steps += (Node(n.prim, variables.of(n.inputs), variables.of(n.outputs), n.origin) for n in nodes)
        else:
            results = [y for node in nodes for y in node.outputs if last_read.get(y, 0) > level]
            steps.append(_native_call(nodes, results, variables))
    return HostProgram(variables.of(root.params), tuple(steps), variables.of(root.results))


class _Variables:
    """Stand-ins for the values that pass between steps. They lead back to no node, and so to no weight."""

    def __init__(self) -> None:
        self._made: dict[Value, Value] = {}

    def of(self, values: Iterable[Value]) -> tuple[Value, ...]:
        for x in (values := tuple(values)):
            if x not in self._made:
                self._made[x] = Value(x.dtype, x.shape, contents(x))
        return tuple(self._made[x] for x in values)


def _levels(root: Region) -> list[tuple[int, list[Node]]]:
    """Even levels run on the host and odd ones natively. Each node goes to the first that it can."""
    known: dict[Value | Symbol, int] = {}
    levels: defaultdict[int, list[Node]] = defaultdict(list)
    last_guard = 0
    for node in root.nodes:
        needs: list[Value | Symbol] = [*node.operands(), *node.symbols()]
        level = max((known.get(need, 0) for need in needs), default=0)
        is_on_host = level % 2 == 0
        if is_on_host != needs_host(node) and not isinstance(node.prim, Check | Guard):
            level += 1
        if assumes(node):
            last_guard = max(last_guard, level)
        elif isinstance(node.prim, Check) and level < last_guard:
            node = replace(node, prim=node.prim.as_guard())
        known.update(dict.fromkeys((*node.outputs, *node.prim.defines), level))
        levels[level].append(node)
    return sorted(levels.items())


def _native_call(nodes: list[Node], results: list[Value], variables: _Variables) -> NativeCall[Region]:
    """Symbols cross into a call, and out of it, as vectors."""
    inside = list(Region(nodes=nodes).walk())
    made = {
        x for node in inside for x in (*node.outputs, *(p for inner in node.regions for p in inner.params))
    }
    read = dict.fromkeys(x for node in nodes for x in node.operands())
    operands = [x for x in read if not x.is_constant and x not in made]
    defined = tuple(symbol for node in nodes for symbol in node.prim.defines)
    mentioned = frozenset().union(*(node.symbols() for node in nodes))
    given = tuple(sorted(mentioned.difference(symbol for node in inside for symbol in node.prim.defines)))

    incoming, outgoing = Value(INT64, (len(given) + 1,)), Value(INT64, (len(defined) + 1,))
    sizes = FromSizes(INT64, outgoing.shape, (*(symbol.dim for symbol in defined), 0))
    body = [Node(Read(given), (incoming,), (), ""), *nodes, Node(sizes, (), (outgoing,), "")]
    params = variables.of(operands)
    region = Region([incoming, *params], body, [outgoing, *results])
    code = rebuild(region, operands=dict(zip(operands, params)))
    return NativeCall(code, given, params, defined, variables.of(results))
