import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ENGINES, by_onnxruntime, by_reference, check, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import ModelError, OperandError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 6, 4


def layer(op, optional="", lengths=(5, 2, 0), steps=STEPS, dtype=np.float32, opset=22, **attributes):
    """A model and its feeds. `optional` has a letter for each optional input that is present."""
    sides, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * HIDDEN
    layout = attributes.get("layout", 0)

    def values(*shape, seed=0):
        return normal(*shape, dtype=dtype, seed=seed) / 2

    arrays = {
        "x": values(steps, BATCH, FEATURES).swapaxes(0, layout),
        "w": values(sides, width, FEATURES),
        "r": values(sides, width, HIDDEN),
        "b": values(sides, 2 * width),
        "n": np.array(lengths, np.int32),
        "h": values(sides, BATCH, HIDDEN).swapaxes(0, layout),
        "c": values(sides, BATCH, HIDDEN, seed=1).swapaxes(0, layout),
        "p": values(sides, 3 * HIDDEN),
    }
    names = [name if name in "xwr" + optional else "_" for name in arrays][: 8 if op == "LSTM" else 6]
    feeds = {name: arrays[name] for name in names if name in "xnhc"}
    weights = {name: arrays[name] for name in names if name in "wrbp"}
    outputs = "y yh yc" if op == "LSTM" else "y yh"
    nodes = [node(op, " ".join(names), outputs, **{"hidden_size": HIDDEN, **attributes})]
    return model(nodes, feeds, outputs, weights, opset=opset, shapes=symbolic(feeds, "x")), feeds


@given(
    st.sampled_from(list(GATES)),
    st.sets(st.sampled_from("bnhcp")).map(sorted).map("".join),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
)
def test_recurrent_layers_agree_with_onnxruntime(op, optional, direction):
    check(*layer(op, optional, direction=direction), atol=1e-5)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"activations": ["Relu", "Softsign"], "clip": 0.7}),
        ("RNN", {"activations": ["Elu", "ThresholdedRelu"], "activation_alpha": [0.5, 0.2]}),
        ("GRU", {"clip": 0.4}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "LeakyRelu", "Softplus", "ScaledTanh", "Affine"],
                "activation_alpha": [0.3, 0.1, 0.8, 0.5],
                "activation_beta": [0.4, 1.5, 0.1],
            },
        ),
    ],
)
def test_attributes_shape_the_cell(op, attributes):
    check(*layer(op, "bnhcp", direction="bidirectional", **attributes), atol=1e-5)


@pytest.mark.parametrize("op", GATES)
def test_layout_1_puts_the_batch_first(op):
    y, *finals = by_onnxruntime(*layer(op, "bnhc", direction="bidirectional"))
    expected = [y.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals)]
    check(*layer(op, "bnhc", direction="bidirectional", layout=1), expected, atol=1e-5)


def test_float64_keeps_its_precision():
    check(*layer("LSTM", "bhcp", dtype=np.float64), by_reference, rtol=1e-12, atol=1e-13)


def test_float16_rounds_once():
    expected = [y.astype(np.float16) for y in by_onnxruntime(*layer("GRU", "b"))]
    check(*layer("GRU", "b", dtype=np.float16), expected, atol=2e-3)


def test_opset_1_computes_the_same():
    check(*layer("GRU", "b", opset=1, output_sequence=1), by_onnxruntime(*layer("GRU", "b")), atol=1e-5)


def test_no_steps_leave_the_state_as_it_was():
    proto, feeds = layer("RNN", "h", steps=0)
    check(proto, feeds, [np.zeros((0, 1, BATCH, HIDDEN), np.float32), feeds["h"]])


def test_the_output_shape_follows_the_input_lengths():
    shapes = onnxkiln.infer_shapes(layer("LSTM", "bn", direction="bidirectional")[0])
    assert shapes["y"] == (shapes["x"][0], 2, shapes["x"][1], HIDDEN)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"lengths": [6, 1, 1]}, OperandError, "out of range"),
        ({"hidden_size": 3}, OperandError, "W has shape"),
        ({"activations": ["Tanh"]}, ModelError, "expected 2 activations"),
        ({"activations": ["Tanh", "Gelu"]}, ModelError, "gelu"),
    ],
)
def test_layers_that_make_no_sense_are_refused(engine, settings, error, message):
    proto, feeds = layer("GRU", "n", **settings)
    with pytest.raises(error, match=message):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)
