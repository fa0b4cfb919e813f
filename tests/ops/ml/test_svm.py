import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import SVR
from support import ML, check, model, node, normal

import onnxkiln
from onnxkiln.errors import ModelError

KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def machine(op, x, outputs="y", **attributes):
    nodes = [node(op, "x", outputs, domain=ML, **attributes)]
    return model(nodes, {"x": x}, outputs, shapes={"x": ["rows", x.shape[1]]}), {"x": x}


def classifier(counts, kernel="RBF", probabilities=False, **changes):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": counts,
        "support_vectors": normal(vectors * 3).tolist(),
        "coefficients": normal((classes - 1) * vectors, seed=1).tolist(),
        "rho": (normal(pairs) / 8).tolist(),
        "kernel_type": kernel,
        "kernel_params": [0.25, 0.5, 3.0],
    }
    if probabilities:
        attributes |= {"prob_a": normal(pairs, seed=2).tolist(), "prob_b": normal(pairs, seed=3).tolist()}
    return machine("SVMClassifier", normal(20, 3), "y z", **attributes | changes)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.sampled_from(KERNELS), st.booleans())
def test_pairs_of_classes_vote(counts, kernel, probabilities):
    check(*classifier(counts, kernel, probabilities), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("probabilities", [False, True])
def test_two_classes_give_two_columns(probabilities):
    check(*classifier([3, 4], probabilities=probabilities), atol=1e-5)


def test_a_classifier_without_support_vectors_is_linear():
    attributes = {"classlabels_strings": ["a", "b", "c"], "coefficients": normal(12).tolist(), "rho": [0.5]}
    check(*machine("SVMClassifier", normal(6, 4), "y z", kernel_params=[0.0] * 3, **attributes))


def regressor(trained, x, **more):
    return machine(
        "SVMRegressor",
        x,
        n_supports=len(trained.support_),
        support_vectors=trained.support_vectors_.ravel().tolist(),
        coefficients=trained.dual_coef_.ravel().tolist(),
        rho=trained.intercept_.tolist(),
        kernel_type=trained.kernel.upper(),
        kernel_params=[trained.gamma, trained.coef0, float(trained.degree)],
        **more,
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_regressor_predicts_as_scikit_learn_does(kernel):
    trained, x = (
        SVR(kernel=kernel.lower(), gamma=0.25, coef0=0.5).fit(normal(30, 3), normal(30)),
        normal(9, 3),
    )
    check(*regressor(trained, x), [np.float32(trained.predict(x))[:, None]], atol=2e-5)


def test_radial_kernels_keep_their_precision_on_unscaled_features():
    points = 1000 * normal(30, 3) + 5000
    trained, x = SVR(gamma=0.5).fit(points, normal(30)), points + normal(30, 3, seed=1)
    check(*regressor(trained, x), [np.float32(trained.predict(x))[:, None]], atol=1e-5)


def test_large_weights_that_cancel_keep_their_precision():
    tables = {"support_vectors": [1.0, 1 + 2**-20], "coefficients": [-(2.0**20), 2.0**20], "rho": [0.0]}
    x = normal(5, 1)
    case = machine(
        "SVMRegressor", x, n_supports=2, kernel_type="POLY", kernel_params=[1.0, 0.0, 2.0], **tables
    )
    check(*case, [2 * x * x])


def test_one_class_gives_signs():
    check(*regressor(SVR(gamma=0.5).fit(normal(30, 3), normal(30)), normal(9, 3), one_class=1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rho": [1.0]}, "'rho' has 1 values; expected 3"),
        ({"prob_a": [1.0] * 3}, "'prob_b' has 0 values"),
        ({"vectors_per_class": [3, 3]}, "for 3 classes"),
        ({"kernel_type": "CUBIC"}, "'kernel_type' is 'CUBIC'"),
    ],
)
def test_tables_that_disagree_are_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        check(*classifier([2, 2, 2], **changes), [])


def test_an_unknown_kernel_is_refused_even_without_support_vectors():
    feeds = {"x": normal(1, 2)}
    nodes = [node("SVMRegressor", "x", domain=ML, coefficients=[1.0, 1.0], rho=[0.0], kernel_type="CUBIC")]
    with pytest.raises(ModelError, match="kernel_type"):
        onnxkiln.InferenceSession(model(nodes, feeds), engine="numpy").run(None, feeds)
