"""Where an operator's oldest versions differ from its later ones. No other runtime has most of these."""

import numpy as np
import pytest
from single import check_op, fixed, run_op
from support import assert_same, normal

from onnxkiln.errors import ModelError, OperandError


def test_tile_repeats_one_axis():
    x = normal(2, 3)
    check_op("Tile", x, np.array(2, np.float32), fixed(1, np.float32), gives=np.tile(x, (1, 2)), opset=1)


def test_split_takes_its_lengths_as_floats_or_as_an_attribute():
    x = normal(3)
    assert_same(run_op("Split", x, np.float32([1, 2]), opset=1, outputs="a b"), [x[:1], x[1:]])
    assert_same(run_op("Split", x, opset=1, outputs="a b", split=[2, 1]), [x[:2], x[2:]])
    with pytest.raises(ModelError, match="both"):
        run_op("Split", x, np.float32([1, 2]), opset=1, outputs="a b", split=[1, 2])
    with pytest.raises(OperandError, match="whole numbers"):
        run_op("Split", x, np.float32([1.5, 2.5]), opset=1, outputs="a b")


def test_reshape_needs_its_attribute():
    assert run_op("Reshape", normal(2, 3), opset=1, shape=[3, -1])[0].shape == (3, 2)
    with pytest.raises(ModelError, match="'shape' is missing"):
        run_op("Reshape", normal(2), opset=1)


@pytest.mark.parametrize(("opset", "largest"), [(1, 1e300), (6, np.finfo(np.float32).max)])
def test_only_opset_6_clips_float64_to_the_range_of_float32(opset, largest):
    assert run_op("Clip", np.float64([1e300, -1]), opset=opset, min=0.5)[0].tolist() == [largest, 0.5]


def test_gru_takes_the_default_direction_as_its_schema_spells_it():
    inputs = normal(3, 1, 2), normal(1, 6, 2), normal(1, 6, 2, seed=1)
    found = run_op("GRU", *inputs, opset=1, outputs="y h", direction="foward")
    assert_same(found, run_op("GRU", *inputs, outputs="y h"))


@pytest.mark.parametrize(
    ("opset", "scales"), [(1, {"height_scale": 1.0, "width_scale": 0.5}), (7, {"scales": [1, 1, 1, 0.5]})]
)
def test_upsample_refuses_to_shrink(opset, scales):
    with pytest.raises(OperandError, match="at least 1"):
        run_op("Upsample", normal(1, 1, 2, 2), opset=opset, **scales)
