import io
import itertools
from functools import partial

import numpy as np
import onnx
import pytest
from support import assert_same, by_onnxruntime, ints, model, node, normal, package

from onnxkiln import InferenceSession
from onnxkiln.compiler.tracing import trace
from onnxkiln.errors import InputError, OperandError, UnsupportedError
from onnxkiln.frontend.source import read_graph
from onnxkiln.ir.indexing import Concat, Slice
from onnxkiln.ir.kernels import Conv
from onnxkiln.runtime.interpreter import Interpreter
from onnxkiln.runtime.native import NativeEngine
from onnxkiln.runtime.plan import plan_execution
from onnxkiln.streams.along import blockwise

CHANNELS = 3
END = 2**63 - 1
CUTS = [0, 1, 1, 0, 2, 7, 1, 3, 16, 0, 5]


def open_stream(proto, along, engine):
    """A function from a block's feeds to its outputs."""
    return partial(InferenceSession(proto, engine=engine).stream(along=along).run, None)


def check_blocks(proto, feeds, along=None, axes=(2,), engines=("numpy",), cuts=CUTS, whole=by_onnxruntime):
    """`axes` has each output's time axis, or None for a value so far."""
    along = along or {"x": 2}
    expected = whole(proto, feeds)
    (total,) = {feeds[name].shape[axis] for name, axis in along.items()}
    edges = [0, *(min(edge, total) for edge in itertools.accumulate(cuts)), total]
    for engine in engines:
        stream = open_stream(proto, along, engine)
        blocks = [
            stream(feeds | {name: feeds[name].take(range(a, b), axis) for name, axis in along.items()})
            for a, b in itertools.pairwise(edges)
        ]
        actual = [
            ys[-1] if axis is None else np.concatenate(ys, axis) for ys, axis in zip(zip(*blocks), axes)
        ]
        assert_same(actual, expected, rtol=1e-4, atol=1e-4)


class Network:
    """Layers on signals of shape [batch, CHANNELS, time]."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def add(self, op, *inputs, outputs=1, **attributes):
        names = []
        for x in inputs:
            if not isinstance(x, str):
                self.constants[f"c{len(self.constants)}"], x = x, f"c{len(self.constants)}"
            names.append(x)
        results = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        attributes.setdefault("name", f"n{len(self.nodes)}")
        self.nodes.append(onnx.helper.make_node(op, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def weights(self, *shape):
        return normal(*shape, seed=len(self.constants)) * np.float32(0.4)

    def conv(self, x, taps=3, op="Conv", **attributes):
        return self.add(op, x, self.weights(CHANNELS, CHANNELS, taps), self.weights(CHANNELS), **attributes)

    def pad(self, x, before, after=0, fill=0, **attributes):
        return self.add("Pad", x, ints(0, 0, before, 0, 0, after), np.float32(fill), **attributes)

    def crop(self, x, start, stop=END, step=1, **attributes):
        return self.add("Slice", x, ints(start), ints(stop), ints(2), ints(step), **attributes)

    def recurrent(self, x, op, *states, sides=1, **attributes):
        width = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * CHANNELS
        w, r = (self.weights(sides, width, CHANNELS) for _ in range(2))
        steps = self.add("Transpose", x, perm=[2, 0, 1])
        bias = self.weights(sides, 2 * width)
        y, last = self.add(op, steps, w, r, bias, "", *states, outputs=2, hidden_size=CHANNELS, **attributes)
        return self.add("Transpose", self.add("ReduceSum", y, ints(1), keepdims=0), perm=[1, 2, 0]), last

    def model(self, *outputs, feeds=None, shape=("batch", CHANNELS, "time")):
        feeds = feeds or {"x": signal()}
        return model(self.nodes, feeds, " ".join(outputs), self.constants, shapes={"x": list(shape)})


def signal(length=48):
    return normal(2, CHANNELS, length)


def built(layer, **options):
    net = Network()
    return net.model(layer(net, "x"), **options)


def through_rows(net, x):
    """A dense layer as exporters write it, with the batch and the steps in one axis."""
    steps = net.add("Transpose", x, perm=[0, 2, 1])
    rows = net.add("Gemm", net.add("Reshape", steps, ints(-1, CHANNELS)), net.weights(CHANNELS, CHANNELS))
    return net.add("Transpose", net.add("Reshape", rows, net.add("Shape", steps)), perm=[0, 2, 1])


def in_time_major_rows(net, x):
    steps = net.add("Transpose", x, perm=[2, 0, 1])
    rows = net.add("Softmax", net.add("Reshape", steps, ints(-1, CHANNELS)))
    return net.add("Transpose", net.add("Reshape", rows, net.add("Shape", steps)), perm=[1, 2, 0])


def after_learnt_start(net, x):
    shape = net.add("Concat", net.add("Shape", x, end=2), ints(2), axis=0)
    return net.add("Concat", net.add("Expand", net.weights(CHANNELS, 2), shape), x, axis=2)


def with_positions(net, x):
    length = net.add("Gather", net.add("Shape", x), np.int64(2))
    positions = net.add("Cast", net.add("Range", np.int64(0), length, np.int64(1)), to=1)
    return net.add("Add", x, net.add("Sin", positions))


def down_and_up(net, x):
    coarse = net.conv(x, 4, strides=[2], pads=[3, 0])
    fine = net.conv(coarse, 4, "ConvTranspose", strides=[2], pads=[0, 2])
    return net.add("Add", x, net.add("Slice", fine, ints(0), net.add("Shape", x, start=2), ints(2)))


LAYERS = {
    "causal": lambda net, x: net.conv(x, pads=[4, 0], dilations=[2]),
    "padded": lambda net, x: net.conv(net.pad(x, 2, fill=0.5)),
    "unpadded": lambda net, x: net.conv(x),
    "chopped": lambda net, x: net.crop(net.conv(x, pads=[4, 4], dilations=[2]), 0, -4),
    "strided": lambda net, x: net.conv(x, 4, strides=[2], pads=[2, 0]),
    "skipping": lambda net, x: net.conv(x, 1, strides=[2]),
    "transposed": lambda net, x: net.conv(x, 5, "ConvTranspose", strides=[2], pads=[1, 3]),
    "trimmed": lambda net, x: net.crop(net.conv(x, 4, "ConvTranspose", strides=[2]), 0, -3),
    "spread": lambda net, x: net.conv(x, 2, "ConvTranspose", strides=[3]),
    "max pool": lambda net, x: net.add("MaxPool", x, kernel_shape=[3], pads=[2, 0]),
    "strided pool": lambda net, x: net.add("AveragePool", x, kernel_shape=[2], strides=[2]),
    "running mean": lambda net, x: net.add("AveragePool", x, kernel_shape=[4], pads=[3, 0]),
    "long pad": lambda net, x: net.add("Tanh", net.pad(x, 3, fill=-1)),
    "bare pad": lambda net, x: net.pad(x, 2, fill=2),
    "delay": lambda net, x: net.crop(net.pad(x, 3), 0, -3),
    "crop": lambda net, x: net.crop(x, 2, -1),
    "every other": lambda net, x: net.crop(x, 1, END, 2),
    "difference": lambda net, x: net.add("Sub", net.crop(x, 1), net.crop(x, 0, -1)),
    "residual": lambda net, x: net.add("Add", net.conv(x), net.crop(x, 1, -1)),
    "repeat": lambda net, x: net.add("Resize", x, "", np.float32([1, 1, 2])),
    "sum": lambda net, x: net.add("Sin", net.add("CumSum", x, np.int64(2))),
    "exclusive sum": lambda net, x: net.add("Sin", net.add("CumSum", x, np.int64(-1), exclusive=1)),
    "softmax": lambda net, x: net.add("Softmax", x, axis=1),
    "sorted": lambda net, x: net.add("TopK", x, ints(CHANNELS), axis=1, outputs=2)[0],
    "rnn": lambda net, x: net.recurrent(x, "RNN")[0],
    "gru": lambda net, x: net.recurrent(x, "GRU")[0],
    "lstm": lambda net, x: net.recurrent(x, "LSTM")[0],
    "rows": through_rows,
    "time-major rows": in_time_major_rows,
    "learnt start": after_learnt_start,
    "positions": with_positions,
    "down and up": down_and_up,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_whole_runs_result(name):
    check_blocks(built(LAYERS[name]), {"x": signal()})


def in_one_run(proto, feeds):
    """onnxruntime's running sums drift on long signals."""
    return Interpreter(read_graph(proto))(list(feeds.values()))


def random_stack(seed):
    random, net, x = np.random.default_rng(seed), Network(), "x"
    for name in random.choice(list(LAYERS), random.integers(2, 6)):
        x = LAYERS[name](net, x)
    cuts = random.choice([0, 1, 1, 2, 3, 5, 8, 21], 12).tolist()
    return net.model(x), {"x": signal(int(random.integers(120, 140)))}, cuts


@pytest.mark.parametrize("seed", range(60))
def test_random_stacks_give_the_whole_runs_result(seed):
    proto, feeds, cuts = random_stack(seed)
    engines = ["numpy", "native"] if seed < 3 else ["numpy"]
    check_blocks(proto, feeds, cuts=cuts, engines=engines, whole=in_one_run)


def test_each_block_gives_what_the_whole_run_would_add():
    proto, x = built(lambda net, x: LAYERS["transposed"](net, net.conv(x, 4, strides=[3]))), signal()
    stream = open_stream(proto, {"x": 2}, "numpy")
    given = np.cumsum([stream({"x": x[:, :, i : i + 1]})[0].shape[2] for i in range(16)])
    assert given[:3].tolist() == [0, 0, 0]
    assert given[3:].tolist() == [by_onnxruntime(proto, {"x": x[:, :, :n]})[0].shape[2] for n in range(4, 17)]


def dilated_network():
    net, x = Network(), "x"
    for dilation, form in zip([1, 2, 4], ["attribute", "node", "chop"]):
        reach = 2 * dilation
        pads = {"attribute": [reach, 0], "node": [0, 0], "chop": [reach, reach]}[form]
        y = net.conv(net.pad(x, reach) if form == "node" else x, pads=pads, dilations=[dilation])
        x = net.add("Add", x, net.add("Tanh", net.crop(y, 0, -reach) if form == "chop" else y))
    return net.model(x)


def test_causal_convolutions_keep_only_fixed_histories_of_zeros():
    graph, _, initial = blockwise(read_graph(dilated_network()), {"x": -1})
    assert [x.shape for x in initial.values()] == [(1, CHANNELS, n) for n in (2, 4, 8)]
    assert not any(x.any() for x in initial.values())
    assert [port.shape for port in graph.inputs[1:]] == [("batch", CHANNELS, n) for n in (2, 4, 8)]
    region = trace(graph, plan_execution(graph).whole.specs, optimistic=True).region
    assert not any(each.regions or each.prim.defines for each in region.nodes)
    convolved = [each.inputs[0] for each in region.nodes if isinstance(each.prim, Conv)]
    for history, following, read in zip(region.params[1:], region.results[1:], convolved, strict=True):
        assert isinstance(following.node.prim, Slice) and following.node.inputs == (read,)
        assert isinstance(read.node.prim, Concat) and read.node.inputs[0] is history
    check_blocks(dilated_network(), {"x": signal()}, engines=["native"])


def test_outputs_without_the_axis_give_their_value_so_far():
    net = Network()
    y, last = net.recurrent(net.conv("x"), "GRU", "h")
    latest = net.add("Relu", net.add("Gather", y, np.int64(-1), axis=2))
    feeds = {"x": signal(), "h": normal(1, 2, CHANNELS)}
    proto = net.model(y, last, latest, net.add("Add", net.crop(y, -3), normal(3)), feeds=feeds)
    check_blocks(proto, feeds, axes=[2, None, None, None], engines=["numpy", "native"])


def test_a_fixed_length_in_the_model_does_not_bind_the_blocks():
    def layer(net, x):
        steps = net.add("Transpose", LAYERS["strided"](net, x), perm=[0, 2, 1])
        rows = net.add("Softmax", net.add("Reshape", steps, ints(48, CHANNELS)))
        return net.add("Reshape", rows, ints(2, 24, CHANNELS))

    check_blocks(built(layer, shape=(2, CHANNELS, 48)), {"x": signal()}, axes=[1])


def test_steps_can_be_grouped_into_frames():
    def layer(net, x):
        return net.add("ReduceMax", net.add("Reshape", x, ints(0, 0, -1, 4)), ints(3), keepdims=0)

    check_blocks(built(layer), {"x": signal()})


def test_spectra_of_frames():
    feeds = {"x": normal(2, 48, 1)}
    constants = {"step": np.int64(3), "window": normal(8)}
    check_blocks(model([node("STFT", "x step window")], feeds, constants=constants), feeds, {"x": 1}, [1])


def test_two_signals_and_a_table():
    net = Network()
    embedded = net.add("Transpose", net.add("Gather", net.weights(5, CHANNELS), "ids"), perm=[0, 2, 1])
    feeds = {"x": signal(), "ids": np.arange(96).reshape(2, 48) % 5}
    proto = net.model(net.conv(net.add("Mul", "x", embedded)), feeds=feeds, shape=(2, CHANNELS, 48))
    check_blocks(proto, feeds, {"x": 2, "ids": 1})
    with pytest.raises(OperandError, match="must agree"):
        open_stream(proto, {"x": 2, "ids": 1}, "numpy")(feeds | {"x": signal(3)})
    with pytest.raises(OperandError, match=r"\(Gather\).*out of range"):
        open_stream(proto, {"x": 2, "ids": 1}, "numpy")(feeds | {"ids": feeds["ids"] + 1})


def test_one_compilation_serves_blocks_that_are_empty_or_give_nothing(monkeypatch):
    compilations, executable = [], NativeEngine.executable
    monkeypatch.setattr(NativeEngine, "executable", lambda *a: compilations.append(a) or executable(*a))
    proto = built(lambda net, x: net.conv(net.conv(net.add("Relu", x), 4, strides=[3])))
    check_blocks(proto, {"x": signal()}, engines=["native"])
    assert len(compilations) == 2  # the session's own program, and the stream's


def test_a_scan_beside_a_branch_and_a_loop_that_lack_the_axis():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 22]>
        smooth (float[time, 3] x, float[3] first, bool slow, int64 n) => (float[time, 3] y, float[3] last) {
            base = If(slow) <
                then_branch = a () => (float r) { r = Constant<value_float = 0.9>() },
                else_branch = b () => (float r) { r = Constant<value_float = 0.5>() }
            >
            rate = Loop(n, "", base) <body = square (int64 i, bool on, float r) => (bool go, float s) {
                go = Identity(on)
                s = Mul(r, r)
            }>
            last, y = Scan(first, x) <
                num_scan_inputs = 1,
                body = step (float[3] old, float[3] row) => (float[3] new, float[3] shown) {
                    kept = Mul(old, rate)
                    new = Add(kept, row)
                    shown = Tanh(new)
                }
            >
        }
    """)
    feeds = {"x": normal(48, 3), "first": normal(3), "slow": np.array(True), "n": np.array(2)}
    check_blocks(proto, feeds, {"x": 0}, [0, None], engines=["numpy", "native"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_free", [True, False])
def test_a_network_that_pytorch_exported(is_free):
    torch = package("torch")

    class Codec(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.chopped = torch.nn.Conv1d(CHANNELS, 4, 3, padding=4, dilation=2)
            self.down, self.up = torch.nn.Conv1d(4, 4, 4, 2), torch.nn.ConvTranspose1d(4, 4, 4, 2)
            self.lstm, self.dense = torch.nn.LSTM(4, 4, batch_first=True), torch.nn.Linear(4, 4)

        def forward(self, x):
            y = self.down(torch.nn.functional.pad(self.chopped(x)[..., :-4].relu(), (2, 0)))
            batch, channels, steps = y.shape
            rows = self.lstm(y.transpose(1, 2))[0].reshape(batch * steps, channels)
            return self.up(y + self.dense(rows).view(batch, steps, channels).transpose(1, 2))[..., :-2]

    file, axes = io.BytesIO(), {"x": {0: "batch", 2: "time"}} if is_free else None
    example = (torch.from_numpy(signal()),)
    torch.onnx.export(Codec().eval(), example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    check_blocks(onnx.load_from_string(file.getvalue()), {"x": signal()})


def scaled_by_length(net, x):
    return net.add("Div", x, net.add("Cast", net.add("Shape", x, start=2, name="culprit"), to=1))


def attention(net, x):
    scores = net.add("MatMul", net.add("Transpose", x, perm=[0, 2, 1]), x, name="culprit")
    return net.add("MatMul", x, scores)


ONES = np.ones(CHANNELS, np.float32)
REFUSED = [
    ("padding at the end", lambda net, x: net.conv(net.conv(x, pads=[1, 1], name="culprit"), pads=[2, 0])),
    ("padding at the end", lambda net, x: net.crop(net.pad(x, 0, 2, name="culprit"), 0, -1)),
    ("last state", lambda net, x: net.recurrent(net.pad(x, 0, 1, name="culprit"), "RNN")[1]),
    ("not cropped", lambda net, x: net.conv(x, 4, "ConvTranspose", strides=[2], name="culprit")),
    ("not the same", lambda net, x: net.conv(x, 5, auto_pad="SAME_LOWER", strides=[2], name="culprit")),
    (
        "looks ahead",
        lambda net, x: net.add("MaxPool", x, kernel_shape=[2], strides=[2], ceil_mode=1, name="culprit"),
    ),
    ("reflect mode", lambda net, x: net.pad(x, 2, mode="reflect", name="culprit")),
    (
        "backwards",
        lambda net, x: net.recurrent(x, "GRU", sides=2, direction="bidirectional", name="culprit")[0],
    ),
    ("backwards", lambda net, x: net.add("CumSum", x, np.int64(2), reverse=1, name="culprit")),
    ("whole axis", lambda net, x: net.add("ReduceMean", x, ints(2), name="culprit")),
    ("whole axis", lambda net, x: net.add("Softmax", x, name="culprit")),
    ("whole axis", lambda net, x: net.add("InstanceNormalization", x, ONES, ONES, name="culprit")),
    (
        "whole axis",
        lambda net, x: net.add("Resize", x, "", np.float32([1, 1, 2]), mode="linear", name="culprit"),
    ),
    ("every other", attention),
    ("as a number", scaled_by_length),
    ("last steps", lambda net, x: net.add("Sub", x, net.crop(x, -1, name="culprit"))),
    ("fixed part", lambda net, x: net.crop(x, 0, 5, name="culprit")),
    ("limited length", lambda net, x: net.add("Add", x, normal(48), name="culprit")),
    ("after the end", lambda net, x: net.add("Concat", x, x, axis=2, name="culprit")),
    ("into parts", lambda net, x: net.add("Reshape", x, ints(0, 0, 2, -1), name="culprit")),
    ("earlier axis", lambda net, x: net.add("Flatten", x, name="culprit")),
    ("random", lambda net, x: net.add("RandomNormalLike", x, name="culprit")),
]


@pytest.mark.parametrize(("reason", "layer"), REFUSED)
def test_a_node_that_needs_later_steps_is_refused_by_name(reason, layer):
    with pytest.raises(UnsupportedError, match=f"^node 'culprit'.*{reason}.*cannot run on blocks"):
        open_stream(built(layer), {"x": 2}, "numpy")


@pytest.mark.parametrize("along", [{}, ["x"], {"y": 2}, {"x": 3}, {"x": -4}, {"x": "2"}, {"x": True}])
def test_bad_arguments_are_input_errors(along):
    with pytest.raises(InputError, match="along"):
        open_stream(built(LAYERS["causal"]), along, "numpy")


def test_every_input_with_the_signals_length_must_be_named():
    feeds = {"x": normal(4), "mask": normal(4)}
    proto = model([node("Mul", "x mask")], feeds, shapes={"x": ["time"], "mask": ["time"]})
    with pytest.raises(InputError, match=r"'mask'.*not in along"):
        open_stream(proto, {"x": 0}, "numpy")
