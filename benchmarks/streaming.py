"""Time an exported causal network on long blocks and on single samples, and print a Markdown table.

The network has ten dilated convolutions with three taps, each with a tanh and a residual, and so a memory of
2,046 samples. The programs take turns, times are CPU time, and a ratio is the median over the turns. Outputs
are checked against onnxruntime's run on the whole signal. Needs gcc.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnxkiln

HERE = Path(__file__).resolve().parent
FLAGS = ("-std=c11", "-O2", "-march=native", "-fwrapv", "-fno-math-errno")
LAYERS, TAPS = 10, 3
SAMPLES, LONG_BLOCK = 1 << 16, 1024
TOLERANCE = 1e-4
TURNS = 7
CASES = {
    f"Blocks of {LONG_BLOCK:,}": ("any", LONG_BLOCK),
    "One sample, --block 1": ("single", 1),
    "One sample, any length allowed": ("any", 1),
}
EXPORTS = {"any": {}, "single": {"block": 1}}


def network(channels):
    lines, shapes = ["h0 = Conv(x, first)"], {"first": (channels, 1, 1), "last": (1, channels, 1)}
    for i in range(LAYERS):
        lines += [
            f"c{i} = Conv<dilations = [{2**i}], pads = [{(TAPS - 1) * 2**i}, 0]>(h{i}, w{i}, b{i})",
            f"t{i} = Tanh(c{i})",
            f"h{i + 1} = Add(h{i}, t{i})",
        ]
        shapes |= {f"w{i}": (channels, channels, TAPS), f"b{i}": (channels,)}
    body = "\n".join([*lines, f"y = Conv(h{LAYERS}, last)"])
    head = '<ir_version: 10, opset_import: ["": 22]> causal (float[1, 1, time] x) => (float[1, 1, time] y)'
    model, random = onnx.parser.parse_model(f"{head} {{{body}}}"), np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.normal(0, (channels * TAPS) ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def call(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def turn(folder, export, block):
    """Seconds for each sample."""
    return float(call(folder, f"{export}/streaming", "input", "output", str(SAMPLES), str(block))) / SAMPLES


def measure(channels, folder):
    model, x = network(channels), np.random.default_rng(1).standard_normal((1, 1, SAMPLES), np.float32)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    x.tofile(folder / "input")
    for export, options in EXPORTS.items():
        onnxkiln.export(model, folder / export, name="net", along={"x": 2}, weights="embedded", **options)
        call(folder / export, "gcc", *FLAGS, "-I.", HERE / "streaming.c", "net.c", "-o", "streaming", "-lm")
    for name, case in CASES.items():
        turn(folder, *case)
        error = np.abs(np.fromfile(folder / "output", np.float32) - expected.ravel()).max()
        if not error <= TOLERANCE * np.abs(expected).max():
            sys.exit(f"{channels} channels, {name}: wrong output")
    turns = np.array([[turn(folder, *case) for case in CASES.values()] for _ in range(TURNS)])
    return [
        f"{statistics.median(times) * 1e6:.2f} ({statistics.median(times / turns[:, 0]):.1f}x)"
        for times in turns.T
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("channels", nargs="*", type=int, default=[16, 32, 64], help="the network's widths")
    widths = parser.parse_args().channels
    print("| Channels |", " | ".join(f"{name}, µs" for name in CASES), "|\n|--:|--:|--:|--:|")
    for channels in widths:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join([str(channels), *measure(channels, Path(folder))]), "|", flush=True)
    print("\nOne thread, for each sample. In brackets: as a multiple of the time on long blocks.")


if __name__ == "__main__":
    main()
