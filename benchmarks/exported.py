"""Time the code exported by onnxkiln, SOFIE and emx-onnx-cgen from C++, and print a Markdown table.

Shapes are fixed. The programs take turns on one core, and a ratio is the median over the turns. Outputs
are checked against onnxruntime's. Needs Linux, gcc, g++, OpenBLAS with its development files, and the
`bench` extra.
"""

import argparse
import ctypes
import os
import re
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnxkiln

HERE = Path(__file__).resolve().parent
FLAGS = ("-O3", "-march=native", "-fno-math-errno")
PEERS = ("SOFIE", "emx-onnx-cgen")
TOLERANCE = 1e-4
TURNS = 7
WORKLOADS = {
    "MLP, 1 row": ("mlp", (1, 16)),
    "MLP, 256 rows": ("mlp", (256, 16)),
    "CNN, 28x28": ("cnn", (1, 1, 28, 28)),
    "GAN, 2-D": ("gan2d", (1, 32)),
}


def call(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def build_onnxkiln(source, batch, folder):
    """Each builder returns what g++ needs besides timing.cpp."""
    onnxkiln.export(source, folder, name="model", dims={"batch": batch})
    call(folder, "gcc", *FLAGS, "-fwrapv", "-c", "model.c")  # only this code asks for -fwrapv
    return "-DONNXKILN", "model.o"


def build_sofie(source, batch, folder):
    """Its `batch_size` leaves a named axis dynamic, and then it refuses the GAN. So the model is edited."""
    model = onnx.load(source)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == "batch":
                axis.dim_value = batch
    onnx.save(model, folder / "model.onnx")
    call(folder, sys.executable, HERE / "exported.py", "--sofie", str(batch))  # native code may crash
    return "-DSOFIE", "-lopenblas"


def generate_sofie(batch):
    import sofie

    model = sofie.onnx.parse("model.onnx")
    model.generate(batch_size=batch)
    model.output_generated("model.hxx")


def build_emx(source, batch, folder):
    """By default it would allocate its temporaries on every call, and keep large weights in a file."""
    options = f"--input-dim=batch={batch}", "--large-temp-threshold=0", "--large-weight-threshold=0"
    call(folder, sys.executable, "-m", "emx_onnx_cgen", "compile", source, "model.c", *options)
    call(folder, "gcc", *FLAGS, "-c", "model.c")
    return "-DEMX", "model.o"


BUILDERS = {"onnxkiln": build_onnxkiln, "SOFIE": build_sofie, "emx-onnx-cgen": build_emx}


def turn(folder):
    return float(call(folder, "./timing", "input", "output"))


def prepare(builder, source, x, expected, folder):
    """Build and check a program. Returns why it cannot be timed, or None."""
    folder.mkdir()
    x.tofile(folder / "input")
    common = "-std=c++17", *FLAGS, "-I.", f"-DOUTPUT_SIZE={expected.size}", "-o", "timing"
    failure = "does not build"
    try:
        call(folder, "g++", *common, HERE / "timing.cpp", *builder(source, len(x), folder))
        failure = "does not run"
        turn(folder)
    except subprocess.CalledProcessError as error:
        print(error, error.stderr[-2000:], sep="\n", file=sys.stderr)
        return failure
    return None if agrees(np.fromfile(folder / "output", np.float32), expected) else "wrong output"


def agrees(found, expected):
    allowed = TOLERANCE * np.abs(expected).max()
    return found.size == expected.size and np.allclose(found, expected.ravel(), 0, allowed)


def microseconds(turns, name):
    seconds = statistics.median(t[name] for t in turns)
    return f"{seconds * 1e6:,.{2 if seconds < 1e-5 else int(seconds < 1e-4)}f}"


def comparison(turns, peer):
    return f"{microseconds(turns, peer)} ({statistics.median(t[peer] / t['onnxkiln'] for t in turns):.2f}x)"


def measure(model, shape, folder):
    source = HERE / "models" / f"{model}.onnx"
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    (expected,) = onnxruntime.InferenceSession(source).run(None, {"x": x})
    failures = {name: prepare(build, source, x, expected, folder / name) for name, build in BUILDERS.items()}
    if failures["onnxkiln"]:
        sys.exit(f"onnxkiln, {model}: {failures['onnxkiln']}")
    turns = [{name: turn(folder / name) for name in BUILDERS if not failures[name]} for _ in range(TURNS)]
    return [microseconds(turns, "onnxkiln"), *(failures[peer] or comparison(turns, peer) for peer in PEERS)]


def versions():
    """OpenBLAS falls back to slow kernels on a CPU newer than itself, so its choice is shown too."""
    blas = ctypes.CDLL("libopenblas.so")
    blas.openblas_get_config.restype = blas.openblas_get_corename.restype = ctypes.c_char_p
    release, kernels = blas.openblas_get_config().decode().split()[1], blas.openblas_get_corename().decode()
    return (
        f"SOFIE {version('sofie')} with OpenBLAS {release} ({kernels} kernels), "
        f"emx-onnx-cgen {version('emx-onnx-cgen')}, "
        f"gcc {call(HERE, 'gcc', '-dumpfullversion').strip()} {' '.join(FLAGS)}."
    )


def report(match):
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    footer = versions()  # first, so that a missing peer is not reported as one that cannot build a model
    print("| Workload |", " | ".join(f"{name}, µs" for name in BUILDERS), "|\n|---|--:|--:|--:|")
    for name, (model, shape) in WORKLOADS.items():
        if re.search(match, name):
            with tempfile.TemporaryDirectory() as folder:
                print("|", " | ".join([name, *measure(model, shape, Path(folder))]), "|", flush=True)
    print(f"\nOne thread. In brackets: the time as a multiple of onnxkiln's.\n{footer}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the workloads' names")
    parser.add_argument("--sofie", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.sofie:
        generate_sofie(arguments.sofie)
    else:
        report(arguments.match)


if __name__ == "__main__":
    main()
