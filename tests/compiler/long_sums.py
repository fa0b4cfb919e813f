"""Graphs of one sum over 10^5 to 10^6 terms, in each operator that has one.

A case takes a random generator, the long length and a short one. It gives its node, and the shapes of `x` and
perhaps `z`. Those named `first` and `second` are the constants [0] and [1].
"""

import random

import numpy as np
from support import ints, model, node, normal

_MOST_ELEMENTS = 2_000_000
_REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"]


def matmul(rng, long, short):
    return node("MatMul", "x z"), [(rng.choice([1, short]), long), (long, rng.choice([1, short, short]))]


def gram_matrix(rng, long, short):
    return node("Gemm", "x x", transA=1), [(long, short)]


def einsum(rng, long, short):
    equation = rng.choice(["ka,kb->ab", "ak,bk->ab", "ka,ka->a", "ak,ak->a", "ka,ka->"])
    return node("Einsum", "x z", equation=equation), [
        (long, short) if equation[0] == "k" else (short, long)
    ] * 2


def convolution_over_channels(rng, long, short):
    if rng.random() < 0.3:
        return node("ConvTranspose", "x z"), [(1, long, short), (long, 2, 1)]
    return node("Conv", "x z"), [(1, long, short), (short, long, 1)]


def convolution_over_taps(rng, long, short):
    groups = rng.choice([1, 1, 2])
    return node("Conv", "x z", group=groups), [(1, groups, long + 2), (2, 1, long)]


def pool(rng, long, short):
    op = rng.choice(["AveragePool", "LpPool"])
    return node(op, "x", kernel_shape=[long // 2], strides=[long // 2]), [(1, short, long)]


def global_pool(rng, long, short):
    return node(rng.choice(["GlobalAveragePool", "GlobalLpPool"]), "x"), [(1, short, long // 300, 300)]


def running_sum(rng, long, short):
    axis, shape = rng.choice([("first", (long, short)), ("second", (short, long))])
    return node("CumSum", f"x {axis}", reverse=rng.randint(0, 1), exclusive=rng.randint(0, 1)), [shape]


def leading_axis(rng, long, short):
    return node(rng.choice(_REDUCTIONS), "x first"), [(long, short)]


def inner_axis(rng, long, short):
    return node(rng.choice(_REDUCTIONS), "x second"), [rng.choice([(short, long), (2, long // 2, short)])]


CASES = (
    matmul,
    gram_matrix,
    einsum,
    convolution_over_channels,
    convolution_over_taps,
    pool,
    global_pool,
    running_sum,
    leading_axis,
    inner_axis,
)


def long_sum(case, seed):
    """A model and tame feeds. Its long axes may be symbolic, and its second operand a constant."""
    rng = random.Random(seed)
    short = rng.choice([2, 2, 3, 8, 17])
    summing, shapes = case(rng, min(int(10 ** rng.uniform(5, 6)), _MOST_ELEMENTS // short), short)
    feeds = {name: normal(*shape, seed=rng.randrange(2**32)) for name, shape in zip("xz", shapes)}
    constants = {name: ints(axis) for axis, name in enumerate(["first", "second"]) if name in summing.input}
    if summing.op_type == "CumSum":
        constants = {name: axes[0] for name, axes in constants.items()}
    declared = None
    if "z" in feeds and rng.random() < 0.4:
        constants["z"] = np.full_like(feeds.pop("z"), 0.1)
    elif rng.random() < 0.5:
        declared = {name: [f"d{n}" if n > 300 else n for n in x.shape] for name, x in feeds.items()}
    return model([summing], feeds, constants=constants, shapes=declared), feeds
