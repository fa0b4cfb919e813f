"""The token mixers that carry a state of fixed size: LinearAttention and CausalConvWithState."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import DType
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.attention import split_heads
from onnxkiln.ops.broadcasting import exactly
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.attention import scaled


def _initial_state(past: Tensor | None, shape: Sequence[Size], dtype: DType) -> Tensor:
    return (
        tn.full(shape, 0, dtype)
        if past is None
        else tn.cast_lazily(exactly("past_state", past, shape), dtype)
    )


def _state_heads(q_heads: int, kv_heads: int, v_heads: int) -> int:
    """Either queries share states, or states share queries and keys."""
    most = v_heads or q_heads
    if min(most, kv_heads) < 1 or most % kv_heads or (v_heads and q_heads != kv_heads):
        raise ModelError(
            f"q_num_heads, kv_num_heads and v_num_heads are {q_heads}, {kv_heads} and {v_heads};"
            " expected (n * h, h, 0) or (h, h, n * h) for positive n and h"
        )
    return v_heads or kv_heads


def _repeated(x: Tensor, times: int) -> Tensor:
    """Each head of [batch, length, heads, width], several times in a row."""
    batch, length, heads, width = x.shape
    copies = tn.broadcast_to(tn.unsqueeze(x, 3), [batch, length, heads, times, width])
    return tn.reshape(copies, [batch, length, heads * times, width])


def _check_gate(gate: Tensor | None, name: str, wanted: bool, rule: str) -> None:
    if (gate is not None) != wanted:
        raise ModelError(f"the update rule '{rule}' {'needs' if wanted else 'takes no'} input '{name}'")


@op("LinearAttention", since=27)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    chunk_size: int = 64,  # a hint, with no effect on results
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    choice("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    _check_gate(decay, "decay", "gated" in update_rule, update_rule)
    _check_gate(beta, "beta", "delta" in update_rule, update_rule)
    heads = _state_heads(q_num_heads, kv_num_heads, v_num_heads)
    group, repeats = q_num_heads // kv_num_heads, heads // kv_num_heads
    q = scaled(split_heads(tn.widen(query), q_num_heads, "q_num_heads"), scale or None)
    v = split_heads(tn.widen(value), heads, "kv_num_heads")
    (batch, length, _, depth), width = q.shape, v.shape[3]
    k = split_heads(
        exactly("key", tn.widen(key), [batch, length, kv_num_heads * depth]), kv_num_heads, "kv_num_heads"
    )

    # From here on, each token has a matrix for each of the state's heads.
    tokens = (batch, length, heads)
    q = tn.reshape(_repeated(q, repeats), [*tokens, group, depth])
    k = tn.unsqueeze(_repeated(k, repeats), 3)
    v = tn.unsqueeze(exactly("value, split into heads,", v, [*tokens, width]), 3)
    if decay is not None:
        kept = tn.exp(split_heads(tn.widen(decay), heads, "kv_num_heads"))
        decay = tn.broadcast_to(tn.unsqueeze(kept, 4), [*tokens, depth, 1])
    if beta is not None:
        beta = tn.unsqueeze(tn.broadcast_to(tn.widen(beta), tokens), 3, 4)
    state = _initial_state(past_state, [batch, heads, depth, width], q.dtype)
    state, y, *states = _recurrence(state, q, k, v, decay, beta, keep_states=outputs > 2)

    y = tn.reshape(y, [batch, length, heads * group * width])
    state_type = (query if past_state is None else past_state).dtype
    return tn.cast_lazily(y, query.dtype), *(tn.cast_lazily(x, state_type) for x in (state, *states))


def _recurrence(
    first: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None,
    beta: Tensor | None,
    keep_states: bool,
) -> list[Tensor]:
    """The last state, each token's output and, if wanted, each token's state. Tokens lie along axis 1."""

    def step(t: Size, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        state = carried[0] if decay is None else carried[0] * tn.at(decay, 1, t)
        key, update = tn.at(k, 1, t), tn.at(v, 1, t)
        if beta is not None:
            update = tn.at(beta, 1, t) * (update - tn.matmul(key, state))
        state = state + tn.move_axis(key, 2, 3) * update
        y = tn.matmul(tn.at(q, 1, t), state)
        return None, [state], [y, state] if keep_states else [y]

    if q.shape[1] == 0:  # there is no token to trace a step on
        states = tn.unsqueeze(first, 1)
        return [first, tn.matmul(q, states), tn.narrow(states, 1, 0, 0)]
    last, stacks = tn.loop(q.shape[1], None, [first], step)
    return [*last, *(tn.move_axis(stack, 0, 1) for stack in stacks)]


@op("CausalConvWithState", since=27, widen=True)
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    choice("activation", activation, "none", "silu", "swish")
    if dilation < 1:
        raise ModelError(f"dilation is {dilation}; expected at least 1")
    if (x.rank, weight.rank) != (3, 3):
        raise OperandError(f"expected input and weight of rank 3, found {x.rank} and {weight.rank}")
    (batch, channels, length), taps = x.shape, weight.shape[2]
    tn.require(dims.gt(taps, 0), "the weight has shape {}, with no taps", weight.shape)
    history = (taps - 1) * dilation
    samples = tn.concat([_initial_state(past_state, [batch, channels, history], x.dtype), x], 2)
    products = tn.windows(samples, [taps], [1], [dilation]) * exactly("weight", weight, [channels, 1, taps])
    y = tn.reduce_sum(products, 3)
    if bias is not None:
        y = y + tn.unsqueeze(exactly("bias", bias, [channels]), 1)
    return y if activation == "none" else y * tn.sigmoid(y), tn.narrow(samples, 2, length, history)
