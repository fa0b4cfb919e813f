"""Moves with bodies. A body grows like any graph, so they nest, and read values from outside."""

import numpy as np
from compiler.bounds import Bounds
from compiler.moves import need, shapes
from support import graph, node, port

_DEEPEST = 3


def _body(g, like, y, **params):
    """Nodes that make `y`, with the type and the rank of `like`."""
    need(g.depth < _DEEPEST)
    inner = g.inner(**params)
    inner.extend(g.random.randint(1, 3))
    fitting = [name for name in inner.values if name not in g.values and inner[name].ndim == g[like].ndim]
    need(fitting)
    return [*inner.nodes, node("Cast", fitting[-1], y, to=g.code(g[like].dtype))]


def _total(g, x, y):
    return [node("Cast", x, f"{y}f", to=g.code(np.float32)), node("ReduceSum", f"{y}f", y, keepdims=0)]


def _condition(g, x, y):
    if g.flag():
        return [*_total(g, x, f"{y}t"), node("Greater", f"{y}t {g.constant(0.3, np.float32)}", y)]
    return [node("Size", x, f"{y}n"), node("Less", f"{y}n {g.constant(g.random.choice([1, 12, 200]))}", y)]


def branch(g, x, y):
    first, second = (graph(_body(g, x, y + arm, **{x: g.values[x]}), outputs=y + arm) for arm in "ab")
    return [*_condition(g, g.pick(), f"{y}c"), node("If", f"{y}c", y, then_branch=first, else_branch=second)]


def _trips(g, y):
    if g.flag():
        return [node("Identity", g.constant(g.random.randint(0, 3)), y)]
    least = node("Min", f"{y}n {g.constant(3)}", f"{y}m")
    return [*shapes.length(g, g.pick(), f"{y}n"), least, node("Squeeze", f"{y}m {g.constant([0])}", y)]


def loop(g, x, y):
    """There are two states, and the second may take the first one's place."""
    counter = [Bounds.exactly(np.array(0))] * len(g.values[x])
    nodes = _body(g, x, f"{y}n", **{f"{y}i": counter, f"{y}p": g.values[x], f"{y}s": g.values[x]})
    nodes += _condition(g, f"{y}n", f"{y}g") if g.chance(0.3) else [node("Identity", f"{y}c", f"{y}g")]
    nodes += [node("Identity", y + g.one_of("s p n"), f"{y}q"), *_total(g, f"{y}n", f"{y}r")]
    inputs = [port(f"{y}i", np.int64, []), port(f"{y}c", bool, [])]
    inputs += [port(y + state, g[x].dtype, [None] * g[x].ndim) for state in "sp"]
    body = graph(nodes, inputs, f"{y}g {y}n {y}q {y}r")
    outputs = " ".join(g.random.sample([y, f"{y}x", f"{y}y"], 3))
    return [*_trips(g, f"{y}k"), node("Loop", f"{y}k {g.constant(True, bool)} {x} {x}", outputs, body=body)]


def scan(g, x, y):
    axis = g.axis(x)
    need(all(0 < each.shape[axis] < 20 for each in g.values[x]))
    rows = [each.moved(lambda ends: ends.take(0, axis)) for each in g.values[x]]
    outer = g.inner(**{f"{y}s": rows})
    nodes = [*_body(outer, f"{y}s", f"{y}r", **{f"{y}e": rows}), node("Max", f"{y}s {y}e", f"{y}n")]
    body = graph(nodes, [port(y + name, g[x].dtype) for name in "se"], f"{y}n {y}r")
    options = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_input_directions": [g.flag()]}
    first = node("Gather", f"{x} {g.constant(0)}", f"{y}f", axis=axis)
    return [first, node("Scan", f"{y}f {x}", f"{y}x {y}", body=body, **options)]


MOVES = [*[branch, loop] * 3, scan]
