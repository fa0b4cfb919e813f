"""A model's own functions mean what their bodies say, whatever names the caller has."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper
from support import check, ints

from onnxkiln import InferenceSession, OnnxkilnError

X = np.float32([1, -2, 3])
FEEDS = {"x": X}
TRUE = "c = Constant<value = bool {1}>()"


def parsed(body, *functions, opset=18):
    """The model is of opset 18, and its functions of `opset`."""
    head = f'<domain: "own", opset_import: ["": {opset}, "own": 1]>'
    main = f'<ir_version: 10, opset_import: ["": 18, "own": 1]> g (float[3] x) => (float[3] y) {{ {body} }}'
    return onnx.parser.parse_model("\n".join([main, *(f"{head} {function}" for function in functions)]))


def branch(body, constants=""):
    otherwise = "else_branch = e () => (float[3] r) { r = Neg(a) }"
    return f"{TRUE} b = If<then_branch = t () => (float[3] r) {constants} {{ {body} }}, {otherwise}>(c)"


def test_a_loops_own_input_does_not_capture_an_argument():
    body = "t (int64 i, bool go, float[3] x) => (bool on, float[3] r) { on = Identity(go) r = Add(x, a) }"
    function = (
        f"F (a) => (b) {{ {TRUE} n = Constant<value = int64 {{3}}>() b = Loop<body = {body}>(n, c, a) }}"
    )
    check(parsed("y = own.F(x)", function), FEEDS)


def test_a_branchs_own_initializer_does_not_capture_an_argument():
    body = branch("r = Add(a, w)", "<float[3] w = {10, 20, 30}>")
    check(parsed("w = Neg(x) y = own.F(w)", f"F (a) => (b) {{ {body} }}"), FEEDS)


@pytest.mark.parametrize(
    ("body", "functions", "expected"),
    [
        ("y = own.F(x)", ["F (a) => (a) { }"], X),
        ("u, v = own.F(x) y = Add(u, v)", ["F (a) => (b, b) { b = Neg(a) }"], -2 * X),
        ("y = own.F(x)", ["F (a) => (b, c) { b = Neg(a) c = Abs(a) }"], -X),
        ('"", y = own.F(x)', ["F (a) => (b, c) { b = Neg(a) c = Abs(b) }"], abs(X)),
        ("y = own.F(x)", ["F (a, low) => (b) { b = Clip(a, low) }"], X),
        ("y = own.F(x)", ["F (a) => (b) { b = Neg(x) x = Abs(a) }"], -abs(X)),
        ("v = own.F(x) y = own.F(v)", ["F (a) => (b) { v = Neg(a) b = Add(v, v) }"], 4 * X),
        (
            "y = own.G(x)",
            [f"G (a) => (b) {{ {branch('r = own.F(a)')} }}", "F (a) => (r) { r = Abs(a) }"],
            abs(X),
        ),
        (
            "y = own.G(x)",
            [
                "G <t> (a) => (b) { b = own.F<s: float = @t>(a) }",
                "F <s: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }",
            ],
            np.float32([1, -1, 3]),
        ),
    ],
)
def test_arguments_and_results_reach_their_places(body, functions, expected):
    check(parsed(body, *functions), FEEDS, [expected], engines=["numpy"])


def test_an_overload_chooses_among_functions_of_one_name():
    proto = parsed("y = own.F(x)", "F (a) => (b) { b = Neg(a) }", "F (a) => (b) { b = Abs(a) }")
    proto.graph.node[0].overload = proto.functions[1].overload = "second"
    check(proto, FEEDS, engines=["numpy"])


def test_a_function_may_import_another_opset_if_its_operators_are_the_same():
    check(parsed("y = own.F(x)", "F (a) => (b) { b = Relu(a) }", opset=14), FEEDS, engines=["numpy"])
    with pytest.raises(OnnxkilnError, match="'F' uses Softmax of opset 11"):
        InferenceSession(parsed("y = own.F(x)", "F (a) => (b) { b = Softmax(a) }", opset=11))


def test_a_model_may_have_both_functions_and_sparse_tensors():
    proto = parsed("y = own.F(x, w)", "F (a, w) => (b) { b = Add(a, w) }")
    values, indices = numpy_helper.from_array(X[:1], "w"), numpy_helper.from_array(ints(1))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    check(proto, FEEDS, engines=["numpy"])


def test_calls_may_nest_deeper_than_pythons():
    chain = [f"F{i} (a) => (b) {{ b = own.F{i + 1}(a) }}" for i in range(1100)]
    check(parsed("y = own.F0(x)", *chain, "F1100 (a) => (b) { b = Neg(a) }"), FEEDS, [-X], engines=["numpy"])


@pytest.mark.parametrize(
    ("body", "functions", "message"),
    [
        ("y = own.F(x)", ["F (a) => (b) { b = Neg(x) }"], "'x', which nothing in it defines"),
        (
            "u = own.F(x) y = Add(u, v)",
            ["F (a) => (b) { v = Neg(a) b = Neg(v) }"],
            "'v', which nothing defines",
        ),
        ("y = own.F(x)", ["F (a) => (a) { a = Neg(a) }"], "'a' a second time"),
        ("y = own.F(x, x)", ["F (a) => (b) { b = Neg(a) }"], "2 inputs; expected at most 1"),
        ("y = own.F<typo = 1>(x)", ["F (a) => (b) { b = Neg(a) }"], "attribute 'typo'"),
        ("y = own.F(x)", ["F (a) => (b) { b = Neg(a) }", "F (a) => (b) { b = Abs(a) }"], "two definitions"),
        (
            "y = own.F0(x)",
            [f"F{i} (a) => (b) {{ {branch(f'r = own.F{i + 1}(a)')} }}" for i in range(40)],
            "more than 30 deep",
        ),
    ],
)
def test_a_malformed_function_or_call_is_refused(body, functions, message):
    with pytest.raises(OnnxkilnError, match=message):
        InferenceSession(parsed(body, *functions))
