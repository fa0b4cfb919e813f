"""Tree ensembles."""

from dataclasses import replace
from typing import Any

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT64, INT64, Array
from onnxkiln.ir.trees import Trees
from onnxkiln.ops.ml import forests
from onnxkiln.ops.ml.attributes import Ints, Strings, one_of, sized
from onnxkiln.ops.ml.forests import Attributes, Ensemble
from onnxkiln.ops.ml.scores import TRANSFORMS, both_classes, finished, label_at, real, rows_of
from onnxkiln.ops.registry import ML, choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply

_COMBINERS = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
"""In the order of TreeEnsemble's codes."""


def _aggregated(x: Tensor, ensemble: Ensemble, function: str) -> Tensor:
    choice("aggregate_function", function, *_COMBINERS)
    x = real(rows_of(x))
    message = f"{ensemble.widest} reads feature {ensemble.width - 1}, but the input has {{}} features"
    tn.require(dims.ge(x.shape[1], ensemble.width), message, x.shape[1])
    scores = apply(Trees(ensemble.forest, _COMBINERS[function]), x)
    return scores / max(len(ensemble.forest.roots), 1) if function == "AVERAGE" else scores


def _base_values(attributes: Attributes, targets: int) -> Array:
    return sized("base_values", forests.vector(attributes, "base_values", FLOAT64), 0, 1, targets)


def _shifted(scores: Tensor, base_values: Array) -> Tensor:
    return scores + tn.constant(base_values, scores.dtype) if base_values.size else scores


def _read_ensemble(*, aggregate_function: int = 1, post_transform: int = 0, **tables: Any) -> Attributes:
    choice("aggregate_function", aggregate_function, *range(len(_COMBINERS)))
    choice("post_transform", post_transform, *range(len(TRANSFORMS)))
    return {
        "ensemble": forests.from_positions(tables),
        "aggregate_function": list(_COMBINERS)[aggregate_function],
        "post_transform": list(TRANSFORMS)[post_transform],
    }


@op("TreeEnsemble", since=5, domain=ML, widen=True, prepare=_read_ensemble)
def tree_ensemble(x: Tensor, *, ensemble: Ensemble, aggregate_function: str, post_transform: str) -> Tensor:
    return TRANSFORMS[post_transform](_aggregated(x, ensemble, aggregate_function))


def _read_regressor(
    *, aggregate_function: str = "SUM", post_transform: str = "NONE", **tables: Any
) -> Attributes:
    targets = forests.target_count(tables, "target_ids")
    return {
        "ensemble": forests.from_ids(tables, "target", targets),
        "base_values": _base_values(tables, targets),
        "aggregate_function": aggregate_function,
        "post_transform": post_transform,
    }


@op("TreeEnsembleRegressor", domain=ML, prepare=_read_regressor)
def tree_ensemble_regressor(
    x: Tensor, *, ensemble: Ensemble, base_values: Array, aggregate_function: str, post_transform: str
) -> Tensor:
    return finished(_shifted(_aggregated(x, ensemble, aggregate_function), base_values), post_transform)


def _read_classifier(
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> Attributes:
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    ensemble, base_values = forests.from_ids(tables, "class", len(labels)), _base_values(tables, len(labels))
    if len(labels) == 2 and not ensemble.forest.vote_targets.any():
        # Converters write a binary model as one score, for the second class but under the first's id.
        ensemble, base_values = replace(ensemble, forest=replace(ensemble.forest, targets=1)), base_values[:1]
    return {
        "ensemble": ensemble,
        "labels": labels,
        "base_values": base_values,
        "post_transform": post_transform,
    }


@op("TreeEnsembleClassifier", domain=ML, prepare=_read_classifier)
def tree_ensemble_classifier(
    x: Tensor, *, ensemble: Ensemble, labels: Array, base_values: Array, post_transform: str
) -> tuple[Tensor, Tensor]:
    scores = _shifted(_aggregated(x, ensemble, "SUM"), base_values)
    if ensemble.forest.targets == len(labels):
        return label_at(labels, tn.argmax(scores, 1)), finished(scores, post_transform)
    # Nothing says whether a binary model's score is a probability or a margin, except its range.
    is_probability = post_transform in ("NONE", "PROBIT") and (ensemble.forest.vote_weights >= 0).all()
    winner = tn.cast(tn.flatten(scores) > (0.5 if is_probability else 0), INT64)
    scores = (
        both_classes(scores) + tn.constant([1, 0], scores.dtype) if is_probability else both_classes(scores)
    )
    return label_at(labels, winner), finished(scores, post_transform)
