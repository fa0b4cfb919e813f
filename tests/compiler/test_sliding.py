"""Convolutions with positions in the lanes: when they are chosen, and that they are right."""

import numpy as np
import pytest
from compiler.stages import steps_after
from exporting.building import SANITIZED, build, run
from support import assert_same, by_onnxruntime, by_reference, check, model, node, normal

from onnxkiln import InferenceSession
from onnxkiln.compiler import target
from onnxkiln.compiler.kernels import Gemm


def slides(proto, cpu=target.AVX2):
    return [gemm.slides for gemm in steps_after("kernels", proto, Gemm, cpu)]


def assorted():
    feeds = {"line": normal(2, 6, 70), "plane": normal(2, 6, 11, 13), "solid": normal(1, 2, 6, 7, 9)}
    nodes = [
        node("Conv", "line one", "a", pads=[3, 0], dilations=[2]),
        node("Conv", "plane grouped", "b", pads=[2, 1, 0, 3], dilations=[1, 2], group=2),
        node("Conv", "plane many bias", "c"),
        node("Conv", "solid cubes", "d", pads=[1] * 6),
    ]
    shapes = {"one": (1, 6, 12), "grouped": (4, 3, 3, 2), "many": (29, 6, 1, 1), "cubes": (2, 2, 3, 3, 3)}
    weights = {name: normal(*shape) for name, shape in shapes.items()} | {"bias": normal(29)}
    return model(nodes, feeds, "a b c d", weights), feeds


def test_every_rank_padding_dilation_and_grouping_is_right(every_target):
    proto, feeds = assorted()
    assert slides(proto) == [True] * 4
    check(proto, feeds, atol=1e-4, engines=["native"])


def test_the_last_panel_stays_within_the_image(tmp_path):
    proto, feeds = assorted()
    built = build(proto, tmp_path, "-march=native", *SANITIZED, "-O0")
    assert_same(run(built, *feeds.values(), outputs=4), by_onnxruntime(proto, feeds), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lengths_may_be_open_and_weights_fed(dtype):
    feeds = {"x": normal(2, 5, 30, 21, dtype=dtype), "w": normal(2, 5, 3, 3, dtype=dtype)}
    proto = model([node("Conv", "x w", pads=[1] * 4)], feeds, shapes={"x": ["n", 5, "h", "w"]})
    assert slides(proto) == [True]
    for height, width in [(30, 21), (1, 1), (2, 17)]:
        part = feeds | {"x": feeds["x"][..., :height, :width]}
        check(proto, part, by_reference, atol=1e-4, engines=["native"])


def test_a_nan_reaches_only_the_windows_that_see_it():
    x = normal(1, 4, 20, 20)
    x[0, 1, 7, 0] = np.nan
    proto = model([node("Conv", "x w")], {"x": x}, constants={"w": normal(2, 4, 3, 3)})
    assert slides(proto) == [True]
    (y,) = InferenceSession(proto, engine="native").run(None, {"x": x})
    assert np.argwhere(np.isnan(y).any(axis=(0, 1))).tolist() == [[5, 0], [6, 0], [7, 0]]


@pytest.mark.parametrize(
    ("features", "shape", "expected"),
    [
        (3, [1, 3, 64, 64], [False, False, True]),
        (64, [1, 3, 64, 64], [False, False, True]),
        (3, [1, 3, 4, 4], [False, False, False]),
    ],
)
def test_a_network_stays_channels_last_until_its_end(features, shape, expected):
    nodes = [
        node("Conv", "x first", "a", strides=[2, 2], pads=[1] * 4),
        node("Conv", "a middle", "b"),
        node("Relu", "b", "c"),
        node("Conv", "c down", "d", strides=[2, 2]),
        node("Conv", "d last"),
    ]
    shapes = {"first": (32, 3, 3, 3), "middle": (64, 32, 1, 1), "down": (32, 64, 1, 1)}
    weights = {name: normal(*each) for name, each in shapes.items()} | {"last": normal(features, 32, 1, 1)}
    found = slides(model(nodes, {"x": normal(*shape)}, constants=weights), target.AVX512)
    assert found == [False, *expected]


def test_a_signal_that_may_be_short_slides_only_for_a_feature_or_two():
    for features, expected in [(2, True), (4, False)]:
        weights, feeds = {"w": normal(features, 16, 3)}, {"x": normal(1, 16, 9)}
        proto = model([node("Conv", "x w")], feeds, constants=weights, shapes={"x": [1, 16, "t"]})
        assert slides(proto) == [expected]
