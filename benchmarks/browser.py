"""Time the export to WebAssembly beside onnxruntime-web, in Node, and print a Markdown table.

Each has one thread. They take turns, and a ratio is the median over the turns. Outputs are compared. Needs
Node, npm, which installs onnxruntime-web into a temporary folder, and the `dev` extra.
"""

import argparse
import json
import logging
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxkiln

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from exporting.boards import keyword_spotter  # noqa: E402
from onnxruntime_tools import dynamic, static  # noqa: E402
from small_networks import Network, _Builder  # noqa: E402

TURNS, SECONDS = 7, 0.2
TOLERANCES = {"float32": 1e-4, "int8": 0.05}
"""Of an output's largest value. A code that rounds the other way moves all those after it."""


def normal_feeds(shape):
    return lambda seed: {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def shipped(name, *shape):
    return Network(onnx.load(HERE / "models" / f"{name}.onnx"), normal_feeds(shape))


def convolutions():
    """Six of 3x3, from 32 to 128 channels."""
    b, x = _Builder(), "x"
    for inputs, outputs, stride in [
        (3, 32, 2),
        (32, 32, 1),
        (32, 64, 2),
        (64, 64, 1),
        (64, 128, 2),
        (128, 128, 1),
    ]:
        x = b.Relu(b.conv(x, inputs, outputs, 3, strides=[stride] * 2))
    return b.network(normal_feeds((1, 3, 96, 96)), None, [x], 21)


def feed_forward():
    """Two of a small transformer's blocks, without their attention, on 64 tokens."""
    b, x = _Builder(), "x"
    for _ in range(2):
        x = b.layer_norm(b.Add(x, b.dense(b.Relu(b.dense(x, 384, 1536)), 1536, 384)), 384)
    return b.network(normal_feeds((1, 64, 384)), None, [x], 21)


WORKLOADS = {
    ("MLP, 256 rows", "float32"): lambda: shipped("mlp", 256, 16),
    ("CNN, 28x28", "float32"): lambda: shipped("cnn", 1, 1, 28, 28),
    ("Keyword spotter", "float32"): lambda: keyword_spotter(quantised=False),
    ("Keyword spotter", "int8"): lambda: static(keyword_spotter(quantised=False), per_channel=True),
    ("Convolutions, 96x96", "float32"): convolutions,
    ("Convolutions, 96x96", "int8"): lambda: static(convolutions(), per_channel=True),
    ("Feed-forward, 64 tokens", "float32"): feed_forward,
    ("Feed-forward, 64 tokens", "int8"): lambda: dynamic(feed_forward()),
}


def call(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(network, folder):
    onnxkiln.export(network.proto, folder, to="wasm", name="net")
    onnx.save(network.proto, folder / "net.onnx")
    feeds = network.feeds(9).values()
    for position, x in enumerate(feeds):
        x.tofile(folder / f"{position}.bin")
    (folder / "shapes.json").write_text(json.dumps([x.shape for x in feeds]))
    return json.loads(call(folder.parent, "node", "browser.js", folder.name, str(TURNS), str(SECONDS)))


def report(match, root):
    (root / "package.json").write_text('{"type": "module"}')
    call(root, "npm", "install", "--silent", "--ignore-scripts", "--no-audit", "onnxruntime-web")
    shutil.copy(HERE / "browser.js", root)
    print("| Workload | Type | onnxkiln, ms | onnxruntime-web, ms | Ratio |\n|---|---|--:|--:|--:|")
    version = None
    for number, ((name, kind), make) in enumerate(WORKLOADS.items()):
        if not re.search(match, f"{name} {kind}"):
            continue
        found = measure(make(), root / f"model{number}")
        if found["error"] is None or found["error"] > TOLERANCES[kind]:
            sys.exit(f"{name}, {kind}: the outputs differ by {found['error']} of their largest value")
        ours, theirs = map(statistics.median, zip(*found["times"]))
        ratio, version = statistics.median(b / a for a, b in found["times"]), found["version"]
        print(f"| {name} | {kind} | {ours:.3g} | {theirs:.3g} | {ratio:.2f}x |", flush=True)
    print(f"\nOne thread. onnxruntime-web {version}, Node {call(root, 'node', '--version').strip()}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the workloads' names")
    match = parser.parse_args().match
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as root:
        report(match, Path(root))


if __name__ == "__main__":
    main()
