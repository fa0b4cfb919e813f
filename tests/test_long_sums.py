"""The error of a sum does not grow with its length, in whatever operator it is."""

import numpy as np
import pytest
from support import ENGINES, check, ints, model, node, normal, symbolic

import onnxkiln

N = 1_000_000
RTOL = 1e-5


def near_100(*shape, dtype=np.float32):
    return 100 + normal(*shape, dtype=dtype)


def check_sum(nodes, feeds, expected, constants=None, *, dynamic=False):
    proto = model(nodes, feeds, constants=constants, shapes=symbolic(feeds) if dynamic else None)
    check(proto, feeds, [expected.astype(np.float32)], rtol=RTOL)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("columns", [1, 3, 11])
def test_gram_matrix(columns, dynamic):
    x = near_100(N, columns)
    nodes = [node("Transpose", "x", "t"), node("MatMul", "t x")]
    check_sum(nodes, {"x": x}, x.T.astype(float) @ x, dynamic=dynamic)


def test_einsum():
    x = near_100(1000, 1000, 3)
    check_sum(
        [node("Einsum", "x x", equation="abi,abj->ij")],
        {"x": x},
        np.tensordot(x.astype(float), x, [(0, 1)] * 2),
    )


@pytest.mark.parametrize(("channels", "taps"), [(3, (500, 600)), (100_000, (3, 3)), (1, (N,))])
def test_convolution(channels, taps):
    x, w = near_100(1, channels, *taps), near_100(2, channels, *taps)
    expected = (x.astype(float) * w).reshape(2, -1).sum(1).reshape(1, 2, *[1] * len(taps))
    check_sum([node("Conv", "x w")], {"x": x}, expected, {"w": w})


def test_transposed_convolution():
    x, w = near_100(1, N, 1), near_100(N, 2, 2)
    check_sum(
        [node("ConvTranspose", "x w")], {"x": x}, (x[0, :, :, None].astype(float) * w).sum(0)[None], {"w": w}
    )


@pytest.mark.parametrize("shape", [(2000, 2000, 3), (1000, 500, 16), (2000, 4000, 1)])
def test_mean_of_equal_values_over_leading_axes(shape):
    x = np.full(shape, 0.7, np.float32)
    check_sum([node("ReduceMean", "x axes", keepdims=0)], {"x": x}, x[0, 0], {"axes": ints(0, 1)})


def test_running_sum():
    x = near_100(N)
    check_sum([node("CumSum", "x axis")], {"x": x}, np.cumsum(x, dtype=float), {"axis": np.int64(0)})


def test_scatter_of_many_updates_to_one_place():
    feeds = {"x": np.zeros(2, np.float32), "at": np.zeros(N, np.int64), "updates": near_100(N)}
    expected = np.array([feeds["updates"].sum(dtype=float), 0])
    check_sum([node("ScatterElements", "x at updates", reduction="add")], feeds, expected, dynamic=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", ["MatMul", "ReduceSum"])
def test_infinities_and_whole_numbers_survive_the_blocks(op, dtype):
    x = np.rint(normal(7, 5000, dtype=dtype) * 9)
    x[1, 3], x[2, 4000], x[3, 700], x[4, :2] = np.inf, -np.inf, np.nan, np.finfo(dtype).max
    x[5, [3, 4000]] = np.inf, -np.inf
    other = np.ones((5000, 2), dtype) if op == "MatMul" else ints(1)
    with np.errstate(all="ignore"):
        expected = x.sum(1, keepdims=True).repeat(2 if op == "MatMul" else 1, 1)
    check(model([node(op, "x other")], {"x": x}, constants={"other": other}), {"x": x}, [expected], 0, 0)


@pytest.mark.skipif("native" not in ENGINES, reason="only the native engine has threads")
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads():
    x, w = normal(130, 3000), normal(3000, 70)
    proto = model([node("MatMul", "x w")], {"x": x}, constants={"w": w}, shapes={"x": ["n", 3000]})
    one, three = (
        onnxkiln.InferenceSession(proto, onnxkiln.SessionOptions(intra_op_num_threads=n), engine="native")
        for n in (1, 3)
    )
    (whole,) = one.run(None, {"x": x})
    for rows in (1, 2, 7, 130):
        assert three.run(None, {"x": x[:rows]})[0].tobytes() == whole[:rows].tobytes()
