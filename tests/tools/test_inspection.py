import html
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import ML, graph, ints, model, node, normal, port, program

import onnxkiln
from onnxkiln.cli import main

LOOP = Path(__file__).parents[2] / "benchmarks/models/loop_if.onnx"
HOSTILE = '</script><!--<img src=x onerror="document.title=1">\\"];\n\x1b[2J&lt;$data\\'


def dense(shape=("batch", 4)):
    nodes = [node("MatMul", "x w", "h", name="product"), node("Relu", "h", name="relu")]
    return model(nodes, {"x": normal(2, 4)}, constants={"w": normal(4, 3)}, shapes={"x": shape})


def hostile():
    proto = dense((HOSTILE, 4))
    proto.graph.node[0].name = proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = HOSTILE
    return proto


def all_nodes(report):
    for each in report["nodes"]:
        yield each
        for body in each["subgraphs"].values():
            yield from all_nodes(body)


def by_name(proto, **options):
    return {each["name"]: each for each in all_nodes(onnxkiln.inspect(proto, **options).to_dict())}


def engines(proto, **options):
    return {name: each["engine"] for name, each in by_name(proto, **options).items()}


def test_sizes_are_formulas_until_dimensions_are_given():
    product = by_name(dense())["product"]
    assert product["outputs"] == [
        {"name": "h", "type": "float32", "shape": ["batch", 3], "bytes": "12*batch"}
    ]
    assert product["flops"] == "24*batch"
    report = onnxkiln.inspect(dense(), dims={"batch": 32}).to_dict()
    assert [each["flops"] for each in report["nodes"]] == [768, 96]
    assert report["peak_bytes"] == onnxkiln.infer_sizes(dense(), {"x": [32, 4]}).peak_bytes
    assert (report["weight_bytes"], report["opsets"]["ai.onnx"], report["assumed"]["dims"]) == (48, 22, {})


def test_an_axis_without_a_name_goes_by_its_place():
    assert by_name(dense((None, 4)))["relu"]["outputs"][0]["shape"] == ["x:0", 3]
    assert by_name(dense((None, 4)), dims={"x:0": 5})["relu"]["outputs"][0]["bytes"] == 60


def test_dimensions_must_exist_and_agree_with_the_feeds():
    with pytest.raises(onnxkiln.InputError, match=r"no dimension 'rows'.*batch"):
        onnxkiln.inspect(dense(), dims={"rows": 1})
    with pytest.raises(onnxkiln.InputError, match=r"'x' has the shape \[2, 4\].*\[5, 4\]"):
        onnxkiln.inspect(dense(), dims={"batch": 5}, feeds={"x": normal(2, 4)})


def test_live_memory_follows_last_uses_and_states_its_lengths():
    nodes = [node("Concat", "x x", "a", axis=0), node("Neg", "a", "b"), node("ReduceSum", "b", "c")]
    proto = model([*nodes, node("Add", "x c")], {"x": normal(1, 2)}, shapes={"x": ["batch", "length"]})
    report = onnxkiln.inspect(proto).to_dict()
    assert report["assumed"]["dims"] == {"batch": 1, "length": 128}
    assert [each["live_bytes"] for each in report["nodes"]] == [1536, 1536, 516, 512]


def test_feeds_size_what_depends_on_data():
    feeds = {"x": np.float32([0, 1, 2, 0, 3])}
    proto = model([node("NonZero", "x")], feeds)
    assert onnxkiln.inspect(proto).to_dict()["assumed"]["uncounted_values"] == 1
    assert onnxkiln.inspect(proto, feeds=feeds).to_dict()["nodes"][0]["live_bytes"] == 24


def test_nodes_in_subgraphs_are_counted_for_one_iteration():
    nodes = by_name(LOOP, dims={"batch": 2})
    assert nodes["/even/Gemm"]["flops"] == 2 * 2 * 32 * 32 + 2 * 32
    assert nodes["/If"]["flops"] == sum(nodes[name]["flops"] for name in ("/even/Gemm", "/Add", "/Tanh"))
    assert nodes["/Loop"]["flops"] is None
    assert re.search(r"then_branch:\n +/even/Gemm +Gemm +float32 +\[batch, 32\]", str(onnxkiln.inspect(LOOP)))


def test_a_decided_branch_inside_a_subgraph_counts_the_side_it_takes():
    sides = {f"{s}_branch": graph([node("Neg", "x", s)], outputs=s) for s in ("then", "else")}
    inner = graph([node("If", "always", "a", name="inner", **sides)], outputs="a")
    outer = node("If", "c", then_branch=inner, else_branch=graph([node("Abs", "x", "b")], outputs="b"))
    proto = model([outer], {"x": normal(7), "c": np.array(True)}, constants={"always": True})
    assert by_name(proto)["inner"]["flops"] == 7


def test_nodes_of_one_name_keep_their_own_costs():
    nodes = [node("MatMul", "x w", "h", name="same"), node("MatMul", "h v", name="same")]
    proto = model(nodes, {"x": normal(1, 4)}, constants={"w": normal(4, 3), "v": normal(3, 2)})
    assert [each["flops"] for each in onnxkiln.inspect(proto).to_dict()["nodes"]] == [24, 12]


def test_host_and_unused_nodes_are_named_without_compiling(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    nodes = [
        node("LabelEncoder", "x", "h", name="words", domain=ML, keys_strings=["a"], values_floats=[2.0]),
        node("Exp", "h", name="exp"),
        node("Neg", "h", "spare", name="spare"),
    ]
    proto = model(nodes, {"x": np.array(["a"], object)})
    assert engines(proto) == {"words": "host", "exp": "native", "spare": "unused"}
    assert "node 'words' (LabelEncoder): it is a host operator" in str(onnxkiln.inspect(proto))


def test_a_fallback_is_the_one_that_a_session_makes():
    feeds = {"x": np.array(["a"], object), "c": np.array(True), "z": normal(3)}
    sides = {
        f"{s}_branch": graph([node("StringConcat", "x x", s, name=s)], outputs=s) for s in ("then", "else")
    }
    proto = model([node("Exp", "z", "e", name="exp"), node("If", "c", name="if", **sides)], feeds, "e y")
    assert engines(proto) == {"exp": "native", "if": "numpy", "then": "numpy", "else": "numpy"}
    with pytest.warns(onnxkiln.FallbackWarning):
        assert by_name(proto)["if"]["note"] in onnxkiln.InferenceSession(proto).explain()


def test_what_waits_for_inputs_is_not_called_native_until_they_come():
    feeds = {"x": normal(2, 3), "axes": ints(1)}
    proto = model([node("Exp", "x", name="exp")], feeds)
    proto.graph.input[0].CopyFrom(port("x", np.float32))
    assert engines(proto) == {"exp": "undecided"}
    assert engines(proto, feeds=feeds) == {"exp": "native"}


def test_a_fused_kernel_shares_its_time_by_flops():
    report = onnxkiln.inspect(dense(), feeds={"x": normal(64, 4)}).to_dict()
    product, relu = report["nodes"]
    assert product["outputs"][0]["shape"] == [64, 3]
    assert product["seconds"] + relu["seconds"] == pytest.approx(report["seconds"])
    assert product["seconds"] == pytest.approx(8 * relu["seconds"])


def test_hostile_names_stay_text():
    found = onnxkiln.inspect(hostile())
    assert all(line.isprintable() for line in str(found).split("\n"))
    page = found.to_html()
    assert "<img" not in page and "<!--" not in page and not re.search(r"https?:", page)
    assert json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["nodes"][0]["name"] == HOSTILE
    frame = re.fullmatch(
        r'<iframe [^<>]*sandbox="allow-scripts"[^<>]* srcdoc="([^"<>]*)"></iframe>', found._repr_html_()
    )
    assert html.unescape(frame[1]) == page


def test_graphviz_reads_the_dot():
    def drawn(proto):
        text = onnxkiln.inspect(proto).to_dot().encode()
        return json.loads(
            subprocess.run([program("dot"), "-Tjson"], input=text, capture_output=True, check=True).stdout
        )

    result = drawn(hostile())
    assert (len(result["objects"]), len(result["edges"])) == (4, 3)
    shown = [op["text"] for op in result["objects"][1]["_ldraw_"] if "text" in op]
    assert shown == ["MatMul", HOSTILE.replace("\n", r"\n").replace("\x1b", r"\x1b"), "w: float32 [4, 3]"]
    clusters = [each["label"] for each in drawn(LOOP)["objects"] if each["name"].startswith("cluster")]
    assert sorted(clusters) == ["If: else_branch", "If: then_branch", "Loop: body"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "dense.onnx")

    def run(*arguments):
        main(["inspect", "dense.onnx", *arguments])
        return capsys.readouterr().out

    return run


def test_the_command_prints_text_json_and_dot(command):
    assert re.search(
        r"product +MatMul +float32 +\[32, 3\] +384 +\d+ +768 +native", command("--dim", "batch=32")
    )
    assert json.loads(command("--json")) == onnxkiln.inspect("dense.onnx").to_dict()
    assert command("--dot") == onnxkiln.inspect("dense.onnx").to_dot()


def test_the_command_times_made_up_or_saved_inputs(command):
    assert "time, us" in command("--random", "--dim", "batch=8")
    np.save("x.npy", normal(5, 4))
    report = json.loads(command("--input", "x.npy", "--json"))
    assert report["inputs"][0]["shape"] == [5, 4] and report["seconds"] is not None


def test_the_command_saves_files(command):
    assert command("--html") == command("--html", "a.html", "--dot", "a.dot") == ""
    assert sorted(path.name for path in Path().iterdir()) == ["a.dot", "a.html", "dense.html", "dense.onnx"]
    assert Path("dense.html").read_text("utf-8") == onnxkiln.inspect("dense.onnx").to_html()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--html dense.onnx", "would replace a model"),
        ("--json --dot", "go to one place"),
        ("--html missing/a.html", "cannot write missing/a.html"),
        ("--dim batch", "expected NAME=N"),
    ],
)
def test_the_command_refuses_with_a_reason(command, capsys, arguments, message):
    with pytest.raises(SystemExit):
        command(*arguments.split())
    assert message in capsys.readouterr().err
    assert onnx.load("dense.onnx") == dense()
