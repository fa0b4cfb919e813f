import pickle

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support import model, node, normal, package, port

import onnxkiln

X = normal(60, 3)
LABELS = np.array(["cat", "ant", "bee"])[X.argmax(1)]


@pytest.fixture
def wrap():
    package("pyarrow")
    from onnxkiln.sklearn import OnnxEstimator

    return OnnxEstimator


def interpreted(proto):
    return onnxkiln.InferenceSession(proto, engine="numpy")


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("kind", [LogisticRegression, GaussianNB])
def test_a_classifier_stands_in_for_the_original_in_a_pipeline(wrap, kind, zipmap):
    original = make_pipeline(StandardScaler(), kind()).fit(X, LABELS)
    estimator = wrap(interpreted(to_onnx(original[-1], X, options={"zipmap": zipmap})))
    pipeline = pickle.loads(pickle.dumps(clone(make_pipeline(StandardScaler(), estimator)).fit(X, LABELS)))
    assert is_classifier(pipeline)
    assert pipeline.classes_.tolist() == ["ant", "bee", "cat"]
    assert pipeline.predict(X).tolist() == original.predict(X).tolist()
    assert pipeline.score(X, LABELS) == original.score(X, LABELS)
    np.testing.assert_allclose(pipeline.predict_proba(X), original.predict_proba(X), atol=1e-5)
    assert cross_val_score(pipeline, X, LABELS, cv=2, scoring="roc_auc_ovr").min() > 0.9


def test_a_regressor_finds_the_columns_it_was_fitted_on(wrap):
    original, frame = LinearRegression().fit(X, X @ [1, 2, 3]), pd.DataFrame(X, columns=list("abc"))
    estimator = wrap(to_onnx(original, X)).fit(frame)
    assert is_regressor(estimator)
    assert not hasattr(estimator, "predict_proba")
    assert not hasattr(estimator, "classes_")
    for data in (frame[list("cab")], X.astype(float), X.tolist()):
        np.testing.assert_allclose(estimator.predict(data), original.predict(X), atol=1e-5)
    with pytest.raises(onnxkiln.InputError, match="2 values in a row"):
        estimator.predict(X[:, :2])


def test_a_dataframe_feeds_inputs_by_name(wrap):
    frame = pd.DataFrame({"size": X[:, 0], "kind": LABELS.astype(object)})
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    original = make_pipeline(encoder, LogisticRegression()).fit(frame, (X[:, 1] > 0) * 7)
    estimator = wrap(interpreted(to_onnx(original, frame)))
    assert estimator.classes_.tolist() == [0, 7]
    for data in (frame[["kind", "size"]].assign(other=1), frame.to_numpy()):
        np.testing.assert_allclose(estimator.predict_proba(data), original.predict_proba(frame), atol=1e-5)


def test_probabilities_alone_give_labels_and_an_inner_value_gives_features(wrap):
    nodes = [node("Relu", "x", "hidden"), node("Softmax", "x")]
    session = interpreted(model(nodes, {"x": X}, shapes={"x": ["n", 3]}))
    estimator = wrap(session, classes=["cat", "ant", "bee"])
    assert estimator.predict(X).tolist() == LABELS.tolist()
    assert estimator.classes_[estimator.predict_proba(X).argmax(1)].tolist() == LABELS.tolist()
    features = estimator.set_params(output_name="hidden").set_output(transform="pandas").fit_transform(X)
    pd.testing.assert_frame_equal(features, pd.DataFrame(X.clip(0)).add_prefix("hidden_"))


def test_scores_are_not_passed_off_as_probabilities(wrap):
    session = interpreted(model([node("Neg", "x")], {"x": X}))
    with pytest.raises(onnxkiln.InputError, match="no probability"):
        wrap(session, classes=[0, 1, 2]).predict_proba(X)


LOGITS = np.float32([[-2], [0.3], [0.7]])


def single_score(nodes, output="y"):
    constants = {"w": np.float32([[1]]), "b": np.float32([0])}
    return interpreted(model(nodes, {"x": LOGITS}, output, constants, shapes={"x": ["n", 1]}))


@pytest.mark.parametrize(
    ("nodes", "output"),
    [
        ([node("Gemm", "x w b")], "y"),
        ([node("MatMul", "x w", "h"), node("Add", "h b", "s"), node("Flatten", "s")], "y"),
        ([node("Identity", "x", "logits")], "logits"),
        ([node("Sigmoid", "x")], "y"),
    ],
)
def test_a_single_logit_is_cut_at_zero_and_a_probability_at_a_half(wrap, nodes, output):
    estimator = wrap(single_score(nodes, output), classes=["yes", "no"])
    assert estimator.predict(LOGITS).tolist() == ["yes", "no", "no"]
    assert estimator.predict(LOGITS[1:]).tolist() == ["no", "no"]


def test_a_single_score_that_may_be_either_is_refused(wrap):
    estimator = wrap(single_score([node("Identity", "x")]), classes=[0, 1])
    assert estimator.predict(LOGITS).tolist() == [0, 1, 1]
    with pytest.raises(onnxkiln.InputError, match="if it is a logit"):
        estimator.predict(LOGITS[1:])


def test_logits_between_zero_and_one_are_no_probabilities(wrap):
    with pytest.raises(onnxkiln.InputError, match="no probability"):
        wrap(single_score([node("Gemm", "x w b")]), classes=[0, 1]).predict_proba(LOGITS[1:])


@pytest.mark.parametrize("classes", [["cat", "ant", "bee"], [2, 0, 1]])
@pytest.mark.parametrize("kind", ["zipmap", "tensor", "argmax"])
def test_classes_rename_the_label_as_they_do_the_columns(wrap, kind, classes):
    original = LogisticRegression().fit(X, X.argmax(1))
    proto, positions = to_onnx(original, X, options={"zipmap": kind == "zipmap"}), original.predict(X)
    if kind == "argmax":
        nodes = [node("ArgMax", "x", "label", axis=1), node("Softmax", "x")]
        proto, positions = model(nodes, {"x": X}, [port("label", np.int64), port("y")]), X.argmax(1)
    estimator = wrap(interpreted(proto), classes=classes)
    assert estimator.predict(X).tolist() == np.array(classes)[positions].tolist()
    assert estimator.classes_[estimator.predict_proba(X).argmax(1)].tolist() == estimator.predict(X).tolist()


def test_the_fitted_columns_outlast_set_params(wrap):
    session = interpreted(model([node("Neg", "x")], {"x": X}))
    frame = pd.DataFrame(X, columns=list("abc"))
    estimator = wrap(session).fit(frame).set_params(output_name="y", model=session)
    np.testing.assert_array_equal(estimator.transform(frame[list("cab")]), -X)
    named = model([node("Sum", "p q r")], dict.fromkeys("pqr", X[:, 0]))
    with pytest.raises(onnxkiln.InputError, match="no column"):
        estimator.set_params(model=interpreted(named)).transform(frame)


def test_an_array_with_its_axes_in_another_order_is_refused(wrap):
    images = normal(5, 3, 2, 4)
    estimator = wrap(interpreted(model([node("Neg", "x")], {"x": images})))
    np.testing.assert_array_equal(estimator.transform(images), -images.reshape(5, -1))
    with pytest.raises(onnxkiln.InputError, match=r"shape \[2, 4, 3\]"):
        estimator.transform(images.transpose(0, 2, 3, 1))
