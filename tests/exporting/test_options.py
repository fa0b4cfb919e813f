"""Fixed lengths and inputs, single headers, threads, the weights' place, and verification."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from exporting.building import (
    SANITIZED,
    STRICT,
    assert_refused,
    attempt,
    build,
    call,
    dense,
    run,
    run_source,
    succeed,
)
from support import assert_same, by_onnxruntime, ints, model, node, normal

import onnxkiln
from onnxkiln.compiler.c import operations
from onnxkiln.exporting import weights

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "onnxkiln", "compile"]


def test_fixed_lengths_need_no_heap_and_no_plan(tmp_path):
    onnxkiln.export(dense(20), tmp_path, name="net", dims={"batch": 2})
    succeed("cc", "-std=c11", *STRICT, "-DKILN_NO_HEAP", "-c", "net.c", "-o", "bare.obj", cwd=tmp_path)
    assert not re.search("alloc|free|printf", succeed("nm", "-u", tmp_path / "bare.obj"))
    lines = run_source(
        tmp_path,
        r"""
        #include <stdio.h>
        #include "net.h"
        static char workspace[net_WORKSPACE_SIZE];
        static float x[net_INPUT_0_SIZE], y[net_OUTPUT_0_SIZE];
        int main(void) {
          kiln_tensor in = {x, net_INPUT_0_SHAPE}, out = {y, net_OUTPUT_0_SHAPE};
          kiln_context context;
          net_init(&context, NULL, 0);
          context.workspace = workspace, context.workspace_size = sizeof workspace;
          if (net_run(&context, &in, &out) || context.allocations) return 1;
          for (int i = 0; i < net_OUTPUT_0_SIZE; i++) printf("%g\n", y[i]);
          in.shape[0] = 3;
          return net_run(&context, &in, &out) != KILN_BAD_ARGUMENT;
        }
        """,
    )
    [expected] = by_onnxruntime(dense(20), {"x": np.zeros((2, 8), np.float32)})
    assert_same(np.float32(lines).reshape(2, 3), expected, atol=1e-5)


def test_an_export_has_no_global_that_a_run_could_change(tmp_path):
    build(dense(20), tmp_path, threads=2)
    succeed("cc", "-std=c11", "-O2", "-c", "net.c", cwd=tmp_path)
    kinds = {line.split()[-2] for line in succeed("nm", "net.o", cwd=tmp_path).splitlines()}
    assert kinds <= set("TtUrR")


def test_an_axis_with_no_name_is_fixed_by_its_place(tmp_path):
    proto = model([node("Neg", "x")], {"x": normal(2, 3)}, shapes={"x": [None, "n"]})
    program = build(proto, tmp_path, dims={"x:0": 2})
    assert_same(run(program, normal(2, 5)), [-normal(2, 5)])
    assert_refused(attempt(program, normal(3, 5))[0], "has length 3; expected 2")


def test_a_constant_makes_a_setting_exportable(tmp_path):
    proto = model([node("Unsqueeze", "x axes")], {"x": normal(2, 3), "axes": ints(1)})
    (tmp_path / "net.onnx").write_bytes(proto.SerializeToString())
    np.save(tmp_path / "axes.npy", ints(2))
    assert_refused(call(*COMMAND, "net.onnx", "-o", "out", cwd=tmp_path), "--constant")
    options = ["--constant", "axes=axes.npy", "--name", "grow", "--verify"]
    assert "grow.h" in succeed(*COMMAND, "net.onnx", "-o", "out", *options, cwd=tmp_path)
    assert "#define grow_OUTPUT_0_SHAPE {2, 3, 1}" in (tmp_path / "out" / "grow.h").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"rows": 1}}, r"no dimension 'rows'; they have \['batch'\]"),
        ({"dims": {"x:1": 9}}, "no dimension 'x:1'"),
        ({"dims": {"batch": -1}}, "expected a length"),
        ({"dims": ["batch"]}, "must map names"),
        ({"constants": {"z": 1}}, "no input 'z'"),
        ({"constants": {"x": np.zeros((1, 8))}}, "float64; expected float32"),
        ({"target": "pentium"}, "expected a kind of CPU"),
        ({"target": "s390x-linux-gnu"}, "little-endian"),
        ({"target": "aarch64-linux-gnu:avx2"}, "avx2 is a kind of x86_64"),
        ({"target": "wasm32-wasi", "threads": 2}, "WASI"),
        ({"target": "x86_64-bogus"}, "expected a kind of CPU"),
        ({"tolerance": 0.1}, "without verify"),
        ({"to": "rust"}, "expected one of 'c', 'python'"),
        ({"to": "python", "harness": True}, "the rest is for C"),
        ({"library": "dynamic"}, "expected 'static'"),
        ({"weights": "inline"}, "expected 'auto'"),
        ({"threads": 0}, "from 1 to 64"),
        ({"verify": "yes"}, "expected True"),
        ({"verify": {"x": normal(2, 7)}}, r"has shape \[2, 7\]"),
        ({"verify": True, "tolerance": float("nan")}, "the tolerance"),
        ({"example_inputs": normal(1, 8)}, "torch.nn.Module only"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_nothing(tmp_path, options, message):
    with pytest.raises(onnxkiln.InputError, match=message):
        onnxkiln.export(dense(20), tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_a_single_header_serves_c_and_cpp(tmp_path):
    paths = onnxkiln.export(
        dense(20), tmp_path, name="net", single_header=True, dims={"batch": 1}, verify=True
    )
    assert list(tmp_path.iterdir()) == paths == [tmp_path / "net.h"]
    (tmp_path / "own.c").write_text('#include "net.h"\n#define net_IMPLEMENTATION\n#include "net.h"\n')
    text = """
        #include <iostream>
        #include "net.h"
        int main() {
          const float x[8] = {1, 2};
          const std::vector<float> y = kiln::net::Session().infer(x);
          for (float each : y) std::cout << each << std::endl;
        }"""
    feeds = {"x": np.float32([[1, 2, 0, 0, 0, 0, 0, 0]])}
    expected = by_onnxruntime(dense(20), feeds)
    assert_same([np.float32([run_source(tmp_path, text, cpp=True)])], expected, atol=1e-5)
    assert_same(
        run(build(dense(20), tmp_path / "harness", single_header=True), feeds["x"]), expected, atol=1e-5
    )


def test_single_headers_fit_in_one_file(tmp_path):
    wide = model([node("Erf", "x", "e"), node("Sin", "e")], {"x": normal(1, 8)})
    models = {"one": dense(20), "two": dense(20, seed=1), "three": wide}
    for name, proto in models.items():
        options = {"threads": 2, "along": {"x": 0}} if name != "one" else {}
        onnxkiln.export(proto, tmp_path, name=name, single_header=True, **options)
    includes = "".join(f'#define {name}_IMPLEMENTATION\n#include "{name}.h"\n' for name in models)
    text = r"""
        #include <stdio.h>
        #define SHOW(name) {                                                                   \
            float x[8] = {1, 2}, y[8];                                                         \
            kiln_tensor in = {x, {1, 8}}, out = {y, {0}};                                      \
            kiln_context context;                                                              \
            if (name##_init(&context, NULL, 0) || name##_plan(&context, &in, &out, NULL) ||    \
                name##_run(&context, &in, &out)) return 1;                                     \
            printf("%.9g\n", y[1]);                                                            \
            name##_release(&context);                                                          \
          }
        int main(void) { SHOW(one) SHOW(two) SHOW(three) }"""
    feeds = {"x": np.float32([[1, 2, 0, 0, 0, 0, 0, 0]])}
    expected = [by_onnxruntime(proto, feeds)[0][0, 1] for proto in models.values()]
    np.testing.assert_allclose(np.float32(run_source(tmp_path, includes + text)), expected, atol=1e-5)

    onnxkiln.export(wide, tmp_path, name="three", single_header=True, target="generic")
    assert "for one target" in call("cc", "-E", "user.c", cwd=tmp_path).stderr


@pytest.mark.parametrize("sanitizers", [SANITIZED, ["-O1", "-fsanitize=thread"]])
def test_threads_give_the_same_bits_and_end_with_the_release(tmp_path, sanitizers):
    x = normal(700, 8)
    alone = run(build(dense(300), tmp_path / "one", "-O1"), x)
    program = build(dense(300), tmp_path / "three", *sanitizers, "-pthread", threads=3)
    np.testing.assert_array_equal(run(program, x, emulator=["setarch", "-R"]), alone)
    assert "pthread" not in (tmp_path / "one" / "net.c").read_text()


@pytest.mark.parametrize(("place", "width"), [("file", 20), ("embedded", 30_000)])
def test_the_weights_go_where_they_are_asked_to(tmp_path, place, width):
    program = build(dense(width), tmp_path, weights=place)
    assert (tmp_path / "net.weights").exists() == (place == "file")
    assert_same(run(program, normal(2, 8)), by_onnxruntime(dense(width), {"x": normal(2, 8)}), atol=1e-5)


def test_large_weights_never_reach_the_c_parser(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_PARSED", 100)
    with pytest.raises(onnxkiln.UnsupportedError, match="keep them in a file"):
        onnxkiln.export(dense(20), tmp_path, weights="embedded")


def test_another_process_writes_the_same_bytes(tmp_path):
    models = [ROOT / "benchmarks" / "models" / f"{name}.onnx" for name in ("set_transformer", "loop_if")]
    for seed in "12":
        for path in models:
            succeed(*COMMAND, path, "-o", tmp_path / seed, env=os.environ | {"PYTHONHASHSEED": seed})
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / s).iterdir()} for s in "12")
    assert len(first) == 7
    assert first == second


def test_verification_finds_a_miscompilation(tmp_path, monkeypatch):
    right = operations.on_vectors
    monkeypatch.setattr(operations, "on_vectors", lambda op, *rest: right(op.replace("sub", "add"), *rest))
    proto = model([node("Sub", "x c")], {"x": normal(2, 8)}, constants={"c": normal(8)})
    with pytest.raises(onnxkiln.VerificationError, match=r"output 'y' differs .* at \[\d, \d\] it is"):
        onnxkiln.export(proto, tmp_path / "out", verify=True)
    assert not any(tmp_path.iterdir())


def test_verification_covers_shapes_that_depend_on_data_and_weights_in_a_file(tmp_path):
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h", "r"), node("NonZero", "r"), node("Size", "h", "n")]
    proto = model(nodes, {"x": normal(1, 8)}, "y h n", {"w": normal(8, 8)}, shapes={"x": ["n", 8]})
    for verify in (True, {"x": normal(0, 8)}):
        assert len(onnxkiln.export(proto, tmp_path, verify=verify, weights="file", target="neon")) == 4


def test_verification_says_what_it_cannot_compare(tmp_path):
    nodes, feeds = [node("RandomNormalLike", "x", "noise"), node("Neg", "x")], {"x": normal(9)}
    with pytest.warns(UserWarning, match="'noise' is random"):
        onnxkiln.export(model(nodes, feeds, "noise y"), tmp_path, verify=True)
    with pytest.warns(UserWarning), pytest.raises(onnxkiln.VerificationError, match="every output is random"):
        onnxkiln.export(model(nodes, feeds, "noise"), tmp_path, verify=True)
    fussy = model([node("Reshape", "x s")], feeds, constants={"s": ints(7, 7)}, shapes={"x": ["n"]})
    with pytest.raises(onnxkiln.InputError, match="cannot make up inputs"):
        onnxkiln.export(fussy, tmp_path, verify=True)


def test_files_left_from_an_earlier_export_never_run_the_old_model(tmp_path):
    def errors(source):
        return call("cc", "-fsyntax-only", source, cwd=tmp_path).stderr

    onnxkiln.export(dense(20), tmp_path, harness=True, library="static")
    with pytest.warns(UserWarning, match="libmodel.a is not from this export"):
        onnxkiln.export(dense(20, seed=1), tmp_path, single_header=True)
        assert "different exports" in errors("model.c")
        assert errors("model_main.c") == ""
        onnxkiln.export(model([node("Cast", "x", to=11)], {"x": normal(1, 8)}), tmp_path)
        assert "other inputs or outputs" in errors("model_main.c")


def test_fast_math_is_refused(tmp_path):
    onnxkiln.export(dense(20), tmp_path)
    assert "would give wrong results" in call("cc", "-ffast-math", "-c", "model.c", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("file", "to"), [("net.c", "c"), ("net.hpp", "c"), ("net.py", "python"), ("net.npz", "python")]
)
def test_a_file_of_the_user_s_own_is_kept(tmp_path, file, to):
    for number in (1, 2):
        (tmp_path / "net.py").unlink(missing_ok=True)
        (tmp_path / file).write_text(f"mine {number}")
        with pytest.warns(UserWarning, match=f"is now {file}.~{number}~"):
            onnxkiln.export(dense(4), tmp_path, name="net", to=to)
    assert [path.read_text() for path in sorted(tmp_path.glob(f"{file}.~*"))] == ["mine 1", "mine 2"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"harness": True}, {"single_header": True}, {"to": "python"}])
def test_an_export_replaces_an_earlier_one(tmp_path, options):
    for width in (4, 5):
        onnxkiln.export(dense(width), tmp_path, **options)
    assert not list(tmp_path.glob("*~"))


def test_a_name_that_hides_a_system_header_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="<signal.h>"):
        onnxkiln.export(dense(4), tmp_path, name="signal")


def test_weights_and_libraries_of_the_user_s_own_are_set_aside(tmp_path):
    for name in ("model.weights", "libmodel.a"):
        (tmp_path / name).write_bytes(b"trained for a month")
    with pytest.warns(UserWarning, match="was not written by onnxkiln"):
        onnxkiln.export(dense(20), tmp_path, weights="file", library="static")
    onnxkiln.export(dense(20), tmp_path, weights="file", library="static")
    kept = {path.name: path.read_bytes() for path in tmp_path.glob("*~")}
    assert kept == dict.fromkeys(["model.weights.~1~", "libmodel.a.~1~"], b"trained for a month")
