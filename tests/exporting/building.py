"""Exports are built with the system's compilers, as a user would build them, and run."""

import subprocess

import numpy as np
from support import ints, model, node, normal

import onnxkiln

STRICT = ["-O2", "-Wall", "-Wextra", "-Werror"]
SANITIZED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def call(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, errors="replace", **options)


def succeed(*command, **options):
    done = call(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(proto, folder, *flags, compiler="cc", **options):
    paths = onnxkiln.export(proto, folder, name="net", harness=True, **options)
    sources = [path for path in paths if path.suffix == ".c"]
    succeed(compiler, "-std=c11", *STRICT, *flags, *sources, "-o", "net", "-lm", cwd=folder)
    return folder / "net"


def attempt(program, *arrays, outputs=1, emulator=()):
    paths = [program.parent / f"{i}.npy" for i in range(len(arrays) + outputs)]
    for path, array in zip(paths, arrays):
        np.save(path, array)
    return call(*emulator, program, *paths), paths[len(arrays) :]


def run(program, *arrays, **options):
    done, paths = attempt(program, *arrays, **options)
    assert done.returncode == 0, done.stderr
    return [np.load(path) for path in paths]


def assert_refused(done, message):
    assert done.returncode == 1
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def run_source(folder, text, *, cpp=False):
    """Build a program of the user's own against every model in the folder."""
    models = [path.name for path in folder.glob("*.c") if not path.stem.endswith("_main")]
    if models:
        succeed("cc", "-std=c11", *STRICT, "-c", *models, cwd=folder)
    compiler, source = (["c++", "-std=c++17"], "user.cpp") if cpp else (["cc", "-std=c11"], "user.c")
    (folder / source).write_text(text)
    succeed(*compiler, *STRICT, source, *folder.glob("*.o"), "-o", "user", "-lm", "-pthread", cwd=folder)
    return succeed("./user", cwd=folder).splitlines()


def dense(width, seed=0):
    nodes = [node("MatMul", "x w", "h"), node("Softmax", "h", "p"), node("MatMul", "p v")]
    constants = {"w": normal(8, width, seed=seed), "v": normal(width, 3)}
    return model(nodes, {"x": normal(1, 8)}, constants=constants, shapes={"x": ["batch", 8]})


def lookup():
    nodes = [node("Gather", "table x", name="pick")]
    return model(nodes, {"x": ints(0)}, constants={"table": np.float32([10, 20, 30])}, shapes={"x": ["n"]})
