import os

import numpy as np
import pytest
from compiler.graphs import Grower
from support import assert_inferred, assert_same

import onnxkiln

FIRST, _, LAST = os.environ.get("ONNXKILN_TEST_GRAPHS", "0-60").partition("-")


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST)))
def test_compiled_graph_computes_what_the_interpreter_does(seed, request):
    grower = Grower(seed, layered=seed % 3 == 2)
    if grower.layered:
        request.getfixturevalue("tiny_blocks")
    proto = grower.grow(6 + seed % 12)
    native, eager = (onnxkiln.InferenceSession(proto, engine=engine) for engine in ("native", "numpy"))
    for feeds in grower.feed_sets:
        expected = eager.run(None, feeds)
        scale = max(float(np.abs(value).max()) for value in grower.values.values())
        assert_same(native.run(None, feeds), expected, rtol=1e-3, atol=1e-4 * scale)
        assert_inferred(proto, feeds, expected)
