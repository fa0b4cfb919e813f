"""A batch runs in slices only where that cannot change the result."""

import numpy as np
import pytest
from support import check, graph, ints, model, node, normal, port

import onnxkiln
from onnxkiln.base.specs import declared_spec
from onnxkiln.compiler import tracing
from onnxkiln.compiler.passes.batches import independent_batch
from onnxkiln.compiler.target import this_machine
from onnxkiln.frontend.source import Source

FEEDS = {"x": normal(11, 4, 6), "shared": normal(2)}
CONSTANTS = {"w": normal(6, 6), "taps": normal(4, 4, 3), "W": normal(1, 12, 6), "R": normal(1, 12, 3)}
CONSTANTS |= {"zero": ints(0), "one": ints(1), "back": ints(-1), "far": ints(-99), "rows": ints(-1, 6)}
CONSTANTS |= {
    "whole": ints(-1, 4, 6),
    "across": ints(4, -1, 6),
    "cube": normal(1, 4, 6),
    "first": np.int64(0),
    "long": np.int64(90),
}
SWAP = {"perm": [1, 0, 2]}
NEGATED, KEPT = (graph([node(op, "h", op)], outputs=op) for op in ("Neg", "Identity"))
BODY = graph([node("Mul", "s h", "t")], [port("i", np.int64, []), port("go", bool, []), port("s")], "go t")

APART = {
    "rows": [node("Reshape", "h rows", "a"), node("MatMul", "a w", "b"), node("Reshape", "b whole")],
    "attention": [
        node("Transpose", "h", "t", perm=[0, 2, 1]),
        node("MatMul", "h t", "s"),
        node("Softmax", "s"),
    ],
    "convolution": [node("Conv", "h taps", "c", pads=[1, 1]), node("Concat", "c h", axis=2)],
    "recurrence": [
        node("Transpose", "h", "t", **SWAP),
        node("LSTM", "t W R", "_ last", hidden_size=3),
        node("Transpose", "last", **SWAP),
    ],
    "determinant": [
        node("Transpose", "h", "t", perm=[0, 2, 1]),
        node("MatMul", "h t", "s"),
        node("Det", "s"),
    ],
    "spectrum": [node("Unsqueeze", "h back", "s"), node("DFT", "s long")],
    "gather": [node("ArgMax", "h", "at", axis=1), node("Gather", "w at")],
    "checked divisor": [
        node("ArgMax", "h", "at", axis=1),
        node("Add", "at one", "n"),
        node("Div", "far n"),
    ],
}
TOGETHER = {
    "mean": [node("ReduceMean", "h zero", "m"), node("Sub", "h m")],
    "softmax": [node("Softmax", "h", axis=0)],
    "spectrum across": [node("Unsqueeze", "h back", "s"), node("DFT", "s _ first")],
    "running sum": [node("CumSum", "h first")],
    "reversal": [node("Slice", "h back far zero back")],
    "shuffle": [node("Reshape", "h across", "a"), node("Transpose", "a", **SWAP)],
    "count": [node("Size", "h", "n"), node("Cast", "n", "f", to=1), node("Div", "h f")],
    "first item": [node("Gather", "h zero", "f"), node("Add", "h f")],
    "shift": [
        node("Slice", "h zero back zero", "most"),
        node("Slice", "h back far zero back", "r"),
        node("Slice", "r zero one zero", "f"),
        node("Concat", "f most", axis=0),
    ],
    "pairs": [node("Flatten", "h", "f"), node("Gemm", "f f", "g", transB=1), node("MatMul", "g f")],
    "count by another name": [
        node("ReduceMax", "shared", "m", keepdims=0),
        node("Cast", "m", "c", to=9),
        node(
            "If", "c", "either", then_branch=KEPT, else_branch=graph([node("Neg", "cube", "k")], outputs="k")
        ),
        node("Size", "either", "n"),
        node("Cast", "n", "f", to=1),
        node("Div", "h f"),
    ],
    "truth of all items": [
        node("Greater", "h cube", "above"),
        node("ReduceMin", "above", "all", keepdims=0),
        node("Cast", "all", "n", to=7),
        node("Loop", "n _ h", body=BODY),
    ],
    "trips": [node("Size", "h", "n"), node("Loop", "n _ h", body=BODY)],
    "branch": [
        node("ReduceMax", "x", "m", keepdims=0),
        node("Cast", "m", "i", to=7),
        node("Greater", "i one", "c"),
        node("If", "c", then_branch=NEGATED, else_branch=KEPT),
    ],
}


@pytest.mark.parametrize("name", [*APART, *TOGETHER])
def test_only_items_that_never_meet_are_sliced(tiny_tiles, name):
    nodes = [node("MatMul", "x w", "p"), node("Tanh", "p", "h"), *(APART | TOGETHER)[name]]
    proto = model(nodes, FEEDS, constants=CONSTANTS, shapes={"x": ["batch", 4, 6]})
    whole = Source.of(proto).graph
    region = tracing.trace(whole, list(map(declared_spec, whole.inputs)), optimistic=True).region
    assert (independent_batch(region) is not None) == (name in APART)
    check(proto, FEEDS, atol=1e-4)


def test_working_memory_stops_growing_with_the_batch():
    nodes = [node("Conv", "x taps", "c", pads=[1, 1]), node("Conv", "c taps", pads=[1, 1])]
    feeds = {"x": normal(50_001, 4, 6)}
    proto = model(nodes, feeds, constants={"taps": CONSTANTS["taps"]}, shapes={"x": ["batch", 4, 6]})
    peak = onnxkiln.infer_sizes(proto).peak_bytes
    assert (
        peak.evaluate({"batch": 10**9}) == peak.evaluate({"batch": 10**5}) < 1.1 * this_machine().slice_bytes
    )
    check(proto, feeds, atol=1e-4)
