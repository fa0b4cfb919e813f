import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from sklearn.ensemble import ExtraTreesRegressor
from support import ENGINES, ML, check, model, node, normal, package

import onnxkiln
from onnxkiln.errors import ModelError, OperandError

COMPARISONS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
}
ORDERS = ["LEQ", "LT", "GTE", "GT"]
ROWS = {"x": ["rows", "features"]}


def split(feature, threshold, true, false, mode="LEQ", nan=0):
    """A leaf is a dictionary from target to weight."""
    return (feature, threshold, true, false, mode, nan)


def encoded(trees, prefix="target"):
    nodes, votes = [], []

    def add(tree, item, first):
        position, ident = len(nodes), len(nodes) - first
        nodes.append((tree, ident, 0, 0.0, 0, 0, "LEAF", 0))
        if isinstance(item, dict):
            votes.extend((tree, ident, target, float(weight)) for target, weight in item.items())
        else:
            feature, threshold, true, false, mode, nan = item
            children = add(tree, true, first), add(tree, false, first)
            nodes[position] = (tree, ident, feature, float(threshold), *children, f"BRANCH_{mode}", nan)
        return ident

    for tree, root in enumerate(trees):
        add(tree, root, len(nodes))
    keys = "treeids nodeids featureids values truenodeids falsenodeids modes missing_value_tracks_true"
    names = [f"nodes_{key}" for key in keys.split()]
    names += [f"{prefix}_{key}" for key in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes), *zip(*votes)])))


def regressor(trees, x, targets=1, exact=False, **changes):
    attributes = encoded(trees) | changes
    if exact:
        attributes["nodes_values_as_tensor"] = numpy_helper.from_array(
            np.array(attributes.pop("nodes_values"))
        )
    nodes = [node("TreeEnsembleRegressor", "x", domain=ML, n_targets=targets, **attributes)]
    return model(nodes, {"x": x}, shapes=ROWS), {"x": x}


def classifier(trees, x, **attributes):
    nodes = [node("TreeEnsembleClassifier", "x", "y z", domain=ML, **encoded(trees, "class"), **attributes)]
    return model(nodes, {"x": x}, "y z", shapes=ROWS), {"x": x}


def walked(trees, x, targets=1, combine=sum):
    def leaf(item, row):
        while not isinstance(item, dict):
            feature, threshold, true, false, mode, nan = item
            value = row[feature]
            item = true if (nan if value != value else COMPARISONS[mode](value, threshold)) else false
        return item

    rows = [[leaf(tree, row) for tree in trees] for row in x.tolist()]
    scores = [[combine([v[t] for v in votes if t in v] or [0]) for t in range(targets)] for votes in rows]
    return [np.array(scores, np.float32).reshape(len(x), targets)]


def grown(rng, leaves, features=4, targets=1, modes=ORDERS):
    if leaves == 1:
        return {t: rng.integers(-99, 99) / 8 for t in rng.integers(0, targets, 2).tolist()}
    left = int(rng.integers(1, leaves))
    sides = [grown(rng, count, features, targets, modes) for count in (left, leaves - left)]
    threshold = rng.integers(-4000, 4000) / 2048
    return split(int(rng.integers(features)), threshold, *sides, rng.choice(modes), int(rng.integers(2)))


def with_holes(rows, features=4, dtype=np.float32):
    x = np.round(normal(rows, features, dtype=dtype) * 2048) / 2048
    return np.where(normal(rows, features, seed=1) > 1.5, np.nan, x)


@given(
    st.integers(0, 99),
    st.lists(st.sampled_from([1, 2, 7, 64, 257]), min_size=1, max_size=11),
    st.integers(1, 5),
    st.sampled_from([0, 1, 13, 300, 512]),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([ORDERS, ORDERS, list(COMPARISONS)]),
)
def test_any_forest_agrees_with_a_plain_walk(seed, sizes, targets, rows, dtype, modes):
    rng = np.random.default_rng(seed)
    trees, x = [grown(rng, size, 4, targets, modes) for size in sizes], with_holes(rows, 4, dtype)
    check(*regressor(trees, x, targets), walked(trees, x, targets))


@pytest.mark.parametrize(
    ("count", "leaves", "features"),
    [(2, 2048, 3), (2, 2049, 3), (100, 8, 1024), (100, 8, 1025), (900, 64, 45)],
    ids=["large", "huge", "wide", "wider", "many"],
)
def test_forests_at_the_limits_of_the_kernels(count, leaves, features):
    rng = np.random.default_rng(0)
    check(*regressor([grown(rng, leaves, features) for _ in range(count)], with_holes(267, features)))


@pytest.mark.parametrize("modes", [ORDERS, list(COMPARISONS)], ids=["ordered", "all"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_comparison_is_exact_at_the_edges(modes, dtype):
    sizes = [0.0, 1.0, 1 + 1e-12, 1 - 1e-12, 0.1, 1e-60, 1e60, np.inf, np.nan]
    edges = [*sizes, *(-size for size in sizes)]
    questions = [(edge, mode, nan) for edge in edges for mode in modes for nan in (0, 1)]
    trees = [split(0, edge, {t: 1}, {t: 2}, mode, nan) for t, (edge, mode, nan) in enumerate(questions)]
    with np.errstate(over="ignore"):
        values = np.array(edges).astype(dtype)
        x = np.resize([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)], (256, 1))
    (proto, feeds), [expected] = regressor(trees, x, len(trees), exact=True), walked(trees, x, len(trees))
    check(proto, feeds, [expected])
    session = onnxkiln.InferenceSession(proto, engine="native")
    for rows, features in [(1, 1), (8, 1), (1, 1025)]:  # each way of walking
        batches = np.split(x.repeat(features, 1), 256 // rows)
        scores = [session.run(None, {"x": batch})[0] for batch in batches]
        np.testing.assert_array_equal(np.concatenate(scores), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_splits_at_zero_hold_in_a_thread_that_flushes_subnormal_numbers(dtype):
    questions = [(mode, nan) for mode in ORDERS for nan in (0, 1)]
    trees = [split(0, 0, {t: 1}, {t: 2}, mode, nan) for t, (mode, nan) in enumerate(questions)]
    sizes = np.array([0.0, np.finfo(dtype).smallest_subnormal, 1e-30, np.finfo(dtype).max, np.nan], dtype)
    x = np.resize([sizes, -sizes], (256 + 10, 1))
    (proto, feeds), [expected] = regressor(trees, x, len(trees)), walked(trees, x, len(trees))
    torch = package("torch")
    torch.set_flush_denormal(True)
    try:
        [scores] = onnxkiln.InferenceSession(proto, engine="native").run(None, feeds)
    finally:
        torch.set_flush_denormal(False)
    np.testing.assert_array_equal(scores, expected)


@pytest.mark.parametrize("cuts", [1, 31, 32, 33, 64, 65, 1000])
def test_every_rank_is_found_among_any_number_of_thresholds(cuts):
    trees = [split(0, i % cuts, {0: 0}, {0: 1}) for i in range(max(cuts, 100))]
    x = np.resize(np.arange(-1, cuts + 1, dtype=np.float32), (1024 + 100, 1))
    check(*regressor(trees, x), walked(trees, x))


def test_integer_features_are_not_rounded_to_float32():
    trees, x = [split(0, 2**24, {0: 1}, {0: 2})], np.array([[2**24], [2**24 + 1]])
    check(*regressor(trees, x), walked(trees, x))


@pytest.mark.parametrize(("name", "combine"), [("MIN", min), ("MAX", max), ("AVERAGE", lambda v: sum(v) / 3)])
def test_base_values_come_after_the_aggregate(name, combine):
    rng = np.random.default_rng(1)
    trees, x, base = [grown(rng, 5, targets=4) for _ in range(3)], with_holes(20), [1.0, 2.0, 3.0, 4.0]
    expected = walked(trees, x, 4, combine)[0] + np.float32(base)
    check(*regressor(trees, x, 4, aggregate_function=name, base_values=base), [expected])


def test_leaves_that_each_vote_for_one_of_many_targets():
    trees, x = [split(0, 0, {0: 1}, split(1, 0, {500: 2}, {999: 3}))], with_holes(9)
    check(*regressor(trees, x, 1000), walked(trees, x, 1000))


def test_nodes_may_come_in_any_order_and_be_shared():
    trees, x = [split(0, 0, split(1, 0, {0: 1}, {0: 2}), split(2, 0, {0: 3}, {0: 4}))], with_holes(30)
    attributes = encoded(trees)
    attributes["nodes_truenodeids"][4] = 1
    shared = [split(0, 0, trees[0][2], split(2, 0, trees[0][2], {0: 4}))]
    order = [3, 0, 6, 1, 5, 2, 4]
    shuffled = {key: [values[i] for i in order] for key, values in attributes.items() if "nodes_" in key}
    check(*regressor(trees, x, **shuffled), walked(shared, x))


def test_a_trained_forest_predicts_as_scikit_learn_does():
    forest = ExtraTreesRegressor(10, random_state=0).fit(normal(400, 5), normal(400, 2))

    def nested(tree, i=0):
        if tree.children_left[i] < 0:
            return dict(enumerate(tree.value[i, :, 0]))
        sides = nested(tree, tree.children_left[i]), nested(tree, tree.children_right[i])
        return split(int(tree.feature[i]), tree.threshold[i], *sides)

    trees, x = [nested(each.tree_) for each in forest.estimators_], normal(600, 5)
    expected = forest.predict(x).astype(np.float32)
    check(*regressor(trees, x, 2, exact=True, aggregate_function="AVERAGE"), [expected])


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_classifiers_transform_their_scores(transform):
    leaves = [dict(enumerate(row)) for row in ([0.1, 0.2, 0.7], [0.6, 0.0, 0.4], [0.2, 0.5, 0.3])]
    trees = [split(0, 0, leaves[0], split(1, 0, *leaves[1:]))]
    check(*classifier(trees, with_holes(12), classlabels_strings=["a", "é", "c"], post_transform=transform))


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((0.2, 0.9), {}),
        ((-1.0, 0.3), {"post_transform": "LOGISTIC"}),
        ((-1.0, 0.3), {"post_transform": "LOGISTIC", "base_values": [0.5]}),
        ((-1.0, 0.3), {"base_values": [0.5]}),
    ],
)
def test_a_binary_classifier_with_one_score_gives_two(weights, attributes):
    trees = [split(0, 0, {0: weights[0]}, {0: weights[1]})]
    check(*classifier(trees, with_holes(8), classlabels_int64s=[3, 8], **attributes))


def test_positive_weights_under_a_logistic_are_still_margins():
    trees, x = [split(0, 0, {0: 0.25}, {0: 2})], np.float32([[-1], [1]])
    expected = [np.array([8, 8]), 1 / (1 + np.exp(np.float32([[0.25, -0.25], [2, -2]])))]
    check(*classifier(trees, x, classlabels_int64s=[3, 8], post_transform="LOGISTIC"), expected)


def test_a_binary_classifier_with_two_scores_picks_the_larger():
    trees, x = [split(0, 0, {0: 0.75, 1: 0.25}, {0: 0.25, 1: 0.75})], np.float32([[-1], [1]])
    expected = [np.array([3, 8]), np.float32([[0.75, 0.25], [0.25, 0.75]])]
    check(*classifier(trees, x, classlabels_int64s=[3, 8]), expected)


def ensemble(dtype=np.float32, **changes):
    attributes = {
        "tree_roots": [0, 2],
        "nodes_featureids": [0, 1, 0],
        "nodes_modes": np.uint8([6, 0, 6]),
        "nodes_splits": np.array([0, 0.5, 0], dtype),
        "nodes_missing_value_tracks_true": [0, 0, 1],
        "nodes_truenodeids": [1, 1, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [0, 2, 0],
        "nodes_falseleafs": [1, 1, 1],
        "membership_values": np.array([7, -1, np.inf, np.nan, 2, np.nan], dtype),
        "leaf_targetids": [0, 0, 1, 1],
        "leaf_weights": np.array([1, 2, 4, 8], dtype),
        "n_targets": 2,
    } | changes
    attributes = {
        k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()
    }
    feeds = {"x": np.array([[7, 0], [-1, 1], [np.inf, 0], [2, 0], [3, 0], [np.nan, 0]], dtype)}
    return model([node("TreeEnsemble", "x", domain=ML, **attributes)], feeds, ml_opset=5, shapes=ROWS), feeds


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_set_membership(dtype):
    check(*ensemble(dtype), [np.array([[3, 0], [1, 4], [3, 0], [1, 8], [2, 0], [1, 8]], dtype)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0, 0]}, "node 0 of tree 1 is its own descendant"),
        ({"nodes_falsenodeids": [0, 9, 0, 0]}, "node 0 of tree 1 has the child 9"),
        ({"nodes_featureids": [0, -1, 0, 0]}, "node 0 of tree 1 reads feature -1"),
        ({"nodes_values": [0.0, 0.0, 0.0]}, "'nodes_values' has 3 values, not 4: node 2 of tree 1 has none"),
        ({"nodes_nodeids": [0, 0, 1, 1]}, "node 1 of tree 1 is defined twice"),
        (
            {"nodes_modes": ["LEAF", "BRANCH", "LEAF", "LEAF"]},
            "node 0 of tree 1 has the unknown mode 'BRANCH'",
        ),
        ({"target_nodeids": [0, 1, 5]}, "node 5 of tree 1 has a vote, but is not among the nodes"),
        ({"target_ids": [0, 0, 1]}, "node 2 of tree 1 votes for target 1, of 1"),
        (
            {"target_weights": [1.0] * 4},
            "'target_weights' has 4 values, not 3: they go on past node 2 of tree 1",
        ),
        ({"base_values": [1.0, 2.0]}, "'base_values' has 2 values"),
    ],
)
def test_a_malformed_forest_is_refused_by_tree_and_node(changes, message):
    proto, _ = regressor([{0: 1}, split(0, 0, {0: 1}, {0: 2})], normal(1, 1), **changes)
    with pytest.raises(ModelError, match=message):
        onnxkiln.InferenceSession(proto, engine="numpy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_trueleafs": [0, 0, 1]}, "node 1 of tree 0 is its own descendant"),
        ({"nodes_truenodeids": [1, 1, 4]}, "node 2 of tree 1 has the child 4"),
        ({"nodes_falseleafs": [1, 1]}, "node 2 of tree 1 has none"),
        ({"tree_roots": [0, 3]}, "tree 1 starts at node 3"),
        ({"membership_values": np.float32([1, np.nan])}, "has 1 sets, for 2 nodes"),
        ({"leaf_targetids": [0, 0, 1, 2]}, "leaf 3 votes for target 2, of 2"),
    ],
)
def test_a_malformed_positional_forest_is_refused_by_tree_and_node(changes, message):
    with pytest.raises(ModelError, match=message):
        onnxkiln.InferenceSession(ensemble(**changes)[0], engine="numpy")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_feature_past_the_inputs_width_is_refused(engine):
    proto, feeds = regressor([{0: 1}, split(3, 0, {0: 1}, {0: 2})], normal(2, 3))
    with pytest.raises(OperandError, match="node 0 of tree 1 reads feature 3, but the input has 3"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)
