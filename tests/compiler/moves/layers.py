"""Moves that combine many elements: reductions, products and windows."""

import functools

import numpy as np
from compiler.moves import need, scalars
from support import node

_COLUMNS = [1, 2, 3, 4, 5, 8, 9, 16, 19, 70]
_FILTERS = {
    3: [[1, 1, 1], [1, 2, 1], [-1, 0, 1], [1, -2, 1], [0, 1, 0], [0.25, 0.5, 0.25]],
    5: [[1, 1, 1, 1, 1], [1, 4, 6, 4, 1], [-1, -2, 0, 2, 1], [0, 0, 1, 0, 0]],
}
"""By their taps: boxes, blurs, differences and the identity, along one axis."""


def reduce(g, x, y):
    op = g.one_of("Sum Sum Max Max Min Mean L1 L2 Prod SumSquare LogSumExp")
    need(g[x].dtype.kind not in "iu" or op not in ("L2", "LogSumExp"))  # how these round is not specified
    axes = g.constant(sorted({g.axis(x), g.axis(x)}))
    return [node(f"Reduce{op}", f"{x} {axes}", y, keepdims=int(g.chance(0.7)))]


def reduce_again(g, x, y):
    """A statistic of each row goes back into the row, which may then be reduced as well."""
    axes = g.constant(sorted({g.axis(x) for _ in range(g.random.choice([1, 1, 1, 2]))}))
    ops = [f"Reduce{g.one_of('Sum Sum Max Min Mean')}" for _ in range(2)]
    if g.flag():
        change = g.random.choice([scalars.unary, scalars.positive])(g, f"{y}r", f"{y}s", like=x)
        nodes = [node(ops[0], f"{x} {axes}", f"{y}r"), *change]
    else:
        wide = node("Cast", x, f"{y}w", to=g.code(g.random.choice([np.int64, np.int32, np.float64])))
        back = node("Cast", f"{y}r", f"{y}s", to=g.code(g[x].dtype))
        nodes = [wide, node(ops[0], f"{y}w {axes}", f"{y}r"), back]
    combine = g.one_of("Add Sub Mul Max"), f"{g.pick(like=x) if g.chance(0.2) else x} {y}s"
    if g.chance(0.3):
        return [*nodes, node(*combine, y)]
    last = axes if g.chance(0.7) else g.constant([g.axis(x)])
    return [*nodes, node(*combine, f"{y}c"), node(ops[1], f"{y}c {last}", y, keepdims=int(g.chance(0.8)))]


def extreme(g, x, y):
    options = {"axis": g.axis(x), "keepdims": g.flag(), "select_last_index": g.flag()}
    return [node(g.one_of("ArgMax ArgMin"), x, y, **options)]


def top(g, x, y):
    k, outputs = g.constant(g.numbers(1, 1, 3)), " ".join(g.random.sample([y, f"{y}o"], 2))
    return [node("TopK", f"{x} {k}", outputs, axis=g.axis(x), largest=g.flag())]


def softmax(g, x, y):
    return [node(g.one_of("Softmax Softmax Softmax LogSoftmax Hardmax"), x, y, axis=g.axis(x))]


def normalize(g, x, y):
    scale = g.weights(x, *g[x].shape[-1:])
    return [node(g.one_of("LayerNormalization RMSNormalization"), f"{x} {scale}", y, epsilon=0.1)]


def normalize_channels(g, x, y):
    need(g[x].ndim > 2)
    scale, bias, mean = (g.weights(x, g[x].shape[1]) for _ in range(3))
    variance = g.constant(np.full(g[x].shape[1], 2), g[x].dtype)
    batch = node("BatchNormalization", f"{x} {scale} {bias} {mean} {variance}", y)
    return [g.random.choice([batch, node("InstanceNormalization", f"{x} {scale} {bias}", y, epsilon=0.1)])]


def cumulate(g, x, y):
    return [node("CumSum", f"{x} {g.constant(g.axis(x))}", y, exclusive=g.flag(), reverse=g.flag())]


def matmul(g, x, y):
    need(g[x].ndim > 0)
    if g.chance(0.55):
        return [node("MatMul", f"{x} {g.weights(x, g[x].shape[-1], g.random.choice(_COLUMNS))}", y)]
    other = g.pick(like=x)
    if g[other].ndim < 2 or g.chance(0.3):
        return [node("MatMul", " ".join(g.random.sample([x, other], 2)), y)]
    *batch, rows, columns = range(g[other].ndim)
    return [node("Transpose", other, f"{y}t", perm=[*batch, columns, rows]), node("MatMul", f"{x} {y}t", y)]


def attend(g, x, y):
    values = g.pick(like=x)
    need(g[values].ndim > 1)
    if g[x].ndim == 4 and g.flag():
        return [node("Attention", f"{x} {values} {values}", y, is_causal=g.flag())]
    *batch, rows, columns = range(g[values].ndim)
    return [
        node("Transpose", values, f"{y}t", perm=[*batch, columns, rows]),
        node("MatMul", f"{x} {y}t", f"{y}s"),
        node("Softmax", f"{y}s", f"{y}p"),
        node("MatMul", f"{y}p {values}", y),
    ]


def gemm(g, x, y):
    need(g[x].ndim == 2 and g[x].dtype.kind not in "iu")
    first, second, columns = g.flag(), g.flag(), g.random.choice(_COLUMNS)
    right = g.weights(x, *(g[x].shape[1 - first], columns)[:: 1 - 2 * second])
    return [node("Gemm", f"{x} {right} {g.weights(x, columns)}", y, transA=first, transB=second, alpha=0.5)]


def einsum(g, x, y):
    other = g.pick(like=x)
    left, right = ("abcde"[5 - g[each].ndim :] for each in (x, other))
    letters = sorted({*left, *right})
    kept = "".join(g.random.sample(letters, g.random.randint(0, len(letters))))
    return [node("Einsum", f"{x} {other}", y, equation=f"{left},{right}->{kept}")]


def integer_product(g, x, y):
    need(g[x].ndim > 1)
    left, right = (np.dtype(g.one_of("int8 uint8")) for _ in range(2))
    op, shape = "MatMulInteger", (g[x].shape[-1], g.random.choice(_COLUMNS))
    if g[x].ndim > 2 and g.flag():
        op, shape = "ConvInteger", (g.random.choice(_COLUMNS), g[x].shape[1], *g.numbers(g[x].ndim - 2, 1, 2))
    weights = g.constant(g.array(shape, right), None)
    zeros = " ".join(g.constant(g.random.randint(0, 3), each) for each in (left, right))
    return [node("Cast", x, f"{y}q", to=g.code(left)), node(op, f"{y}q {weights} {zeros}", y)]


def _spatial(g, x):
    need(g[x].ndim > 2 and g[x].shape[1] > 0)
    return g[x].ndim - 2


def convolve(g, x, y):
    rank, channels = _spatial(g, x), g[x].shape[1]
    groups = g.random.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
    features, taps = g.random.choice([1, 3, 8, 17]), g.numbers(rank, 1, 4)
    op, shape = g.random.choice(
        [("Conv", (features * groups, channels // groups)), ("ConvTranspose", (channels, features))]
    )
    operands = f"{x} {g.weights(x, *shape, *taps)} {g.random.choice(['_', g.weights(x, features * groups)])}"
    steps = {"strides": g.numbers(rank, 1, 3), "dilations": g.numbers(rank, 1, 2)}
    return [node(op, operands, y, group=groups, pads=g.numbers(2 * rank, 0, 2), **steps)]


def convolve_plainly(g, x, y):
    rank, taps = _spatial(g, x), g.random.choice([1, 3, 3])
    weights = g.weights(x, g.random.choice([16, 32]), g[x].shape[1], *[taps] * rank)
    return [node("Conv", f"{x} {weights}", y, pads=[taps // 2 * g.flag()] * 2 * rank)]


def filter_image(g, x, y):
    """Between many channels, with weights that are as if trained, or pruned, or made by hand."""
    rank, channels = _spatial(g, x), g[x].shape[1]
    need(rank < 3 and g[x].dtype == np.float32 and channels <= 128)
    taps, features = (g.random.choice([3, 5]), 128) if rank == 1 else (3, g.random.choice([16, 24, 32]))
    weights = g.array((features, channels, *[taps] * rank), g[x].dtype, (channels * taps**rank) ** -0.5)
    match g.one_of("trained trained trained pruned made"):
        case "pruned":
            weights *= g.array(weights.shape[2:], np.dtype(bool))
        case "made":
            read = np.eye(features, channels) if g.flag() else np.ones((features, channels))
            lines = [g.random.choice(_FILTERS[taps]) for _ in range(rank)]
            weights = functools.reduce(np.multiply.outer, lines, read)
    operands = f"{x} {g.constant(weights, np.float32)} {g.weights(x, features) if g.chance(0.3) else '_'}"
    return [node("Conv", operands, y, pads=[taps // 2 * g.flag()] * 2 * rank)]


def pool(g, x, y):
    rank = _spatial(g, x)
    window = {"kernel_shape": g.numbers(rank, 2, 3), "strides": g.numbers(rank, 1, 2), "ceil_mode": g.flag()}
    return [node(g.one_of("MaxPool AveragePool LpPool"), x, y, pads=g.numbers(2 * rank, 0, 1), **window)]


def shrink(g, x, y):
    strides = g.numbers(_spatial(g, x), 1, 3)
    taps = [g.random.randint(1, stride) for stride in strides]
    return [node(g.one_of("MaxPool AveragePool"), x, y, kernel_shape=taps, strides=strides)]


def pool_globally(g, x, y):
    return [node(g.one_of("GlobalMaxPool GlobalAveragePool"), x, y)]


def resize(g, x, y):
    scales = g.constant([1, 1, *(g.random.choice([0.5, 1, 2]) for _ in range(_spatial(g, x)))], np.float32)
    mode = "nearest" if g[x].dtype.kind in "iub" else g.one_of("nearest linear")
    places = g.one_of("half_pixel asymmetric")
    return [node("Resize", f"{x} _ {scales}", y, mode=mode, coordinate_transformation_mode=places)]


def recur(g, x, y):
    need(g[x].ndim == 3)
    (op, gates), hidden = g.random.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)]), g.random.choice([2, 9])
    weights = " ".join(g.weights(x, 1, gates * hidden, n) for n in (g[x].shape[2], hidden))
    return [node(op, f"{x} {weights}", y, hidden_size=hidden, direction=g.one_of("forward reverse"))]


CHAINED = [matmul, matmul, attend, convolve, convolve_plainly, shrink, softmax]
ON_IMAGES = [filter_image, filter_image, convolve, shrink, pool, normalize_channels]
MOVES = [
    *[reduce, matmul] * 4,
    *[convolve, softmax] * 2,
    extreme,
    top,
    normalize,
    normalize_channels,
    cumulate,
]
FUSED = [*[reduce_again] * 4, *[reduce, softmax] * 2, normalize, pool, shrink, extreme, cumulate]
MOVES += [
    reduce_again,
    attend,
    gemm,
    einsum,
    integer_product,
    convolve_plainly,
    pool,
    shrink,
    pool_globally,
    resize,
    recur,
]
