import numpy as np
import pytest
from onnx import TensorProto
from support import check, ints, model, node, normal

STATISTICS = {
    "sine": [node("ReduceSum", "x axes", "total"), node("Sin", "total", "scale")],
    "power": [node("ReduceSumSquare", "x axes", "total"), node("Pow", "total third", "scale")],
    "count": [
        node("Greater", "x third", "mask"),
        node("Cast", "mask", "ones", to=TensorProto.INT64),
        node("ReduceSum", "ones axes", "total"),
        node("Cast", "total", "scale", to=TensorProto.FLOAT),
    ],
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_reduction_inside_one_along_the_same_axis_has_its_own_loop(name):
    """None of these has a vector form, and the axis is not the one that vectors run along."""
    feeds = {"x": normal(3, 20, 35)}
    nodes = [*STATISTICS[name], node("Mul", "x scale", "scaled"), node("ReduceSum", "scaled axes")]
    check(model(nodes, feeds, constants={"axes": ints(1), "third": np.float32(1 / 3)}), feeds, atol=1e-4)


def test_an_inner_reduction_that_no_vector_can_hold_has_its_own_loop():
    feeds = {"x": normal(3, 20, 35) * 9}
    nodes = [
        node("Cast", "x", "whole", to=TensorProto.INT64),
        node("ReduceMax", "whole axes", "most"),
        node("Sub", "whole most", "gap"),
        node("Cast", "gap", "real", to=TensorProto.FLOAT),
        node("ReduceSum", "real axes"),
    ]
    check(model(nodes, feeds, constants={"axes": ints(1)}), feeds)
