"""RNN, GRU and LSTM. Each is a cell; everything around the cell is shared."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT64
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.activations import elu, hard_sigmoid, leaky_relu, relu, softplus, softsign
from onnxkiln.ops.broadcasting import exactly
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.surrogates import is_differentiating

Activation: TypeAlias = Callable[[Tensor], Tensor]
Cell: TypeAlias = Callable[..., list[Tensor]]
"""From one step of the projected input and the states, to the next states. The hidden state is first."""
Product: TypeAlias = Callable[[Tensor, Tensor, int], Tensor]
"""Multiplies rows by the transposed weights of the direction with this number."""

# Each function with its default alpha and beta, as far as it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (tn.tanh, ()),
    "sigmoid": (tn.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: leaky_relu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: tn.where(x < alpha, 0, x), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * tn.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "elu": (lambda x, alpha: elu(x, alpha=alpha), (1.0,)),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
}


def _activation(name: str, supplies: Sequence[Iterator[float]]) -> Activation:
    choice("activations", name.lower(), *_ACTIVATIONS)
    function, defaults = _ACTIVATIONS[name.lower()]
    parameters = [next(supply, default) for supply, default in zip(supplies, defaults)]
    return lambda x: function(x, *parameters)


def _float_product(x: Tensor, weights: Tensor, side: int) -> Tensor:
    return tn.matmul(x, weights)


@dataclass(frozen=True)
class _Layer:
    """The attributes that the three operators share."""

    gates: int
    default_activations: Sequence[str]
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float = math.inf
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    output_sequence: int = 0
    """Before opset 7, whether Y must be an output. It changes no result."""

    def __post_init__(self) -> None:
        choice("direction", self.direction, "forward", "reverse", "bidirectional")
        choice("layout", self.layout, 0, 1)
        if not self.clip > 0:
            raise ModelError(f"the attribute 'clip' is {self.clip}; expected a positive number")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def functions(self, side: int) -> list[Activation]:
        each = len(self.default_activations)
        names = self.activations or [*self.default_activations] * self.directions
        # RNN's default names two functions even for one direction, and exporters write it out.
        if len(names) != each * self.directions and (each, len(names)) != (1, 2):
            raise ModelError(f"expected {each * self.directions} activations, found {list(names)}")
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        return [_activation(name, supplies) for name in names][side * each : (side + 1) * each]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip == math.inf else tn.clip(x, -self.clip, self.clip)

    def time_major(self, x: Tensor) -> Tensor:
        return tn.move_axis(x, self.layout, 0)

    def run(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
        cell_of: Callable[[int, Tensor, Tensor], tuple[Cell, Tensor]],
        project: Product = _float_product,
    ) -> tuple[Tensor, ...]:
        """`cell_of` takes a direction's number, its transposed R and its Rb.

        It returns the cell, and the part of Rb that can be added to the input ahead of the loop.
        """
        if x.rank != 3 or r.rank != 3:
            raise OperandError(f"expected X and R of rank 3, found {list(x.shape)} and {list(r.shape)}")
        x = self.time_major(x)
        (steps, batch, features), sides = x.shape, self.directions
        hidden = r.shape[2] if self.hidden_size is None else self.hidden_size
        width = self.gates * hidden
        w, r = exactly("W", w, [sides, width, features]), exactly("R", r, [sides, width, hidden])
        biases = None if b is None else exactly("B", b, [sides, 2 * width])
        shape = (batch, sides, hidden) if self.layout else (sides, batch, hidden)
        states = [
            self.time_major(tn.full(shape, 0, x.dtype) if s is None else exactly("a state", s, shape))
            for s in initial
        ]
        if lengths is not None:
            lengths = tn.unsqueeze(tn.cast(exactly("sequence_lens", lengths, [batch]), INT64), 1)
            tn.require_all((lengths >= 0) & (lengths <= steps), "a sequence length is out of range")
            if is_differentiating():  # a NaN in the padding would reach the gradients
                x = tn.where(tn.along(tn.iota(steps), 0, 3) < lengths, x, 0)

        def sweep(side: int) -> list[Tensor]:
            bias = tn.full([2 * width], 0, x.dtype) if biases is None else tn.at(biases, 0, side)
            input_bias, state_bias = _pieces(bias, 2)
            cell, hoisted = cell_of(side, _transposed(r, side), state_bias)
            projected = project(x, _transposed(w, side), side) + (input_bias + hoisted)
            backward = side == 1 or self.direction == "reverse"
            return _sweep(cell, projected, [tn.at(s, 0, side) for s in states], lengths, backward)

        ys, *finals = zip(*map(sweep, range(sides)))
        y = tn.move_axis(tn.stack(ys, 1), 2, 0) if self.layout else tn.stack(ys, 1)
        return (y, *(tn.stack(final, self.layout) for final in finals))


def _transposed(weights: Tensor, side: int) -> Tensor:
    return tn.transpose(tn.at(weights, 0, side), (1, 0))


def _pieces(x: Tensor, count: int) -> list[Tensor]:
    return tn.split(x, -1, [x.shape[-1] // count] * count)


def _sweep(
    cell: Cell, projected: Tensor, initial: list[Tensor], lengths: Tensor | None, backward: bool
) -> list[Tensor]:
    """The hidden state at every step, and then the last states."""
    steps = projected.shape[0]
    ordered = tn.flip(projected, 0) if backward else projected

    def step(counter: Size, states: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        following = cell(tn.at(ordered, 0, counter), *states)
        if lengths is None:
            return None, following, following[:1]
        # Holding the states through the padding also makes a backward sweep start at each row's own end.
        live = lengths > (steps - 1 - counter if backward else counter)
        held = [tn.where(live, new, old) for new, old in zip(following, states)]
        return None, held, [tn.where(live, following[0], 0)]

    finals, (y,) = tn.loop(steps, None, initial, step)
    if lengths is not None:
        finals = [tn.where(lengths > 0, final, 0) for final in finals]  # an empty row has no last output
    return [tn.flip(y, 0) if backward else y, *finals]


@op("RNN", widen=True)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = _Layer(1, ["Tanh"], **attributes)

    def cell_of(side: int, weights: Tensor, bias: Tensor) -> tuple[Cell, Tensor]:
        (f,) = layer.functions(side)
        return lambda projected, h: [f(layer.clipped(projected + tn.matmul(h, weights)))], bias

    return layer.run(x, w, r, b, sequence_lens, [initial_h], cell_of)


@op("GRU", since=3, widen=True)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = _Layer(3, ["Sigmoid", "Tanh"], **attributes)

    def cell_of(side: int, weights: Tensor, bias: Tensor) -> tuple[Cell, Tensor]:
        f, g = layer.functions(side)
        hidden = weights.shape[0]
        gate_weights, new_weights = tn.split(weights, 1, [2 * hidden, hidden])
        gate_bias, new_bias = tn.split(bias, 0, [2 * hidden, hidden])

        def cell(projected: Tensor, h: Tensor) -> list[Tensor]:
            xz, xr, xh = _pieces(projected, 3)
            if linear_before_reset:
                hz, hr, hh = _pieces(tn.matmul(h, weights), 3)
                recurrent = f(layer.clipped(xr + hr)) * (hh + new_bias)
            else:
                hz, hr = _pieces(tn.matmul(h, gate_weights), 2)
                recurrent = tn.matmul(f(layer.clipped(xr + hr)) * h, new_weights)
            z = f(layer.clipped(xz + hz))
            return [(1 - z) * g(layer.clipped(xh + recurrent)) + z * h]

        return cell, tn.pad(gate_bias, [(0, hidden)]) if linear_before_reset else bias

    return layer.run(x, w, r, b, sequence_lens, [initial_h], cell_of)


@op("GRU", widen=True)
def gru_1(*inputs: Any, direction: str = "forward", **attributes: Any) -> tuple[Tensor, ...]:
    """The first schema misspells its default direction, and a model may write that out."""
    return gru(*inputs, direction="forward" if direction == "foward" else direction, **attributes)


@op("LSTM", widen=True)
def lstm(*inputs: Any, **attributes: Any) -> tuple[Tensor, ...]:
    return lstm_of(_float_product, _float_product, *inputs, **attributes)


def lstm_of(
    project: Product,
    recur: Product,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """An LSTM with these products for its input and for its hidden state."""
    layer = _Layer(4, ["Sigmoid", "Tanh", "Tanh"], **attributes)

    def cell_of(side: int, weights: Tensor, bias: Tensor) -> tuple[Cell, Tensor]:
        f, g, squash = layer.functions(side)
        peepholes: Sequence[Tensor | None] = [None] * 3
        if p is not None:
            peepholes = _pieces(tn.at(exactly("P", p, [layer.directions, 3 * weights.shape[0]]), 0, side), 3)
        pi, po, pf = peepholes

        def gate(total: Tensor, peephole: Tensor | None, c: Tensor) -> Tensor:
            return f(layer.clipped(total if peephole is None else total + peephole * c))

        def cell(projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            ti, to, tf, tc = _pieces(projected + recur(h, weights, side), 4)
            admitted = gate(ti, pi, c)
            kept = 1 - admitted if input_forget else gate(tf, pf, c)
            c = kept * c + admitted * g(layer.clipped(tc))
            return [gate(to, po, c) * squash(c), c]  # as in onnxruntime, `clip` bounds only the gates

        return cell, bias

    return layer.run(x, w, r, b, sequence_lens, [initial_h, initial_c], cell_of, project)
