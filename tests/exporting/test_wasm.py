"""The export to WebAssembly, through its ES module, in Node and in Chromium."""

import http.server
import json
import threading
from functools import partial

import numpy as np
import pytest
from exporting.building import dense, succeed
from exporting.test_strings import FEEDS, LABELS, pipeline
from support import assert_same, by_onnxruntime, by_reference, ints, model, node, normal, program
from tools.test_inspection_page import browser  # noqa: F401

import onnxkiln
from onnxkiln.errors import InputError, ToolchainError, VerificationError
from onnxkiln.exporting.wasm import node as in_node

PRELUDE = """
    import { carried, inputs, load, outputs } from "./net.js";
    const text = (_, x) => (typeof x === "bigint" ? Number(x) : ArrayBuffer.isView(x) ? [...x] : x);
    const show = (x) => console.log(JSON.stringify(x, text));
    const fails = async (f) => { try { await f(); show("no error"); } catch (e) { show(e.message); } };
"""


def exported(proto, folder, **options):
    onnxkiln.export(proto, folder, to="wasm", name="net", **options)
    return folder


def script(folder, text):
    """What it shows."""
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "user.js").write_text(PRELUDE + text)
    return list(map(json.loads, succeed(program("node"), folder / "user.js").split("\n")[:-1]))


def tensor(x):
    data = json.dumps(x.ravel().tolist())
    if x.dtype == np.int64:
        data = f"BigInt64Array.from({data}, BigInt)"
    elif x.dtype != object:
        data = f"new {x.dtype.name.capitalize()}Array({data})"
    return f"{{ data: {data}, dims: {list(x.shape)} }}"


def literal(feeds):
    return "{" + ", ".join(f"[{json.dumps(name)}]: {tensor(x)}" for name, x in feeds.items()) + "}"


def arrays(results, like):
    return [
        np.array(y["data"], x.dtype).reshape(y["dims"]) for y, x in zip(results.values(), like, strict=True)
    ]


def assert_runs(folder, proto, calls, oracle=by_onnxruntime, **tolerances):
    runs = ", ".join(f"net.run({literal(feeds)})" for feeds in calls)
    (found,) = script(folder, f"const net = await load(); show([{runs}]);")
    for results, feeds in zip(found, calls, strict=True):
        expected = oracle(proto, feeds)
        assert_same(arrays(results, expected), expected, **tolerances)


@pytest.fixture(scope="module")
def perceptron(tmp_path_factory):
    return exported(dense(40), tmp_path_factory.mktemp("wasm"), weights="file")


def test_one_model_takes_any_batch_and_its_results_stay(perceptron):
    assert_runs(perceptron, dense(40), [{"x": normal(n, 8)} for n in (3, 0, 5000, 1)], atol=1e-5)


def test_wrong_feeds_are_refused_and_the_model_goes_on(perceptron):
    cases = {
        "": "expected an object with a tensor for each input, not Undefined",
        "{}": "the input 'x' is missing",
        "{ x, z: x }": "there is no input 'z'; the model has 'x'",
        "{ x: x.data }": "the input 'x' is not a tensor; expected { data, dims }",
        "{ x: { ...x, data: new Float64Array(8) } }": (
            "the input 'x' has its data in Float64Array; expected Float32Array, for float32"
        ),
        "{ x: { ...x, dims: [2, 4] } }": "the input 'x' has the dims [2, 4]; expected [batch, 8]",
        "{ x: { ...x, dims: [8] } }": "the input 'x' has the dims [8]; expected [batch, 8]",
        "{ x: { ...x, dims: [-1, 8] } }": "the input 'x' has the dims [-1, 8]; expected [batch, 8]",
        "{ x: { ...x, dims: [2, 8] } }": "the input 'x' has 8 elements; its dims [2, 8] need 16",
    }
    attempts = "".join(f"await fails(() => net.run({feeds}));" for feeds in cases)
    start = "const net = await load(), x = { data: new Float32Array(8), dims: [1, 8] };"
    assert script(perceptron, f"{start} {attempts} show(net.run({{ x }}).y.dims);") == [
        *cases.values(),
        [1, 3],
    ]


def test_the_files_may_be_given_and_foreign_ones_are_refused(perceptron, tmp_path):
    exported(dense(40, seed=1), tmp_path, weights="file")
    found = script(
        perceptron,
        f"""import {{ readFileSync }} from "node:fs";
        const own = (file) => readFileSync(new URL(file, import.meta.url));
        const other = {json.dumps(str(tmp_path))}, wasm = new WebAssembly.Module(own("net.wasm"));
        await fails(() => load({{ wasm, weights: own("net.wasm.weights") }}));
        await fails(() => load({{ wasm: other + "/net.wasm" }}));
        await fails(() => load({{ weights: other + "/net.wasm.weights" }}));
        await fails(() => load({{ weights: own("net.wasm.weights").subarray(0, 100) }}));
        await fails(() => load({{ weights: other + "/absent" }}));
        await fails(() => load({{ wasm: own("net.js") }}));
        await fails(() => load({{ weight: 1 }}));""",
    )
    starts = ["no error", "net.wasm and net.js come from different", "the weights belong to another export"]
    starts += [
        "the weights have 100 bytes",
        "cannot read",
        "cannot load net.wasm",
        "there is no option 'weight'",
    ]
    assert [message[: len(start)] for message, start in zip(found, starts, strict=True)] == starts


def test_a_page_runs_the_model(perceptron, browser):  # noqa: F811
    feeds = {"x": normal(2, 8)}
    (perceptron / "index.html").write_text(
        f"""<link rel="icon" href="data:,"><script type="module">
        import {{ load }} from "./net.js";
        const {{ y }} = (await load()).run({literal(feeds)});
        const error = await load({{ weights: "absent" }}).catch((error) => error.message);
        document.title = JSON.stringify([[...y.data], error]);
        </script>"""
    )
    from selenium.webdriver.support.wait import WebDriverWait

    handler = partial(http.server.SimpleHTTPRequestHandler, directory=perceptron)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            browser.get(f"http://127.0.0.1:{server.server_port}/index.html")
            y, error = json.loads(WebDriverWait(browser, 30).until(lambda page: page.title))
        finally:
            server.shutdown()
    assert_same([np.float32(y).reshape(2, 3)], by_onnxruntime(dense(40), feeds), atol=1e-5)
    assert error == "cannot read absent: the server answered 404"


def test_a_pipeline_takes_strings_and_gives_labels(tmp_path):
    program("node")
    exported(pipeline(), tmp_path, verify=True)
    wrong = literal(FEEDS | {"town": ints(1, 2, 3, 4).reshape(4, 1)})
    text = f"const net = await load(); show(net.run({literal(FEEDS)})); await fails(() => net.run({wrong}));"
    (found, error), (labels, scores) = script(tmp_path, text), by_onnxruntime(pipeline(), FEEDS)
    assert found["label"]["data"] == labels.tolist()
    assert found["scores"]["labels"] == LABELS
    np.testing.assert_allclose(found["scores"]["data"], [row[key] for row in scores for key in LABELS], 1e-5)
    assert error == "the input 'town' must have an array of strings as its data"
    assert '"scores": Tensor<Float32Array> & { labels: string[] };' in (tmp_path / "net.d.ts").read_text()


def test_names_stay_text_and_a_node_s_error_is_thrown(tmp_path):
    name = '`${1}`</script>\\"*/\u2028@name'
    nodes = [node("Gather", "table __proto__", "picked", name="pick"), node("NonZero", "picked", "where")]
    nodes[1].output[0] = name
    proto = model(
        nodes, {"__proto__": ints(0)}, "where", {"table": np.float32([1, 0, 3])}, shapes={"__proto__": ["n"]}
    )
    proto.graph.output[0].name = name
    good, bad = (literal({"__proto__": indices}) for indices in (ints(2, 1, 0), ints(7)))
    text = f"const net = await load(); await fails(() => net.run({bad})); show(net.run({good}));"
    error, found = script(exported(proto, tmp_path), text)
    assert error.startswith("node 'pick' (Gather)")
    assert found == {name: {"data": [0, 2], "dims": [1, 2]}}


def test_mathematics_comes_from_javascript(tmp_path):
    nodes = [
        node("Sin", "x", "s"),
        node("Cos", "x", "c"),
        node("Tan", "x", "t"),
        node("Mod", "x k", "m", fmod=1),
    ]
    nodes.append(node("DFT", "signal", "spectrum"))
    feeds = {"x": np.float32([1e30, -3e9, 0.5, 7]), "signal": normal(1, 37, 2)}
    proto = model(nodes, feeds, "s c t m spectrum", {"k": np.float32(0.3)})
    assert_runs(exported(proto, tmp_path), proto, [feeds], by_reference, atol=1e-4)


def test_products_of_bytes_are_exact_in_the_dot_product(tmp_path):
    extremes = np.random.default_rng(0).integers(0, 2, (2, 67, 67))
    feeds, w = {"x": np.uint8(255 * extremes[0, :9])}, np.int8(255 * extremes[1, :, :12] - 128)
    proto = model([node("MatMulInteger", "x w")], feeds, constants={"w": w})
    assert_runs(exported(proto, tmp_path), proto, [feeds], by_reference)
    assert b"\xfd\xba\x01" in (tmp_path / "net.wasm").read_bytes()  # i32x4.dot_i16x8_s


def test_state_is_carried_saved_and_restored(tmp_path):
    program("node")
    feeds = {"x": normal(1), "past": normal(2)}
    nodes = [node("Concat", "past x", "present", axis=0), node("ReduceSum", "present")]
    proto = model(nodes, feeds, "y present", shapes={"past": ["steps"]})
    exported(proto, tmp_path, carry={"past": "present"}, capacity=3)
    found = script(
        tmp_path,
        """const net = await load(), of = (...x) => ({ data: new Float32Array(x), dims: [x.length] });
        const step = (x) => show(net.run({ x: of(x) }).y.data[0]);
        step(1), step(2);
        const saved = net.state();
        show(saved), step(4), net.reset(), step(8), net.restore(saved);
        await fails(() => net.restore({ past: of(1, 2, 3, 4) }));
        step(16);
        await fails(() => step(32));""",
    )
    assert found[:5] == [1, 3, {"past": {"data": [1, 2], "dims": [2]}}, 7, 8]
    assert ("is full" in found[5], found[6], "is full" in found[7]) == (True, 19, True)


def test_a_signal_in_blocks_is_verified(tmp_path):
    program("node")
    nodes = [node("Conv", "x w", pads=[2, 0])]
    proto = model(
        nodes, {"x": normal(1, 2, 9)}, constants={"w": normal(3, 2, 3)}, shapes={"x": [1, 2, "time"]}
    )
    assert (exported(proto, tmp_path, along={"x": 2}, verify=True) / "net.wasm").exists()


def test_verifying_sees_a_wrong_result_and_needs_node(tmp_path, monkeypatch):
    program("node")
    proto, right = model([node("Neg", "x")], {"x": normal(3)}), in_node.run
    monkeypatch.setattr(in_node, "run", lambda *args: [[-y for y in ys] for ys in right(*args)])
    with pytest.raises(VerificationError, match="'y' differs"):
        exported(proto, tmp_path, verify=True)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ToolchainError, match="needs Node"):
        exported(proto, tmp_path, verify=True)
    assert not list(tmp_path.iterdir())


def test_a_script_of_the_user_s_is_set_aside(tmp_path):
    (tmp_path / "net.js").write_text("mine")
    proto = model([node("Neg", "x")], {"x": normal(3)})
    with pytest.warns(UserWarning, match="net.js was not written by onnxkiln"):
        exported(proto, tmp_path)
    exported(proto, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"net.js", "net.js.~1~", "net.d.ts", "net.wasm"}


@pytest.mark.parametrize(
    "options",
    [{"harness": True}, {"single_header": True}, {"library": "static"}, {"threads": 2}, {"target": "avx2"}],
)
def test_options_for_c_are_refused(options, tmp_path):
    with pytest.raises(InputError, match=f"takes no {next(iter(options)).replace('_', ' ')}"):
        exported(dense(4), tmp_path, **options)
