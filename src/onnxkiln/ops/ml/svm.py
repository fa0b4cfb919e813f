"""Support vector machines, laid out as libsvm does."""

from collections.abc import Sequence

import numpy as np

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT64, Array
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError
from onnxkiln.ops.ml.attributes import Floats, Ints, Strings, matrix, one_of, sized
from onnxkiln.ops.ml.scores import both_classes, dot, finished, label_at, real, require_width, rows_of
from onnxkiln.ops.registry import ML, choice, op
from onnxkiln.tensor import Tensor

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")

# Squared distances and decisions are sums of terms that cancel. Beyond these sizes they need float64.
_LARGEST_FLOAT32_EXPONENT = 64
_LARGEST_FLOAT32_WEIGHTS = 2**14


def _radial(x: Tensor, vectors: Array, gamma: float) -> Tensor:
    """`exp(-gamma * |x - v|^2)`, with the square multiplied out around the vectors' centre."""
    require_width(x, vectors.shape[1])
    centre = vectors.mean(0).astype(x.dtype)
    vectors = vectors - centre
    lengths = gamma * np.square(vectors).sum(1)
    wide = tn.cast(x, FLOAT64) if lengths.max() > _LARGEST_FLOAT32_EXPONENT else x
    wide = wide - tn.constant(centre, wide.dtype)
    own = gamma * tn.reduce_sum(wide * wide, 1, keepdims=True)
    exponent = dot(wide, 2 * gamma * vectors) - tn.constant(lengths, wide.dtype) - own
    return tn.exp(tn.cast(tn.where(tn.is_inf(own), -own, exponent), x.dtype))


def _raised(x: Tensor, degree: float) -> Tensor:
    if degree not in range(1, 9):
        return tn.power(x, degree)
    return x if degree == 1 else _raised(x, degree - 1) * x


def _decisions(x: Tensor, vectors: Array, weights: Array, kernel: str, parameters: Floats) -> Tensor:
    """For each row of `weights`, the weighted sum of the kernel between `x` and the support vectors."""
    gamma, coef0, degree = sized("kernel_params", parameters or (0, 0, 0), 3).tolist()
    if kernel == "LINEAR":
        return dot(x, weights @ vectors)
    wide = tn.cast(x, FLOAT64) if np.abs(weights).sum(1).max() > _LARGEST_FLOAT32_WEIGHTS else x
    if kernel == "RBF":
        similarities = _radial(wide, vectors, gamma)
    else:
        products = dot(wide, gamma * vectors) + coef0
        similarities = _raised(products, degree) if kernel == "POLY" else tn.tanh(products)
    return tn.cast(dot(similarities, weights), x.dtype)


@op("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    choice("kernel_type", kernel_type, *_KERNELS)
    x = real(rows_of(x))
    if n_supports:
        vectors = matrix("support_vectors", support_vectors, n_supports)
        weights = sized("coefficients", coefficients, n_supports)[None]
        scores = _decisions(x, vectors, weights, kernel_type, kernel_params)
    else:
        scores = dot(x, matrix("coefficients", coefficients, 1))
    scores += tn.constant(sized("rho", rho, 1), x.dtype)
    if one_class:
        scores = tn.where(scores > 0, tn.constant(1, x.dtype), -1)
    return finished(scores, post_transform)


def _pair_weights(coefficients: Floats, counts: Ints) -> Array:
    """[pairs of classes, vectors]. A vector has one coefficient against each class but its own."""
    classes, total = len(counts), sum(counts)
    table = sized("coefficients", coefficients, (classes - 1) * total).reshape(classes - 1, total)
    owners = np.repeat(np.arange(classes), counts)
    first, second = np.triu_indices(classes, 1)
    of_first, of_second = owners == first[:, None], owners == second[:, None]
    return np.where(of_first, table[second - 1], np.where(of_second, table[first], 0))


def _elected(decisions: Tensor, classes: int) -> Tensor:
    """The class that wins the most pairs. A positive decision is a win for the pair's first class."""
    first, second = (np.eye(classes)[:, side] for side in np.triu_indices(classes, 1))
    wins = tn.cast(decisions > 0, decisions.dtype)
    return tn.argmax(dot(wins, first - second) + tn.constant(second.sum(1), wins.dtype), 1)


def _coupling_matrix(pairwise: Tensor, classes: int) -> Tensor:
    """[classes, classes, rows], from the chance that each pair's first class beats its second."""
    pairs = np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    chance = tn.gather(tn.transpose(pairwise, [1, 0]), [tn.constant(pairs + pairs.T)])
    upper = tn.constant(~np.tri(classes, dtype=bool)[:, :, None])
    diagonal = tn.constant(np.eye(classes, dtype=bool)[:, :, None])
    losing = tn.where(diagonal, 0, tn.where(upper, 1 - chance, chance))
    return tn.where(diagonal, tn.reduce_sum(losing * losing, 1, keepdims=True), chance * (chance - 1))


def _coupled(pairwise: Tensor, classes: int) -> Tensor:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    libsvm's descent stops early, so to match it each row must stop after the same step.
    """
    q = _coupling_matrix(pairwise, classes)

    def sweep(_: Size, states: list[Tensor]) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        (p,) = states
        qp = tn.reduce_sum(q * p, 1)
        unsettled = tn.reduce_max(abs(qp - tn.reduce_sum(p * qp, 0)), 0) >= 0.005 / classes

        def adjust(i: Size, states: list[Tensor]) -> tuple[None, Sequence[Tensor], Sequence[Tensor]]:
            (p, qp), q_i = states, tn.at(q, 0, i)
            step = tn.where(unsettled, (tn.reduce_sum(p * qp, 0) - tn.at(qp, 0, i)) / tn.at(q_i, 0, i), 0)
            p = tn.where(tn.equal(tn.unsqueeze(tn.iota(classes), 1), i), p + step, p)
            return None, [p / (1 + step), (qp + step * q_i) / (1 + step)], []

        return tn.reduce_max(unsettled), tn.loop(classes, None, [p, qp], adjust)[0][:1], []

    even = tn.full([classes, pairwise.shape[0]], 1 / classes, pairwise.dtype)
    (p,), _ = tn.loop(max(100, classes), None, [even], sweep)
    return tn.transpose(p, [1, 0])


@op("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    choice("kernel_type", kernel_type, *_KERNELS)
    x = real(rows_of(x))
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):  # a linear model, with a row of coefficients for each class
        if prob_a or prob_b:
            raise ModelError("'prob_a' and 'prob_b' need support vectors, and it has none")
        scores = dot(x, matrix("coefficients", coefficients, classes))
        scores += tn.constant(sized("rho", rho, 1, classes), x.dtype)
        return label_at(labels, tn.argmax(scores, 1)), finished(scores, post_transform)
    if len(vectors_per_class) != classes or classes < 2 or min(vectors_per_class) < 0:
        raise ModelError(f"the attribute 'vectors_per_class' is {vectors_per_class}, for {classes} classes")

    def per_pair(name: str, values: Floats) -> Tensor:
        return tn.constant(sized(name, values, classes * (classes - 1) // 2), x.dtype)

    vectors = matrix("support_vectors", support_vectors, sum(vectors_per_class))
    weights = _pair_weights(coefficients, vectors_per_class)
    decisions = _decisions(x, vectors, weights, kernel_type, kernel_params) + per_pair("rho", rho)
    if prob_a or prob_b:
        pairwise = tn.sigmoid(-(decisions * per_pair("prob_a", prob_a) + per_pair("prob_b", prob_b)))
        scores = _coupled(tn.clip(pairwise, 1e-7, 1 - 1e-7), classes)
    else:
        scores = both_classes(decisions) if classes == 2 else decisions
    return label_at(labels, _elected(decisions, classes)), finished(scores, post_transform)
