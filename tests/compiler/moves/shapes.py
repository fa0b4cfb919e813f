"""Moves that rearrange elements, pick them, or compute with lengths."""

import numpy as np
from compiler.moves import need
from support import node


def length(g, x, y, axis=None):
    """One of the value's lengths, as a vector."""
    axis = g.axis(x) if axis is None else axis
    return [node("Shape", x, y, start=axis, end=axis + 1)]


def size(g, x, y):
    """Arithmetic on lengths, which the compiler does symbolically."""
    nodes, last = length(g, x, f"{y}0") + length(g, g.pick(), f"{y}o"), f"{y}0"
    for step in range(1, g.random.randint(2, 4)):
        other = g.random.choice([f"{y}o", g.constant([g.random.randint(-3, 4)])])
        operands, last = " ".join(g.random.sample([last, other], 2)), f"{y}{step}"
        nodes.append(node(g.one_of("Add Sub Sub Mul Div Mod Min Max"), operands, last))
    return [*nodes, node(g.one_of("Identity Identity Abs Neg"), last, y)]


def count(g, x, y):
    first, step = g.constant(g.random.randint(-2, 2)), g.constant(g.random.choice([1, 1, 2, -1]))
    limit = node("Squeeze", f"{y}n {g.constant([0])}", f"{y}l")
    return [*size(g, x, f"{y}n"), limit, node("Range", f"{first} {y}l {step}", y)]


def transpose(g, x, y):
    return [node("Transpose", x, y, perm=g.random.sample(range(g[x].ndim), g[x].ndim) or None)]


def reshape(g, x, y):
    axis = g.axis(x)
    tail = g.random.choice([[-1], [-1, 1], [2, -1], [-1, g[x].shape[-1]], [-1, 4], [3, -1]])
    return [node("Reshape", f"{x} {g.constant([0] * axis + tail)}", y)]


def reshape_like(g, x, y):
    return [node("Shape", g.pick(), f"{y}s"), node("Reshape", f"{x} {y}s", y, allowzero=1)]


def flatten(g, x, y):
    return [node("Flatten", x, y, axis=g.axis(x))]


def squeeze(g, x, y):
    return [node(g.one_of("Squeeze Unsqueeze"), f"{x} {g.constant([g.axis(x)])}", y)]


def expand(g, x, y):
    return [node("Shape", g.pick(), f"{y}s"), node("Expand", f"{x} {y}s", y)]


def fill(g, x, y):
    return [node("Shape", x, f"{y}s"), node("ConstantOfShape", f"{y}s", y)]


def tile(g, x, y):
    return [node("Tile", f"{x} {g.constant(g.numbers(g[x].ndim, 1, 2))}", y)]


def cut(g, x, y):
    spans = [(1, 99, 1), (0, -1, 1), (-1, -99, -1), (0, 99, 2), (0, 8, 1), (-2, 99, 1), (0, 1, 1), (5, 0, -2)]
    start, end, step = g.random.choice(spans)
    return [node("Slice", " ".join([x, *(g.constant([n]) for n in (start, end, g.axis(x), step))]), y)]


def cut_by_size(g, x, y):
    limits = " ".join(g.random.sample([f"{y}n", g.constant([g.random.choice([0, 1, -1, 99])])], 2))
    axis, step = g.constant([g.axis(x)]), g.constant([g.random.choice([1, 1, 2, -1])])
    return [*size(g, g.pick(), f"{y}n"), node("Slice", f"{x} {limits} {axis} {step}", y)]


def split(g, x, y):
    outputs = g.random.sample([y, f"{y}b"], 2)
    halves = node("Split", x, " ".join(outputs), axis=g.axis(x), num_outputs=2)
    gated = [node("Split", x, f"{y}a {y}b", axis=g.axis(x), num_outputs=2), node("Mul", f"{y}a {y}b", y)]
    return g.random.choice([[halves], gated])


def pad(g, x, y):
    pads = g.constant([g.random.choice([0, 0, 0, 1, 2, -1]) for _ in range(2 * g[x].ndim)])
    value = g.random.choice(["_", g.weights(x)])
    return [node("Pad", f"{x} {pads} {value}", y, mode=g.one_of("constant constant reflect edge wrap"))]


def concat(g, x, y):
    operands = [x, *(g.pick(like=x) for _ in range(g.random.randint(1, 2)))]
    return [node("Concat", " ".join(g.random.sample(operands, len(operands))), y, axis=g.axis(x))]


def shuffle(g, x, y):
    return [node(g.one_of("DepthToSpace SpaceToDepth"), x, y, blocksize=2)]


def triangle(g, x, y):
    return [node("Trilu", f"{x} {g.constant(g.random.randint(-2, 2))}", y, upper=g.flag())]


def gather(g, x, y):
    indices = g.numbers(g.random.choice([1, 3, 8]), -2, 1)
    return [node("Gather", f"{x} {g.constant(indices)}", y, axis=g.axis(x))]


def take(g, x, y):
    return [node("Gather", f"{x} {g.constant(g.random.choice([0, 0, -1]))}", y, axis=g.axis(x))]


def _indices(g, source, x, axis, y):
    """Data, brought into the range of an axis."""
    whole = node("Cast", source, f"{y}w", to=g.code(np.int64))
    return [whole, *length(g, x, f"{y}n", axis), node("Mod", f"{y}w {y}n", y)]


def look_up(g, x, y):
    axis, op = g.axis(x), g.one_of("Gather GatherElements")
    return [*_indices(g, g.pick(), x, axis, f"{y}i"), node(op, f"{x} {y}i", y, axis=axis)]


def scatter_elements(g, x, y):
    axis, updates = g.axis(x), g.pick(like=x)
    scatter = node("ScatterElements", f"{x} {y}i {updates}", y, axis=axis, reduction=g.one_of("add max min"))
    return [*_indices(g, updates, x, axis, f"{y}i"), scatter]


def scatter_rows(g, x, y):
    reduction = g.one_of("add mul max none")
    rows = g.constant([[n] for n in g.numbers(1 if reduction == "none" else 3, -1, 1)])
    updates = node("GatherND", f"{g.pick(like=x)} {rows}", f"{y}u")
    return [updates, node("ScatterND", f"{x} {rows} {y}u", y, reduction=reduction)]


def one_hot(g, x, y):
    need(g[x].dtype == np.int64)
    return [node("OneHot", f"{x} {g.constant(4)} {g.constant([-1, 2], np.float32)}", y, axis=g.axis(x))]


def nonzero(g, x, y):
    g.axis(x)
    return [node("NonZero", x, y)]


def compress(g, x, y):
    axis = g.axis(x)
    others = g.constant([each for each in range(g[x].ndim) if each != axis])
    return [
        node("Cast", x, f"{y}f", to=g.code(np.float32)),
        node("ReduceMax", f"{y}f {others}", f"{y}m", keepdims=0, noop_with_empty_axes=1),
        node("Greater", f"{y}m {g.constant(g.random.choice([0.5, 1.5]), np.float32)}", f"{y}c"),
        node("Compress", f"{x} {y}c", y, axis=axis),
    ]


def unique(g, x, y):
    # Moves are tried one by one, and each rounds its 16-bit floats. In a whole graph, more stay distinct.
    need(g[x].dtype.name not in ("float16", "bfloat16") or x in g.feed_sets[0])
    return [node("Unique", x, " ".join(g.random.sample([y, f"{y}a", f"{y}b", f"{y}c"], 4)))]


def through_sequence(g, x, y):
    sequence = node("SequenceConstruct", f"{x} {g.pick(like=x)}", f"{y}s")
    return [sequence, node("ConcatFromSequence", f"{y}s", y, axis=g.axis(x), new_axis=g.flag())]


CHAINED = [take, cut, reshape, transpose]
FUSED = [*[transpose, expand] * 2, reshape, cut, pad, concat, split, tile, gather, take, look_up, triangle]
MOVES = [
    *[transpose, reshape, cut, pad, concat] * 3,
    size,
    count,
    reshape_like,
    flatten,
    squeeze,
    expand,
    fill,
]
MOVES += [tile, cut_by_size, split, shuffle, triangle, gather, take, look_up, scatter_elements, scatter_rows]
MOVES += [one_hot, nonzero, compress, unique, through_sequence]
