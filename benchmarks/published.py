"""Check and time published models against onnxruntime on one thread, and print a Markdown table.

PyTorch's models go through both of its exporters, once, and run at sizes other than the export's. The
runtimes take turns, and a ratio is the median over the turns. The error is the largest in any output,
relative to that output's largest value. Exporting needs the `published` extra.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from networks import TURNS, worker
from workloads import EXPORTERS, RANDOM, ExportError, exported, from_hub, made_once, noise


@dataclass(frozen=True)
class Case:
    model: Callable[[], Path]
    use: Callable[[object], list[np.ndarray]]
    """What is timed: from a session to the arrays that are compared."""
    tolerance: float = 1e-4


def once(**feeds):
    return lambda session: session.run(None, feeds)


def generate(session, steps=16):
    """Greedy decoding from an empty cache. Each runtime follows its own tokens and its own cache."""
    ids = np.array([[464, 3139, 286, 4881, 318, 257, 1748]])
    past = {port.name: np.zeros((1, 12, 0, 64), np.float32) for port in session.get_inputs()[2:]}
    scores = []
    for total in range(ids.size, ids.size + steps):
        logits, *present = session.run(None, {"ids": ids, "mask": np.ones((1, total), np.int64), **past})
        scores.append(logits)
        ids, past = logits[:, -1:].argmax(-1), dict(zip(past, present, strict=True))
    return [*scores, *past.values()]


def steady_kokoro(scratch):
    """Kokoro with one node changed: its vocoder gets a spectrum's imaginary parts in place of the phases.

    The file has no random operator, but it takes the phase of bins that are real or nearly zero. Rounding
    then chooses between π and -π, so no two Fourier transforms lead to the same waveform.
    """
    import onnx

    model = onnx.load(from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")())
    nodes = {node.name.removeprefix("/decoder/decoder/generator/"): node for node in model.graph.node}
    nodes["Where_1"].CopyFrom(
        onnx.helper.make_node("Identity", nodes["Gather_5"].output, nodes["Where_1"].output)
    )
    onnx.save(model, scratch / "model.onnx")
    return scratch / "model.onnx"


HELLO_WORLD = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]])

PYTORCH = {
    "GPT-2, 16 steps": ("gpt2", generate),
    "Whisper-tiny encoder": ("whisper_encoder", once(mel=noise(1, 80, 3000) / 2)),
    "Whisper-tiny decoder, 20 tokens": (
        "whisper_decoder",
        once(ids=RANDOM.integers(0, 50000, (1, 20)), audio=noise(1, 1500, 384)),
    ),
    "ViT-base": ("vit", once(pixels=noise(1, 3, 224, 224))),
    "DETR, 360x500": ("detr", once(pixels=noise(1, 3, 360, 500))),
}

CASES = {
    f"{title}, {exporter}": Case(exported(name, exporter), use)
    for title, (name, use) in PYTORCH.items()
    for exporter in EXPORTERS
}
CASES["Kokoro, without phases"] = Case(
    made_once("kokoro-steady", steady_kokoro),
    once(input_ids=HELLO_WORLD, style=noise(1, 256) / 10, speed=np.float32([1])),
    1e-2,  # it takes the sine of float32 angles in the thousands
)


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def measure(name, model):
    """In a worker, with an empty cache. The first start includes the import, compiling and the first use."""
    import onnxruntime

    began = time.perf_counter()
    import onnxkiln

    use = CASES[name].use
    ours = onnxkiln.InferenceSession(model, onnxkiln.SessionOptions(intra_op_num_threads=1), engine="native")
    found = use(ours)
    start = time.perf_counter() - began

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    theirs = onnxruntime.InferenceSession(model, options)
    expected = use(theirs)
    assert [x.shape for x in found] == [x.shape for x in expected]
    error = np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in zip(found, expected)])
    turns = [[seconds(partial(use, session)) for session in (ours, theirs)] for _ in range(TURNS)]
    return error, start, statistics.median(a for a, _ in turns), statistics.median(b / a for a, b in turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the models' names")
    match = parser.parse_args().match

    print("| Model | Error | First start, s | Time, ms | vs onnxruntime |\n|---|--:|--:|--:|--:|", flush=True)
    wrong = []
    for name in filter(re.compile(match).search, CASES):
        try:
            model = CASES[name].model()
        except ExportError as error:
            print(f"| {name} | PyTorch's exporter fails: {error} | | | |", flush=True)
            continue
        with tempfile.TemporaryDirectory() as os.environ["ONNXKILN_CACHE_DIR"], worker() as process:
            error, start, taken, ratio = process.submit(measure, name, model).result()
        print(f"| {name} | {error:.0e} | {start:.0f} | {taken * 1e3:,.0f} | {ratio:.2f}x |", flush=True)
        if not error <= CASES[name].tolerance:
            wrong.append(name)
    if wrong:
        sys.exit(f"These differ from onnxruntime: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
