import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import ML, assert_same, model, node, normal, package, port

import onnxkiln
from onnxkiln.cli import main
from onnxkiln.frontend import reader

A, B = normal(2, 3), normal(2, 3, seed=1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("Sub", "a b", "difference"), node("Relu", "difference")]
    onnx.save(model(nodes, {"a": A, "b": B}, shapes={"a": ["n", 3], "b": ["n", 3]}), "net.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("both.npz", b=B, a=A)
    onnx.save_tensor(numpy_helper.from_array(B), "b.pb")


def saved(line):
    main(["run", *line.split(), "-o", "out.npz"])
    with np.load("out.npz", allow_pickle=False) as archive:
        return dict(archive)


@pytest.mark.parametrize(
    "options",
    [
        "--input b=b.npy --input a=a.npy",
        "--input a.npy --input b.pb --engine numpy",
        "--input b.npy --input a=both.npz --threads 2",
        "--input both.npz --engine native",
    ],
)
def test_inputs_come_from_npy_npz_and_pb_files(options):
    assert_same(saved(f"net.onnx {options}")["y"], np.maximum(A - B, 0))


def test_an_inner_value_can_be_asked_for():
    results = saved("net.onnx --input both.npz --output-name difference")
    assert list(results) == ["difference"]
    assert_same(results["difference"], A - B)


def test_random_inputs_follow_the_seed_and_the_lengths():
    first, again, other = (saved(f"net.onnx --random --dim n=5 --seed {seed}")["y"] for seed in (1, 1, 2))
    assert first.shape == (5, 3)
    assert first.tolist() == again.tolist() != other.tolist()
    assert saved("net.onnx --random")["y"].shape == (1, 3)
    assert saved("net.onnx --random --input a=a.npy")["y"].shape == (2, 3)


def test_without_an_output_file_there_is_a_summary(capsys):
    main(["run", "net.onnx", "--input", "a.npy", "--input", "a.npy"])
    main(["run", "net.onnx", "--random", "--dim", "n=9"])
    short, long = capsys.readouterr().out.splitlines()
    assert short == "y: float32 [2, 3]  0 0 0 0 0 0"
    assert long.startswith("y: float32 [9, 3]  min 0  mean ")


def test_any_name_survives():
    names = ["file", "allow_pickle", "/a/../b:0", "é x", "y.npy"]
    nodes = [helper.make_node("Neg", ["a=b"], [name]) for name in names]
    onnx.save(model(nodes, {"a=b": A}, [port(name) for name in names]), "names.onnx")
    results = saved("names.onnx --input a=b=a.npy --engine numpy")
    assert list(results) == names
    assert_same(list(results.values()), [-A] * len(names))


def test_outputs_that_npy_lacks_are_saved_without_pickling():
    nodes = [
        node("Cast", "a", "text", to=TensorProto.STRING),
        node("Cast", "a", "narrow", to=TensorProto.BFLOAT16),
        node("SplitToSequence", "a", "rows"),
        node("ZipMap", "a", "maps", domain=ML, classlabels_strings=["p", "q", "r"]),
    ]
    onnx.save(model(nodes, {"a": A}, "text narrow rows maps"), "kinds.onnx")
    results = saved("kinds.onnx --input a.npy --engine numpy")
    assert_same(results["text"].astype(np.float32), A)
    assert_same(results["narrow"], A, rtol=0.01)
    assert_same([results["rows/1"], results["maps/values"].astype(np.float32)], [A[1:], A])
    assert results["maps/keys"].tolist() == ["p", "q", "r"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.onnx", "cannot read the model absent.onnx"),
        ("a.npy", "not an ONNX model"),
        ("net.onnx --input a=a.npy", "the input 'b' is missing; give --input"),
        ("net.onnx --input c=a.npy", "no input 'c'"),
        ("net.onnx --input both.npz --input a=a.npy", "'a' is given twice"),
        ("net.onnx --input both.npz --input a.npy", "more files than inputs"),
        ("net.onnx --input a=absent.npy", "cannot read absent.npy: No such file"),
        ("net.onnx --input a=.", "Is a directory"),
        ("net.onnx --input a=net.onnx", "net.onnx is not a .npy, .npz or ONNX .pb file"),
        ("net.onnx --input a=empty.npy", "empty.npy is empty"),
        ("net.onnx --input a=cut_a.npy", "cut_a.npy is cut short"),
        ("net.onnx --input cut_both.npz", "cut_both.npz is cut short"),
        ("net.onnx --input cut_b.pb", "cut_b.pb does not hold an ONNX tensor"),
        ("net.onnx --input objects.npy", "pickled objects"),
        ("net.onnx --input objects.npz", "a.npy in objects.npz holds pickled objects"),
        ("net.onnx --random --dim m=2", "no dimension 'm'"),
        ("net.onnx --random --dim n=-1", "expected NAME=N"),
        ("net.onnx --dim n=2", "without --random"),
        ("net.onnx --random --output-name z", "no value 'z'"),
        ("net.onnx --random --engine fast", "'fast' is not one of"),
        ("net.onnx --random -o out.npy", "ends in .npz"),
        ("net.onnx --random -o absent/out.npz", "cannot write absent/out.npz"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(capsys, line, message):
    for name in ("a.npy", "both.npz", "b.pb"):
        Path(f"cut_{name}").write_bytes(Path(name).read_bytes()[:-5])
    Path("empty.npy").touch()
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", a=np.array([{}]))
    before = set(Path().iterdir())
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["run", "-o", "out.npz", *line.split()])
    [error] = capsys.readouterr().err.splitlines()
    assert error.startswith("error: ")
    assert message in error
    assert set(Path().iterdir()) == before


def test_compile_lists_what_it_writes(capsys):
    main(["compile", "net.onnx", "-o", "c", "--harness"])
    assert capsys.readouterr().out.split() == ["c/net.h", "c/net.c", "c/net.hpp", "c/net_main.c"]
    assert "net_run" in Path("c/net.c").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "run net.onnx --random --engine numpy",
        "compare net.onnx --random --engine numpy --against float64",
        "compile net.onnx -o c --constant a=a.npy",
    ],
)
def test_a_command_parses_its_model_once(monkeypatch, line):
    monkeypatch.setattr(reader, "parse", parse := Mock(wraps=reader.parse))
    main(line.split())
    assert parse.call_count == 1


def test_bench_times_onnxruntime_on_a_model_with_external_data(capsys):
    package("onnxruntime")
    proto = model([node("MatMul", "a w")], {"a": A}, constants={"w": normal(3, 500)})
    Path("models").mkdir()
    onnx.save(proto, "models/wide.onnx", save_as_external_data=True, location="wide.data")
    main(["bench", "models/wide.onnx", "--random", "--engine", "numpy", "--seconds", "0"])
    _, *rows = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows] == ["onnxkiln", "onnxruntime"]
    assert "cannot" not in rows[1]


def test_bench_says_when_there_is_no_onnxruntime(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    main(["bench", "net.onnx", "--random", "--engine", "numpy", "--seconds", "0"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("onnxruntime is not installed")


def test_the_module_is_a_command():
    printed = subprocess.check_output([sys.executable, "-m", "onnxkiln", "--version"], text=True)
    assert printed == f"onnxkiln {onnxkiln.__version__}\n"
