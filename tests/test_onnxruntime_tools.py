"""What onnxruntime's tools write runs here, with its answers."""

import os

import numpy as np
import pytest
from exact_peer import by_exact_onnxruntime
from onnxruntime_tools import RECIPES, made, static
from small_networks import convolutional
from support import ENGINES, assert_inferred, model, node, normal

import onnxkiln

_SINGLE = [recipe for recipe in RECIPES if recipe != "all"]
_THEN_OPTIMISED = ["float16", "qdq", "qdq_int8_per_channel", "qdq_microsoft", "qoperator", "dynamic_int8"]
_COMMON = [r for r in _SINGLE if not r.startswith(("nbits", "bnb4"))]
_COMMON += [f"{recipe}+extended" for recipe in _THEN_OPTIMISED]
CASES = {
    "convolutional": [*_COMMON, "extended+float16"],
    "transformer": [
        *dict.fromkeys([*_SINGLE, *_COMMON]),
        *("nbits_4+extended", "nbits_qdq+extended", "qdq_4_bit_weights+extended", "float16+nbits_4"),
    ],
    "recurrent": [*_COMMON, "nbits_4", "bnb4_nf4"],
    "fused_transformer": ["float16", "dynamic_int8", "dynamic_uint8", "dynamic_per_channel_reduced"],
}
COMPILED = {
    "convolutional": ["extended", "qdq_microsoft", "qoperator_int8_per_channel"],
    "transformer": ["qoperator", "nbits_4+extended", "dynamic_int8+extended"],
    "recurrent": ["dynamic_per_channel_reduced"],
    "fused_transformer": ["dynamic_int8"],
}
"""The others run in NumPy alone, to save compilations, unless ONNXKILN_TEST_EVERY_TOOL is set."""
if os.environ.get("ONNXKILN_TEST_EVERY_TOOL"):
    COMPILED = CASES


def assert_close(network, tolerance, engines=("numpy",)):
    """The tolerance is a share of an output's largest element."""
    feeds = network.feeds(9)
    expected = by_exact_onnxruntime(network.proto, feeds)
    for engine in engines:
        results = onnxkiln.InferenceSession(network.proto, engine=engine).run(None, feeds)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, 0, tolerance * abs(wanted).max(), strict=True)
    assert_inferred(network.proto, feeds, expected)


def tolerance_of(recipe):
    """Where activations are rounded, one that lies near a tie may go either way, and moves all after it."""
    if recipe in ("nbits_4_accuracy_4", "nbits_qdq+extended", "qdq_4_bit_weights+extended"):
        return 0.03
    if "16_bits" in recipe or "4_bit_weights" in recipe or "float16" in recipe:
        return 3e-3
    return 0.03 if recipe.startswith(("qdq", "qoperator", "dynamic")) else 1e-5


@pytest.mark.parametrize(("name", "recipe"), [(name, recipe) for name in CASES for recipe in CASES[name]])
def test_a_tool_s_result_gives_onnxruntime_s_answer(name, recipe):
    assert_close(made(name, recipe), tolerance_of(recipe), ENGINES if recipe in COMPILED[name] else ["numpy"])


def test_the_tools_write_the_operators_that_are_meant_to_be_tested():
    nodes = (each for name in CASES for recipe in CASES[name] for each in made(name, recipe).proto.graph.node)
    expected = """
        DequantizeLinear DynamicQuantizeLSTM FusedConv GatherBlockQuantized MatMulBnb4 MatMulNBits QAttention
        QEmbedLayerNormalization QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool
        QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear
    """
    assert {each.op_type for each in nodes if each.domain} >= set(expected.split())


def test_wide_and_narrow_codes_run_before_the_opset_that_has_them():
    options = {"activations": "QUInt16", "weights": "QInt4", "extra_options": {"UseQDQContribOps": True}}
    assert_close(static(convolutional(17), **options), 3e-3)


@pytest.mark.parametrize("name", ["convolutional", "transformer"])
@pytest.mark.parametrize("recipe", ["all", "qdq+all", "qoperator+all", "dynamic_int8+all"])
def test_a_file_saved_at_all_is_right_or_refused_with_the_way_out(name, recipe):
    try:
        assert_close(made(name, recipe), tolerance_of(recipe))
    except onnxkiln.UnsupportedError as error:
        assert "save it at ORT_ENABLE_EXTENDED" in str(error)


def test_a_blocked_layout_is_refused_on_every_machine():
    nodes = [node("ReorderInput", "x", name="reorder", domain="com.microsoft.nchwc")]
    with pytest.raises(onnxkiln.UnsupportedError, match=r"'reorder'.*save it at ORT_ENABLE_EXTENDED"):
        onnxkiln.InferenceSession(model(nodes, {"x": normal(1, 8, 2, 2)}))
