"""Winograd's convolution is used only where each output stays as accurate as its own window allows."""

import numpy as np
import pytest
from compiler.stages import printed
from support import model, node, normal

from onnxkiln import InferenceSession, SessionOptions

EPSILON = np.finfo(np.float32).eps
LAYERS = {
    "3x3": ((2, 19, 13, 22), (21, 19, 3, 3)),
    "3x3, wide": ((1, 96, 15, 14), (130, 96, 3, 3)),
    "3": ((1, 100, 61), (104, 100, 3)),
    "5": ((3, 50, 37), (64, 50, 5)),
    "5x1": ((1, 48, 30, 3), (50, 48, 5, 1)),
    "3x1x3": ((1, 16, 9, 2, 10), (16, 16, 3, 1, 3)),
}


def conv(x, w, shape=None):
    layer = node("Conv", "x w", pads=[n // 2 for n in w.shape[2:]] * 2)
    return model([layer], {"x": x}, constants={"w": w}, shapes={"x": shape or x.shape})


def exact(x, w):
    x, w = x.astype(float), w.astype(float)
    return InferenceSession(conv(x, w), engine="numpy").run(None, {"x": x})[0]


def assert_accurate(session, x, w):
    """Rounding errors add up as squares do, so that is how the size of an output's terms is measured."""
    (y,), wanted = session.run(None, {"x": x}), exact(x, w)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(y[~finite], wanted[~finite])
    sizes = np.sqrt(exact(x.astype(float) ** 2, w.astype(float) ** 2))
    assert (np.abs(y[finite] - wanted[finite]) <= 250 * EPSILON * sizes[finite]).all()


def spoilt(x):
    """Copies with a hole, with an outlier in one channel or in all, and at the ends of the type's range."""
    spot = (0, slice(None), *(n // 2 for n in x.shape[2:]))
    hole = (0, slice(None), *(slice(n // 4, n // 4 + 6) for n in x.shape[2:]))
    changes = [(hole, 0), (spot, -9999), (spot, np.nan)]
    changes += [((0, 3, *spot[2:]), value) for value in (300, -9999, 1e30, np.inf)]
    for where, value in changes:
        changed = x.copy()
        changed[where] = value
        yield changed
        yield changed * np.float32(1e-25)
    yield x * np.float32(1e35)


@pytest.mark.parametrize("layer", LAYERS)
def test_each_output_is_as_accurate_as_its_own_window_allows(layer):
    x, w = (normal(*shape) for shape in LAYERS[layer])
    assert "winograd" in printed("lower", conv(x, w)).lower()
    session = InferenceSession(conv(x, w), engine="native")
    for each in (x, x + 100, *spoilt(x)):
        assert_accurate(session, each, w)


def test_one_hot_inputs_keep_the_accuracy_of_their_few_terms():
    x = np.eye(128, dtype=np.float32)[np.random.default_rng(0).integers(128, size=400)].T[None]
    w = normal(128, 128, 3)
    assert "winograd" in printed("lower", conv(x, w)).lower()
    assert_accurate(InferenceSession(conv(x, w), engine="native"), x, w)


def test_every_size_is_right_on_every_target(every_target):
    w = normal(72, 24, 3, 3)
    session = InferenceSession(conv(normal(1), w, ["n", 24, "height", "width"]), engine="native")
    for shape in [(1, 1, 1), (0, 5, 5), (2, 3, 9), (1, 4, 4), (1, 7, 2), (3, 21, 38)]:
        assert_accurate(session, normal(shape[0], 24, *shape[1:]), w)


@pytest.mark.parametrize("size", [14, 50])
def test_threads_do_not_change_a_bit(size):
    x, w = normal(1, 64, size, size), normal(80, 64, 3, 3)
    x[0, :, 5, 5] = 1e6
    results = []
    for threads in (1, 2, 3):
        options = SessionOptions()
        options.intra_op_num_threads = threads
        results.append(InferenceSession(conv(x, w), options, engine="native").run(None, {"x": x})[0])
    assert all(np.array_equal(results[0], other) for other in results[1:])


W = normal(32, 32, 3, 3)


@pytest.mark.parametrize(
    "w",
    [
        np.rint(100 * W),
        np.rint(100 * W) / 64,
        W * np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]]),
        W * np.float32(normal(32, 32, 1, 1) > -2),
        W * np.where(np.arange(9).reshape(3, 3) == 4, np.float32(1), np.float32(1e-6)),
        np.where(W > 3, np.float32(np.inf), W),
    ],
    ids=["whole", "fractions", "masked", "pruned", "faint", "infinite"],
)
def test_weights_that_are_exact_or_that_hide_inputs_are_summed_directly(w):
    assert "winograd" not in printed("lower", conv(normal(1, 32, 20, 20), w)).lower()
