import ml_dtypes
import numpy as np
import pytest
from exact_peer import by_exact_onnxruntime
from single import check_op, fixed, run_op
from support import check, model, node, normal, symbolic

from onnxkiln.errors import ModelError, OperandError, UnsupportedError

MS = {"domain": "com.microsoft"}
K, N, BLOCKS = 40, 5, 3
SIZES = {"K": K, "N": N, "block_size": 16}
A = normal(2, 3, K)


def codes(*shape, below=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


def check_forms(op, feeds, forms, tolerance=1e-5):
    """Each form is a node's constant inputs, which follow the feeds, and its attributes."""
    nodes, constants = [], {}
    for i, (inputs, attributes) in enumerate(forms):
        names = ["_" if x is None else f"c{i}_{j}" for j, x in enumerate(inputs)]
        constants |= {name: x for name, x in zip(names, inputs) if x is not None}
        names.insert(1 if op == "GatherBlockQuantized" else 0, *feeds)
        nodes.append(node(op, " ".join(names), f"y{i}", **attributes, **MS))
    proto = model(nodes, feeds, " ".join(each.output[0] for each in nodes), constants, shapes=symbolic(feeds))
    check(proto, feeds, by_exact_onnxruntime, tolerance, tolerance)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_nbits_takes_each_kind_of_zero_point_and_a_partial_block(bits):
    b, scales = codes(N, BLOCKS, 2 * bits), normal(N, BLOCKS) / 2**bits
    packed, attributes = codes(N, -(-BLOCKS * bits // 8)), SIZES | {"bits": bits}
    forms = [
        ([b, scales], attributes | {"accuracy_level": 4 if bits > 2 else 3}),
        ([b, scales, packed, None, normal(N)], attributes),
        ([b, scales.ravel(), packed.ravel()], attributes),
    ]
    if bits == 4:  # onnxruntime has these for no other width
        groups = codes(K, below=BLOCKS, dtype=np.int32)
        forms += [([b, scales, None, groups], attributes), ([b, scales, normal(N, BLOCKS) + 8], attributes)]
    check_forms("MatMulNBits", {"a": A}, forms)


def unpacked(data, bits):
    return np.unpackbits(data, bitorder="little").reshape(len(data), -1, bits) @ 2 ** np.arange(bits)


@pytest.mark.parametrize(("bits", "is_packed"), [(2, False), (4, True), (8, False)])
def test_nbits_takes_groups_with_any_zero_points(bits, is_packed):
    """With g_idx, onnxruntime ignores packed zero points."""
    b, scales = codes(N, BLOCKS, 2 * bits), normal(N, BLOCKS) / 2**bits
    given, groups = codes(N, 2) if is_packed else normal(N, BLOCKS), codes(48, below=BLOCKS, dtype=np.int32)
    zeros = unpacked(given, bits) if is_packed else given
    weights = ((unpacked(b, bits) - zeros[:, groups]) * scales[:, groups])[:, :K]
    inputs = A[0, 0], fixed(b), scales, given, groups
    check_op("MatMulNBits", *inputs, gives=np.float32(weights @ A[0, 0]), atol=1e-5, bits=bits, **SIZES, **MS)


def test_nbits_in_float16():
    inputs = [
        codes(N, BLOCKS, 8),
        np.float16(normal(N, BLOCKS) / 16),
        codes(N, 2),
        None,
        np.float16(normal(N)),
    ]
    check_forms("MatMulNBits", {"a": np.float16(A)}, [(inputs, SIZES)], 4e-3)


def test_nbits_without_weights_gives_its_bias():
    inputs = [codes(N, 0, 8), normal(0), None, None, normal(N)]
    check_forms("MatMulNBits", {"a": A}, [(inputs, SIZES)])


def test_bnb4_blocks_run_across_rows():
    inputs, sizes = [codes(137), normal(18)], {"K": 39, "N": 7, "block_size": 16}
    forms = [(inputs, sizes | {"quant_type": kind}) for kind in (0, 1)]
    check_forms("MatMulBnb4", {"a": normal(2, 39)}, forms, 2e-6)


def test_bnb4_multiplies_by_the_untransposed_weights():
    inputs, attributes = [fixed(codes(100)), fixed(normal(13))], SIZES | {"quant_type": 1, **MS}
    (transposed,) = run_op("MatMulBnb4", np.eye(K, dtype=np.float32), *inputs, **attributes)
    a = normal(3, N)
    check_op("MatMulBnb4", a, *inputs, gives=a @ transposed.T, transB=0, training_mode=1, **attributes)


INDICES = np.array([[0, 17, -1], [-20, 20, -99]])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_takes_any_pair_of_axes_and_gives_zeros_out_of_range(dtype):
    data, forms = codes(20, 3, 35, below=16, dtype=dtype), []
    for rows, axis in ((0, 2), (0, 0), (-1, 0), (2, -1), (0, 1)):
        shape = list(data.shape)
        shape[axis] = -(-shape[axis] // 16)
        inputs = [data, normal(*shape), codes(*shape, below=16, dtype=dtype)]
        attributes = {"gather_axis": rows, "quantize_axis": axis, "block_size": 16}
        forms.append((inputs if rows == 0 else inputs[:2], attributes))
    check_forms("GatherBlockQuantized", {"indices": INDICES}, forms)


def test_gather_unpacks_bytes():
    forms = []
    for bits in (2, 4, 8):
        inputs = [codes(20, K * bits // 8), normal(20, BLOCKS), codes(20, -(-BLOCKS * bits // 8))]
        forms += [(inputs[:count], {"bits": bits, "block_size": 16}) for count in (2, 3)]
    forms.append(([codes(20, 16), np.float16(normal(20, 1))], {"block_size": 32}))
    check_forms("GatherBlockQuantized", {"indices": np.int32(INDICES)}, forms, 1e-3)


def test_gather_takes_small_floats_whose_rows_share_scales():
    data = normal(20, K).astype(ml_dtypes.float8_e4m3fn)
    forms = [([data, normal(1, 1)], {"block_size": 0}), ([data, normal(20, BLOCKS)], {"block_size": 16})]
    check_forms("GatherBlockQuantized", {"indices": INDICES}, forms)


B, SCALES, GROUPS = codes(N, BLOCKS, 8), normal(N, BLOCKS), np.zeros(K, np.int32)
BNB4 = SIZES | {"quant_type": 0}
LOOKUP = [codes(N, 20), np.array([1]), SCALES]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "error", "message"),
    [
        ("MatMulNBits", [A, B, SCALES], SIZES | {"block_size": 24}, ModelError, "'block_size' is 24"),
        ("MatMulNBits", [A, B, SCALES], SIZES | {"block_size": 0}, ModelError, "'block_size' is 0"),
        ("MatMulNBits", [A, B, SCALES], SIZES | {"bits": 3}, ModelError, "'bits' is 3"),
        ("MatMulNBits", [A, B, SCALES], SIZES | {"accuracy_level": 5}, ModelError, "'accuracy_level' is 5"),
        (
            "MatMulNBits",
            [A, B, SCALES],
            SIZES | {"weight_prepacked": 1},
            UnsupportedError,
            "'weight_prepacked'",
        ),
        ("MatMulNBits", [A, B, SCALES], SIZES | {"N": -1}, ModelError, "'N' is -1"),
        ("MatMulNBits", [A, B, SCALES], SIZES | {"K": 48}, OperandError, "a has shape .* 'K' is 48"),
        ("MatMulNBits", [A, B, SCALES], SIZES | {"bits": 8}, OperandError, r"b has .* expected \[5, 3, 16\]"),
        ("MatMulNBits", [A, B, SCALES.T], SIZES, OperandError, r"scales has shape \[3, 5\]"),
        ("MatMulNBits", [A, B, SCALES, codes(N, 3)], SIZES, OperandError, r"zero_points has .* \[5, 2\]"),
        ("MatMulNBits", [A, B, SCALES, None, GROUPS[1:]], SIZES, OperandError, "g_idx has shape"),
        ("MatMulNBits", [A, B, SCALES, None, GROUPS - 1], SIZES, OperandError, "g_idx names a block outside"),
        ("MatMulNBits", [A, B, SCALES, None, None, normal(1)], SIZES, OperandError, "bias has shape"),
        ("MatMulBnb4", [A, codes(99), normal(13)], BNB4, OperandError, r"b has shape \[99\]"),
        ("MatMulBnb4", [A, codes(100), normal(12)], BNB4, OperandError, r"absmax has shape \[12\]"),
        (
            "MatMulBnb4",
            [A, codes(100), normal(13)],
            BNB4 | {"quant_type": 2},
            ModelError,
            "'quant_type' is 2",
        ),
        ("GatherBlockQuantized", LOOKUP, {"block_size": 8}, ModelError, "'block_size' is 8"),
        ("GatherBlockQuantized", LOOKUP, {"block_size": 32}, OperandError, r"scales has .* \[5, 2\]"),
        ("GatherBlockQuantized", LOOKUP, {"quantize_axis": 0}, ModelError, "along their last axis"),
        ("GatherBlockQuantized", [*LOOKUP, codes(N, 3)], {"block_size": 16}, OperandError, "zero_points has"),
    ],
)
def test_malformed_nodes_are_refused_by_name(op, inputs, attributes, error, message):
    with pytest.raises(error, match=rf"\({op}\): .*{message}"):
        run_op(op, *inputs, **attributes, **MS)
