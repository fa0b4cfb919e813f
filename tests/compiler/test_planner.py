import numpy as np
import pytest
from support import assert_same, by_onnxruntime, check, graph, ints, model, node, normal

from onnxkiln import InferenceSession


@pytest.mark.parametrize("keys", [np.array([1, 1, 0, 1, 1]), np.array(["a", "a", "", "a", "a"], object)])
def test_a_check_that_rests_on_a_later_assumption_does_not_refuse_valid_input(keys):
    """The sum is assumed to be as long as x, and checked to have 4 elements. But x broadcasts."""
    feeds = {"x": ints(7), "keys": keys}
    nodes = [
        node("Equal", "keys key", "found"),
        node("NonZero", "found", "where"),
        node("Add", "x where", "sum"),
        node("Reshape", "sum square"),
    ]
    constants = {"key": keys[:1], "square": ints(2, 2)}
    proto = model(nodes, feeds, constants=constants, shapes={"x": ["n"], "keys": ["m"]})
    check(proto, feeds, [np.array([[7, 8], [10, 11]])])


@pytest.mark.parametrize("outputs", ["y", "swapped y", "y flat swapped", "negated flat y"])
def test_a_reshaped_result_of_a_routine_may_be_several_outputs(outputs):
    feeds = {"x": normal(3, 256, 1)}
    nodes = [
        node("DFT", "x"),
        node("Transpose", "y", "swapped"),
        node("Flatten", "y", "flat"),
        node("Neg", "y", "negated"),
    ]
    check(model(nodes, feeds, outputs, shapes={"x": ["n", 256, 1]}), feeds, atol=1e-4)


@pytest.mark.parametrize("outputs", ["y z", "flat y", "negated z y"])
@pytest.mark.parametrize("condition", [True, False])
def test_the_results_of_a_branch_may_be_outputs_and_be_read_again(outputs, condition):
    feeds = {"c": np.array(condition), "x": normal(3, 2, 19)}
    then = graph([node("Abs", "x", "a"), node("Identity", "a", "b")], outputs="a b")
    otherwise = graph([node("Identity", "x", "d"), node("Exp", "x", "e")], outputs="d e")
    nodes = [
        node("If", "c", "y z", then_branch=then, else_branch=otherwise),
        node("Flatten", "y", "flat"),
        node("Neg", "z", "negated"),
    ]
    check(model(nodes, feeds, outputs, shapes={"x": ["n", 2, 19]}), feeds)


@pytest.mark.parametrize("outputs", ["y", "total flat y same"])
def test_large_outputs_of_a_size_that_depends_on_data_outlive_later_runs(outputs):
    feeds = {"x": normal(900, 1024), "keep": np.ones(900, bool)}
    nodes = [
        node("Compress", "x keep", axis=0),
        node("Identity", "y", "same"),
        node("Flatten", "y", "flat", axis=0),
        node("ReduceMax", "y", "total"),
    ]
    proto = model(nodes, feeds, outputs)
    session = InferenceSession(proto, engine="native")
    runs = [feeds | {"keep": np.arange(900) % step == 0} for step in (2, 1, 900, 3)]
    for each, results in [(each, session.run(None, each)) for each in runs]:
        assert_same(results, by_onnxruntime(proto, each))
        assert all(y.flags.owndata for y in results)
