import numpy as np
import pytest
from single import check_op, fixed, run_op
from support import by_onnxruntime, check, model, node, normal, symbolic

from onnxkiln.errors import ModelError, OperandError, UnsupportedError

MS = {"domain": "com.microsoft", "atol": 1e-5}
X, SKIP = normal(2, 3, 8), normal(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = (normal(8, seed=seed) for seed in range(3))
IDS = np.int32([[1, 6, 0], [4, 4, 2]])
TABLES = [fixed(normal(rows, 8)) for rows in (7, 5, 2)]


def check_nodes(nodes, feeds, opset=22, tolerance=1e-5):
    """Several nodes in one model, to save compilations."""
    outputs = " ".join(name for each in nodes for name in each.output if name)
    proto = model(nodes, feeds, outputs, opset=opset, shapes=symbolic(feeds))
    check(proto, feeds, by_onnxruntime, tolerance, tolerance)


def fused(*arguments, **attributes):
    return node(*arguments, domain="com.microsoft", **attributes)


def test_fused_matmul_transposes_matrices_and_batches():
    flags = ["transA", "transB", "transBatchA", "transBatchB"]
    nodes = [fused("FusedMatMul", "a b", flag, alpha=0.5, **{flag: 1}) for flag in flags]
    nodes.append(fused("FusedMatMul", "a b", "all", **dict.fromkeys(flags, 1)))
    nodes.append(fused("FusedMatMul", "v b", "vector", transA=1))
    check_nodes(nodes, {"a": normal(3, 3, 3, 3), "b": normal(3, 3, 3, 3, seed=1), "v": normal(3)})


def test_fused_gemm_applies_each_activation():
    alpha = {"activation_alpha": 0.3}
    activations = {name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")}
    activations |= dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), alpha)
    activations |= {
        "HardSigmoid": alpha | {"activation_beta": 0.4},
        "Selu": alpha | {"activation_gamma": 2.0},
    }
    nodes = [
        fused("FusedGemm", "a b c", name, activation=name, alpha=0.5, beta=2.0, transB=1, **parameters)
        for name, parameters in activations.items()
    ]
    check_nodes(nodes, {"a": normal(3, 4), "b": normal(5, 4), "c": normal(5)})


def test_fused_conv_adds_a_residual_before_each_activation():
    activations = {name: {} for name in ("HardSwish", "Relu", "Sigmoid", "Tanh")}
    for name, values in {"Clip": [-0.5, 2.0], "HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.2]}.items():
        activations[name] = {"activation_params": values}
    window = {"group": 2, "pads": [1, 0], "strides": [2]}
    nodes = [
        fused("FusedConv", "x w b z", name, activation=name, **window, **parameters)
        for name, parameters in activations.items()
    ]
    feeds = {"x": normal(1, 4, 6), "w": normal(4, 2, 3), "b": normal(4), "z": normal(1, 4, 3)}
    check_nodes([*nodes, fused("FusedConv", "x w", **window)], feeds)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"activation": "Elu"}, "'activation' is 'Elu'"), ({"activation": "Clip"}, "Clip takes 2")],
)
def test_fused_conv_refuses_an_unknown_or_incomplete_activation(attributes, message):
    with pytest.raises(ModelError, match=message):
        run_op("FusedConv", normal(1, 1, 3), normal(1, 1, 1), domain="com.microsoft", **attributes)


def test_transpose_matmul_is_the_older_fused_matmul():
    check_op("TransposeMatMul", X, SKIP, alpha=0.5, transB=1, **MS)


def test_the_gelu_family():
    nodes = [fused(name, "x", name) for name in ("Gelu", "FastGelu", "QuickGelu")]
    nodes += [fused(name, "x bias", f"biased{name}") for name in ("BiasGelu", "FastGelu")]
    check_nodes([*nodes, fused("QuickGelu", "x", alpha=0.7)], {"x": X * 3, "bias": BIAS})


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_skip_normalizations_also_give_the_sum(dtype, tolerance):
    nodes = [
        fused("SkipLayerNormalization", "x skip gamma beta bias", "y _ _ sum", epsilon=0.1),
        fused("SkipLayerNormalization", "x shared gamma", "plain"),
        fused("SkipSimplifiedLayerNormalization", "x skip gamma bias", "rms _ _ rms_sum", epsilon=0.1),
    ]
    feeds = {"x": X, "skip": SKIP, "shared": SKIP[:1], "gamma": GAMMA, "beta": BETA, "bias": BIAS}
    check_nodes(nodes, {name: x.astype(dtype) for name, x in feeds.items()}, tolerance=tolerance)


@pytest.mark.parametrize("name", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_normalizations_give_their_statistics(name):
    check_op(name, X, SKIP, GAMMA, outputs="y mean inverse", **MS)


def test_normalizations_in_the_default_domain_run_at_old_opsets():
    nodes = [
        node("LayerNormalization", "x gamma beta", "y mean inverse", axis=-1, epsilon=0.1, stash_type=1),
        node("SimplifiedLayerNormalization", "x gamma", "rms", axis=-1, epsilon=0.1, stash_type=1),
    ]
    check_nodes(nodes, {"x": X, "gamma": GAMMA, "beta": BETA}, opset=11)


def test_embedding_counts_the_mask_and_gives_the_sum():
    inputs = IDS, IDS % 2, *TABLES, fixed(GAMMA), fixed(BETA), np.int32([[1, 1, 0], [1, 0, 0]])
    check_op("EmbedLayerNormalization", *inputs, outputs="y lengths sum", epsilon=0.1, **MS)


def test_embedding_takes_positions_and_needs_no_segments_or_mask():
    inputs = IDS, None, *TABLES[:2], None, fixed(GAMMA), fixed(BETA), None, np.int32([[4, 0, 2]])
    check_op("EmbedLayerNormalization", *inputs, outputs="y lengths", **MS)


@pytest.mark.parametrize(("dtype", "columns"), [(np.int8, ()), (np.uint8, (8,))])
def test_quantized_products(dtype, columns):
    random = np.random.default_rng(0)
    feeds = {
        "x": X,
        "a": random.integers(0, 128, (2, 3, 8), np.uint8),
        "b": random.integers(0, 60, (8, 8), dtype),
        "a_scale": np.array(0.02, np.float32),
        "b_scale": np.array(random.uniform(0.01, 0.02, columns), np.float32),
        "a_zero": np.array(70, np.uint8),
        "b_zero": np.array(random.integers(20, 40, columns), dtype),
        "bias": BIAS,
    }
    nodes = [
        fused("DynamicQuantizeMatMul", "x b b_scale b_zero bias", "dynamic"),
        fused("MatMulIntegerToFloat", "a b a_scale b_scale a_zero b_zero bias", "static"),
        fused("MatMulIntegerToFloat", "a b b_scale a_scale", "swapped"),
    ]
    check_nodes(nodes, feeds)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "error", "message"),
    [
        ("Gelu", [X], {"approximate": "tanh"}, UnsupportedError, "'approximate' is not supported"),
        ("Gelu", [IDS], {}, OperandError, "'x' is int32; expected float"),
        ("Gelu", [X, X], {}, ModelError, "2 inputs; expected at most 1"),
        ("Gelu", [X], {"outputs": "y z"}, ModelError, "2 outputs"),
        ("QuickGelu", [X], {"alpha": "big"}, ModelError, "'alpha' is 'big'; expected float"),
        ("BiasGelu", [X], {}, ModelError, "'bias' is missing"),
        ("BiasGelu", [X, np.float16(BIAS)], {}, OperandError, "'bias' is float16; expected float"),
        ("BiasGelu", [X, BIAS[:1]], {}, OperandError, r"bias has shape \[1\]; expected \[8\]"),
        ("FusedMatMul", [X[0], X[0].T], {"transBatchA": 1}, OperandError, "3 or more"),
        ("FusedGemm", [X[0], X[0].T], {"activation": "Cos"}, ModelError, "'activation' is 'Cos'"),
        ("FusedGemm", [X[0], X[0].T], {"activation_beta": 1.0}, ModelError, "'activation_beta' means"),
        ("SkipLayerNormalization", [X, X[:, :1], GAMMA], {}, OperandError, "skip has shape"),
        ("SkipLayerNormalization", [X, X, GAMMA[:1]], {}, OperandError, "gamma has shape"),
        ("EmbedLayerNormalization", [-IDS, IDS % 2, *TABLES, GAMMA, BETA], {}, OperandError, "negative"),
        ("EmbedLayerNormalization", [IDS, IDS, *TABLES, GAMMA, BETA], {}, OperandError, "out of"),
        ("EmbedLayerNormalization", [IDS, None, *TABLES, GAMMA, BETA], {}, ModelError, "come together"),
    ],
)
def test_malformed_nodes_are_refused(name, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op(name, *inputs, domain="com.microsoft", **attributes)
