"""Classification losses."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT64
from onnxkiln.ops.activations import log_softmax
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor


@op("NegativeLogLikelihoodLoss", since=12, widen=True)
def negative_log_likelihood_loss(
    log_probabilities: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    choice("reduction", reduction, "none", "sum", "mean")
    shape = log_probabilities.shape
    fits = len(shape) == labels.rank + 1 > 1 and dims.all_of(
        *map(dims.eq, labels.shape, shape[:1] + shape[2:])
    )
    tn.require(fits, "labels of shape {} do not fit scores of shape {}", labels.shape, shape)
    labels = tn.cast(labels, INT64)
    counted = tn.constant(True) if ignore_index is None else ~tn.equal(labels, ignore_index)
    labels = tn.where(counted, labels, 0)
    tn.require_all(labels >= 0, "a label is negative, and is not ignore_index")

    losses = -tn.squeeze(tn.take_along(log_probabilities, tn.unsqueeze(labels, 1), 1), 1)
    if weights is None:
        shares = tn.full(labels.shape, 1, losses.dtype)
    else:
        fits = weights.rank == 1 and dims.eq(weights.size, shape[1])
        tn.require(fits, "the weights have shape {}, but there are {} classes", weights.shape, shape[1])
        shares = tn.gather(weights, [labels])
    losses = tn.where(counted, losses * shares, 0)
    if reduction == "none":
        return losses
    total = tn.reduce_sum(losses)
    return total if reduction == "sum" else total / tn.reduce_sum(tn.where(counted, shares, 0))


@op("SoftmaxCrossEntropyLoss", since=12, widen=True)
def softmax_cross_entropy_loss(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(scores, axis=1)
    return negative_log_likelihood_loss(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    ), logs
