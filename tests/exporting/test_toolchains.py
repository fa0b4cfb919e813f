"""One model with every kind of kernel, through each compiler, build system and platform."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from compiler.graphs import Grower
from exporting.building import SANITIZED, STRICT, build, dense, run, succeed
from support import ML, assert_same, by_onnxruntime, graph, ints, model, node, normal, port, program

import onnxkiln
from onnxkiln.runtime.jit import toolchain

EXAMPLES = Path(__file__).parents[2] / "examples"
FEEDS = {"x": normal(3, 16, 13, 14), "q": np.random.default_rng(0).integers(0, 256, (7, 24)).astype(np.uint8)}
OUTPUTS = "image attended top order sums looped where votes products halved fine coarse codes"
NBITS = {"domain": "com.microsoft", "K": 48, "N": 40, "bits": 4, "block_size": 16}
ARM = ["-static", "-march=armv8.2-a+dotprod"]


@cache
def everything():
    step = [node("Tanh", "s", "t"), node("Add", "t s", "next")]
    body = graph(step, [port("i", np.int64, []), port("go", bool, []), port("s", np.float64)], "go next")
    tree = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [2, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.5, 0, 0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [-1.5, 2.0],
    }
    nodes = [
        node("Conv", "x taps", "c", pads=[1] * 4),
        node("Gelu", "c", "g"),
        node("MaxPool", "g", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p own", "d", group=16),
        node("ConvTranspose", "d up", "image", strides=[2, 2]),
        node("Transpose", "p", "pt", perm=[0, 1, 3, 2]),
        node("MatMul", "p pt", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights p", "attended"),
        node("Flatten", "x", "rows", axis=3),
        node("TopK", "rows k", "top order"),
        node("CumSum", "rows axis", "sums"),
        node("Cast", "top", "wide", to=11),
        node("Loop", "trips _ wide", "looped", body=body),
        node("Floor", "top", "whole"),
        node("NonZero", "whole", "where"),
        node("TreeEnsembleRegressor", "rows", "votes", domain=ML, n_targets=1, **tree),
        node("MatMulInteger", "q bytes", "products"),
        node("Cast", "q", "floats", to=1),
        node("Concat", "floats floats", "long", axis=1),
        node("Cast", "halves", "widened", to=1),
        node("MatMul", "long widened", "halved"),
        node("MatMulNBits", "long nibbles scales", "fine", **NBITS),
        node("MatMulNBits", "long nibbles scales", "coarse", accuracy_level=4, **NBITS),
        node("QuantizeLinear", "x step", "codes"),
    ]
    constants = {"taps": normal(16, 16, 3, 3) * 0.1, "own": normal(16, 1, 3, 3), "up": normal(16, 5, 3, 3)}
    constants |= {"k": ints(3), "axis": np.int64(1), "trips": np.int64(3)}
    constants |= {"halves": normal(48, 40, dtype=np.float16) / 512, "scales": normal(40, 3) / 2048}
    constants |= {"nibbles": normal(40, 3, 2).view(np.uint8), "step": np.float32(1 / 64)}
    constants["bytes"] = np.random.default_rng(1).choice([-128, 127], (24, 19)).astype(np.int8)
    proto = model(nodes, FEEDS, OUTPUTS, constants, shapes={"x": ["n", 16, 13, 14]})
    expected = by_onnxruntime(proto, FEEDS)
    expected[OUTPUTS.split().index("products")] = (
        FEEDS["q"].astype(np.int32) @ constants["bytes"]
    )  # it saturates
    return proto, expected


def assert_right(built, **options):
    results = run(built, *FEEDS.values(), outputs=len(OUTPUTS.split()), **options)
    assert_same(results, everything()[1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("compiler", "flags", "target"),
    [
        ("gcc", ["-march=native", *SANITIZED], None),
        ("clang", ["-march=native", *SANITIZED, "-O0"], None),
        ("gcc", [], "generic"),
        ("clang", [], "avx512-vnni"),
        ("clang", ["-march=native"], "neon-dot"),
    ],
)
def test_each_compiler_builds_it_without_a_warning(tmp_path, compiler, flags, target):
    assert_right(build(everything()[0], tmp_path, *flags, compiler=program(compiler), target=target))


@pytest.mark.parametrize("target", ["generic", "avx2", "avx512-vnni"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_sorting_suppression_and_running_sums_stay_within_their_memory(tmp_path, compiler, target):
    feeds = {"x": normal(2, 3, 1100), "boxes": normal(2, 1100, 4)}
    nodes = [
        node("TopK", "x few", "a across", axis=1),
        node("TopK", "x many", "b along"),
        node("CumSum", "x axis", "sums"),
        node("NonMaxSuppression", "boxes x many iou iou", "kept"),
        node("Cast", "x", "wide", to=11),
        node("Unique", "wide", "distinct"),
    ]
    constants = {"few": ints(2), "many": ints(50), "axis": np.int64(1), "iou": np.float32(0.3)}
    proto = model(nodes, feeds, "across along sums kept distinct", constants)
    built = build(proto, tmp_path, *SANITIZED, compiler=program(compiler), target=target)
    assert_same(run(built, *feeds.values(), outputs=5), by_onnxruntime(proto, feeds), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("target", ["neon-dot", "avx2"])
def test_it_runs_on_arm_whatever_it_was_tuned_for(tmp_path, target):
    built = build(
        everything()[0],
        tmp_path,
        *ARM,
        compiler=program("aarch64-linux-gnu-gcc"),
        target=target,
        dims={"n": 3},
    )
    assert_right(built, emulator=[program("qemu-aarch64"), "-cpu", "max"])


def test_a_cross_compiled_library_runs_on_arm(tmp_path):
    options = {"target": "aarch64-linux-gnu:neon-dot", "library": "static", "threads": 2}
    onnxkiln.export(everything()[0], tmp_path, name="net", harness=True, **options)
    link = ["net_main.c", "libnet.a", "-lm", "-pthread", "-o", "net"]
    succeed(program("aarch64-linux-gnu-gcc"), *ARM, *link, cwd=tmp_path)
    assert_right(tmp_path / "net", emulator=[program("qemu-aarch64"), "-cpu", "max"])


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_it_compiles_for_avx512(tmp_path, compiler):
    onnxkiln.export(everything()[0], tmp_path, target="avx512-vnni", dims={"n": 3})
    succeed(program(compiler), "-std=c11", *STRICT, "-march=cascadelake", "-S", "model.c", cwd=tmp_path)
    lines = (tmp_path / "model.s").read_text().splitlines()
    assert all(any(name in line and "zmm" in line for line in lines) for name in ("vfmadd", "vpdpbusd"))


@pytest.mark.parametrize(
    ("target", "magic"),
    [("x86_64-windows-gnu", b"\x64\x86"), ("aarch64-macos", b"\xcf\xfa\xed\xfe"), ("wasm32-wasi", b"\0asm")],
)
def test_it_compiles_for_other_systems(tmp_path, target, magic):
    *_, library = onnxkiln.export(everything()[0], tmp_path, target=target, library="static", dims={"n": 3})
    succeed(toolchain.zig(), "ar", "x", library, cwd=tmp_path)
    assert (tmp_path / "model.o").read_bytes().startswith(magic)


def test_a_shared_library_links_and_runs(tmp_path):
    onnxkiln.export(dense(20), tmp_path, name="net", harness=True, library="shared")
    succeed("cc", "net_main.c", "-L.", "-lnet", f"-Wl,-rpath,{tmp_path}", "-o", "net", cwd=tmp_path)
    assert_same(
        run(tmp_path / "net", normal(2, 8)), by_onnxruntime(dense(20), {"x": normal(2, 8)}), atol=1e-5
    )


def test_cmake_builds_every_model_in_the_folder_and_the_example(tmp_path):
    (models := tmp_path / "my models").mkdir()
    (models / "unrelated.h").write_text("int x;\n")
    onnxkiln.export(dense(30_000), models, name="test", harness=True, threads=2)
    onnxkiln.export(EXAMPLES / "digits.onnx", models)
    folders = ["-S", EXAMPLES / "cpp", "-B", tmp_path / "build", f"-DMODELS={models}"]
    succeed(program("cmake"), *folders, f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}")
    succeed("cmake", "--build", tmp_path / "build")
    assert succeed(tmp_path / "build" / "threads").endswith("4 threads agree with one\n")
    expected = by_onnxruntime(dense(30_000), {"x": normal(2, 8)})
    assert_same(run(tmp_path / "build" / "models" / "test", normal(2, 8)), expected, atol=1e-5)


def test_a_cmake_file_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)\n")
    onnxkiln.export(dense(20), tmp_path)
    assert (tmp_path / "CMakeLists.txt").read_text() == "project(mine)\n"


@pytest.mark.parametrize("seed", [1, 20, 35, 64])
def test_random_graphs_build_without_a_warning(tmp_path, seed):
    grower = Grower(seed)
    proto = grower.grow(6 + seed % 12)
    feeds = grower.feed_sets[0]
    results = run(build(proto, tmp_path), *feeds.values(), outputs=len(proto.graph.output))
    assert_same(
        results, onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds), rtol=1e-3, atol=1e-3
    )
