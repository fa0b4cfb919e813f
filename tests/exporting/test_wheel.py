"""Wheels are installed with pip, and then used as a session would be."""

import copy
import importlib
import os
import pickle
import platform
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from exporting.building import call, succeed
from support import ML, assert_same, by_onnxruntime, ints, model, node, normal, package, program

import onnxkiln
from onnxkiln.cli import main
from onnxkiln.exporting import files
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.platforms import Platform
from onnxkiln.exporting.programs import compile_programs
from onnxkiln.exporting.wheel import linking
from onnxkiln.exporting.wheel.runtime.weights import assemble
from onnxkiln.exporting.wheel.sharing import Store
from onnxkiln.exporting.wheel.systems import System
from onnxkiln.frontend.source import Source

IS_X86 = platform.machine() == "x86_64"
FEWEST_LEVELS = "avx512-vnni" if IS_X86 else "neon-dot"
FEEDS = {"x": normal(5, 48), "ids": ints(3, 0, 7, 1, 1)}


def network():
    nodes = [
        node("Gather", "table ids", "rows", name="pick"),
        node("Add", "x rows", "sums"),
        node("MatMul", "sums w"),
    ]
    constants = {"table": normal(8, 48), "w": normal(48, 500)}
    return model(nodes, FEEDS, "y sums", constants, shapes={"x": ["n", 48], "ids": ["n"]})


def tiny(dtype=np.float32):
    return model([node("Identity", "x")], {"x": np.zeros(3, dtype)})


def imported(folder, name):
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))


def built(proto, folder, name, **options):
    (wheel,) = onnxkiln.export(proto, folder, to="wheel", name=name, **options)
    zipfile.ZipFile(wheel).extractall(folder)
    return imported(folder, name)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the network's wheel and NumPy in it, and nothing else."""
    folder = tmp_path_factory.mktemp("wheel")
    (folder / "Small_Net.onnx").write_bytes(network().SerializeToString())
    main(["compile", str(folder / "Small_Net.onnx"), "-o", str(folder), "--to", "wheel", "--verify"])
    (wheel,) = folder.glob("small_net-1.0+h*-cp311-abi3-*.whl")
    succeed(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", folder / "site", wheel)
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (folder / "site" / path.name).symlink_to(path)
    (folder / "site" / "case.pickle").write_bytes(pickle.dumps((FEEDS, by_onnxruntime(network(), FEEDS)[0])))
    return folder / "site"


@pytest.fixture(scope="module")
def net(site):
    return imported(site, "Small_Net")


def alone(site, text, *emulator, before="", **variables):
    script = f"""if True:
        import os, pickle, sys
        sys.path.insert(0, "")
        import numpy as np
        feeds, y = pickle.load(open("case.pickle", "rb"))
        {before}
        import Small_Net as net
        def check(session, times=1):
            many = {{name: np.concatenate([x] * times) for name, x in feeds.items()}}
            np.testing.assert_allclose(session.run(None, many)[0], np.concatenate([y] * times), atol=1e-4)
        {text}"""
    command = [*emulator, sys.executable, "-ISB", "-c", script]
    return call(*command, cwd=site, env=os.environ | variables, timeout=120)


def test_it_needs_only_numpy_and_writes_nothing(site):
    watch = """
        import numpy.testing
        def watch(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "subprocess.Popen"):
                print(event, args)
        sys.addaudithook(watch)"""
    done = alone(site, "check(net.InferenceSession())", before=watch)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_it_describes_the_model_as_a_session_does(net):
    ours, theirs = net.InferenceSession(), onnxkiln.InferenceSession(network(), engine="numpy")
    assert repr([ours.get_inputs(), ours.get_outputs()]) == repr([theirs.get_inputs(), theirs.get_outputs()])


def test_outputs_are_picked_by_name(net):
    session, (y, sums) = pickle.loads(pickle.dumps(net.InferenceSession())), by_onnxruntime(network(), FEEDS)
    results = session.run(["sums", "y", "sums"], FEEDS)
    assert_same(results, [sums, y, sums], atol=1e-4)
    assert not np.shares_memory(results[0], results[2])
    with pytest.raises(net.InputError, match=r"no output 'rows'; its outputs are \['y', 'sums'\]"):
        session.run(["rows"], FEEDS)


@pytest.mark.parametrize(
    "feeds",
    [
        {"x": normal(48, 5).T, "ids": [3, 0, 7, 1, 1]},
        {"x": normal(0, 48), "ids": ints()},
        {"x": normal(5, 48), "ids": ints(2)},
    ],
    ids=["converted", "empty", "broadcast"],
)
def test_unusual_feeds_give_the_model_s_results(net, feeds):
    expected = by_onnxruntime(network(), {name: np.ascontiguousarray(x) for name, x in feeds.items()})
    assert_same(net.InferenceSession().run(None, feeds), expected, atol=1e-4)


@pytest.mark.parametrize(
    "feeds",
    [
        {"x": FEEDS["x"]},
        FEEDS | {"z": ints(1)},
        FEEDS | {"x": np.float64(FEEDS["x"])},
        FEEDS | {"x": normal(5, 47)},
        FEEDS | {"x": normal(48)},
        list(FEEDS.values()),
    ],
)
def test_bad_feeds_get_a_session_s_errors(net, feeds):
    with pytest.raises(onnxkiln.InputError) as expected:
        onnxkiln.InferenceSession(network(), engine="numpy").run(None, feeds)
    with pytest.raises(net.InputError) as found:
        net.InferenceSession().run(None, feeds)
    assert str(found.value) == str(expected.value)


def test_options_count_or_are_refused(net):
    with pytest.raises(net.OperandError, match="node 'pick'"):
        net.InferenceSession().run(None, FEEDS | {"ids": ints(0, 0, 0, 0, 8)})
    with pytest.raises(net.OperandError, match="the memory_limit is 1000"):
        net.InferenceSession(net.SessionOptions(memory_limit=1000)).run(None, FEEDS)
    with pytest.raises(net.TerminatedError):
        net.InferenceSession().run(None, FEEDS, net.RunOptions(terminate=True))
    (options := net.SessionOptions()).add_free_dimension_override_by_name("n", 1)
    with pytest.raises(net.InputError, match="compiled in"):
        net.InferenceSession(options)
    (options := onnxkiln.SessionOptions()).add_initializer("w", np.zeros(1))
    with pytest.raises(net.InputError, match="compiled in"):
        net.InferenceSession(options)
    with pytest.raises(net.InputError, match="use the wheel's own"):
        net.InferenceSession(package("onnxruntime").SessionOptions())
    with pytest.raises(net.InputError, match="the model is in the wheel"):
        net.InferenceSession("net.onnx")
    with pytest.raises(net.UnsupportedError, match="--carry or --along"):
        net.InferenceSession().stream()


def test_python_threads_share_a_session(net):
    feeds = [{"x": normal(n, 48), "ids": np.arange(n) % 8} for n in (1, 400, 0, 37) * 25]
    expected = [net.InferenceSession(net.SessionOptions(intra_op_num_threads=1)).run(None, x) for x in feeds]
    session = net.InferenceSession(net.SessionOptions(intra_op_num_threads=3))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda x: session.run(None, x), feeds)), expected, 0, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_threads_are_chosen_at_run_time_and_return_after_a_fork(site):
    text = """
        def workers(session):
            before = len(os.listdir("/proc/self/task"))
            check(session, 200)
            return len(os.listdir("/proc/self/task")) - before
        one, three = (net.InferenceSession(net.SessionOptions(intra_op_num_threads=n)) for n in (1, 3))
        print(workers(one), workers(three), flush=True)
        for session in (three, net.InferenceSession()):
            if os.fork() == 0:
                print(workers(session), flush=True)
                os._exit(0)
            os.wait()"""
    done = alone(site, text)
    default = min(onnxkiln.ort.options.usable_cores(), 64)
    assert done.stdout.split() == ["0", "2", "2", str(default - 1)], done.stderr


@pytest.mark.skipif(not IS_X86, reason="it emulates x86-64")
def test_a_cpu_that_lacks_one_instruction_gets_a_lower_level(site):
    emulator = [program("qemu-x86_64"), "-cpu", "Haswell,-movbe"]
    done = alone(site, "check(net.InferenceSession()); print(net.CPU_LEVEL)", *emulator)
    assert done.stdout == "generic\n", done.stderr


def test_the_fastest_level_is_picked_unless_one_is_named(site, net):
    features = np._core._multiarray_umath.__cpu_features__
    levels = {"avx512": features["AVX512_SKX"], "avx2": features["AVX2"], "generic": IS_X86, "neon": True}
    usable = [level for level, is_usable in levels.items() if is_usable and (level == "neon") != IS_X86]
    assert usable[0] == net.CPU_LEVEL
    assert alone(site, "print(net.CPU_LEVEL)", ONNXKILN_CPU_LEVEL=usable[-1]).stdout == f"{usable[-1]}\n"
    assert f"this CPU runs {', '.join(usable)}" in alone(site, "", ONNXKILN_CPU_LEVEL="mmx").stderr


@pytest.mark.parametrize("damage", [lambda data: data[:9000], lambda data: data[:9000] + data[9001:] + b"0"])
def test_damaged_weights_are_refused(site, tmp_path, damage):
    shutil.copytree(site, tmp_path / "site", symlinks=True)
    path = tmp_path / "site" / "Small_Net" / "_native" / "weights.bin"
    path.write_bytes(damage(path.read_bytes()))
    message = alone(tmp_path / "site", "net.InferenceSession()").stderr
    assert "ModelError" in message and "install the wheel again" in message


def test_the_same_model_gives_the_same_bytes_and_another_a_new_version(site, tmp_path):
    (wheel,) = site.parent.glob("*.whl")
    command = ["compile", site.parent / "Small_Net.onnx", "-o", tmp_path, "--to", "wheel"]
    succeed(sys.executable, "-m", "onnxkiln", *command, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (tmp_path / wheel.name).read_bytes() == wheel.read_bytes()
    (other,) = onnxkiln.export(tiny(), tmp_path, to="wheel", name="Small_Net", target=FEWEST_LEVELS)
    assert other.name.split("-")[1] != wheel.name.split("-")[1]


def test_every_level_s_weights_come_from_one_copy(tmp_path):
    blocks = {"domain": "com.microsoft", "K": 256, "N": 200, "bits": 4, "block_size": 32}
    nodes = [
        node("Gemm", "x w", "plain", transB=1),
        node("MatMulNBits", "x nibbles scales", "fine", **blocks),
        node("MatMulNBits", "x others scales zeros", "coarse", accuracy_level=4, **blocks),
        node("MatMulInteger", "q bytes", "products"),
        node("Conv", "image taps", "convolved"),
    ]
    constants = {"w": normal(100, 256), "scales": normal(200, 8), "taps": normal(72, 32, 3, 3)}
    constants |= {
        "nibbles": normal(200, 8, 4).view(np.uint8),
        "others": normal(200, 8, 4, seed=1).view(np.uint8),
    }
    constants |= {"zeros": normal(200, 1).view(np.uint8), "bytes": normal(256, 50).view(np.int8)}
    feeds = {"x": normal(9, 256), "q": np.ones((9, 256), np.uint8), "image": normal(1, 32, 24, 24)}
    graph = Source.of(model(nodes, feeds, "plain fine coarse products convolved", constants)).graph
    store, exports = Store(), []
    for level in System.of(Platform.named("x86_64-linux-gnu:generic")).levels.values():
        programs = compile_programs(graph, level.target)
        file = files.render(Choices("m", level, False, False, None, "file", 1), programs)["m.weights"]
        exports.append((store.add(programs, file), file))
    (path := tmp_path / "weights.bin").write_bytes(b"".join(store.parts))
    assert [assemble(layout, path).tobytes() == file for layout, file in exports] == [True] * 5
    assert path.stat().st_size < 1.15 * sum(x.nbytes for x in constants.values())


def test_a_pipeline_keeps_its_strings_labels_and_dictionaries(tmp_path):
    towns, labels = ["Oslo", "Zürich", "'\"\\\nfrom onnxkiln import x", ""], ["stay", "go", "東京"]
    classes = {"domain": ML, "classlabels_strings": labels}
    nodes = [
        node("OneHotEncoder", "town", "hot", domain=ML, cats_strings=towns),
        node("Flatten", "hot", "flat"),
        node("Concat", "flat age", "both", axis=1),
        node("LinearClassifier", "both", "label p", coefficients=normal(15), intercepts=normal(3), **classes),
        node("ZipMap", "p", "scores", **classes),
        node("ZipMap", "p", "numbered", domain=ML, classlabels_int64s=[7, -1, 3]),
    ]
    feeds = {"town": np.array([*towns, "Paris"], object)[:, None], "age": normal(5, 1) * 3}
    proto = model(nodes, feeds, "label scores numbered", shapes={"town": ["n", 1], "age": ["n", 1]})
    session = built(proto, tmp_path, "towns", verify=True).InferenceSession()
    expected = by_onnxruntime(proto, feeds)
    assert_same(session.run(None, feeds), expected)
    assert_same(session.run(["label"], feeds | {"town": feeds["town"].tolist()}), expected[:1])
    labels, scores, _ = session.run(None, {name: x[:0] for name, x in feeds.items()})
    assert (labels.dtype, labels.shape, scores) == (object, (0,), [])


def test_a_stream_carries_values_and_runs_count_for_seeds(tmp_path):
    nodes = [
        node("Concat", "past x", "present", axis=0),
        node("ReduceSum", "present", "sum", keepdims=0),
        node("Add", "total sum", "next"),
        node("RandomUniform", "", "noise", shape=[2], seed=3.0),
    ]
    feeds = {"x": normal(2), "past": normal(3), "total": np.float32(0)}
    proto = model(nodes, feeds, "sum noise present next", shapes={"x": ["new"], "past": ["old"]})
    carried, initial = {"past": "present", "total": "next"}, {"total": np.float32(5)}
    package = built(proto, tmp_path, "history", carry=carried, initial=initial, verify=True)
    sessions = package.InferenceSession(), onnxkiln.InferenceSession(proto, engine="numpy")
    ours, theirs = sessions[0].stream(), sessions[1].stream(carried, initial=initial)
    for length in (2, 0, 300, 1):
        assert_same(*(stream.run(None, {"x": normal(length)}) for stream in (ours, theirs)), atol=1e-4)
    assert_same(*(session.run(None, feeds) for session in sessions))
    step = {"x": normal(1)}
    others = copy.copy(ours), sessions[0].stream(carried, initial=ours.state())
    assert_same([other.run(["next"], step) for other in others], [ours.run(["next"], step)] * 2)
    ours.reset()
    assert ours.state()["total"] == 5
    with pytest.raises(package.InputError, match="the wheel's stream has carried="):
        sessions[0].stream({"past": "present"})


def test_a_signal_comes_in_blocks(tmp_path):
    feeds = {"x": normal(1, 2, 40)}
    nodes = [node("Conv", "x taps", pads=[4, 0])]
    proto = model(nodes, feeds, constants={"taps": normal(3, 2, 5)}, shapes={"x": [1, 2, "time"]})
    target = "avx2" if IS_X86 else None
    stream = built(proto, tmp_path, "filters", along={"x": 2}, target=target).InferenceSession().stream()
    blocks = [stream.run(None, {"x": block})[0] for block in np.split(feeds["x"], [1, 1, 17], 2)]
    assert_same(np.concatenate(blocks, 2), by_onnxruntime(proto, feeds)[0], atol=1e-5)


def test_verifying_finds_a_level_that_is_wrong(tmp_path, monkeypatch):
    def link_wrongly(system, cpu, sources, link=linking.link_export):
        return link(system, cpu, sources | {"model.c": sources["model.c"].replace(b"3.0f", b"2.0f")})

    monkeypatch.setattr(linking, "link_export", link_wrongly)
    proto = model([node("Mul", "x three")], {"x": normal(3)}, constants={"three": np.float32(3)})
    with pytest.raises(onnxkiln.VerificationError, match=f"code for {FEWEST_LEVELS}, .* 'y' differs"):
        onnxkiln.export(proto, tmp_path / "out", to="wheel", target=FEWEST_LEVELS, verify=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("target", "tag", "libraries", "head"),
    [
        ("aarch64-linux-gnu", "manylinux_2_17_aarch64", ["bridge.so", "run.neon.so"], b"\x03\0\xb7\0"),
        ("aarch64-macos", "macosx_11_0_arm64", ["bridge.dylib", "run.neon.dylib"], b"\xed\xfe\x0c\0\0\x01"),
        ("x86_64-windows:avx512", "win_amd64", ["bridge.dll", "run.avx512.dll"], b"PE\0\0\x64\x86"),
    ],
    ids=["linux", "macos", "windows"],
)
def test_it_builds_for_other_systems(tmp_path, target, tag, libraries, head):
    (path,) = onnxkiln.export(tiny(), tmp_path, to="wheel", name="net", target=target)
    assert onnxkiln.export(tiny(), tmp_path, to="wheel", name="net", target=target) == [path]  # by its digest
    assert path.name.endswith(f"-cp311-abi3-{tag}.whl")
    wheel = zipfile.ZipFile(path)
    native = [name.removeprefix("net/_native/") for name in wheel.namelist() if "/_native/" in name]
    assert native == [*libraries, "weights.bin"]
    assert all(head in wheel.read(f"net/_native/{name}")[:256] for name in libraries)


@pytest.mark.parametrize(
    ("target", "tag", "least"),
    [
        ("x86_64-linux-gnu.2.28", "manylinux_2_28_x86_64", "avx2"),
        ("x86_64-linux-musl:generic", "musllinux_1_2_x86_64", "generic"),
        ("x86_64-macos.13.0", "macosx_13_0_x86_64", "avx2"),
        ("aarch64-windows-gnu:neon-dot", "win_arm64", "neon-dot"),
    ],
)
def test_the_target_gives_the_tag_and_the_least_level(target, tag, least):
    system = System.of(Platform.named(target))
    assert (system.tag, list(system.levels)[-1]) == (tag, least)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "json"}, "would hide a standard module"),
        ({"name": "winreg"}, "would hide a standard module"),
        ({"name": "NumPy"}, "would replace the package"),
        ({"name": "lambda"}, "is a keyword"),
        ({"name": "net_"}, "ends in an underscore"),
        ({"harness": True}, "--harness is for C"),
        ({"single_header": True}, "--single-header is for C"),
        ({"library": "shared"}, "--library is for C"),
        ({"weights": "embedded"}, "--weights is for C"),
        ({"threads": 2}, "--threads is for C"),
        ({"along": {"x": 0}, "capacity": 9}, "--capacity is for C"),
        ({"target": "wasm32-wasi"}, "there are no wheels for wasm32-wasi"),
        ({"target": "x86_64-linux-gnu.2.12"}, "needs at least glibc 2.17"),
    ],
)
def test_what_a_wheel_cannot_be_is_refused(tmp_path, options, message):
    with pytest.raises(onnxkiln.InputError, match=message):
        onnxkiln.export(tiny(), tmp_path / "out", to="wheel", **options)
    assert not (tmp_path / "out").exists()


def test_a_type_that_numpy_lacks_is_refused(tmp_path):
    with pytest.raises(onnxkiln.UnsupportedError, match="NumPy has no type for 'x', which is bfloat16"):
        onnxkiln.export(tiny(ml_dtypes.bfloat16), tmp_path, to="wheel")
