import os

import numpy as np
import pytest
from compiler.quantized_graphs import Network
from compiler.shrinking import tuned_for
from support import ENGINES

import onnxkiln
from onnxkiln.compiler import target

FIRST, _, LAST = os.environ.get("ONNXKILN_TEST_QUANTIZED_GRAPHS", "0-3").partition("-")


def assert_within_a_step(network, results):
    for layer, y in network.layers:
        limits = np.iinfo(network.dtype)
        exact = np.clip(np.float64(layer.floats(results)) / y.scale + y.zero, limits.min, limits.max)
        assert results[y.name].dtype == network.dtype
        assert results[y.name].shape == exact.shape
        assert abs(results[y.name] - exact).max() < 1, f"{y.name} ({layer.op})"


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST)))
def test_each_layer_is_within_a_step_of_its_float_result(seed):
    """The last layer is also asked for alone, which lets the others fuse and keep any layout."""
    network = Network(seed)
    names = [y.name for _, y in network.layers]
    for engine in ENGINES:
        every, last = (
            onnxkiln.InferenceSession(network.model(each), engine=engine) for each in (names, names[-1:])
        )
        for feeds in (network.feeds(3), {"x": network.values[0].array[:1]}):
            results = feeds | dict(zip(names, every.run(None, feeds)))
            assert_within_a_step(network, results)
            (alone,) = last.run(None, feeds)
            # A tie that falls the other way in an early layer may move a few elements further.
            assert np.mean(abs(np.int32(alone) - results[names[-1]]) > 1) < 0.01


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST)))
def test_a_microcontroller_s_layers_are_too(seed):
    with tuned_for(target.CORTEX_M):
        test_each_layer_is_within_a_step_of_its_float_result(seed)
