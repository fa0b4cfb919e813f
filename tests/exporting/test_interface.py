"""The exported C and C++ interfaces, the harness, and what they refuse."""

import os

import ml_dtypes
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
    lookup,
    run,
    run_source,
    succeed,
)
from onnx import TensorProto, helper
from support import assert_same, by_onnxruntime, ints, model, node, normal, port

import onnxkiln


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return build(dense(20), tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return build(dense(30_000), tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize("batch", [0, 1, 13])
def test_one_export_serves_every_batch_size(small, batch):
    x = normal(batch, 8)
    assert_same(run(small, x), by_onnxruntime(dense(20), {"x": x}), atol=1e-5)


def test_the_same_model_gives_the_same_three_files(tmp_path):
    first, second = (onnxkiln.export(dense(20), tmp_path / folder) for folder in "ab")
    assert [path.name for path in first] == ["model.h", "model.c", "model.hpp"]
    assert sorted((tmp_path / "a").iterdir()) == sorted([*first, tmp_path / "a" / "CMakeLists.txt"])
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]
    assert "inputs[0] 'x': float [batch, 8]" in first[0].read_text()


def test_large_weights_are_found_beside_the_program(large):
    x = normal(2, 8)
    assert large.with_suffix(".c").stat().st_size < 200_000
    assert_same(run(large, x), by_onnxruntime(dense(30_000), {"x": x}), atol=1e-5)
    by_name = os.environ | {"PATH": f"{large.parent / 'nowhere'}:{large.parent}"}
    succeed("net", large.parent / "0.npy", large.parent / "1.npy", env=by_name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "bytes; expected"),
        (lambda data: data[:20], "the weights have 20 bytes"),
        (lambda data: data + b"\0", "bytes; expected"),
        (lambda data: b"", "not an onnxkiln weights file"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2; expected 1"),
        (lambda data: data[:999] + bytes([data[999] ^ 128]) + data[1000:], "damaged"),
        (lambda data: data[:64] + data[72:80] + data[64:72] + data[80:], "damaged"),
    ],
)
def test_damaged_weights_are_refused(large, tmp_path, damage, message):
    os.link(large, tmp_path / "net")
    (tmp_path / "net.weights").write_bytes(damage(large.with_suffix(".weights").read_bytes()))
    assert_refused(attempt(tmp_path / "net", normal(1, 8))[0], message)


def test_missing_and_foreign_weights_are_refused(large, tmp_path):
    os.link(large, tmp_path / "net")
    assert_refused(attempt(tmp_path / "net", normal(1, 8))[0], "cannot open net.weights")
    onnxkiln.export(dense(30_000, seed=1), tmp_path, name="net")
    assert_refused(attempt(tmp_path / "net", normal(1, 8))[0], "belong to another export")


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((2, 8)), "holds the type <f8; the input 'x' needs <f4"),
        (np.zeros((2, 8), ">f4"), "holds the type >f4"),
        (normal(8), "has 1 axes; the input 'x' needs 2"),
        (normal(2, 7), "has length 7; expected 8"),
        (np.asfortranarray(normal(2, 8)), "Fortran order"),
    ],
)
def test_the_harness_refuses_the_wrong_array(small, x, message):
    assert_refused(attempt(small, x)[0], message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:30], "cut short"),
        (lambda data: data + b"\0", "longer than its shape"),
        (lambda data: b"1,2,3\n", "not a .npy file"),
        (lambda data: data.replace(b"(2, 8)", b"(-2,8)"), "damaged header"),
    ],
)
def test_the_harness_refuses_a_damaged_file(small, tmp_path, damage, message):
    np.save(path := tmp_path / "x.npy", normal(2, 8))
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(call(small, path, tmp_path / "y.npy"), message)
    assert not (tmp_path / "y.npy").exists()


def test_an_assumption_may_fail_in_the_middle_of_a_run(tmp_path):
    """How many elements NonZero finds, and so whether `b` is stretched, shows only when it has run."""
    nodes = [
        node("NonZero", "a", "where"),
        node("Add", "where b", "sums"),
        node("ReduceSum", "sums", "total", keepdims=0),
        node("Neg", "b", "negated"),
    ]
    feeds = {"a": ints(0), "b": ints(0)}
    proto = model(nodes, feeds, "sums total negated", shapes={"a": ["n"], "b": ["m"]})
    program = build(proto, tmp_path, *SANITIZED)
    assert "KILN_MAY_TURN_BACK 1" in (tmp_path / "net.c").read_text()
    for a, b in [([1, 0, 1], [5, 6]), ([1] * 99, [5]), ([0, 1], [5, 6, 7]), ([0, 0], [5]), ([], [5])]:
        feeds = {"a": ints(*a), "b": ints(*b)}
        assert_same(run(program, *feeds.values(), outputs=3), by_onnxruntime(proto, feeds))
    assert_refused(attempt(program, ints(1, 1, 1), ints(5, 6), outputs=3)[0], "(Add)")


def test_misuse_from_c_gives_a_status_and_leaves_the_context_usable(tmp_path):
    onnxkiln.export(lookup(), tmp_path, name="net")
    lines = run_source(
        tmp_path,
        r"""
        #include <stdio.h>
        #include "net.h"
        #define REPORT(call) (status = call, printf("%d %s\n", status, status ? context.message : ""))
        int main(void) {
          static char workspace[4096];
          int64_t x[] = {2, 3};
          float y[2];
          int status;
          size_t size;
          kiln_context context = {0};
          kiln_tensor in = {x, {2}}, out = {NULL, {0}}, empty = {NULL, {2}};
          REPORT(net_run(&context, &in, &out));
          REPORT(net_init(&context, NULL, net_WEIGHTS_SIZE));
          REPORT(net_plan(&context, &in, &out, &size));
          REPORT(net_run(&context, &in, &out));
          out.data = y, context.workspace = workspace, context.workspace_size = size - 1;
          REPORT(net_run(&context, &in, &out));
          context.workspace_size = size;
          REPORT(net_run(&context, &empty, &out));
          REPORT(net_run(&context, &in, &out));
          x[1] = -3;
          REPORT(net_run(&context, &in, &out));
          printf("%g %g\n", y[0], y[1]);
          net_release(&context);
        }
        """,
    )
    starts = ["1 net_init has not", "0", "0", "1 an output has no buffer", "1 the workspace has"]
    starts += ["1 input 0 has no data", "2 node 'pick' (Gather)", "0", "30 10"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_several_models_link_into_one_cpp_program(tmp_path):
    nodes = [node("NonZero", "x", "where"), node("Neg", "x")]
    sparse = model(nodes, {"x": normal(1, 1)}, "where y", shapes={"x": ["n", "m"]})
    constant = model([node("Neg", "c")], {}, constants={"c": np.float32(4)})
    for name, proto in {"exp": lookup(), "sparse": sparse, "large": dense(30_000), "four": constant}.items():
        onnxkiln.export(proto, tmp_path, name=name)
    lines = run_source(
        tmp_path,
        r"""
        #include <cmath>
        #include <iostream>
        #include "exp.hpp"
        #include "four.hpp"
        #include "large.hpp"
        #include "sparse.hpp"
        template <class T> void show(const T &tensor) {
          for (auto length : tensor.shape) std::cout << length << ' ';
          std::cout << ':';
          for (auto element : tensor.data) std::cout << ' ' << element;
          std::cout << '\n';
        }
        #define REFUSED(call) try { call; } catch (std::exception &e) { std::cout << e.what() << '\n'; }
        int main() {
          kiln::exp::Session lookup;
          kiln::sparse::Session sparse;
          const std::vector<float> x{1, 0, 3, 4};
          REFUSED(lookup.infer(std::vector<int64_t>{7}))
          REFUSED(sparse.infer(x))
          REFUSED(sparse.infer({x, {3, 2}}))
          REFUSED(sparse.infer({x.data(), {4}}))
          REFUSED(sparse.infer({x.data(), {-1, -4}}))
          REFUSED(sparse.infer({x.data(), {int64_t{1} << 31, int64_t{1} << 32}}))
          REFUSED(kiln::large::Session("large.h"))
          show(lookup.infer(std::vector<int64_t>{2, 0}));
          show(std::get<0>(sparse.infer({x.data(), {2, 2}})));
          show(kiln::four::Session().infer());
          show(kiln::large::Session().infer(std::vector<float>(8)));
        }
        """,
        cpp=True,
    )
    reasons = ["'pick'", "does not", "has 4 elements", "has 1 axes", "negative", "enormous"]
    reasons.append("not an onnxkiln weights file")
    assert all(reason in line for reason, line in zip(reasons, lines)), lines
    assert lines[7:10] == ["2 : 30 10", "2 3 : 0 1 1 0 0 1", ": -4"]
    [expected] = by_onnxruntime(dense(30_000), {"x": np.zeros((1, 8), np.float32)})
    assert_same(np.float32([lines[10].split(":")[1].split()]), expected, atol=1e-5)


def test_names_from_the_model_stay_text(tmp_path):
    text = '*/ "\n#error broken\n??/ %s%n $name {} é\\'
    nodes = [helper.make_node("Gather", ["table", text], [f"y{text}"], name=text)]
    proto = model(nodes, {text: ints(0)}, [port(f"y{text}")], {"table": ints(4, 5)}, shapes={text: [text]})
    program = build(proto, tmp_path)
    assert_same(run(program, ints(1, 0)), [ints(5, 4)])
    assert text in attempt(program, ints(2))[0].stderr
    succeed("c++", "-std=c++17", *STRICT, "-fsyntax-only", "-x", "c++", "net.hpp", cwd=tmp_path)


@pytest.mark.parametrize(
    ("file", "name"), [("my-net.v2", "my_net_v2"), ("3d", "model_3d"), ("if", "model_if"), ("é", "model")]
)
def test_the_name_comes_from_the_file(tmp_path, file, name):
    (path := tmp_path / f"{file}.onnx").write_bytes(lookup().SerializeToString())
    assert onnxkiln.export(path, tmp_path)[0].name == f"{name}.h"


@pytest.mark.parametrize("name", ["", "../net", "a b", "class", "kiln", "net\n"])
def test_an_unusable_name_is_refused(tmp_path, name):
    with pytest.raises(onnxkiln.InputError, match="the name"):
        onnxkiln.export(lookup(), tmp_path, name=name)


X = {"x": normal(2, 3)}
AS_TEXT = node("Cast", "x", "text", to=TensorProto.STRING, name="n")


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (model([AS_TEXT, node("Cast", "text", to=TensorProto.FLOAT)], X), "node 'n' .* strings"),
        (model([node("Identity", "x", name="n")], {"x": np.array(["a"], object)}), "node 'n' .*string"),
        (model([node("SplitToSequence", "x", name="n")], X), "node 'n' .* not a tensor"),
        (model([node("Unsqueeze", "x a", name="n")], X | {"a": ints(0)}), "node 'n' .* initializer"),
        (model([node("Relu", "x", name="n")], X, shapes={"x": None}), "node 'n' .* no declared rank"),
        (model([node("Identity", "x")], {"x": np.zeros(2, ml_dtypes.bfloat16)}), "without the harness"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_nothing(tmp_path, proto, message):
    with pytest.raises(onnxkiln.UnsupportedError, match=message):
        onnxkiln.export(proto, tmp_path / "out", harness=True)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_cannot_take_every_file_gets_none(tmp_path):
    (tmp_path / "model.hpp").mkdir()
    with pytest.raises(onnxkiln.InputError, match=r"model\.hpp is a folder"):
        onnxkiln.export(lookup(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.hpp"]


def test_each_cpp_session_has_its_own_unseeded_numbers(tmp_path):
    onnxkiln.export(model([node("RandomUniformLike", "x")], {"x": normal(8)}), tmp_path)
    program = """
        #include "model.hpp"
        int main() {
          kiln::model::Session first, copy(first), other;
          const std::vector<float> x(8), y = first.infer(x).data;
          return y == copy.infer(x).data || y == other.infer(x).data;
        }
    """
    assert run_source(tmp_path, program, cpp=True) == []


def test_many_outputs_come_right_from_the_second_program(tmp_path):
    """The slice's length depends on data, so that it broadcasts shows only in the middle of the run."""
    names, feeds = [f"y{i}" for i in range(33)], {"x": normal(5), "stop": ints(1)}
    nodes = [node("Slice", "x start stop", "part"), node("Add", "x part", "sum")]
    nodes += [node("Identity", "sum", name) for name in names]
    proto = model(nodes, feeds, " ".join(names), {"start": ints(0)}, shapes={"x": ["n"]})
    found = run(build(proto, tmp_path, *SANITIZED), *feeds.values(), outputs=33)
    assert "#define KILN_MAY_TURN_BACK 1" in (tmp_path / "net.c").read_text()
    assert_same(found, [feeds["x"] + feeds["x"][0]] * 33)
