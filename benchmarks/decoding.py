"""Time one step of PyTorch's exports of two decoders: a stream, beside onnxruntime with its cache fed back.

The runtimes take turns on one thread, each adding a token to its own cache. A ratio is the median over
the turns. Exporting needs the `published` extra.
"""

import argparse
import re
import statistics
import time

import numpy as np
import onnxruntime
from workloads import EXPORTERS, RANDOM, ExportError, exported, noise

import onnxkiln

STEPS = 40
CASES = {"GPT-2 at 900 tokens": ("gpt2", 900), "Whisper-tiny's decoder at 50 tokens": ("whisper_step", 50)}


def fed_back(session):
    """onnxruntime as a function from new feeds to logits."""
    ports = [port for port in session.get_inputs() if port.name.startswith("past")]
    past = {port.name: np.zeros((1, port.shape[1], 0, 64), np.float32) for port in ports}

    def step(feeds):
        logits, *present = session.run(None, feeds | past)
        past.update(zip(past, present, strict=True))
        return logits

    return step


def measure(model, prompt):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    peer = onnxruntime.InferenceSession(model, options)
    stream = onnxkiln.InferenceSession(model, options, engine="native").stream()
    steps = lambda feeds: stream.run(["logits"], feeds)[0], fed_back(peer)
    names, ids = [port.name for port in peer.get_inputs()], RANDOM.integers(0, 50000, (1, prompt + STEPS))
    heard = {name: noise(1, 6, 1500, 64) for name in names if name.startswith("audio")}

    turns = []
    for start, stop in [(0, prompt), *((n, n + 1) for n in range(prompt, prompt + STEPS))]:
        feeds = {"ids": ids[:, start:stop], **heard}
        feeds |= {"mask": np.ones((1, stop), np.int64)} if "mask" in names else {}
        times, logits = [], []
        for step in steps:
            began = time.perf_counter()
            logits.append(step(feeds))
            times.append(time.perf_counter() - began)
        np.testing.assert_allclose(*logits, 0, 1e-4 * abs(logits[1]).max())
        turns.append(times)
    (ours, theirs), *later = turns
    return theirs / ours, statistics.median(a for a, _ in later), statistics.median(b / a for a, b in later)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the models' names")
    match = parser.parse_args().match
    print(
        "| Model | Exporter | Prompt vs onnxruntime | A token, ms | vs onnxruntime |\n|---|---|--:|--:|--:|"
    )
    for title, (name, prompt) in CASES.items():
        for exporter in (each for each in EXPORTERS if re.search(match, f"{title} {each}")):
            try:
                first, taken, ratio = measure(str(exported(name, exporter)()), prompt)
            except ExportError as error:
                print(f"| {title} | {exporter} fails: {error} | | | |")
                continue
            print(f"| {title} | {exporter} | {first:.2f}x | {taken * 1e3:.1f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
