import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import by_reference, check, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import ModelError

TRAINING = "ai.onnx.preview.training"
OPTIMIZERS = [
    ("Adagrad", 3, {"decay_factor": 0.25, "epsilon": 0.01}),
    ("Adam", 4, {"norm_coefficient_post": 0.125}),
    ("Momentum", 3, {"alpha": 0.75, "beta": 0.5, "mode": "standard"}),
    ("Momentum", 3, {"alpha": 0.75, "beta": 0.5, "mode": "nesterov"}),
]


@pytest.mark.parametrize(("op", "roles", "attributes"), OPTIMIZERS)
@pytest.mark.parametrize("count", [0, 3])
def test_optimizers_update_several_tensors(op, roles, attributes, count):
    feeds = {"r": np.array(0.1, np.float32), "t": np.array(count)}
    feeds |= {f"x{i}": abs(normal(2 + i % 2, 4, seed=i)) for i in range(2 * roles)}
    outputs = " ".join(f"y{i}" for i in range(2 * roles - 2))
    nodes = [node(op, " ".join(feeds), outputs, domain=TRAINING, norm_coefficient=0.5, **attributes)]
    check(model(nodes, feeds, outputs, shapes=symbolic(feeds)), feeds, by_reference, atol=1e-5)


@given(st.floats(-4, 4), st.integers(0, 10**6))
def test_adagrads_first_step_has_the_length_of_the_decayed_rate(x, count):
    feeds = {"r": np.array(0.5, np.float32), "t": np.array(count), "x": np.array([x])}
    feeds |= {"g": np.array([3.0]), "h": np.array([0.0])}
    nodes = [node("Adagrad", "r t x g h", "y s", domain=TRAINING, epsilon=0.0, decay_factor=1.0)]
    check(model(nodes, feeds, "y s"), feeds, [[x - 0.5 / (1 + count)], [9.0]], rtol=1e-14, atol=1e-15)


def test_wrong_counts_are_refused():
    feeds = {"r": np.array(0.1, np.float32), "t": np.array(0), "x": normal(2)}
    proto = model([node("Adam", "r t x x x", "y s", domain=TRAINING)], feeds)
    with pytest.raises(ModelError, match="expected 4 and 3"):
        onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)
