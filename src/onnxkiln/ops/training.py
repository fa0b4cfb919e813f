"""The training preview: Gradient, and the optimizers."""

from collections.abc import Callable, Sequence

from onnxkiln import autodiff, dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.registry import Body, choice, op
from onnxkiln.tensor import Item, Tensor

_TRAINING = "ai.onnx.preview.training"


@op("Gradient", domain=_TRAINING)
def gradient(
    *inputs: Item, xs: Sequence[str], y: str, zs: Sequence[str] = (), body: Body
) -> tuple[Tensor, ...]:
    """`body` takes the values for `xs` and `zs`, and gives `y`. The model's reader makes it."""

    def function(variables: list[Tensor]) -> Tensor:
        return _floats(y, *body(*variables, *inputs[len(xs) :]))

    return tuple(autodiff.gradients(function, list(map(_floats, xs, inputs))))


def _floats(name: str, item: Item) -> Tensor:
    if not isinstance(item, Tensor) or not dtypes.is_float(item.dtype):
        raise OperandError(f"a gradient is of floats and with respect to floats, but '{name}' is not one")
    return item


def _updated(
    step: Callable[..., tuple[Tensor, ...]],
    rate: Tensor,
    count: Tensor,
    tensors: Sequence[Tensor],
    roles: int,
    outputs: int,
) -> tuple[Tensor, ...]:
    """Call `step(rate, count, x, gradient, *states)` for each optimized tensor.

    Inputs and outputs are both grouped by role: every tensor, then every gradient, and so on.
    """
    n = len(tensors) // roles
    if len(tensors) != n * roles or outputs != n * (roles - 1):
        raise ModelError(
            f"it has {len(tensors)} inputs after R and T, and {outputs} outputs;"
            f" expected {roles} and {roles - 1} for each optimized tensor"
        )
    single = dims.all_of(dims.eq(rate.size, 1), dims.eq(count.size, 1))
    tn.require(single, "R and T must be scalars, but they have shapes {} and {}", rate.shape, count.shape)
    results = [
        step(*(tn.cast(tn.reshape(number, []), tensors[i].dtype) for number in (rate, count)), *tensors[i::n])
        for i in range(n)
    ]
    return tuple(tensor for role in zip(*results) for tensor in role)


@op("Adagrad", domain=_TRAINING)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    outputs: int,
) -> tuple[Tensor, ...]:
    def step(r: Tensor, t: Tensor, x: Tensor, g: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        g = norm_coefficient * x + g
        h = h + g * g
        return x - r / (1 + t * decay_factor) * g / (tn.sqrt(h) + epsilon), h

    return _updated(step, rate, count, tensors, 3, outputs)


@op("Adam", domain=_TRAINING)
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.8999999761581421,  # the defaults are 0.9 and 0.999 as float32, and 1 - beta can tell
    beta: float = 0.9990000128746033,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
    outputs: int,
) -> tuple[Tensor, ...]:
    def step(r: Tensor, t: Tensor, x: Tensor, g: Tensor, v: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        g = norm_coefficient * x + g
        v = alpha * v + (1 - alpha) * g
        h = beta * h + (1 - beta) * g * g
        r = tn.where(t > 0, r * tn.sqrt(1 - tn.power(beta, t)) / (1 - tn.power(alpha, t)), r)
        return (1 - norm_coefficient_post) * (x - r * v / (tn.sqrt(h) + epsilon)), v, h

    return _updated(step, rate, count, tensors, 4, outputs)


@op("Momentum", domain=_TRAINING)
def momentum(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
    outputs: int,
) -> tuple[Tensor, ...]:
    choice("mode", mode, "standard", "nesterov")

    def step(r: Tensor, t: Tensor, x: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        g = norm_coefficient * x + g
        v = alpha * v + tn.where(t > 0, beta * g, g)
        return x - r * (g + alpha * v if mode == "nesterov" else v), v

    return _updated(step, rate, count, tensors, 3, outputs)
