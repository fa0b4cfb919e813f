"""Time single layers beside onnxruntime and OpenVINO, to find the shapes at which onnxkiln is slow.

By default their sizes are drawn from a seed. With --products they are matrix products, in GFLOP/s.
The method is that of networks.py.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
from networks import measure

PRODUCTS = [
    (1, 768, 3072),
    (16, 384, 1536),
    (128, 768, 768),
    (128, 768, 3072),
    (128, 3072, 768),
    (3136, 64, 256),
    (1024, 1024, 1024),
]
"""Rows, depth and columns."""


def timed(text, fed, weights, random):
    """`text` is a graph's nodes in ONNX's own syntax. The others give the shapes of its floats by name."""
    import onnx

    feeds, constants = (
        {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
        for shapes in (fed, weights)
    )
    ports = ", ".join(f"float{list(x.shape)} {name}" for name, x in feeds.items())
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g ({ports}) => (y) {{{text}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.shape_inference.infer_shapes(model), path := Path(folder, "layer.onnx"))
        return measure(path, feeds, 1e-3, threads=1)


def layers(random):
    """One of each kind: its description, its nodes, its feeds and its weights."""

    def length(least, most):
        return round(math.exp(random.uniform(math.log(least), math.log(most))))

    def window():
        taps, stride = random.choice([3, 5, 7]).item(), length(1, 2)
        attributes = f"kernel_shape={[taps] * 2}, strides={[stride] * 2}, pads={[taps // 2] * 4}"
        return f"{taps}x{taps} at stride {stride}", attributes, taps

    def picture():
        channels = length(3, 256)
        return channels, (1, channels, *[length(80, 400) // math.isqrt(channels)] * 2)

    (channels, x), (name, attributes, taps), features = picture(), window(), length(4, 200)
    text = f"c = Conv<{attributes}>(x, w) y = Elu(c)"
    yield f"Conv {name} to {features}, Elu", text, {"x": x}, {"w": (features, channels, taps, taps)}

    (channels, x), (name, attributes, taps), features = picture(), window(), length(4, 200)
    text = f"c = Conv<{attributes}, group={channels}>(x, d) r = Relu(c) y = Conv(r, w)"
    weights = {"d": (channels, 1, taps, taps), "w": (features, channels, 1, 1)}
    yield f"Separable {name} to {features}", text, {"x": x}, weights

    for pool in ("MaxPool", "AveragePool"):
        name, attributes, _ = window()
        yield f"{pool} {name}", f"y = {pool}<{attributes}>(x)", {"x": picture()[1]}, {}

    rows, depth, columns = length(1, 1000), length(10, 3000), length(10, 3000)
    yield f"MatMul to {columns}", "y = MatMul(x, w)", {"x": (rows, depth)}, {"w": (depth, columns)}

    heads, width, keys = length(1, 12), 16 * length(1, 6), length(50, 1500)
    text = "t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, v)"
    fed = {"x": (heads, length(1, 400), width), "k": (heads, keys, width), "v": (heads, keys, width)}
    yield f"Attention over {keys} keys", text, fed, {}

    x, order = (length(3, 30), length(10, 100), length(100, 900)), random.permutation(3).tolist()
    yield f"Transpose to {order}", f"y = Transpose<perm={order}>(x)", {"x": x}, {}
    axis = random.integers(3)
    yield f"Softmax on axis {axis}", f"y = Softmax<axis={axis}>(x)", {"x": x}, {}


def sweep(seed, rounds):
    random, ratios = np.random.default_rng(seed), []
    print("| Layer | Input | Time, µs | Over the faster peer |\n|---|---|--:|--:|")
    for name, text, fed, weights in (layer for _ in range(rounds) for layer in layers(random)):
        found = timed(text, fed, weights, random)
        ratios.append(min(found["ratios"]))
        print(f"| {name} | {list(fed['x'])} | {found['time'] * 1e6:,.0f} | {ratios[-1]:.2f}x |", flush=True)
    slower, mean = sum(ratio < 1 for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.2f}x, worst {min(ratios):.2f}x; {slower} of {len(ratios)} are slower")


def products():
    print("| Rows | Depth | Columns | onnxkiln | onnxruntime | OpenVINO |\n|--:|--:|--:|--:|--:|--:|")
    for rows, depth, columns in PRODUCTS:
        fed, weights = {"x": (rows, depth)}, {"w": (depth, columns)}
        found = timed("y = MatMul(x, w)", fed, weights, np.random.default_rng(0))
        rate = 2e-9 * rows * depth * columns / found["time"]
        cells = [rows, depth, columns, *(rate / ratio for ratio in (1, *found["ratios"]))]
        print("|", " | ".join(f"{cell:,.0f}" for cell in cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=4, help="how many layers of each kind")
    parser.add_argument("--products", action="store_true", help="time matrix products by shape")
    arguments = parser.parse_args()
    if arguments.products:
        products()
    else:
        sweep(arguments.seed, arguments.rounds)


if __name__ == "__main__":
    main()
