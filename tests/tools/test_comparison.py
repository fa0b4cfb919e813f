import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from support import ML, graph, model, node, normal, port

import onnxkiln
from onnxkiln import InputError, UnsupportedError, compare
from onnxkiln.cli import main

X = {"x": normal(3, 8)}


def chain(bias=0.0, output="y", extra=()):
    nodes = [node("Relu", "x", "a"), node("Add", "a bias", "b"), *extra, node("Tanh", "b", output)]
    return model(nodes, X, output, {"bias": np.float32(bias)})


def errors(comparison):
    return {value.name: value.error for value in comparison.values}


def in_float64(proto, feeds, **options):
    return compare(proto, feeds, engine="numpy", against="float64", **options)


def countdown(start):
    """Takes 1 from the state and then its root, which is NaN once the state is negative."""
    nodes = [node("Sub", "s one", "less"), node("Sqrt", "less", "root"), node("Identity", "go", "again")]
    ports = [port("i", np.int64, []), port("go", bool, []), port("s", np.float32, [])]
    body = graph(nodes, ports, "again less root", {"one": np.float32(1)})
    feeds = {"x": np.array(start, np.float32)}
    return model([node("Loop", "n _ x", "last y", body=body)], feeds, constants={"n": np.int64(4)}), feeds


@pytest.mark.parametrize("against", ["numpy", "onnxruntime", "float64"])
def test_native_code_agrees_with_each_reference_value_by_value(against):
    comparison = compare(chain(0.1), X, engine="native", against=against)
    assert comparison and comparison.sides == ("native", against)
    assert list(errors(comparison)) == ["a", "b", "y"]
    assert max(errors(comparison).values()) < 1e-6
    assert comparison.first_divergence is None and not comparison.first_nan


def test_two_models_part_at_the_node_that_was_changed():
    comparison = compare(chain(), X, chain(0.5, "z"), engine="numpy")
    assert not comparison and errors(comparison)["a"] == 0
    assert comparison.first_divergence.node == "node for 'b' (Add)"
    assert "'y' is compared with 'z'" in str(comparison)
    assert compare(chain(), X, chain(0.5), engine="numpy", tolerance=0.9)


def test_outputs_pair_by_name_whatever_their_order():
    nodes = [node("Relu", "x", "a"), node("Neg", "x", "b")]
    assert compare(model(nodes, X, "a b"), X, model(nodes, X, "b a"), engine="numpy")
    with pytest.raises(InputError, match="outputs cannot be paired"):
        compare(model(nodes, X, "a b"), X, model(nodes, X, "a"), engine="numpy")


def test_a_float16_model_with_other_input_names_gets_the_same_feeds():
    half = model([node("Tanh", "h")], {"h": X["x"].astype(np.float16)})
    assert 1e-5 < errors(compare(model([node("Tanh", "x")], X), X, half, engine="numpy"))["y"] < 1e-3


def test_dead_values_raise_no_alarm():
    first, second = (chain(extra=[node(op, "x", "dead")]) for op in ("Log", "Exp"))
    comparison = compare(first, X, second, engine="numpy")
    assert comparison and comparison.first_divergence is None and not comparison.first_nan


def test_blame_goes_to_a_node_that_feeds_the_output_that_differs():
    def version(harmless, harmful):
        nodes = [node(harmless, "x", "a"), node("Shape", "a", "shape"), node(harmful, "x", "y")]
        return model(nodes, X, "shape y")

    assert (
        compare(version("Neg", "Sin"), X, version("Abs", "Cos"), engine="numpy").first_divergence.name == "y"
    )


BIG = np.array([1e8], np.float32)
SOURCES_OF_FLOAT32 = {
    "initializer": [node("Identity", "big", "c")],
    "Constant": [node("Constant", "", "c", value_float=1e8)],
    "Cast": [node("Cast", "whole", "c", to=TensorProto.FLOAT)],
    "ConstantOfShape": [node("ConstantOfShape", "one", "c", value=numpy_helper.from_array(BIG))],
    "If": [
        node(
            "If",
            "yes",
            "c",
            then_branch=graph([node("Cast", "whole", "t", to=TensorProto.FLOAT)], outputs="t"),
            else_branch=graph([node("Identity", "e", "f")], outputs="f", constants={"e": BIG}),
        )
    ],
}


@pytest.mark.parametrize("source", SOURCES_OF_FLOAT32)
def test_float64_finds_cancellation_wherever_the_large_number_comes_from(source):
    constants = {"big": BIG, "whole": np.int64(10**8), "one": np.array([1]), "yes": np.array(True)}
    nodes = [*SOURCES_OF_FLOAT32[source], node("Add", "x c", "sum"), node("Sub", "sum c")]
    comparison = in_float64(model(nodes, X, constants=constants), X)
    assert not comparison and not comparison.notes
    assert comparison.first_divergence.node == "node for 'y' (Sub)"


def test_operators_that_stay_in_float32_are_named():
    nodes = [
        node("Scaler", "x", "scaled", domain=ML, scale=[2.0], offset=[0.0]),
        node("BitCast", "x", to=TensorProto.INT32),
    ]
    comparison = in_float64(model(nodes, X, "scaled y", opset=26), X)
    assert comparison and len(comparison.notes) == 2
    assert all(f"({op}) cannot be widened" in str(comparison) for op in ("Scaler", "BitCast"))


def test_float64_keeps_the_lengths_that_a_scale_gives():
    feeds = {"x": normal(10)}
    assert in_float64(model([node("Resize", "x _ s")], feeds, constants={"s": np.float32([0.7])}), feeds)


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_the_first_nan_is_found_inside_a_loop(engine):
    comparison = compare(*countdown(2.5), engine=engine, against="float64")
    assert comparison.first_nan[engine].startswith("node for 'root' (Sqrt) in iteration 2 of node for 'last'")
    assert comparison and "NaN in the same places" in str(comparison)


def test_a_nan_that_was_fed_blames_no_node():
    assert not in_float64(*countdown(np.nan)).first_nan


def test_overflow_makes_a_nan_on_one_side_only():
    feeds = {"x": np.float32([1, 100])}
    comparison = in_float64(model([node("Exp", "x", "e"), node("Div", "e e")], feeds), feeds)
    assert not comparison and comparison.first_divergence.name == "e"
    assert comparison.first_nan == {"numpy": "node for 'y' (Div)"}


def noisy(op="Add"):
    return model([node("RandomNormalLike", "x", "noise"), node(op, "x noise")], X)


@pytest.mark.parametrize("against", ["native", "onnxruntime", "float64"])
def test_random_numbers_are_the_same_on_both_sides(against):
    assert compare(noisy(), X, engine="numpy", against=against)


def test_random_numbers_hide_no_difference():
    assert compare(noisy(), X, noisy("Sub"), engine="numpy").first_divergence.name == "y"


def test_draws_that_onnxruntime_cannot_be_given_are_refused():
    def dropout(training):
        return model([node("Dropout", "x _ training")], X, constants={"training": np.array(training)})

    assert compare(dropout(False), X, engine="numpy", against="onnxruntime")
    assert compare(dropout(True), X, dropout(True), engine="numpy")
    with pytest.raises(UnsupportedError, match=r"\(Dropout\) draws numbers"):
        compare(dropout(True), X, engine="numpy", against="onnxruntime")


def test_the_verdict_comes_from_a_run_that_asks_only_for_the_outputs(monkeypatch):
    from onnxkiln.runtime.dispatch import Dispatcher

    def faulty_when_fused(self, inputs, call=Dispatcher.__call__):
        results = call(self, inputs)
        return [results[0] + 1] if len(results) == 1 else results

    monkeypatch.setattr(Dispatcher, "__call__", faulty_when_fused)
    comparison = compare(chain(0.1), X, engine="native")
    assert not comparison and comparison.first_divergence is None and "fused" in comparison.notes[0]


def test_maps_and_sequences_are_compared():
    def version(op):
        zipped = node("ZipMap", "a", "maps", domain=ML, classlabels_int64s=list(range(8)))
        return model([node(op, "x", "a"), zipped, node("SplitToSequence", "a", "rows")], X, "maps rows")

    assert compare(version("Abs"), X, version("Abs"), engine="numpy")
    assert min(errors(compare(version("Abs"), X, version("Neg"), engine="numpy")).values()) > 1


def test_onnxruntime_finds_external_data(tmp_path):
    proto = model([node("Mul", "x w", "a"), node("Neg", "a")], X, constants={"w": normal(3, 8, seed=1)})
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert errors(compare(tmp_path / "m.onnx", X, engine="numpy", against="onnxruntime")) == {"a": 0, "y": 0}


@pytest.mark.parametrize(
    "options", [{"engine": "numpy"}, {"against": "torch"}, {"tolerance": float("nan")}, {"tolerance": -1}]
)
def test_options_that_make_no_comparison_are_refused(options):
    with pytest.raises(InputError):
        onnxkiln.compare(chain(), X, **options)


@pytest.mark.parametrize("threads", [-1, "2", 10**6])
def test_a_thread_count_that_a_session_refuses_is_refused(threads):
    with pytest.raises(InputError, match="from 0 to 1024"):
        onnxkiln.compare(chain(), X, threads=threads)


def status(*arguments):
    try:
        main(["compare", *map(str, arguments), "--engine", "numpy"])
    except SystemExit as end:
        return end.code
    return 0


def test_the_exit_status_is_the_verdict(tmp_path, capsys):
    hostile = "y\nThe_outputs_agree\x1b[2J"
    for name, op in (("a", "Abs"), ("b", "Log")):
        proto = model([onnx.helper.make_node(op, ["x"], [hostile])], X, [port(hostile)])
        onnx.save(proto, tmp_path / f"{name}.onnx")
    a, b = tmp_path / "a.onnx", tmp_path / "b.onnx"
    assert status(a, "--random", "--against", "float64") == 0
    assert status(a, b) == status(a, tmp_path / "absent.onnx", "--random") == status(a, "--nonsense") == 1
    assert status(a, b, "--random", "--seed", 3) == 2
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "\nThe_outputs" not in printed
    assert status(a, b, "--random", "--json") == 2
    report = json.loads(capsys.readouterr().out)
    assert report["agree"] is False and report["first_divergence"]["name"] == hostile
    assert report["values"][0]["error"] is None and list(report["first_nan"]) == ["the second model (numpy)"]
