import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import by_reference, check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import ModelError, OperandError

PADDINGS = ["zeros", "border", "reflection"]


@given(st.sampled_from(["nearest", "bilinear", "bicubic"]), st.integers(0, 1), st.integers(2, 5))
def test_grid_sample_agrees_with_onnxruntime(mode, aligned, height):
    feeds = {"x": normal(2, 3, height, 4), "grid": normal(2, 5, 6, 2) * 1.5}
    nodes = [
        node("GridSample", "x grid", p, mode=mode, padding_mode=p, align_corners=aligned) for p in PADDINGS
    ]
    shapes = symbolic(feeds, "x")
    check(model(nodes, feeds, " ".join(PADDINGS), opset=16, shapes=shapes), feeds, atol=2e-5)


@pytest.mark.parametrize("lengths", [(5,), (2, 1, 3)])
def test_grid_sample_takes_any_rank(lengths):
    feeds = {"x": normal(1, 2, *lengths), "grid": normal(1, *[3] * len(lengths), len(lengths))}
    check(model([node("GridSample", "x grid", padding_mode="reflection")], feeds), feeds, by_reference)


def test_infinite_positions_read_the_padding():
    feeds = {"x": np.array([[[np.inf, 1, 2]]]), "grid": np.array([[[np.inf], [1e30], [2 / 3]]])}
    nodes = [node("GridSample", "x grid", p, padding_mode=p) for p in PADDINGS[:2]]
    check(model(nodes, feeds, "zeros border"), feeds, [np.array([[[0, 0, 2.0]]]), np.full((1, 1, 3), 2.0)])


def test_integers_are_blended_as_floats():
    feeds = {"x": np.array([[[10, 21]]], np.uint8), "grid": np.zeros((1, 1, 1), np.float16)}
    check(model([node("GridSample", "x grid")], feeds), feeds, [np.array([[[15]]], np.uint8)])


@pytest.mark.parametrize(("size", "aligned"), [((2, 1, 3, 4), 1), ((2, 3, 2, 1, 4), 0)])
def test_affine_grid_takes_its_size_at_run_time(size, aligned):
    feeds = {"theta": normal(2, len(size) - 2, len(size) - 1), "size": ints(*size)}
    check(model([node("AffineGrid", "theta size", align_corners=aligned)], feeds), feeds)


def test_deform_conv_with_groups_agrees_with_onnxruntime():
    feeds = {"x": normal(2, 6, 5, 7), "offset": normal(2, 36, 3, 5) * 2, "mask": normal(2, 18, 3, 5)}
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2], "kernel_shape": [2, 3]}
    nodes = [node("DeformConv", "x w offset b mask", group=2, offset_group=3, **window)]
    constants = {"w": normal(4, 3, 2, 3), "b": normal(4)}
    check(model(nodes, feeds, "y", constants, shapes={"x": ["n", 6, "h", "w"]}), feeds, atol=1e-5)


def test_deform_conv_without_offsets_is_conv_in_three_dimensions():
    feeds = {
        "x": normal(1, 2, 3, 4, 3),
        "w": normal(3, 2, 2, 2, 1),
        "o": np.zeros((1, 12, 2, 3, 3), np.float32),
    }
    expected = by_reference(model([node("Conv", "x w")], feeds), feeds)
    check(model([node("DeformConv", "x w o")], feeds), feeds, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("each", "error", "message"),
    [
        (node("GridSample", "x x"), OperandError, "does not fit"),
        (node("GridSample", "x x", mode="bilinear"), ModelError, "'mode'"),
        (node("AffineGrid", "x size"), OperandError, "do not fit"),
        (node("DeformConv", "x x x"), OperandError, "offset has shape"),
        (node("DeformConv", "x x x", offset_group=2), OperandError, "2 offset groups"),
    ],
)
def test_bad_samplings_are_refused(each, error, message):
    feeds = {"x": normal(1, 1, 3, 3)}
    proto = model([each], feeds, "y", {"size": [1, 1, 2, 2]})
    with pytest.raises(error, match=message):
        onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)
