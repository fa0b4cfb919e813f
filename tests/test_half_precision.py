"""16-bit floats stay in float32 between nodes, and are rounded at a Cast and at the outputs."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from support import check, graph, ints, model, node, normal, port

from onnxkiln.eager import Opset

LARGE = np.array([[300, -1000], [1.001, 45.3]], np.float16)
"""The squares of the first two pass float16's largest number."""
SQUARE, ROOT = node("Mul", "x x", "square"), node("Sqrt", "moved")


def exactly(proto, feeds, *expected):
    check(proto, feeds, list(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    "between",
    [
        [node("Identity", "square", "moved")],
        [node("Transpose", "square", "t"), node("Transpose", "t", "moved")],
        [node("Flatten", "square", "flat", axis=0), node("Reshape", "flat shape", "moved")],
        [node("Concat", "square x", "both", axis=0), node("Split", "both", "moved rest", num_outputs=2)],
        [node("Gather", "square rows", "moved")],
        [node("Greater", "square x", "more"), node("Where", "more square x", "moved")],
        [node("Relu", "square", "moved")],
        [node("Pow", "x two", "moved")],
        [node("MatMul", "square eye", "moved")],
        [node("Gemm", "square eye", "moved")],
        [node("Unsqueeze", "square last", "u"), node("ReduceMean", "u last", "moved", keepdims=0)],
        [node("SequenceConstruct", "square", "list"), node("ConcatFromSequence", "list", "moved", axis=0)],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_a_value_may_pass_the_largest_float16_between_nodes(between):
    constants = {"shape": ints(2, 2), "rows": ints(0, 1), "last": ints(2)}
    constants |= {"two": np.float16(2), "eye": np.eye(2, dtype=np.float16)}
    exactly(model([SQUARE, *between, ROOT], {"x": LARGE}, constants=constants), {"x": LARGE}, abs(LARGE))


def test_branches_and_loops_do_not_round():
    branches = {
        "then_branch": graph([node("Mul", "x x", "a")], outputs=[port("a", np.float16)]),
        "else_branch": graph([node("Identity", "x", "b")], outputs=[port("b", np.float16)]),
    }
    body = graph(
        [node("Identity", "go", "again"), node("Add", "total square", "more")],
        [port("i", np.int64, []), port("go", bool, []), port("total", np.float16)],
        [port("again", bool, []), port("more", np.float16)],
    )
    nodes = [node("If", "yes", "square", **branches), node("Loop", "n yes square", "moved", body=body), ROOT]
    feeds = {"x": LARGE, "yes": np.array(True), "n": np.array(3)}
    exactly(model(nodes, feeds), feeds, 2 * abs(LARGE))


def test_an_output_is_rounded_and_its_other_readers_get_it_unrounded():
    proto = model([SQUARE, node("Sqrt", "square")], {"x": LARGE}, "square y")
    with np.errstate(over="ignore"):
        exactly(proto, {"x": LARGE}, LARGE * LARGE, abs(LARGE))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_to_a_16_bit_float_rounds(dtype):
    x = np.append(normal(9), np.float32(1e5))
    nodes = [
        node("Cast", "x", "half", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
        node("Neg", "half", "negated"),
        node("Cast", "negated", to=TensorProto.FLOAT),
    ]
    with np.errstate(over="ignore"):
        exactly(model(nodes, {"x": x}), {"x": x}, -x.astype(dtype).astype(np.float32))


def test_a_cast_from_float16_takes_the_value_unrounded_as_onnxruntime_does():
    check(model([SQUARE, node("Cast", "square", to=TensorProto.FLOAT)], {"x": LARGE}), {"x": LARGE}, rtol=0)


def test_a_bit_cast_reads_the_rounded_bits():
    x = normal(9).astype(np.float16)
    proto = model([SQUARE, node("BitCast", "square", to=TensorProto.UINT16)], {"x": x}, opset=26)
    exactly(proto, {"x": x}, (x * x).view(np.uint16))


def test_eager_operators_hand_on_unrounded_results_unless_the_array_was_changed():
    op = Opset(22)
    square = op.Mul(LARGE, LARGE)
    assert square.dtype == np.float16 and np.isinf(square[0]).all()
    assert op.Sqrt(square).tolist() == abs(LARGE).tolist()
    square[:] = 4
    assert op.Sqrt(square).tolist() == [[2, 2], [2, 2]]
