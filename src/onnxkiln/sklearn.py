"""An ONNX model as a scikit-learn estimator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError
from onnxkiln.frontend.source import Model
from onnxkiln.inference import infer_shapes
from onnxkiln.session import InferenceSession, signature_of, source_of
from onnxkiln.tables import frames, mapping
from onnxkiln.tables.extras import needs
from onnxkiln.tables.header import Header
from onnxkiln.tables.job import Job, Plan
from onnxkiln.tables.predictor import Output, Predictor, class_labels, producer

with needs("sklearn"):
    import pyarrow as pa
    from sklearn import base, metrics, utils
    from sklearn.utils.metaestimators import available_if

__all__ = ["OnnxEstimator"]

_Scale = Literal["probability", "logit", "unknown"]

_RELAYS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_CHOICES = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round")
"""Operators whose result is the position of a class."""


@dataclass(frozen=True)
class _Roles:
    """What a model's outputs mean. One with neither labels nor probabilities is no classifier."""

    session: InferenceSession
    features: Output
    label: Output | None
    probabilities: Output | None
    classes: Array | None
    """In the order of the model's columns."""
    own_labels: Sequence[Any] | None = None
    """What the label output calls each of `classes`, if they were given and rename its values."""
    scale: _Scale = "unknown"
    """What `probabilities` really holds."""


class OnnxEstimator(base.TransformerMixin, base.BaseEstimator):  # type: ignore[misc]
    """A trained model, or an `InferenceSession`, as a classifier, a regressor or a transformer.

    `output_name` is the value that `transform` gives, and that a regressor predicts. `classes` names the
    model's classes, in the order of its columns.
    """

    def __init__(
        self, model: Model, *, output_name: str | None = None, classes: Sequence[Any] | None = None
    ) -> None:
        self.model, self.output_name, self.classes = model, output_name, classes

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("model", "output_name", "classes"):
            self.__dict__.pop("_roles", None)
        super().__setattr__(name, value)

    @cached_property
    def _roles(self) -> _Roles:
        session = self.model if isinstance(self.model, InferenceSession) else InferenceSession(self.model)
        return _roles(session, self.output_name, self.classes)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns nothing but which columns feed the model, so that later they may come in any order."""
        self._columns: Sequence[str] = ()
        utils.validation.validate_data(self, X, skip_check_array=True)
        frame, plan = self._planned(X, self._roles.features)
        if frames.kind_of(X):
            self._columns = sorted(
                plan.features, key={n: i for i, n in enumerate(frame.header.names)}.__getitem__
            )
        return self

    @property
    def classes_(self) -> Array:
        if self._roles.classes is None:
            raise AttributeError("the model names no classes; if it is a classifier, give them as `classes`")
        return np.sort(self._roles.classes)

    def predict(self, X: Any) -> Array:
        roles = self._roles
        if roles.label is None and roles.probabilities is not None:
            scores = self._matrix(X, roles.probabilities)
            if scores.shape[1] == 1 and roles.classes is not None and len(roles.classes) == 2:
                return np.asarray(roles.classes[_is_second_class(scores[:, 0], roles).astype(int)])
            return np.asarray(self.classes_[self._by_class(scores).argmax(1)])
        y = self._matrix(X, roles.label or roles.features)
        if roles.classes is not None:
            own = roles.own_labels or roles.classes.tolist()
            positions = {label: n for n, label in enumerate(own)}
            labels = y.ravel().tolist()
            if not set(labels) <= positions.keys():
                raise InputError(f"the model gave labels outside {own}; name them all with `classes`")
            if roles.own_labels:
                y = roles.classes[list(map(positions.__getitem__, labels))].reshape(y.shape)
        return y[:, 0] if y.shape[1] == 1 else y

    @available_if(lambda self: self._roles.probabilities is not None)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        roles = self._roles
        assert roles.probabilities is not None
        scores = self._matrix(X, roles.probabilities)
        _require_probabilities(scores)
        # Logits may all fall between 0 and 1 by chance.
        if roles.scale == "logit" and (scores.shape[1] == 1 or not np.allclose(scores.sum(1), 1, atol=1e-3)):
            raise InputError(
                f"{roles.probabilities.name!r} is a logit, which is no probability; use transform"
            )
        return self._by_class(scores)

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

    def _by_class(self, scores: Array) -> Array:
        output, classes = self._roles.probabilities, self._roles.classes
        assert output is not None
        assert classes is not None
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
            frame = frames.frame_of(X)
            by_name = len(predictor.inputs) > 1 or mapping.is_by_name(predictor, frame.header)
            columns = () if by_name else getattr(self, "_columns", ())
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
        rows = frames.arrow_array("X", matrix.ravel())
        for length in reversed(array.shape[1:]):
            rows = pa.FixedSizeListArray.from_arrays(rows, length)
        return frames.Frame(Header(["X"], ["X"]), len(matrix), lambda _: rows)
    header = Header([str(n) for n in range(matrix.shape[1])])
    return frames.Frame(header, len(matrix), lambda name: frames.arrow_array(name, matrix[:, int(name)]))


def _outside_unit_range(scores: Array) -> Array:
    return np.asarray(scores[(scores < -1e-4) | (scores > 1 + 1e-4)])


def _require_probabilities(scores: Array) -> None:
    if (outside := _outside_unit_range(scores)).size:
        raise InputError(f"the model gave the score {outside[0]}, which is no probability; use transform")


def _is_second_class(scores: Array, roles: _Roles) -> Array:
    """A single score is cut at 0.5 if it is a probability, and at 0 if it is a logit."""
    if roles.scale == "probability":
        _require_probabilities(scores)
        return scores > 0.5
    is_logit = roles.scale == "logit" or _outside_unit_range(scores).size
    if not is_logit and (unclear := scores[(scores > 0) & (scores <= 0.5)]).size:
        raise InputError(
            f"the score {unclear[0]} means the first class if it is a probability, and the second if it is a "
            "logit. Put 'prob' or 'logit' in the name of the model's output, or use transform"
        )
    return scores > 0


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
    listed = (probabilities and probabilities.classes) or (label and _labels(session, label)) or None
    own_labels = None
    if classes is None:
        classes = listed
    elif label is not None:
        own_labels = _own_labels(session, label, listed, np.asarray(classes))
    if classes is None and probabilities is not None:
        classes = range(max(2, _width(session, probabilities)))
    scale = "unknown" if probabilities is None else _scale(session, probabilities)
    return _Roles(
        session,
        features,
        label,
        probabilities,
        None if classes is None else np.array(classes),
        own_labels,
        scale,
    )


def _own_labels(
    session: InferenceSession, label: Output, listed: Sequence[Any] | None, classes: Array
) -> list[Any] | None:
    """The values of the label that `classes` stands for, or None if it holds those values themselves."""
    if listed is not None:
        if len(listed) != len(classes):
            raise InputError(f"`classes` has {len(classes)} names, for the model's classes {list(listed)}")
        return list(listed)
    node = producer(source_of(session).graph, label.value, _RELAYS)
    dtype = next(port.type for port in signature_of(session).outputs if port.name == label.name)
    names_numbers = dtype != dtypes.STRING and classes.dtype.kind in "OSU"
    return list(range(len(classes))) if names_numbers or (node and node.op_type in _CHOICES) else None


def _scale(session: InferenceSession, output: Output) -> _Scale:
    """By the node that computes an output, or by its name."""
    graph, name = source_of(session).graph, output.name.lower()
    node = producer(graph, output.value, _RELAYS)
    kinds = (node.op_type, node.attributes.get("post_transform")) if node else ()
    if {"Sigmoid", "HardSigmoid", "Softmax", "LOGISTIC", "SOFTMAX"}.intersection(kinds):
        return "probability"
    if "logit" in name or "prob" in name:
        return "logit" if "logit" in name else "probability"
    terms = [producer(graph, x, _RELAYS) for x in node.inputs] if node and node.op_type == "Add" else [node]
    return "logit" if any(term and term.op_type in _PRODUCTS for term in terms) else "unknown"


def _labels(session: InferenceSession, label: Output) -> list[Any] | None:
    """A classifier node lists its classes; converters of other models look them up in a constant."""
    graph = source_of(session).graph
    node = producer(graph, label.value)
    if node is None:
        return None
    if node.op_type in ("ArrayFeatureExtractor", "Gather") and node.inputs[0] in graph.initializers:
        return list(np.ravel(graph.initializers[node.inputs[0]]).tolist())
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
