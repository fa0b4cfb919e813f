"""An ONNX model as a scikit-learn estimator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from onnxkiln import dtypes
from onnxkiln.dtypes import Array
from onnxkiln.errors import InputError
from onnxkiln.inference import infer_shapes
from onnxkiln.session import InferenceSession, signature_of, source_of
from onnxkiln.source import Model
from onnxkiln.tables import frames
from onnxkiln.tables.extras import needs
from onnxkiln.tables.job import Job, Plan
from onnxkiln.tables.mapping import Header
from onnxkiln.tables.predictor import Output, Predictor, class_labels, producer

with needs("sklearn"):
    import pyarrow as pa
    from sklearn import base, metrics, utils
    from sklearn.utils.metaestimators import available_if

__all__ = ["OnnxEstimator"]


@dataclass(frozen=True)
class _Roles:
    """What a model's outputs mean. One with neither labels nor probabilities is no classifier."""

    session: InferenceSession
    features: Output
    label: Output | None
    probabilities: Output | None
    classes: Array | None
    """In the order of the model's columns."""


class OnnxEstimator(base.TransformerMixin, base.BaseEstimator):  # type: ignore[misc]
    """A trained model, or an `InferenceSession`, as a classifier, a regressor or a transformer.

    `output_name` is the value that `transform` gives, and that a regressor predicts. `classes` names the
    columns of probabilities, for a model that does not.
    """

    def __init__(
        self, model: Model, *, output_name: str | None = None, classes: Sequence[Any] | None = None
    ) -> None:
        self.model, self.output_name, self.classes = model, output_name, classes

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("model", "output_name", "classes"):
            for stale in ("_roles", "_columns"):
                self.__dict__.pop(stale, None)
        super().__setattr__(name, value)

    @cached_property
    def _roles(self) -> _Roles:
        session = self.model if isinstance(self.model, InferenceSession) else InferenceSession(self.model)
        return _roles(session, self.output_name, self.classes)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns nothing but which columns feed the model, so that later they may come in any order."""
        self._columns: Sequence[str] = ()
        utils.validation.validate_data(self, X, skip_check_array=True)
        _, plan = self._planned(X, self._roles.features)
        if frames.kind_of(X):
            self._columns = plan.features
        return self

    @property
    def classes_(self) -> Array:
        if self._roles.classes is None:
            raise AttributeError("the model names no classes; if it is a classifier, give them as `classes`")
        return np.sort(self._roles.classes)

    def predict(self, X: Any) -> Array:
        roles = self._roles
        if roles.label is None and roles.probabilities is not None:
            return np.asarray(self.classes_[self._scores(X).argmax(1)])
        y = self._matrix(X, roles.label or roles.features)
        if roles.classes is not None and not set(y.ravel().tolist()) <= set(roles.classes.tolist()):
            raise InputError(f"the model gave labels outside {self.classes_}; name them all with `classes`")
        return y[:, 0] if y.shape[1] == 1 else y

    @available_if(lambda self: self._roles.probabilities is not None)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        scores = self._scores(X)
        if (outside := scores[(scores < -1e-4) | (scores > 1 + 1e-4)]).size:
            raise InputError(f"the model gave the score {outside[0]}, which is no probability; use transform")
        return scores

    def transform(self, X: Any) -> Array:
        return self._matrix(X, self._roles.features)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy for a classifier, and otherwise R squared."""
        metric = metrics.accuracy_score if base.is_classifier(self) else metrics.r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        output = self._roles.features
        width = _width(self._roles.session, output)
        names = [f"{output.name}_{suffix}" for suffix in output.classes or range(width)]
        return np.array([output.name] if width == 1 and not output.classes else names, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        if self._roles.label or self._roles.probabilities:
            tags.estimator_type, tags.classifier_tags = "classifier", utils.ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", utils.RegressorTags()
        return tags

    def _scores(self, X: Any) -> Array:
        output, classes = self._roles.probabilities, self._roles.classes
        assert output is not None
        assert classes is not None
        scores = self._matrix(X, output)
        if scores.shape[1] == 1 and len(classes) == 2:
            scores = np.hstack([1 - scores, scores])
        if scores.shape[1] != len(classes):
            raise InputError(f"{output.name!r} has {scores.shape[1]} columns, for {len(classes)} classes")
        return scores[:, np.argsort(classes)]  # scikit-learn's metrics take the classes to be sorted

    def _matrix(self, X: Any, output: Output) -> Array:
        frame, plan = self._planned(X, output)
        (y,) = frame.results(plan)
        return y.reshape(len(y), math.prod(y.shape[1:]))

    def _planned(self, X: Any, output: Output) -> tuple[frames.Frame, Plan]:
        predictor = Predictor(self._roles.session, [output])
        if frames.kind_of(X):
            frame, columns = frames.frame_of(X), getattr(self, "_columns", ())
        else:
            frame = _numbered(X, whole=len(predictor.inputs) == 1)
            columns = frame.header.names
        return frame, Plan(Job(predictor, columns=columns), frame.header)


def _numbered(X: Any, *, whole: bool) -> frames.Frame:
    """An array as a table. For a single input it is one column of lists, which needs no transposing."""
    array = X.toarray() if hasattr(X, "toarray") else np.asarray(X, object if isinstance(X, list) else None)
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise InputError(f"X is a {type(X).__name__} of shape {array.shape}; expected rows of values")
    matrix = array.reshape(len(array), math.prod(array.shape[1:]))
    if whole:
        rows = pa.FixedSizeListArray.from_arrays(frames.arrow_array("X", matrix.ravel()), matrix.shape[1])
        return frames.Frame(Header(["X"], ["X"]), len(matrix), lambda _: rows)
    header = Header([str(n) for n in range(matrix.shape[1])])
    return frames.Frame(header, len(matrix), lambda name: frames.arrow_array(name, matrix[:, int(name)]))


def _roles(session: InferenceSession, name: str | None, classes: Sequence[Any] | None) -> _Roles:
    outputs = Predictor.of(session).outputs
    labels = [
        y
        for y, port in zip(outputs, signature_of(session).outputs)
        if "label" in y.name.lower() and isinstance(port.type, np.dtype) and not dtypes.is_float(port.type)
    ]
    others = [y for y in outputs if y not in labels]
    likely = [y for y in others if y.classes or "prob" in y.name.lower()]
    label = next(iter(labels), None)
    probabilities = next(iter(likely or (others if classes is not None else ())), None)
    features = Predictor.of(session, [name]).outputs[0] if name else probabilities or (others or labels)[0]
    if classes is None and probabilities is not None:
        classes = probabilities.classes
    if classes is None and label is not None:
        classes = _labels(session, label)
    if classes is None and probabilities is not None:
        classes = range(max(2, _width(session, probabilities)))
    return _Roles(session, features, label, probabilities, None if classes is None else np.array(classes))


def _labels(session: InferenceSession, label: Output) -> list[Any] | None:
    """A classifier node lists its classes; converters of other models look them up in a constant."""
    graph = source_of(session).graph
    node = producer(graph, label.value)
    if node is None:
        return None
    if node.op_type in ("ArrayFeatureExtractor", "Gather") and node.inputs[0] in graph.initializers:
        return list(graph.initializers[node.inputs[0]].ravel().tolist())
    return class_labels(node)


def _width(session: InferenceSession, output: Output) -> int:
    if output.classes:
        return len(output.classes)
    declared = next((y.shape for y in session.get_outputs() if y.name == output.name), None)
    if declared and all(isinstance(n, int) for n in declared[1:]):
        return math.prod(int(n or 0) for n in declared[1:])
    shape = infer_shapes(source_of(session)).get(output.value)
    if not shape or not all(isinstance(n, int) for n in shape[1:]):
        raise InputError(
            f"the number of columns of {output.name!r} depends on the data; expected a fixed one"
        )
    return math.prod(n for n in shape[1:] if isinstance(n, int))
