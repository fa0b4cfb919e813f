"""Weights that the model has in few bits keep them in memory, and give the results of their floats."""

import ml_dtypes
import numpy as np
import pytest
from compiler.shrinking import tuned_for
from compiler.stages import after, steps_after
from support import by_onnxruntime, check, ints, model, node, normal

from onnxkiln import InferenceSession
from onnxkiln.compiler import target
from onnxkiln.compiler.kernels import Gemm
from onnxkiln.compiler.program import all_steps, buffers_of

ROWS = [1, 2, 3, 5, 6, 13, 48, 71]


def weight_bytes(proto, cpu=target.AVX2):
    buffers = (x for step in all_steps(after("memory", proto, cpu).steps) for x in buffers_of(step))
    return sum(value.nbytes for value in {x.constant for x in buffers if x.kind == "weight"})


def assert_product(proto, x, w, most_bytes):
    """Each row's result is the same, to the bit, whichever microkernel it falls to."""
    assert weight_bytes(proto) <= most_bytes
    session = InferenceSession(proto, engine="native")
    (whole,) = session.run(None, {"x": x})
    np.testing.assert_allclose(whole, x.astype(float) @ w, 0, 2e-6 * abs(x @ w).max())
    for rows in ROWS:
        np.testing.assert_array_equal(session.run(None, {"x": x[:rows]})[0], whole[:rows])


def product(nodes, x, constants):
    nodes = [*nodes, node("MatMul", "x w")]
    return model(nodes, {"x": x}, constants=constants, shapes={"x": ["rows", x.shape[1]]})


@pytest.mark.parametrize(("dtype", "depth"), [(np.float16, 300), (ml_dtypes.bfloat16, 1100)])
def test_halves_are_expanded_as_they_are_used(every_target, dtype, depth):
    x, w = normal(71, depth), normal(depth, 125).astype(dtype)
    w[0, :4] = [0, 6e-8, -3e-6, 1e-5]
    proto = product([node("Cast", "narrow", "w", to=1)], x, {"narrow": w})
    assert_product(proto, x, w.astype(float), 1.03 * w.nbytes)


def test_every_float16_is_expanded_to_its_value(every_target):
    w = np.zeros((16, 2**16), np.float16)
    w[0] = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.eye(1, 16, dtype=np.float32)
    proto = product([node("Cast", "narrow", "w", to=1)], x, {"narrow": w})
    check(proto, {"x": x}, [w[:1].astype(np.float32)], rtol=0, atol=0, engines=["native"])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_large_float32_weights_take_a_narrower_type_only_if_it_holds_them_all(dtype):
    x, w = normal(71, 320), normal(320, 512).astype(ml_dtypes.bfloat16).astype(np.float32)
    w = w if dtype == ml_dtypes.bfloat16 else normal(320, 512).astype(np.float16).astype(np.float32)
    w[-1, -1] = dtype(0.1)
    proto = product([], x, {"w": w})
    assert_product(proto, x, w, w.size * np.dtype(dtype).itemsize)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_convolution_keeps_its_halves(every_target, op):
    feeds, w = {"x": normal(2, 64, 9, 7)}, normal(64, 64, 3, 3).astype(np.float16)
    nodes = [node("Cast", "narrow", "w", to=1), node(op, "x w", strides=[2, 2], pads=[1] * 4)]
    proto = model(nodes, feeds, constants={"narrow": w})
    assert weight_bytes(proto) <= w.nbytes * (1 if op == "Conv" else 16 / 9)
    check(proto, feeds, atol=2e-4, engines=["native"])


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_with_a_scale_for_each_column_stay_bytes(dtype):
    x, q, scale = normal(71, 250), codes(dtype, 250, 96), abs(normal(96))
    zero = codes(dtype, 96) * (dtype == np.uint8)
    proto = product(
        [node("DequantizeLinear", "q scale zero", "w")], x, {"q": q, "scale": scale, "zero": zero}
    )
    assert_product(proto, x, (np.int32(q) - zero) * scale, 1.12 * q.size)


@pytest.mark.parametrize(("dtype", "bits"), [(ml_dtypes.int4, 4), (ml_dtypes.uint4, 4), (np.int8, 8)])
@pytest.mark.parametrize(("block", "depth"), [(16, 144), (32, 250), (256, 512)])
def test_a_blocked_dequantize_stays_in_blocks(dtype, bits, block, depth):
    blocks = -(-depth // block)
    x, q, scale, zero = (
        normal(71, depth),
        codes(dtype, depth, 48),
        normal(blocks, 48),
        codes(dtype, blocks, 48),
    )
    nodes = [node("DequantizeLinear", "q scale zero", "w", axis=0, block_size=block)]
    scales, zeros = (np.repeat(each, block, 0)[:depth] for each in (scale, zero.astype(int)))
    most = 1.1 * (q.size * bits / 8 + 5 * scale.size)
    proto = product(nodes, x, {"q": q, "scale": scale, "zero": zero})
    assert_product(proto, x, (q.astype(int) - zeros) * scales, most)


def nbits(x, columns, bits, block, *, zeros, level=0, scale_type=np.float32):
    blocks = -(-x.shape[1] // block)
    constants = {"b": codes(np.uint8, columns, blocks, block * bits // 8)}
    constants["scales"] = normal(columns, blocks).astype(scale_type).astype(np.float32)
    constants |= {"zeros": codes(np.uint8, columns, -(-blocks * bits // 8))} if zeros else {}
    sizes = {"K": x.shape[1], "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    layer = node("MatMulNBits", f"x {' '.join(constants)}", domain="com.microsoft", **sizes)
    proto = model([layer], {"x": x}, constants=constants, shapes={"x": ["rows", x.shape[1]]})
    return proto, sum(each.nbytes for each in constants.values())


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "level", "scale_type"),
    [
        (4, 32, False, 4, ml_dtypes.bfloat16),
        (4, 128, True, 4, np.float32),
        (2, 16, True, 4, np.float16),
        (4, 64, True, 0, np.float16),
        (2, 32, False, 0, np.float32),
        (8, 32, True, 4, np.float32),
    ],
)
def test_matmul_nbits_is_right_on_every_target(every_target, bits, block, zeros, level, scale_type):
    x = normal(71, 506)
    x[1, :64], x[2] = 0, np.sign(x[2])
    proto, file_bytes = nbits(x, 94, bits, block, zeros=zeros, level=level, scale_type=scale_type)
    assert weight_bytes(proto) <= 1.15 * file_bytes
    assert all(gemm.format for gemm in steps_after("kernels", proto, Gemm))
    (wanted,), session = (
        InferenceSession(proto, engine="numpy").run(None, {"x": x}),
        InferenceSession(proto, engine="native"),
    )
    (whole,) = session.run(None, {"x": x})
    np.testing.assert_allclose(whole, wanted, 0, 2e-6 * abs(wanted).max())
    for rows in ROWS:
        np.testing.assert_array_equal(session.run(None, {"x": x[:rows]})[0], whole[:rows])


def test_accuracy_level_4_rounds_the_activations_as_onnxruntime_does():
    x = normal(7, 256)
    rounded, exact = (nbits(x, 40, 4, 32, zeros=True, level=level)[0] for level in (4, 1))
    (coarse,), (fine,) = (check(proto, {"x": x}, by_onnxruntime, atol=2e-3) for proto in (rounded, exact))
    assert abs(coarse - fine).max() > 0.1


@pytest.mark.parametrize(
    ("dtype", "bits", "attributes", "scales"),
    [
        (np.uint8, 8, {}, ()),
        (np.int8, 8, {"axis": 0}, (500,)),
        (np.int8, 8, {"axis": 1}, (127,)),
        (ml_dtypes.int4, 4, {"axis": 1, "block_size": 64}, (500, 2)),
    ],
)
def test_an_embedding_table_stays_narrow(dtype, bits, attributes, scales):
    constants = {"q": codes(dtype, 500, 127), "scale": normal(*scales), "zero": codes(dtype, *scales)}
    feeds = {"ids": ints(3, -1, 499, 0, 3, 77).reshape(2, 3)}
    nodes = [node("DequantizeLinear", "q scale zero", "table", **attributes), node("Gather", "table ids")]
    proto = model(nodes, feeds, constants=constants, shapes={"ids": ["n", 3]})
    assert weight_bytes(proto) <= 1.02 * (500 * 127 * bits / 8 + 5 * constants["scale"].size)
    check(proto, feeds, rtol=0, atol=0)


def test_a_short_last_block_of_rows_expands_the_weights_itself():
    feeds, w = {"x": normal(66, 300)}, normal(300, 20).astype(np.float16)
    proto = model([node("Cast", "narrow", "w", to=1), node("MatMul", "x w")], feeds, constants={"narrow": w})
    with tuned_for(target.CORTEX_M):
        check(proto, feeds, [feeds["x"] @ w.astype(np.float32)], atol=1e-4, engines=["native"])
