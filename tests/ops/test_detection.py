import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import OperandError

# Inside, overhanging, a point, reversed, and wholly outside.
REGIONS = np.array([[1, 2, 13, 9], [-5, -3, 30, 7], [4, 4, 4, 4], [9, 8, 3, 2], [40, 40, 50, 50]], np.float32)
IMAGES = ints(0, 1, 1, 0, 1)


@pytest.mark.parametrize(("opset", "ratio"), [(10, 0), (16, 0), (16, 2)])
def test_roi_align_agrees_with_onnxruntime(opset, ratio):
    feeds = {"x": normal(2, 3, 6, 8), "rois": REGIONS[[0, 1, 2, 4]], "images": IMAGES[:4]}
    attributes = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "spatial_scale": 0.5}
    nodes = [node("RoiAlign", "x rois images", mode, mode=mode, **attributes) for mode in ("avg", "max")]
    check(model(nodes, feeds, "avg max", opset=opset, shapes=symbolic(feeds)), feeds)


def test_max_roi_pool_agrees_with_onnxruntime():
    feeds = {"x": normal(2, 3, 6, 8), "rois": np.column_stack([IMAGES, REGIONS]).astype(np.float32)}
    nodes = [node("MaxRoiPool", "x rois", pooled_shape=[2, 3], spatial_scale=0.5)]
    check(model(nodes, feeds, opset=21, shapes=symbolic(feeds)), feeds)


def test_no_regions_give_no_rows():
    feeds = {"x": normal(1, 3, 4, 4), "rois": REGIONS[:0], "images": IMAGES[:0]}
    proto = model([node("RoiAlign", "x rois images")], feeds, shapes={"rois": ["n", 4], "images": ["n"]})
    check(proto, feeds, [normal(0, 3, 1, 1)])


@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(0, 30)),
    st.sampled_from([0, 1, 4, 2**63 - 1]),
    st.sampled_from([0, 0.2, 0.5, 1]),
    st.sampled_from([-9, 0, 9]),
    st.integers(0, 1),
)
def test_suppression_agrees_with_onnxruntime(shape, most, iou, least, centred):
    feeds = {"boxes": normal(shape[0], shape[2], 4), "scores": normal(*shape).round(1)}
    feeds |= {"most": ints(most), "iou": np.float32([iou]), "least": np.float32([least])}
    nodes = [node("NonMaxSuppression", " ".join(feeds), center_point_box=centred)]
    check(model(nodes, feeds, shapes={"boxes": ["b", "n", 4], "scores": ["b", "c", "n"]}), feeds)


@pytest.mark.parametrize(("inputs", "kept"), [("boxes scores", []), ("boxes scores most", [1, 0])])
def test_suppression_by_default_keeps_nothing_and_boxes_without_area_never_overlap(inputs, kept):
    feeds = {"boxes": np.ones((1, 2, 4), np.float32), "scores": np.float32([[[-np.inf, 1]]])}
    expected = np.array([[0, 0, i] for i in kept], np.int64).reshape(-1, 3)
    check(model([node("NonMaxSuppression", inputs)], feeds, "y", {"most": 5}), feeds, [expected])


@pytest.mark.parametrize(
    ("each", "message"),
    [
        (node("RoiAlign", "x rois one"), "out of range"),
        (node("RoiAlign", "x rois negative"), "negative batch index"),
        (node("RoiAlign", "x nan one"), "not finite"),
        (node("MaxRoiPool", "x rois", pooled_shape=[1, 1]), r"\[count, 5\]"),
        (node("NonMaxSuppression", "boxes boxes"), "do not fit"),
        (node("NonMaxSuppression", "boxes scores one two"), "from 0 to 1"),
    ],
)
def test_bad_boxes_are_refused(each, message):
    feeds = {"x": normal(1, 1, 3, 3), "boxes": normal(1, 2, 4), "scores": normal(1, 1, 2)}
    constants = {"rois": REGIONS[:1], "nan": REGIONS[:1] * np.nan, "one": [1], "negative": [-1]}
    proto = model([each], feeds, "y", constants | {"two": np.float32(2)})
    with pytest.raises(OperandError, match=message):
        onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    ("most", "iou", "least"), [(1000, 0.5, -9), (90, 0.1, 0.5), (1000, 0, 2), (1000, 1, 0)]
)
def test_suppression_of_many_boxes_agrees_with_onnxruntime(most, iou, least, centred):
    rng = np.random.default_rng(0)
    places, sides = rng.integers(0, 40, (2, 403, 2)), rng.integers(0, 9, (2, 403, 2))  # ratios tie exactly
    boxes = np.concatenate([places, sides if centred else places - sides], -1).astype(np.float32)
    feeds = {"boxes": boxes, "scores": normal(2, 40, 403).round(1)}
    feeds |= {"most": ints(most), "iou": np.float32([iou]), "least": np.float32([least])}
    nodes = [node("NonMaxSuppression", " ".join(feeds), center_point_box=centred)]
    check(model(nodes, feeds, shapes={"boxes": ["b", "n", 4], "scores": ["b", "c", "n"]}), feeds)


def test_a_nan_score_is_never_kept_and_a_nan_box_overlaps_nothing():
    boxes = np.float32([[[0, 0, 1, 1], [0, np.nan, 1, 1], [0, 0, 1, 1], [0, 0, 1, np.nan], [0, 0, 1, 1]]])
    feeds = {"boxes": boxes, "scores": np.float32([[[np.nan, 4, 3, 2, 1]]])}
    proto = model([node("NonMaxSuppression", "boxes scores most")], feeds, "y", {"most": 5})
    check(proto, feeds, [np.array([[0, 0, 1], [0, 0, 2], [0, 0, 3]])])


@pytest.mark.parametrize("least", [-9, 1.5, 9])
def test_suppression_without_a_limit_keeps_all_that_pass_in_any_class(least):
    scores = normal(2, 3, 1100) + np.float32([[-9], [0], [1]])
    feeds = {"boxes": normal(2, 1100, 4), "scores": scores}
    constants = {"most": ints(2**62), "iou": np.float32([1]), "least": np.float32([least])}
    check(model([node("NonMaxSuppression", "boxes scores most iou least")], feeds, "y", constants), feeds)
