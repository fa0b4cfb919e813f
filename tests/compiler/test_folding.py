"""Large constants stay lazy until they are stored, and folding keeps to its budget."""

import numpy as np
from compiler.stages import after, printed
from onnx import TensorProto
from support import check, model, node, normal

from onnxkiln.base import limits
from onnxkiln.ir import constants
from onnxkiln.ir.elementwise import Cast

X, W = {"x": normal(40, 48)}, normal(40, 48, dtype=np.float16)
WIDENED = model(
    [node("Cast", "w", "wide", to=TensorProto.FLOAT), node("Mul", "x wide")], X, constants={"w": W}
)


def test_no_pass_computes_a_large_weight(monkeypatch):
    monkeypatch.delattr(Cast, "compute")
    assert after("memory", WIDENED).steps
    assert "@1: float[40, 48] = lazy Cast(@0)" in printed("fold", WIDENED)


def test_what_the_budget_cannot_pay_for_is_computed_in_each_run(monkeypatch):
    monkeypatch.setattr(limits, "MOST_FOLDED_GROWTH", -3 * W.nbytes)
    text = printed("fold", WIDENED)
    assert "lazy" not in text and "%1: float[40, 48] = Cast(@0)" in text
    check(WIDENED, X, [X["x"] * W.astype(np.float32)], atol=1e-4)


def test_what_weights_share_is_computed_once(monkeypatch):
    nodes = [
        node("Cast", "w", "wide", to=TensorProto.FLOAT),
        node("Exp", "wide", "a"),
        node("Neg", "wide", "b"),
    ]
    weights = after("fold", model(nodes, {}, "a b", {"w": W})).results
    casts, compute = [], Cast.compute
    monkeypatch.setattr(Cast, "compute", lambda *args: casts.append(args) or compute(*args))
    a, b = constants.evaluate_each(weights)
    assert len(casts) == 1
    assert np.array_equal(a, np.exp(W.astype(np.float32))) and np.array_equal(b, -W)
