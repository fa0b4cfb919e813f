"""Where onnxruntime is no oracle. Each rule looks at one node as it ran, and its docstring is the reason."""

from dataclasses import dataclass, field

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.frontend.walker import Walker
from onnxkiln.tensor import Tensor, trace

_RULES = []


@dataclass
class _Watcher(Walker):
    met: set = field(default_factory=set)

    def step(self, node, scope):
        results = super().step(node, scope)
        rules = [rule for ops, rule in _RULES if node.op_type in ops]
        if rules and trace.current() is None:
            inputs = [scope[x].numpy() for x in node.inputs if isinstance(scope[x], Tensor)]
            self.met.update(rule.__name__ for rule in rules if rule(node, inputs, results[0].numpy()))
        return results


def objections(graph, feeds):
    """The names of the rules that this run meets."""
    watcher = _Watcher()
    with np.errstate(all="ignore"):
        watcher.run_on(graph, feeds.values())
    return sorted(watcher.met)


def _rule(ops):
    return lambda function: _RULES.append((ops.split(), function))


def _is_whole(x):
    return not dtypes.is_float(x.dtype) and x.dtype != bool


@_rule("Div Mod")
def overflowing_division(node, inputs, y):
    """ONNX gives no result for this, and the processor traps."""
    a, b = inputs
    return _is_whole(y) and ((a == dtypes.limits(a.dtype)[0]) & (b == -1)).any()


@_rule("Cast CastLike")
def undefined_cast(node, inputs, y):
    """ONNX gives no result for a float that is out of the integer's range."""
    x, rounded = inputs[0], np.rint if dtypes.is_narrow(y.dtype) else np.trunc
    return dtypes.is_float(x.dtype) and _is_whole(y) and (rounded(x.astype(float)) != y.astype(float)).any()


@_rule("Cast CastLike")
def tie_in_a_cast_to_four_bits(node, inputs, y):
    """ONNX rounds it to even, and onnxruntime away from zero."""
    return _is_whole(y) and dtypes.is_narrow(y.dtype) and (inputs[0].astype(float) % 1 == 0.5).any()


@_rule("ReduceSum ReduceProd ReduceMean ReduceL1 ReduceSumSquare")
def integer_total_in_doubles(node, inputs, y):
    """It rounds and saturates, where integers here wrap around. ONNX does not say which."""
    x = np.abs(inputs[0].astype(float))
    bound = {"ReduceProd": np.maximum(x, 1).prod(), "ReduceSumSquare": (x * x).sum()}.get(
        node.op_type, x.sum()
    )
    return _is_whole(y) and bound > _exact_up_to(y)


@_rule("Einsum")
def integer_total_within_einsum(node, inputs, y):
    """An axis that only one operand has is summed by its ReduceSum, as above."""
    magnitudes = (np.abs(x.astype(float)) for x in inputs)
    return _is_whole(y) and (np.einsum(node.attributes["equation"], *magnitudes) > _exact_up_to(y)).any()


@_rule("Pow")
def integer_power_in_doubles(node, inputs, y):
    """It casts the power of two doubles, which may be rounded, out of range or infinite."""
    return (
        _is_whole(y) and not (np.abs(np.power(*(x.astype(float) for x in inputs))) <= _exact_up_to(y)).all()
    )


def _exact_up_to(y):
    return min(dtypes.limits(y.dtype)[1], 2**53)
