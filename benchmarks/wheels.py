"""Make wheels, install each alone in a new environment, and compare it with a session and onnxruntime.

Outputs are checked against onnxruntime's. A start runs from the import to the first result, in a new process
that has NumPy already; a session's is from a warm cache. For speed the runtimes take turns, each in its own
process on the same cores. Needs Linux and the `bench` extra.
"""

import argparse
import importlib
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

NAME = "net"
STARTS, TURNS = 5, 21
NETWORKS = ("MLP, 1 row", "MiniLM, 16 tokens", "MiniLM, 8 of 128", "MiniLM int8, 128")


def serve():
    """In a worker: start the model, and then time a turn for each request."""
    runtime, model, feeds, threads = pickle.load(sys.stdin.buffer)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    began = time.perf_counter()
    module = importlib.import_module(runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = module.InferenceSession(*([] if runtime == NAME else [model]), options)
    send(sys.stdout.buffer, (session.run(None, feeds), time.perf_counter() - began))
    while sys.stdin.buffer.read(1):
        time.sleep(0.05)  # the last runtime's threads stop spinning
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < 0.06:
            for _ in range(batch := count // 4 + 1):
                session.run(None, feeds)
            count += batch
        send(sys.stdout.buffer, elapsed / count)


def send(pipe, value):
    pipe.write(pickle.dumps(value))
    pipe.flush()


@contextmanager
def worker(python, *job):
    isolation = ["-I"] if job[0] == NAME else []
    command = [python, *isolation, __file__, "--serve"]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        send(process.stdin, job)
        process.outputs, process.start = pickle.load(process.stdout)
        yield process


def turn(process):
    process.stdin.write(b"!")
    process.stdin.flush()
    return pickle.load(process.stdout)


def install(model, folder):
    """The wheel's size, and the Python of an environment that has only it and NumPy."""
    import onnxkiln

    (wheel,) = onnxkiln.export(model, folder, to="wheel", name=NAME)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--quiet", wheel], check=True)
    return wheel.stat().st_size, folder / "env/bin/python"


def check(ours, theirs, tolerance):
    """The largest error, as a share of the largest value."""
    if isinstance(theirs, list):
        assert [list(row) for row in ours] == [list(row) for row in theirs]
        ours, theirs = (np.array([list(row.values()) for row in rows]) for rows in (ours, theirs))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if theirs.dtype.kind != "f":
        assert ours.tolist() == theirs.tolist()
        return 0
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    assert error <= tolerance, error
    return error


def measure(python, model, feeds, tolerance, threads):
    pythons = {NAME: python, "onnxkiln": sys.executable, "onnxruntime": sys.executable}
    jobs = [(python, runtime, str(model), feeds, threads) for runtime, python in pythons.items()]
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(*job)) for job in jobs]
        pairs = zip(workers[0].outputs, workers[-1].outputs, strict=True)
        error = max(check(*pair, tolerance) for pair in pairs)
        turns = [list(map(turn, workers)) for _ in range(TURNS)]
    starts = [[] for _ in jobs]
    for _ in range(STARTS):
        for job, times in zip(jobs, starts):
            with worker(*job) as process:
                times.append(process.start)
    return [
        f"{error:.0e}",
        *(f"{statistics.median(times) * 1e3:.0f}" for times in starts),
        f"{statistics.median(ours for ours, *_ in turns) * 1e6:,.1f}",
        *(f"{statistics.median(times[peer] / times[0] for times in turns):.2f}x" for peer in (1, 2)),
    ]


def workloads():
    from workloads import RANDOM, WORKLOADS, noise, shipped

    def passengers(rows):
        cities = RANDOM.choice(np.array(["Zürich", "São Paulo", "東京", "Oslo"], object), (rows, 1))
        feeds = {"age": noise(rows, 1), "fare": noise(rows, 1), "city": cities}
        return shipped("classical/pipeline"), feeds, 1e-4

    classical = {"Pipeline, 1 row": passengers(1), "Pipeline, 1,000 rows": passengers(1000)}
    return classical | {name: WORKLOADS[name] for name in NETWORKS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the workloads' names")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print(
        "| Workload | Model, MB | Wheel, MB | Error | Start, ms | A session's | onnxruntime's | Time, µs"
        " | vs a session | vs onnxruntime |"
    )
    print("|---|" + "--:|" * 9)
    with tempfile.TemporaryDirectory() as scratch:
        installed = {}
        for name, (find, feeds, tolerance) in workloads().items():
            if re.search(arguments.match, name):
                if (model := find()) not in installed:
                    installed[model] = install(model, Path(scratch, str(len(installed))))
                size, python = installed[model]
                sizes = (f"{count / 1e6:.2f}" for count in (model.stat().st_size, size))
                cells = [name, *sizes, *measure(python, model, feeds, tolerance, arguments.threads)]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
