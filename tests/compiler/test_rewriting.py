"""Each rule gives the IR that it is meant to, and the same numbers; patterns match what they say."""

import numpy as np
import pytest
from compiler.stages import printed, traced
from onnx import TensorProto
from support import check, model, node, normal, symbolic

from onnxkiln import tensor as tn
from onnxkiln.compiler import target
from onnxkiln.compiler.passes.patterns import Constant, Op, apply_rules, rule
from onnxkiln.compiler.passes.rewriting import RULES
from onnxkiln.ir.elementwise import Cast, Map
from onnxkiln.ir.kernels import MatMul

X = {"x": normal(3, 40)}


def test_one_column_becomes_a_reduction():
    proto = model([node("MatMul", "x w")], X, constants={"w": normal(40, 1)})
    assert printed("rewrite", proto) == (
        "graph(%0: float[3, 40]):\n"
        "  @0: float[1, 40] = constant\n"
        "  %1: float[3, 40] = Map<op=mul>(%0, @0)\n"
        "  %2: float[3] = Reduce<op=add, axes=[1]>(%1)\n"
        "  %3: float[3, 1] = Reshape(%2)\n"
        "  return %3\n"
    )
    check(proto, X, atol=1e-5)


def test_a_depthwise_convolution_becomes_a_reduction_over_its_taps():
    feeds = {"x": normal(1, 4, 9)}
    proto = model([node("Conv", "x w", group=4)], feeds, constants={"w": normal(4, 1, 3)})
    text = printed("rewrite", proto)
    assert "Conv" not in text and "float[1, 7, 4, 1] = Reduce<op=add, axes=[2]>" in text
    check(proto, feeds, atol=1e-5)


TANH_OF_SOFTPLUS = [node("Softplus", "x", "s"), node("Tanh", "s")]


def test_a_mish_of_three_nodes_takes_one_exponential():
    proto = model([node("Softplus", "x", "s"), node("Tanh", "s", "t"), node("Mul", "x t")], X)
    assert printed("rewrite", proto) == (
        "graph(%0: float[3, 40]):\n"
        "  %1: float[3, 40] = Map<op=min>(%0, 20.)\n"
        "  %2: float[3, 40] = Map<op=exp>(%1)\n"
        "  %3: float[3, 40] = Map<op=add>(%2, 2.)\n"
        "  %4: float[3, 40] = Map<op=mul>(%2, %3)\n"
        "  %5: float[3, 40] = Map<op=add>(%4, 2.)\n"
        "  %6: float[3, 40] = Map<op=div>(%4, %5)\n"
        "  %7: float[3, 40] = Map<op=mul>(%0, %6)\n"
        "  return %7\n"
    )
    check(proto, X)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tanh_of_softplus_changes_only_in_rounding(dtype):
    info = np.finfo(dtype)
    ends = [np.nan, np.inf, -np.inf, info.max, info.min, 0.0, -0.0, -800]
    feeds = {"x": np.array([*np.linspace(-110, 110, 2001), *ends], dtype)}
    proto = model(TANH_OF_SOFTPLUS, feeds, shapes=symbolic(feeds))
    assert "log1p" not in printed("rewrite", proto)
    with np.errstate(all="ignore"):
        expected = np.tanh(np.logaddexp(0, feeds["x"].astype(np.float64))).astype(dtype)
    (y,) = check(proto, feeds, [expected], rtol=4 * info.eps, atol=info.smallest_subnormal)
    np.testing.assert_array_equal(y == 0, expected == 0)
    np.testing.assert_array_equal(y[-8:-3], [np.nan, 1, 0, 1, 0])


@pytest.mark.parametrize(("floor", "is_softplus"), [(0, True), (1, False), ([0] * 39 + [1], False)])
def test_only_a_floor_of_zero_makes_a_softplus(floor, is_softplus):
    @rule(Op(Map, "x", op="sin"))
    def lookalike(match, x):
        return tn.tanh(tn.maximum(x, tn.constant(floor, x.dtype)) + tn.log1p(tn.exp(-abs(x))))

    assert ("tanh" not in operations_after([lookalike, *RULES], [node("Sin", "x")])) == is_softplus


def operations_after(rules, nodes, constants=None):
    region = apply_rules(rules, traced(model(nodes, X, constants=constants)), target.AVX2)
    return [getattr(each.prim, "op", type(each.prim).__name__) for each in region.nodes]


def test_rules_see_their_own_results_and_dead_nodes_go():
    @rule(Op(Map, "x", op="exp"))
    def add_negations(match, x):
        return tn.expm1(-(-x))  # noqa: B002

    @rule(Op(Map, Op(Map, "x", op="neg"), op="neg"))
    def cancel_negations(match, x):
        return x

    assert operations_after([add_negations, cancel_negations], [node("Exp", "x")]) == ["expm1"]


def test_commutative_operands_match_in_either_order_and_others_do_not():
    def dropping(op):
        return rule(Op(Map, "x", Constant("c"), op=op))(lambda match, x, c: x)

    rules, constants = [dropping("add"), dropping("sub")], {"c": np.float32(2)}
    nodes = [node("Add", "c x", "a"), node("Sub", "c a", "b"), node("Sub", "b c")]
    assert operations_after(rules, nodes, constants) == ["sub"]


def test_one_name_used_twice_is_one_value():
    doubled = rule(Op(Map, "x", "x", op="add"))(lambda match, x: x * 2)
    nodes = [node("Add", "x x", "a"), node("Add", "a x")]
    assert operations_after([doubled], nodes) == ["mul", "add"]


def test_a_pattern_sees_that_a_lazy_constant_was_narrow():
    seen = []
    looking = rule(Op(MatMul, "x", Op(Cast, Constant("w"))))(lambda match, x, w: seen.append(w.dtype))
    nodes = [node("Cast", "w", "wide", to=TensorProto.FLOAT), node("MatMul", "x wide")]
    assert operations_after([looking], nodes, {"w": normal(40, 50, dtype=np.float16)}) == ["MatMul"]
    assert seen == [np.float16]


def test_one_query_reads_its_keys_in_place():
    feeds = {"q": normal(3, 1, 20), "k": normal(3, 50, 20)}
    proto = model([node("Transpose", "k", "t", perm=[0, 2, 1]), node("MatMul", "q t")], feeds)
    assert "MatMul" not in printed("rewrite", proto)
    check(proto, feeds, atol=1e-5)


def test_a_fed_table_is_packed_only_for_enough_queries():
    table = {"t": normal(50, 20)}
    proto = model([node("Gemm", "q t", transB=1)], {"q": normal(1, 20)} | table, shapes={"q": ["n", 20]})
    assert all(name in printed("lower", proto) for name in ("If", "Reduce", "Contract"))
    for rows in (0, 1, 2, 3, 70):
        check(proto, {"q": normal(rows, 20)} | table, atol=1e-5)


def test_a_large_pool_goes_one_axis_at_a_time():
    feeds = {"x": normal(2, 3, 17, 20)}
    window = {"kernel_shape": [5, 4], "strides": [2, 1], "pads": [2, 1, 1, 2]}
    for pool in (node("MaxPool", "x", dilations=[1, 2], **window), node("AveragePool", "x", **window)):
        assert printed("rewrite", model([pool], feeds)).count("Reduce<") >= 2
        check(model([pool], feeds), feeds, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "weights", "attributes"),
    [
        ((2, 40, 6, 5), (40, 1, 7, 7), {"strides": [2, 2], "pads": [3, 3, 2, 3], "group": 2}),
        ((1, 16, 33), (16, 3, 5), {"strides": [3], "dilations": [2], "output_padding": [2]}),
        ((3, 20, 9), (20, 1, 4), {"strides": [2], "output_shape": [21]}),
    ],
)
def test_a_transposed_convolution_of_few_features_adds_up_its_taps(shape, weights, attributes):
    feeds = {"x": normal(*shape)}
    proto = model([node("ConvTranspose", "x w", **attributes)], feeds, constants={"w": normal(*weights)})
    assert "overlap" in printed("rewrite", proto).lower()
    check(proto, feeds, atol=1e-4)
