"""Score Parquet files with a LightGBM model, and compare with `session.run` on the same rows in memory.

Both sides run in a process that is held to the same cores, with a thread for each, so reading and writing
get no spare core. The input has pyarrow's default encodings and comes from the page cache. Each figure is
the median of rounds in which the sides take turns, and leaves out imports and opening the model. Peak
memory is that of a new process that only scores the file. Needs Linux, and the `bench` extra.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from trees import FEATURES, print_table, samples, session

ROW_GROUP = 1_000_000


def write_model(path):
    import lightgbm
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    settings = {"num_leaves": 31, "seed": 0, "deterministic": True, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(*samples(10_000, 0)), 200)
    model = onnxmltools.convert_lightgbm(booster, initial_types=[("x", FloatTensorType([None, FEATURES]))])
    path.write_bytes(model.SerializeToString())
    session("onnxkiln", path)  # fills the cache, so that no measured process compiles


def blocks(rows):
    for start in range(0, rows, ROW_GROUP):
        yield start, samples(min(ROW_GROUP, rows - start), 1 + start)[0]


def write_rows(path, rows):
    import pyarrow as pa
    from pyarrow import parquet

    schema = pa.schema([("id", pa.int64()), *((f"f{n}", pa.float32()) for n in range(FEATURES))])
    with parquet.ParquetWriter(path, schema) as writer:
        for start, x in blocks(rows):
            writer.write_table(pa.table([np.arange(start, start + len(x)), *x.T], schema=schema))


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure(what, folder, rows, cores, rounds):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import pyarrow as pa
    from pyarrow import parquet

    import onnxkiln

    pa.set_cpu_count(cores)
    options = onnxkiln.SessionOptions(intra_op_num_threads=cores)
    model, output = onnxkiln.InferenceSession(folder / "model.onnx", options), folder / "scores.parquet"

    def from_file():
        return onnxkiln.score(model, folder / f"{rows}.parquet", output, keep=["id"])

    from_file()
    if what == "memory":  # getrusage would start from the parent's peak
        print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024)
        return
    x = np.empty((rows, FEATURES), np.float32)
    for start, block in blocks(rows):
        x[start : start + len(block)] = block
    in_memory, streamed = [], []
    for _ in range(rounds):
        seconds, (y,) = timed(lambda: model.run(None, {"x": x}))
        in_memory.append(seconds)
        streamed.append(timed(from_file)[0])
    ids, scores = parquet.read_table(output).columns
    np.testing.assert_array_equal(ids, np.arange(rows))
    np.testing.assert_array_equal(scores, y.ravel())
    print(statistics.median(in_memory), statistics.median(streamed))


def in_new_process(*arguments):
    command = [sys.executable, __file__, "--measure", *map(str, arguments)]
    return [float(figure) for figure in subprocess.check_output(command, text=True).split()]


def report(folder, rows, rounds):
    from onnxkiln.ort.options import usable_cores

    write_model(folder / "model.onnx")
    sizes, lines = (rows // 10, rows), []
    for size in sizes:
        write_rows(folder / f"{size}.parquet", size)
    for cores in sorted({1, usable_cores()}):
        in_memory, streamed = in_new_process("speed", folder, rows, cores, rounds)
        rates = [f"{rows / seconds / 1e6:.2f} M rows/s" for seconds in (in_memory, streamed)]
        peaks = [f"{in_new_process('memory', folder, size, cores, 1)[0]:.0f} MB" for size in sizes]
        lines.append([str(cores), *rates, f"{in_memory / streamed:.0%}", *peaks])
    print_table(["Cores", "In memory", "File to file", "Share", *(f"Peak, {n:,} rows" for n in sizes)], lines)
    print(f"\n{rows:,} rows of {FEATURES} floats and a kept identifier; 200 trees of 31 leaves.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", nargs=5, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        what, folder, *numbers = arguments.measure
        measure(what, Path(folder), *map(int, numbers))
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ONNXKILN_CACHE_DIR"] = folder
            report(Path(folder), arguments.rows, arguments.rounds)


if __name__ == "__main__":
    main()
