"""A random graph's gradient, against differences of the graph in float64."""

import itertools

import numpy as np
from compiler.shrinking import all_work_shared
from support import normal

import onnxkiln
from onnxkiln import tensor as tn
from onnxkiln.frontend.source import read_graph
from onnxkiln.frontend.walker import Walker
from onnxkiln.frontend.widening import Widener, wide

_STEP = 1e-6
_TYPES = (np.float32, np.float64)


def trial(grower, proto):
    """Raises at a wrong gradient. Otherwise says what was judged."""
    first = grower.feed_sets[0]
    variables = [name for name, x in first.items() if x.dtype in _TYPES]
    of = next((name for name in grower.outputs if grower[name].dtype in _TYPES), None)
    if of is None or not variables:
        return "no gradient: it has no floats"
    try:
        derived = onnxkiln.gradient(proto, of=of, wrt=variables, cotangent="u")
    except onnxkiln.UnsupportedError:
        return "no gradient: a node has no derivative"
    value = _in_float64(read_graph(proto).pruned([of]))
    names = [f"{name}_grad" for name in variables]
    exact = _in_float64(read_graph(derived).pruned(names))
    with all_work_shared():
        sessions = [onnxkiln.InferenceSession(derived, engine=engine) for engine in ("numpy", "native")]
        verdicts = []
        for feeds, bounds in zip(grower.feed_sets, grower.values[of]):
            u = normal(*bounds.shape, dtype=grower[of].dtype)
            expected = exact(feeds | {"u": u})
            if not all(np.isfinite(g).all() for g in expected):
                continue
            is_smooth = _check_slope(value, feeds, u, dict(zip(variables, expected)))
            results = [session.run(names, feeds | {"u": u}) for session in sessions]
            verdicts.append(is_smooth and _check_engines(results, expected))
    return "gradient" if any(verdicts) else "no gradient: it is not smooth there"


def _in_float64(graph):
    widened = Widener(Walker().run).graph(graph)

    def run(feeds):
        inputs = [tn.constant(wide(feeds[port.name])) for port in graph.inputs]
        return [y.numpy() for y in Walker().run(widened, inputs)]

    return run


def _check_slope(value, feeds, u, gradients):
    """Along a random direction. False if the two sides differ, as they do at a kink or a jump."""
    directions = {
        name: normal(*g.shape, dtype=np.float64, seed=i + 1) for i, (name, g) in enumerate(gradients.items())
    }
    points = [
        value(feeds | {name: feeds[name].astype(np.float64) + step * d for name, d in directions.items()})[0]
        for step in (-_STEP, 0, _STEP)
    ]
    if len({y.shape for y in points}) > 1:
        return False
    left, right = (u * (b - a) / _STEP for a, b in itertools.pairwise(points))
    tolerance = 1e-4 * abs(left).sum() + 1e-8 * abs(u * points[1]).sum() + 1e-7
    if not abs(left - right).sum() <= tolerance:
        return False
    slope = sum((gradients[name] * d).sum() for name, d in directions.items())
    assert abs(slope - (left + right).sum() / 2) <= tolerance, f"the slope is {left.sum()}, not {slope}"
    return True


def _check_engines(results, expected):
    """False if float32 itself is far from float64, because rounding moved an element across a kink."""
    for eager, native, exact in zip(*results, expected):
        assert eager.shape == native.shape == exact.shape
        tolerance = 1e-3 * abs(exact).max(initial=1)
        if not (abs(eager - exact) <= tolerance / 10).all():
            return False
        assert (abs(native - exact) <= tolerance).all(), "the native engine's gradient differs"
    return True
