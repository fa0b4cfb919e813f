"""Each way that a product is lowered gives the right result, on every target's tiles."""

import numpy as np
import pytest
from compiler.stages import printed, steps_after
from support import by_reference, check, model, node, normal, symbolic

import onnxkiln
from onnxkiln import InferenceSession
from onnxkiln.compiler import target
from onnxkiln.compiler.c import module
from onnxkiln.compiler.kernels import Gemm, Nest
from onnxkiln.compiler.program import buffers_of
from onnxkiln.ir.constants import evaluate
from onnxkiln.runtime import building


def kernels(proto, cpu=target.AVX2):
    return steps_after("kernels", proto, Gemm | Nest, cpu)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_matmul_is_right_for_every_remainder_of_rows_and_columns(every_target, dtype):
    widths = [1, 8, 17, 24, 50, 70, 130, 200]
    weights = {f"w{n}": (normal(13, n) * 4).astype(dtype) for n in widths}
    nodes = [node("MatMul", f"x w{n}", f"y{n}") for n in widths]
    x = (normal(110, 13) * 4).astype(dtype)
    proto = model(nodes, {"x": x}, " ".join(f"y{n}" for n in widths), weights, shapes={"x": ["rows", 13]})
    for rows in [1, 2, 3, 5, 7, 23, 59, 60, 110]:
        check(proto, {"x": x[:rows]}, [x[:rows] @ w for w in weights.values()], atol=1e-4, engines=["native"])


def test_cached_and_streamed_weights_keep_tiles_of_their_own(every_target):
    weights = {f"w{n}": normal(200, n) for n in (128, 384, 1100)}
    nodes = [node("MatMul", f"x {name}", f"x{name}") for name in weights]
    x = normal(23, 200)
    proto = model(
        nodes, {"x": x}, " ".join(f"x{name}" for name in weights), weights, shapes={"x": ["n", 200]}
    )
    for rows in [1, 2, 23]:
        check(proto, {"x": x[:rows]}, [x[:rows] @ w for w in weights.values()], atol=1e-4, engines=["native"])


@pytest.mark.parametrize(("depth", "largest"), [(2, 127), (7, 127), (600, 127), (600, 65), (600, 64)])
def test_integer_products_are_exact_at_the_extremes(every_target, depth, largest):
    rng = np.random.default_rng(depth)
    feeds = {"x": rng.choice([0, 1, 254, 255], (11, depth)).astype(np.uint8), "zero": np.array(255, np.uint8)}
    w = rng.choice([-largest - (largest == 127), largest], (depth, 37)).astype(np.int8)
    proto = model([node("MatMulInteger", "x w zero")], feeds, constants={"w": w})
    check(proto, feeds, [(feeds["x"].astype(np.int32) - 255) @ w.astype(np.int32)])


@pytest.mark.parametrize("name", ["AVX512_VNNI", "NEON_DOT"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_with_dot_products_bytes_of_full_range_stay_bytes(name, dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(building, "this_machine", lambda: getattr(target, name))
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    feeds = {"x": rng.choice([limits.min, 3, limits.max], (11, 64)).astype(dtype), "zero": np.array(9, dtype)}
    w = rng.choice([-128, 127], (64, 37)).astype(np.int8)
    proto = model([node("MatMulInteger", "x w zero")], feeds, constants={"w": w})
    products = [kernel for kernel in kernels(proto, getattr(target, name)) if isinstance(kernel, Gemm)]
    assert [kernel.b.buffer.dtype for kernel in products] == [np.int8]
    check(proto, feeds, [(feeds["x"].astype(np.int32) - 9) @ w.astype(np.int32)])


WINDOWS = pytest.mark.parametrize(
    ("shape", "taps"), [((2, 16, 13, 18), (3, 3)), ((1, 130, 70), (3,)), ((1, 130, 70, 1), (5, 1))]
)


def convolution(x, w):
    pads = [n // 2 for n in w.shape[2:]] * 2
    return model([node("Conv", "x w", pads=pads)], {"x": x}, constants={"w": w}, shapes=symbolic({"x": x}))


@WINDOWS
@pytest.mark.parametrize("outlier", [-9999, 1e30, np.inf, np.nan])
def test_an_output_of_a_convolution_depends_on_its_own_window_alone(shape, taps, outlier):
    x, w = normal(*shape), normal(shape[1], shape[1], *taps)
    x[:, :, 1:7] = 0
    session = onnxkiln.InferenceSession(convolution(x, w), engine="native")
    (clean,) = session.run(None, {"x": x})
    assert not clean[:, :, 3:5].any()
    x[0, 3, 7] = outlier
    (spoilt,) = session.run(None, {"x": x})
    unseen = abs(np.arange(shape[2]) - 7) > taps[0] // 2
    assert not spoilt[:, :, 3:5].any()
    np.testing.assert_allclose(spoilt[:, :, unseen], clean[:, :, unseen], rtol=0, atol=1e-5 * clean.max())


@WINDOWS
def test_a_filter_of_whole_numbers_on_whole_numbers_is_exact(shape, taps):
    x, w = np.rint(normal(*shape) * 50), np.rint(normal(shape[1], shape[1], *taps) * 2)
    check(convolution(x, w), {"x": x}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("op", "attributes", "shape", "weights", "faint"),
    [
        ("MatMul", {}, (7, 4), (4, 5), np.s_[1]),
        ("MatMul", {}, (2, 7, 4), (2, 4, 5), np.s_[:, 1]),
        ("Conv", {}, (7, 4, 1), (5, 4, 1), np.s_[:, 1]),
        ("Conv", {"group": 2}, (7, 4, 1), (6, 2, 1), np.s_[:3, 1]),
        ("Conv", {"group": 4}, (7, 4, 1), (4, 1, 1), np.s_[1]),
        ("ConvTranspose", {"group": 2}, (7, 4, 1), (4, 3, 2), np.s_[1]),
    ],
)
def test_a_channel_of_subnormal_weights_is_scaled_and_still_counts(
    op, attributes, shape, weights, faint, dtype
):
    info = np.finfo(dtype)
    x, w = np.zeros(shape, dtype), normal(*weights, dtype=dtype)
    w[faint] *= info.smallest_normal / 64
    x.reshape(-1, 7, 4)[..., 1] = [info.max, -(2.0**40), 1, info.smallest_subnormal, 0, np.inf, np.nan]
    x.reshape(-1, 7, 4)[:, 3:5, 2] = info.smallest_normal / 2  # in another channel this is not negligible
    proto = model([node(op, "x w", **attributes)], {"x": x}, constants={"w": w})
    read = [buffer for kernel in kernels(proto) for buffer in buffers_of(kernel)]
    stored = abs(
        np.concatenate([evaluate(buffer.constant).ravel() for buffer in read if buffer.kind == "weight"])
    )
    assert not ((stored > 0) & (stored < info.smallest_normal)).any()
    expected = onnxkiln.InferenceSession(proto, engine="numpy").run(None, {"x": x})
    check(proto, {"x": x}, expected, rtol=0, atol=0, engines=["native"])


@pytest.mark.parametrize("finite", [True, False])
def test_one_hot_times_finite_weights_is_a_gather(finite):
    feeds, w = {"x": np.array([[3], [0], [-1], [9], [4]])}, normal(5, 12)
    w[2, 0] = 1 if finite else np.inf
    nodes = [node("Equal", "x labels", "e"), node("Cast", "e", "hot", to=1), node("MatMul", "hot w")]
    proto = model(nodes, feeds, constants={"labels": np.arange(5), "w": w})
    assert any(isinstance(kernel, Gemm) for kernel in kernels(proto)) != finite
    check(proto, feeds, by_reference)


def test_elementwise_tails_and_row_reductions_fuse():
    feeds = {"x": normal(5, 16)}
    nodes = [
        node("Gemm", "x w b", "h"),
        node("Gelu", "h", "g"),
        node("Add", "g x", "r"),
        node("LayerNormalization", "r b", "n"),
        node("MatMul", "n w", "s"),
        node("Softmax", "s"),
    ]
    proto = model(nodes, feeds, constants={"w": normal(16, 16), "b": normal(16)}, shapes={"x": ["n", 16]})
    assert [type(kernel) for kernel in kernels(proto)] == [Gemm, Nest, Gemm, Nest]
    check(proto, feeds, atol=1e-5)


def test_signed_bytes_times_weights_of_reduced_range_stay_bytes():
    rng = np.random.default_rng(0)
    feeds = {"x": rng.choice([-128, 5, 127], (2, 9, 40)).astype(np.int8), "zero": np.array(-7, np.int8)}
    w = rng.choice([-64, 3, 64], (40, 21)).astype(np.int8)
    proto = model([node("MatMulInteger", "x w zero")], feeds, constants={"w": w})
    assert [kernel.b.buffer.dtype for kernel in kernels(proto) if isinstance(kernel, Gemm)] == [np.int8]
    check(proto, feeds, [(feeds["x"].astype(np.int32) + 7) @ w.astype(np.int32)])


def test_a_model_compiles_in_several_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "_UNIT_CHARACTERS", 500)
    monkeypatch.setattr(building, "usable_cores", lambda: 3)
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
    feeds = {"x": normal(9, 16)}
    nodes = [node("MatMul", "x w", "h"), node("CumSum", "h axis", "c"), node("Softmax", "c")]
    proto = model(nodes, feeds, constants={"w": normal(16, 16), "axis": np.int64(0)})
    check(proto, feeds, atol=1e-5)
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    InferenceSession(path, engine="native")  # only a file's sources are kept
    assert list(tmp_path.glob("*.1.c"))


@pytest.mark.parametrize("heads", [1, 5])
@pytest.mark.parametrize("length", [1, 6])
def test_self_attention_whose_one_query_is_also_its_one_key(heads, length):
    nodes = [
        node("Transpose", "x", "t", perm=[0, 2, 1]),
        node("MatMul", "x t", "s"),
        node("Softmax", "s", "p"),
    ]
    feeds = {"x": normal(heads, length, 19)}
    check(model([*nodes, node("MatMul", "p x")], feeds, shapes={"x": [heads, "n", 19]}), feeds, atol=1e-5)


@pytest.mark.parametrize("columns", [128, 300])
def test_plain_sums_go_straight_to_their_part_of_the_result(every_target, columns):
    feeds, weights = {"x": normal(31, 20), "left": normal(31, 3)}, {"w": normal(20, columns)}
    nodes = [node("MatMul", "x w", "p"), node("Concat", "left p left", axis=1)]
    proto = model(nodes, feeds, constants=weights)
    assert "summed in place" in printed("schedule", proto)
    check(proto, feeds, atol=1e-5, engines=["native"])


@pytest.mark.parametrize(("channels", "taps", "stride"), [(100, 7, 1), (200, 5, 2), (24, 3, 1)])
def test_a_depthwise_row_goes_in_overlapping_groups_and_strips(channels, taps, stride):
    feeds = {"x": normal(2, channels, 9, 13)}
    weights = {"taps": normal(channels, 1, taps, taps), "mix": normal(32, channels, 1, 1) / 8}
    nodes = [
        node("Conv", "x taps", "d", group=channels, pads=[taps // 2] * 4, strides=[stride] * 2),
        node("Conv", "d mix", strides=[2, 2]),
    ]
    for shape in (["n", channels, 9, 13], ["n", channels, "h", "w"]):
        check(
            model(nodes, feeds, constants=weights, shapes={"x": shape}), feeds, atol=1e-4, engines=["native"]
        )
