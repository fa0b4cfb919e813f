"""How much rounding can change a value, found by running its nodes with far larger errors.

The errors go one way in one run and the opposite way in another. So an element that is close to a step of
Floor, or to a tie of ArgMax, crosses it in one of them, and the generator drops that node.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnxkiln import dtypes
from onnxkiln import tensor as tn
from onnxkiln.interpret import Walker
from onnxkiln.tensor import trace

SIGNS = (0, 1, -1)
_EXACT = """Abs Ceil CenterCropPad Clip Compress Concat ConstantOfShape DepthToSpace Expand EyeLike
    Flatten Floor Gather GatherElements GatherND GlobalMaxPool Hardmax Identity If Loop Max MaxPool Min
    Neg OneHot Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Round Scan Sign Slice SpaceToDepth
    Split Squeeze Tile TopK Transpose Trilu Unique Unsqueeze Where SequenceAt ConcatFromSequence"""
EXACT = frozenset(_EXACT.split())


@dataclass
class Watcher(Walker):
    """Each node's results, in bodies too, pass through a function."""

    after: Callable

    def step(self, node, scope):
        results = super().step(node, scope)
        if trace.current() is not None or not all(isinstance(y, tn.Tensor) for y in results):
            return results
        inputs = [scope[x].numpy() for x in node.inputs if x and isinstance(scope[x], tn.Tensor)]
        return [tn.constant(y) for y in self.after(node, inputs, [y.numpy() for y in results])]

    def on(self, graph, arrays):
        with np.errstate(all="ignore"):
            return [y.numpy() for y in self.run(graph, [tn.constant(x) for x in arrays])]


def outcomes(graph, operands, seed):
    """The graph's only output, for each of `SIGNS` and its operands."""
    return [_erring(sign, seed).on(graph, arrays)[0] for sign, arrays in zip(SIGNS, operands)]


def _erring(sign, seed):
    noise = np.random.default_rng(seed)

    def disturbed(node, inputs, y):
        if not sign or not dtypes.is_float(y.dtype) or node.op_type in EXACT:
            return y
        if node.op_type in ("Cast", "CastLike") and y.itemsize != 2:  # onnxruntime keeps halves unrounded
            return y
        error = noise.uniform(0.5, 1, y.shape) * noise.choice([-sign, sign], y.shape)
        return np.asarray(y.astype(float) + error * _error(y, *inputs)).astype(y.dtype)

    return Watcher(lambda node, inputs, results: [disturbed(node, inputs, y) for y in results])


def _error(y, *inputs):
    """Terms may cancel, so the error goes by the operands too. Some attributes have only 24 bits."""
    return max(1e-5, 2 * float(ml_dtypes.finfo(y.dtype).eps)) * _magnitude(y, *inputs)


def _magnitude(*arrays):
    return max(np.abs(x.astype(float)).max(initial=1) for x in arrays if dtypes.is_float(x.dtype))


def _spread(exact, others):
    return np.max([np.abs(each.astype(float) - exact.astype(float)).max(initial=0) for each in others])


def is_stable(exact, *others):
    if any(each.shape != exact.shape for each in others):
        return False
    if not dtypes.is_float(exact.dtype):
        return all(np.array_equal(each, exact) for each in others)
    allowed = 0.005 if exact.itemsize > 2 else 0.1
    return _magnitude(exact) < 1e3 and _spread(exact, others) <= allowed * _magnitude(exact)


def tolerance(exact, *others):
    """Zero for a value that no rounding reaches."""
    spread = _spread(exact, others) if dtypes.is_float(exact.dtype) else 0
    return spread and 2 * spread + _error(exact) * (exact.itemsize > 1)
