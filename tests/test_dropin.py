"""Code written for onnxruntime gives the same answers with `import onnxkiln as ort`."""

import functools
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from support import ML, assert_same, check, graph, model, node, normal, package, port

import onnxkiln

X = normal(2, 3)


def described():
    nodes = [node("Add", "x bias"), node("ZipMap", "y", "maps", domain=ML, classlabels_int64s=[4, 5, 6])]
    row = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    maps = helper.make_value_info("maps", helper.make_sequence_type_proto(row))
    outputs = [port("y", np.float32, ["batch", 3]), maps]
    proto = model(
        nodes, {"x": X, "bias": normal(3)}, outputs, {"bias": normal(3)}, shapes={"x": ["batch", 3]}
    )
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    proto.producer_name, proto.doc_string, proto.model_version = "maker", "Adds.", 3
    helper.set_model_props(proto, {"characters": "a\nß"})
    return proto.SerializeToString()


def plain():
    return model([node("Neg", "x")], {"x": X}, shapes={"x": ["batch", 3]}).SerializeToString()


def asking(ort):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode, options.execution_order = (
        ort.ExecutionMode.ORT_PARALLEL,
        ort.ExecutionOrder.DEFAULT,
    )
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ort.disable_telemetry_events()
    session = ort.InferenceSession(described(), options, ["CPUExecutionProvider"], [{}])
    session.disable_fallback()
    session.enable_fallback()
    (run_options := ort.RunOptions()).add_run_config_entry("key", "value")
    ports = [session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()]
    meta = session.get_modelmeta()
    return [
        [[(x.name, x.type, x.shape) for x in side] for side in ports],
        [
            meta.producer_name,
            meta.graph_name,
            meta.description,
            meta.domain,
            meta.version,
            meta.custom_metadata_map,
        ],
        [session.get_providers(), session.get_provider_options(), ort.get_device()],
        "CPUExecutionProvider" in ort.get_available_providers(),
        session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
        [run_options.get_run_config_entry("key"), session.end_profiling(), session._model_path],
        int(session.get_session_options().graph_optimization_level),
        session.run(["y"], {"x": [[1, 2, 3]]}, ort.RunOptions())[0].tolist(),
    ]


def overriding(ort):
    shapes = []
    for how, label in (("name", "batch"), ("denotation", "data_batch"), ("name", "absent")):
        options = ort.SessionOptions()
        options.log_severity_level = 4
        getattr(options, f"add_free_dimension_override_by_{how}")(label, 2)
        session = ort.InferenceSession(path_or_bytes=described(), sess_options=options)
        shapes.append((session.get_inputs()[0].shape, session.run(["y"], {"x": X})[0].tolist()))
    return shapes


def binding(ort):
    session, x, y = ort.InferenceSession(plain()), X.copy(), np.zeros_like(X)
    bound, seen = ort.IOBinding(session), []
    bound.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    bound.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(bound)
        seen.append(y.tolist())
        x += 1
    value, result = (
        ort.OrtValue.ortvalue_from_numpy(x),
        ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32),
    )
    bound.bind_ortvalue_input("x", value)
    bound.bind_ortvalue_output("y", result)
    value.update_inplace(X * 3)
    session.run_with_iobinding(bound)
    seen += [result.numpy().tolist(), result.shape(), result.data_type(), result.device_name()]
    bound.clear_binding_outputs()
    bound.bind_cpu_input("x", X[:1])
    bound.bind_output("y")
    session.run_with_iobinding(bound)
    seen += [bound.copy_outputs_to_cpu()[0].tolist(), bound.get_outputs()[0].shape()]
    return [*seen, session.run_with_ort_values(["y"], {"x": value})[0].numpy().tolist()]


@pytest.mark.parametrize("program", [asking, overriding, binding])
def test_a_program_gives_what_it_gives_with_onnxruntime(program):
    assert program(onnxkiln) == program(onnxruntime)


def test_metadata_and_overrides_survive_the_cache():
    options = onnxkiln.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 5)
    proto = model([node("Abs", "x")], {"x": X}, shapes={"x": ["batch", 3]})
    helper.set_model_props(proto, {"k": "v"})
    for _ in range(2):
        free, fixed = onnxkiln.InferenceSession(proto), onnxkiln.InferenceSession(proto, options)
        assert free.get_modelmeta().custom_metadata_map == {"k": "v"}
        assert_same(free.run(None, {"x": X}), [abs(X)])
        with pytest.raises(onnxkiln.InputError, match=r"expected \[5, 3\]"):
            fixed.run(None, {"x": X})


@pytest.mark.parametrize(
    ("bind", "message"),
    [
        (lambda b: None, "no output"),
        (lambda b: b.bind_output("y", "cuda"), "only 'cpu'"),
        (lambda b: b.bind_output("y", "cpu", 0, np.float32, [2, 3], 0), "address is 0"),
        (lambda b: b.bind_output("y", "cpu", 0, None, [2, 3], 8), "element type is None"),
        (lambda b: b.bind_output("y", "cpu", 0, 1, [-1, 3], 8), "expected lengths"),
        (
            lambda b: b.bind_ortvalue_output("y", onnxkiln.OrtValue.ortvalue_from_numpy(X[:1].copy())),
            r"is float32 \[1, 3\]",
        ),
        (
            lambda b: b.bind_ortvalue_output(
                "y", onnxkiln.OrtValue.ortvalue_from_numpy(np.broadcast_to(X, (2, 3)))
            ),
            "read-only",
        ),
    ],
)
def test_a_bad_binding_is_refused(bind, message):
    session = onnxkiln.InferenceSession(plain())
    bound = session.io_binding()
    bound.bind_cpu_input("x", X)
    with pytest.raises(onnxkiln.InputError, match=message):
        bind(bound)
        session.run_with_iobinding(bound)


def test_an_asynchronous_run_reports_outputs_or_the_error():
    session, calls = onnxkiln.InferenceSession(plain()), queue.Queue()
    session.run_async(None, {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    outputs, *rest = calls.get(timeout=60)
    assert_same(outputs, [-X])
    assert rest == ["mine", ""]
    session.run_async(None, {}, lambda *arguments: calls.put(arguments), None)
    assert "'x' is missing" in calls.get(timeout=60)[2]


def test_a_feed_may_have_only_dlpack_or_only_an_array_method():
    class Capsule:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    class Convertible:
        def __array__(self, dtype=None, copy=None):
            return X

    session = onnxkiln.InferenceSession(plain())
    for feed in (Capsule(), Convertible(), onnxkiln.OrtValue.ortvalue_from_numpy(X)):
        assert_same(session.run(None, {"x": feed}), [-X])


def test_a_pytorch_tensor_is_a_feed():
    torch, session = package("torch"), onnxkiln.InferenceSession(plain())
    assert_same(session.run(None, {"x": torch.tensor(X.T).T}), [-X])
    with pytest.raises(onnxkiln.InputError, match="detach"):
        session.run(None, {"x": torch.tensor(X, requires_grad=True)})


def ports_of(ort, proto):
    session = ort.InferenceSession(proto, **({"engine": "numpy"} if ort is onnxkiln else {}))
    return [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]


def test_axes_named_with_a_placeholder_keep_it_but_are_not_one_length():
    shape = ["?", "?", "None", "-1", None, -1]
    feeds = {"x": normal(2, 3, 1, 1, 1, 1)}
    proto = model([node("Neg", "x")], feeds, [port("y", np.float32, shape)], shapes={"x": shape})
    assert ports_of(onnxkiln, proto) == ports_of(onnxruntime, proto.SerializeToString())
    assert ports_of(onnxkiln, proto)[0][2] == ["?", "?", "None", "-1", None, None]
    check(proto, feeds)


@pytest.mark.parametrize(
    ("dtype", "declared", "expected"),
    [
        (None, None, ["batch", None, 6]),
        (np.float32, None, ["batch", None, 6]),
        (np.float32, [None, None, None], ["batch", None, 6]),
        (np.float32, ["rows", "twice", "width"], ["rows", "twice", 6]),
        (np.float32, ["?", "?", "?"], ["?", "?", 6]),
    ],
)
def test_what_an_output_does_not_declare_is_inferred(dtype, declared, expected):
    nodes = [node("Concat", "x x", "h", axis=1), node("Concat", "h h", axis=2)]
    proto = model(nodes, {"x": X}, [port("y", dtype, declared)], shapes={"x": ["batch", "n", 3]})
    assert ports_of(onnxkiln, proto) == ports_of(onnxruntime, proto.SerializeToString())
    assert ports_of(onnxkiln, proto)[1] == ("y", "tensor(float)", expected)


def test_no_shape_is_inferred_from_a_default_or_for_a_model_that_cannot_run():
    feeds = {"x": X, "shape": np.array([3, 2])}
    proto = model([node("Reshape", "x shape")], feeds, constants={"shape": feeds["shape"]})
    assert ports_of(onnxkiln, proto)[1] == ("y", "tensor(float)", [None, None])
    assert ports_of(onnxkiln, model([node("MatMul", "x x")], {"x": X}))[1] == ("y", None, [])


def test_inferred_outputs_come_from_the_cache(tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_bytes(plain())
    assert onnxkiln.InferenceSession(tmp_path / "m.onnx").get_outputs()[0].shape == ["batch", 3]
    monkeypatch.delattr("onnxkiln.frontend.reader.read")
    assert onnxkiln.InferenceSession(tmp_path / "m.onnx").get_outputs()[0].shape == ["batch", 3]


CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.mark.parametrize("providers", [[CUDA], CUDA, [(CUDA, {"device_id": 0}), CPU]])
def test_a_request_for_another_provider_warns_the_caller(providers):
    with pytest.warns(UserWarning, match=f"no {CUDA}; the model runs on the CPU") as caught:
        session = onnxkiln.InferenceSession(plain(), providers=providers, engine="numpy")
        session.set_providers(providers)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert session.get_providers() == [CPU]
    assert_same(session.run(None, {"x": X}), [-X])


@pytest.mark.filterwarnings("error")
def test_without_fallback_the_cpu_must_be_asked_for():
    refusal = functools.partial(pytest.raises, onnxkiln.UnsupportedError, match="CPU is disabled")
    (options := onnxkiln.SessionOptions()).add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for how in ({"enable_fallback": False}, {"sess_options": options}):
        with refusal():
            onnxkiln.InferenceSession(plain(), providers=[CUDA], **how)
    session = onnxkiln.InferenceSession(plain(), providers=[CPU], engine="numpy")
    session.disable_fallback()
    with refusal():
        session.set_providers([CUDA])
    with pytest.warns(UserWarning, match=CUDA):
        session.set_providers([CUDA, CPU])
    session.enable_fallback()
    with pytest.warns(UserWarning, match=CUDA):
        session.set_providers([CUDA])


@pytest.mark.parametrize("providers", [3, [3], [()], [({}, CUDA)]])
def test_providers_must_be_names(providers):
    with pytest.raises(onnxkiln.InputError, match="expected names"):
        onnxkiln.InferenceSession(plain(), providers=providers)


@pytest.fixture
def set_seed():
    yield onnxkiln.set_seed
    onnxkiln.set_seed(None)


def test_a_seed_makes_later_sessions_repeatable(set_seed, tmp_path):
    branch = graph([node("RandomUniform", "", "t", shape=[4])], outputs="t")
    nodes = [
        node("RandomUniform", "", "a", shape=[4]),
        node("If", "c", "b", then_branch=branch, else_branch=branch),
        node("RandomUniform", "", "own", shape=[4], seed=1.0),
    ]
    feeds = {"c": np.array(True)}
    onnx.save(model(nodes, feeds, "a b own"), tmp_path / "m.onnx")

    def draws(seed, engine):
        set_seed(seed)
        session = onnxkiln.InferenceSession(tmp_path / "m.onnx", engine=engine)
        return np.array([session.run(None, feeds) for _ in range(2)])

    free, first = draws(None, "native"), draws(7, "native")
    assert len(np.unique(first)) == first.size
    for engine in ("native", "numpy"):
        assert_same(draws(7, engine), first)
    for other in (free, draws(-7, "native"), draws(None, "native")):
        assert (other[:, :2] != first[:, :2]).all()
        assert_same(other[:, 2], first[:, 2])


def test_a_gradient_sees_the_numbers_that_a_seed_gave_its_function(set_seed):
    feeds = {"x": np.ones(64, np.float32)}
    gradient = node("Gradient", "x", "slope", domain="ai.onnx.preview.training", xs=["x"], y="y")
    proto = model([node("Dropout", "x _ training"), gradient], feeds, "y slope", {"training": True})
    set_seed(3)
    y, slope = onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)
    assert set(y) == {0, 2}
    assert_same(slope, y)


@pytest.mark.parametrize("seed", [1.5, "1", 2**63])
def test_a_seed_is_an_integer(set_seed, seed):
    with pytest.raises(onnxkiln.InputError, match="64 bits"):
        set_seed(seed)
