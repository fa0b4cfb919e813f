"""Time neural networks in onnxkiln, onnxruntime and OpenVINO, and print Markdown tables.

Each runtime has a process of its own, held to the same cores. They take turns, and a ratio is the
median over the turns. Outputs are checked against onnxruntime's. Needs Linux and the `bench` extra.
"""

import argparse
import importlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

RUNTIMES = ("onnxkiln", "onnxruntime", "openvino")
TURNS = 7
run = None  # in a worker: the function that runs its model


def start(runtime, model, feeds, threads):
    """In a worker: load the model and run it once. Importing the runtime counts as part of starting."""
    global run
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ["ORT_DISABLE_TELEMETRY"], sys.modules["openvino_telemetry"] = "1", None
    began = time.perf_counter()
    module = importlib.import_module(runtime)
    if runtime == "openvino":
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        request = module.Core().compile_model(model, "CPU", settings).create_infer_request()
        run = lambda: request.infer(feeds, share_inputs=True).to_tuple()  # noqa: E731
    else:
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = module.InferenceSession(model, options)
        run = lambda: session.run(None, feeds)  # noqa: E731
    return list(run()), time.perf_counter() - began


def turn(function=None):
    time.sleep(0.05)  # the last runtime's threads stop spinning
    times = []
    while len(times) < 3 or sum(times) < 0.06:
        began = time.perf_counter()
        (function or run)()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(model, feeds, tolerance, threads):
    with ExitStack() as stack:
        os.environ["ONNXKILN_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        with worker() as cold:
            _, compiling = cold.submit(start, "onnxkiln", model, feeds, threads).result()
        workers = {name: stack.enter_context(worker()) for name in RUNTIMES}
        first = {name: w.submit(start, name, model, feeds, threads).result() for name, w in workers.items()}
        for ours, theirs in zip(first["onnxkiln"][0], first["onnxruntime"][0], strict=True):
            np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max())
        turns = [{name: w.submit(turn).result() for name, w in workers.items()} for _ in range(TURNS)]
        return {
            "time": statistics.median(t["onnxkiln"] for t in turns),
            "ratios": [statistics.median(t[peer] / t["onnxkiln"] for t in turns) for peer in RUNTIMES[1:]],
            "starts": [compiling, first["onnxkiln"][1], first["onnxruntime"][1]],
            "memory": [workers[name].submit(peak_megabytes).result() for name in RUNTIMES[:2]],
        }


def scaling():
    """Ten times the batch, from a size at which a call's own cost no longer counts."""
    from workloads import BATCHED, WORKLOADS

    import onnxkiln

    print("| Workload | Batches | Time | Working memory |\n|---|--:|--:|--:|")
    for name, batch in BATCHED.items():
        model, feeds, _ = WORKLOADS[name]
        session = onnxkiln.InferenceSession(model(), onnxkiln.SessionOptions(intra_op_num_threads=1))
        pair = [{k: np.resize(x, (n, *x.shape[1:])) for k, x in feeds.items()} for n in (batch, 10 * batch)]
        turns = [[turn(partial(session.run, None, each)) for each in pair] for _ in range(TURNS)]
        ratio = statistics.median(large / small for small, large in turns)
        shapes = ({k: x.shape for k, x in each.items()} for each in pair)
        small, large = (onnxkiln.infer_sizes(model(), input_shapes=each).peak_bytes for each in shapes)
        print(f"| {name} | {batch:,} and {10 * batch:,} | {ratio:.1f}x | {large / small:.1f}x |", flush=True)


def chart(ratios):
    """Bars on a logarithmic axis: the speed-up over the faster peer."""

    def x(ratio):
        return round(230 + 70 * np.log2(ratio), 1)

    height = 22 * len(ratios) + 40
    parts = [f'<rect width="720" height="{height}" fill="white"/>']
    for tick in (0.5, 1, 2, 4, 8, 16, 32, 64):
        parts.append(f'<path d="M{x(tick)} 8V{height - 26}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick)}" y="{height - 10}" text-anchor="middle">{tick}x</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, colour = 22 * row + 20, "#2a6f97" if ratio >= 1 else "#c1441e"
        parts.append(f'<text x="8" y="{y + 4}">{name}</text>')
        parts.append(f'<path d="M{x(1)} {y}H{x(ratio)}" stroke="{colour}" stroke-width="14"/>')
        parts.append(f'<text x="{x(max(ratio, 1)) + 5}" y="{y + 4}">{ratio:.2f}</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" style="font: 12px sans-serif">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def main():
    from workloads import WORKLOADS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the workloads' names")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument("--scaling", action="store_true", help="measure the cost of ten times the batch")
    arguments = parser.parse_args()
    if arguments.scaling:
        scaling()
        return

    print(
        "| Workload | Time, µs | vs onnxruntime | vs OpenVINO | First start, s | Later starts, s | Peak MB |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = {}
    for name, (model, feeds, tolerance) in WORKLOADS.items():
        if re.search(arguments.match, name):
            found = measure(model(), feeds, tolerance, arguments.threads)
            ratios[name] = min(found["ratios"])
            cells = [
                f"{found['time'] * 1e6:,.{int(found['time'] < 1e-4)}f}",
                *(f"{r:.2f}x" for r in found["ratios"]),
            ]
            cells += "{:.1f}|{:.2f} ({:.2f})|{:.0f} ({:.0f})".format(
                *found["starts"], *found["memory"]
            ).split("|")
            print("|", " | ".join([name, *cells]), "|", flush=True)
    print(f"\nGeometric mean over the faster peer: {statistics.geometric_mean(ratios.values()):.2f}x")
    if arguments.chart:
        arguments.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
