"""First and second derivatives of operators, against PyTorch's autograd."""

import numpy as np
import pytest
from support import ENGINES, assert_same, graph, ints, model, node, normal, package, port, symbolic

import onnxkiln

CASES = {}


def case(name, nodes, function, constants=None, **feeds):
    """`function` takes `torch` and the feeds. A feed is an array, or the shape of a random one."""
    feeds = {
        key: x if isinstance(x, np.ndarray) else normal(*x, dtype=np.float64, seed=i)
        for i, (key, x) in enumerate(feeds.items())
    }
    CASES[name] = nodes if isinstance(nodes, list) else [nodes], function, constants or {}, feeds


def floats(*values):
    return np.array(values, np.float64)


INSIDE, POSITIVE = np.tanh(normal(3, 5, dtype=np.float64)), np.exp(normal(3, 5, dtype=np.float64))
KINKS = floats(-800, -3, -1, -0.25, 0, 0.5, 1, 3, 800)
SMOOTH = floats(-3, -0.25, 0.5, 3)
"""For operators whose first and second derivatives in PyTorch take different sides at 0."""
TIES = floats([1, 3, 3, 0], [2, 2, 2, 2], [0, -1, 0, 5])

for op, x in {
    **dict.fromkeys(["Exp", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Asinh", "Erf", "Neg"], (3, 5)),
    **dict.fromkeys(["Asin", "Acos", "Atanh"], INSIDE),
    **dict.fromkeys(["Log", "Sqrt", "Reciprocal"], POSITIVE),
    **dict.fromkeys(["Abs", "Relu", "Tanh", "Sigmoid", "Sign", "Floor", "Ceil", "Round"], KINKS),
    "Acosh": POSITIVE + 1,
}.items():
    case(op, node(op, "x"), lambda t, x, op=op: getattr(t, op.lower())(x), x=x)
for op, name, attributes in [
    ("LeakyRelu", "leaky_relu", {}),
    ("Elu", "elu", {}),
    ("Celu", "celu", {}),
    ("Selu", "selu", {}),
    ("Softsign", "softsign", {}),
    ("Gelu", "gelu", {}),
    ("Swish", "silu", {}),
    ("HardSwish", "hardswish", {}),
    ("HardSigmoid", "hardsigmoid", {"alpha": 1 / 6}),
]:
    x = SMOOTH if op.lower().endswith("elu") and "Relu" not in op else KINKS
    case(op, node(op, "x", **attributes), lambda t, x, name=name: getattr(t.nn.functional, name)(x), x=x)
case("Softplus", node("Softplus", "x"), lambda t, x: t.nn.functional.softplus(x), x=KINKS)
case("Mish", node("Mish", "x"), lambda t, x: t.nn.functional.mish(x), x=KINKS[1:-1])
case("PRelu", node("PRelu", "x a"), lambda t, x, a: t.nn.functional.prelu(x, a), x=SMOOTH, a=(1,))
case(
    "Clip",
    node("Clip", "x a b"),
    lambda t, x, a, b: x.clamp(a, b),
    x=KINKS,
    a=np.array(-1.0),
    b=np.array(0.7),
)

for op, name in {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div"}.items():
    case(op, node(op, "x z"), lambda t, x, z, name=name: getattr(t, name)(x, z), x=(2, 1, 5), z=(3, 1))
case("Max", node("Max", "x z"), lambda t, x, z: x.maximum(z), x=TIES, z=floats(1, 2, 0, 5))
case("Min", node("Min", "x z"), lambda t, x, z: x.minimum(z), x=TIES, z=floats(1, 2, 0, 5))
case("Pow", node("Pow", "x z"), lambda t, x, z: x**z, x=POSITIVE, z=(5,))
case("Pow of 0", node("Pow", "x z"), lambda t, x: x**4, {"z": 4.0}, x=KINKS[1:-1])
case("Mod", node("Mod", "x z", fmod=1), lambda t, x, z: x.fmod(z), x=(3, 5), z=(5,))
case(
    "Where",
    [node("Less", "x z", "c"), node("Where", "c x z")],
    lambda t, x, z: x.where(x < z, z),
    x=(3, 5),
    z=(5,),
)

for name, op, function, x in [
    ("sum", "ReduceSum", lambda x: x.sum((0, 2)), (2, 3, 4)),
    ("mean", "ReduceMean", lambda x: x.mean((0, 2)), (2, 3, 4)),
    ("product", "ReduceProd", lambda x: x.prod(2).prod(0), (2, 3, 4)),
    ("product with zeros", "ReduceProd", lambda x: x.prod(2).prod(0), TIES[None]),
    ("maximum", "ReduceMax", lambda x: x.amax((0, 2)), TIES[None]),
    ("minimum", "ReduceMin", lambda x: x.amin((0, 2)), TIES[None]),
    ("log of sum", "ReduceLogSumExp", lambda x: x.logsumexp((0, 2)), TIES[None] * 400),
    ("norm", "ReduceL2", lambda x: x.norm(dim=(0, 2)), (2, 3, 4)),
]:
    case(name, node(op, "x axes", keepdims=0), lambda t, x, f=function: f(x), {"axes": ints(0, 2)}, x=x)
for x in (TIES, TIES * 400):
    case(f"Softmax to {x.max()}", node("Softmax", "x"), lambda t, x: x.softmax(-1), x=x)
    case(f"LogSoftmax to {x.max()}", node("LogSoftmax", "x"), lambda t, x: x.log_softmax(-1), x=x)
case("CumSum", node("CumSum", "x axis"), lambda t, x: x.cumsum(1), {"axis": 1}, x=(3, 5))
case("CumProd", node("CumProd", "x axis"), lambda t, x: x.cumprod(1), {"axis": 1}, x=TIES)
case(
    "LayerNormalization",
    node("LayerNormalization", "x w b", stash_type=11),
    lambda t, x, w, b: t.nn.functional.layer_norm(x, [5], w, b),
    x=(3, 5),
    w=(5,),
    b=(5,),
)
case("TopK", node("TopK", "x k", "y i"), lambda t, x: x.topk(2).values, {"k": ints(2)}, x=(3, 5))

case("Transpose", node("Transpose", "x", perm=[1, 2, 0]), lambda t, x: x.permute(1, 2, 0), x=(2, 3, 4))
case("Expand", node("Expand", "x s"), lambda t, x: x.expand(2, 3, 4), {"s": ints(2, 3, 4)}, x=(3, 1))
case("Tile", node("Tile", "x s"), lambda t, x: x.repeat(2, 3), {"s": ints(2, 3)}, x=(3, 2))
case("Concat", node("Concat", "x z x", axis=1), lambda t, x, z: t.cat([x, z, x], 1), x=(3, 2), z=(3, 4))
case(
    "Slice",
    node("Slice", "x starts ends axes steps"),
    lambda t, x: x[1:3, 1::2].flip(2)[:, :, 1:4].flip(3)[..., ::3],
    {
        "starts": ints(1, 1, -2, -1),
        "ends": ints(3, 99, 0, -99),
        "axes": ints(0, 1, 2, 3),
        "steps": ints(1, 2, -1, -3),
    },
    x=(4, 6, 5, 7),
)
for mode, name in {
    "constant": "constant",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}.items():
    case(
        f"Pad {mode}",
        node("Pad", "x pads", mode=mode),
        lambda t, x, name=name: t.nn.functional.pad(x, [2, 1, 0, 3], name),
        {"pads": ints(0, 0, 2, 0, 3, 1)},
        x=(2, 4, 5),
    )
case(
    "Pad's value",
    node("Pad", "x pads z"),
    lambda t, x, z: t.cat([z.expand(2), x, z.expand(1)]),
    {"pads": ints(2, 1)},
    x=(4,),
    z=(),
)
INDICES = ints([0, 2, 2], [3, 2, 0])
case("Gather", node("Gather", "x i", axis=1), lambda t, x, i: x[:, i], x=(2, 5, 4), i=INDICES - 1)
case(
    "GatherElements",
    node("GatherElements", "x i", axis=1),
    lambda t, x, i: x.gather(1, i),
    x=(2, 5),
    i=INDICES,
)
case(
    "Compress",
    [node("Less", "x zero", "c"), node("Compress", "x c")],
    lambda t, x: x[x < 0],
    {"zero": 0.0},
    x=(9,),
)
for reduction, name in {"add": "sum", "max": "amax", "min": "amin"}.items():
    case(
        f"scatter by {reduction}",
        node("ScatterElements", "x i u", axis=1, reduction=reduction),
        lambda t, x, i, u, name=name: x.scatter_reduce(1, i, u, name),
        x=TIES[:2],
        i=INDICES,
        u=floats([1, 4, 4], [0, 2, 7]),
    )
case(
    "scatter by mul",
    node("ScatterND", "x i u", reduction="mul"),
    lambda t, x, i, u: t.stack([x[0] * u[2], x[1], x[2] * u[0] * u[1]]),
    x=TIES,
    i=ints([2], [2], [0]),
    u=TIES[::-1] * [1, 2, 3, 0],
)
case(
    "scatter over one place twice",
    node("ScatterND", "x i u"),
    lambda t, x, i, u: t.stack([u[2], x[1], u[1]]),
    x=(3, 4),
    i=ints([2], [2], [0]),
    u=(3, 4),
)

case("MatMul", node("MatMul", "x w"), lambda t, x, w: x @ w, x=(2, 3, 4), w=(4, 5))
case("MatMul in batches", node("MatMul", "x w"), lambda t, x, w: x @ w, x=(2, 1, 3, 4), w=(6, 4, 5))
case("Gemm", node("Gemm", "x w b", transB=1), lambda t, x, w, b: x @ w.T + b, x=(3, 4), w=(5, 4), b=(5,))
case(
    "Conv",
    node("Conv", "x w b", strides=[2, 1], dilations=[1, 2], pads=[1, 2, 1, 2], group=2),
    lambda t, x, w, b: t.nn.functional.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
    x=(2, 4, 8, 7),
    w=(6, 2, 3, 2),
    b=(6,),
)
case(
    "Conv with strides of 1",
    node("Conv", "x w", dilations=[1, 2], pads=[1, 0, 1, 0], group=2),
    lambda t, x, w: t.nn.functional.conv2d(x, w, None, 1, (1, 0), (1, 2), 2),
    x=(2, 8, 5, 7),
    w=(6, 4, 3, 2),
)
case(
    "depthwise Conv",
    node("Conv", "x w", pads=[1, 1], group=4),
    lambda t, x, w: t.nn.functional.conv1d(x, w, padding=1, groups=4),
    x=(2, 4, 9),
    w=(4, 1, 3),
)
case(
    "ConvTranspose",
    node("ConvTranspose", "x w", strides=[3, 2], pads=[1, 0, 1, 0], output_padding=[2, 1], group=2),
    lambda t, x, w: t.nn.functional.conv_transpose2d(x, w, None, (3, 2), (1, 0), (2, 1), 2),
    x=(2, 4, 5, 6),
    w=(4, 3, 3, 2),
)
IMAGE = np.rint(normal(2, 3, 7, 8, dtype=np.float64))
for side, stride, pad in [(2, 2, 0), (3, 2, 1)]:
    geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    case(
        f"MaxPool {side}",
        node("MaxPool", "x", **geometry),
        lambda t, x, sizes=(side, stride, pad): t.nn.functional.max_pool2d(x, *sizes),
        x=IMAGE,
    )
    case(
        f"AveragePool {side}",
        node("AveragePool", "x", **geometry),
        lambda t, x, sizes=(side, stride, pad): t.nn.functional.avg_pool2d(
            x, *sizes, count_include_pad=False
        ),
        x=IMAGE,
    )
case(
    "GlobalMaxPool",
    node("GlobalMaxPool", "x"),
    lambda t, x: t.nn.functional.adaptive_max_pool2d(x, 1),
    x=IMAGE,
)
case(
    "Col2Im",
    node("Col2Im", "x image block", pads=[1, 0, 1, 0], strides=[2, 1]),
    lambda t, x: t.nn.functional.fold(x, (4, 5), (3, 2), 1, (1, 0), (2, 1)),
    {"image": ints(4, 5), "block": ints(3, 2)},
    x=(2, 12, 8),
)
case(
    "Resize",
    node("Resize", "x _ _ sizes", mode="linear"),
    lambda t, x: t.nn.functional.interpolate(x, (8, 10), mode="bilinear"),
    {"sizes": ints(1, 2, 8, 10)},
    x=(1, 2, 4, 5),
)
case(
    "Attention",
    node("Attention", "q k v", is_causal=1),
    lambda t, q, k, v: (q @ k.mT / 2 + t.full((5, 5), -t.inf).triu(1)).softmax(-1) @ v,
    q=(2, 3, 5, 4),
    k=(2, 3, 5, 4),
    v=(2, 3, 5, 6),
)


def by_permutations(t, x):
    """PyTorch's own derivative of a singular matrix's determinant is not exact."""
    return (x[..., 0, :] * t.linalg.cross(x[..., 1, :], x[..., 2, :])).sum(-1)


case("Det", node("Det", "x"), lambda t, x: x.det(), x=(2, 5, 5))
case("singular Det", node("Det", "x"), by_permutations, x=floats([1, 2, 3], [2, 4, 6], [0, 1, 5]))
case(
    "real DFT",
    node("DFT", "x", onesided=1),
    lambda t, x: t.view_as_real(t.fft.rfft(x[..., 0])),
    x=(2, 6, 1),
)
case(
    "inverse DFT",
    node("DFT", "x", inverse=1),
    lambda t, x: t.view_as_real(t.fft.ifft(t.view_as_complex(x))),
    x=(3, 7, 2),
)
case(
    "STFT",
    node("STFT", "x step w"),
    lambda t, x, w: t.view_as_real(t.fft.rfft(x[..., 0].unfold(1, 8, 3) * w)),
    {"step": 3},
    x=(2, 21, 1),
    w=(8,),
)


def lstm(t, x, w, r):
    h = c = x.new_zeros(x.shape[1], 3)
    rows = []
    for step in x:
        i, o, f, g = (step @ w[0].T + h @ r[0].T).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        rows.append(h := o.sigmoid() * c.tanh())
    return t.stack(rows)[:, None]


def gru(t, x, w, r):
    h = x.new_zeros(x.shape[1], 3)
    for step in x.flip(0):
        (a, b, c), (d, e, f) = (step @ w[0].T).chunk(3, 1), (h @ r[0].T).chunk(3, 1)
        h = t.lerp((c + (b + e).sigmoid() * f).tanh(), h, (a + d).sigmoid())
    return h[None]


case("LSTM", node("LSTM", "x w r", hidden_size=3), lstm, x=(5, 2, 4), w=(1, 12, 4), r=(1, 12, 3))
case(
    "GRU",
    node("GRU", "x w r", "_ y", hidden_size=3, linear_before_reset=1, direction="reverse"),
    gru,
    x=(5, 2, 4),
    w=(1, 9, 4),
    r=(1, 9, 3),
)

for taken in (True, False):
    case(
        f"If {taken}",
        node(
            "If",
            "c",
            then_branch=graph([node("Mul", "x z", "p"), node("Sin", "p", "a")], outputs="a"),
            else_branch=graph([node("Concat", "x x", "p", axis=0), node("Exp", "p", "b")], outputs="b"),
        ),
        lambda t, x, z, c: (x * z).sin() if c else t.cat([x, x]).exp(),
        x=(3,),
        z=(3,),
        c=np.array(taken),
    )


def loop(nodes, outputs="going next", results="y", inputs="n _ x"):
    body = graph(nodes, [port("i", np.int64, []), port("going", bool, []), port("s")], outputs)
    return node("Loop", inputs, results, body=body)


def scanned(t, s, x, w):
    return t.stack([s := (s * w + row).tanh() for row in x]).flip(0)


def squared_until_large(t, x):
    while True:
        if not (x := x * x + 0.3).sum() < 9:
            return x


def doubled(t, x, n):
    for _ in range(n):
        x = t.cat([x, x.sin()])
    return x


def with_rows(t, x, z, n):
    for i in range(n):
        x = x.sin() * z[i]
    return x


SCAN_BODY = graph(
    [node("Mul", "a w", "p"), node("Add", "p b", "q"), node("Tanh", "q", "r")], [port("a"), port("b")], "r r"
)
case(
    "Scan",
    node("Scan", "s x", "last y", body=SCAN_BODY, num_scan_inputs=1, scan_output_directions=[1]),
    scanned,
    s=(3,),
    x=(5, 3),
    w=(3,),
)
for trips in (0, 4):
    case(
        f"Loop of {trips}",
        loop([node("Sin", "s", "a"), node("Gather", "z i", "b"), node("Mul", "a b", "next")]),
        with_rows,
        x=(3,),
        z=(5, 3),
        n=np.array(trips),
    )
case(
    "Loop that stops by itself",
    loop(
        [
            node("Mul", "s s", "square"),
            node("Add", "square c", "next"),
            node("ReduceSum", "next", "total", keepdims=0),
            node("Less", "total nine", "again"),
        ],
        "again next",
        inputs="_ yes x",
    ),
    squared_until_large,
    {"c": 0.3, "nine": 9.0, "yes": True},
    x=floats(0.5, 0.9, 0.1),
)
case(
    "Loop whose state grows",
    loop([node("Sin", "s", "a"), node("Concat", "s a", "next", axis=0)]),
    doubled,
    x=(3,),
    n=np.array(3),
)


def by_pytorch(function, feeds, variables):
    """The value, its gradient for a random cotangent, and that of the first variable's gradient."""
    torch = package("torch")
    tensors = {name: torch.tensor(x, requires_grad=name in variables) for name, x in feeds.items()}
    xs = [tensors[name] for name in variables]

    def pulled_back(y, seed):
        cotangent = normal(*y.shape, dtype=np.float64, seed=seed)
        total = (y * torch.tensor(cotangent)).sum() + 0 * sum(x.sum() for x in xs)
        return cotangent, torch.autograd.grad(total, xs, create_graph=True)

    u, first = pulled_back(y := function(torch, **tensors), 7)
    try:
        v, second = pulled_back(first[0], 8)
    except RuntimeError as error:
        assert "derivative for" in str(error)
        v, second = np.zeros(first[0].shape), ()
    return {"first": u, "second": v}, [x.detach().numpy() for x in (y, *first, *second)]


def narrowed(arrays, dtype):
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_those_of_pytorch(name):
    nodes, function, constants, feeds = CASES[name]
    variables = [key for key, x in feeds.items() if x.dtype.kind == "f"]
    cotangents, expected = by_pytorch(function, feeds, variables)
    # Each case is compiled once, and the two types take turns.
    compiled_type = (np.float32, np.float64)[list(CASES).index(name) % 2]
    for dtype, tolerance in ((np.float64, 1e-6), (np.float32, 2e-4)):
        given = narrowed(feeds, dtype)
        proto = model(nodes, given, "y", narrowed(constants, dtype), 26, shapes=symbolic(given, variables[0]))
        proto = onnxkiln.gradient(proto, of="y", wrt=variables, cotangent="first")
        proto = onnxkiln.gradient(proto, of=f"{variables[0]}_grad", wrt=variables, cotangent="second")
        for engine in ENGINES if dtype == compiled_type else ["numpy"]:
            session = onnxkiln.InferenceSession(proto, engine=engine)
            results = session.run(None, given | narrowed(cotangents, dtype))
            assert_same(results[: len(expected)], [x.astype(dtype) for x in expected], tolerance, tolerance)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_a_padded_tensor_may_be_empty(engine, mode):
    feeds = {"x": normal(0, 0)}
    padding = node("Pad", "x pads", mode=mode)
    proto = model([padding], feeds, constants={"pads": ints(0, 1, 0, 2)}, shapes={"x": ["m", "n"]})
    session = onnxkiln.InferenceSession(
        onnxkiln.gradient(proto, of="y", wrt=["x"], cotangent="u"), engine=engine
    )
    assert session.run(["x_grad"], feeds | {"u": normal(0, 3)})[0].shape == (0, 0)
