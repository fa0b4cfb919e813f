import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ENGINES, by_reference, check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import OperandError


def run(op, *arrays, expected=None, opset=22, **attributes):
    feeds = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    shapes = symbolic(feeds, "x0")
    proto = model([node(op, " ".join(feeds), **attributes)], feeds, opset=opset, shapes=shapes)
    return check(proto, feeds) if expected is None else check(proto, feeds, expected)


@given(st.data())
def test_gathers_and_scatters_agree_with_onnxruntime(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    counts = [data.draw(st.integers(1, n)) for n in shape]
    indices = np.random.default_rng(counts).integers(-shape[axis], shape[axis], counts)
    op = data.draw(st.sampled_from(["Gather", "GatherElements", "ScatterElements"]))
    if op == "ScatterElements":
        reduction = data.draw(st.sampled_from(["add", "mul", "min", "max"]))
        run(op, normal(*shape), indices, normal(*counts, seed=1), axis=axis, reduction=reduction)
    else:
        run(op, normal(*shape), indices.astype(np.int32), axis=axis)


@pytest.mark.parametrize("indices", [np.int64(-1), ints(), ints(2, 0)])
def test_gather_takes_strings_and_indices_of_any_shape(indices):
    words = np.array([["a", "b", "c"], ["d", "e", "f"]], object)
    run("Gather", words, indices, axis=1, expected=[words.take(indices, 1)])


@pytest.mark.parametrize("batch_dims", [0, 1, 2])
def test_gather_nd_skips_batch_axes(batch_dims):
    indices = np.random.default_rng(0).integers(-2, 2, (2, 3, 5, 2))
    run("GatherND", normal(2, 3, 4, 2), indices, batch_dims=batch_dims)


def test_scatter_of_opset_9_is_scatter_elements():
    run("Scatter", normal(3, 3), [[1, 0, 2]], normal(1, 3), opset=9)


@pytest.mark.parametrize("reduction", ["add", "mul", "min", "max", "mean"])
def test_scatter_nd_reduces_slices_with_one_address(reduction):
    arrays = normal(3, 4), [[1], [-2], [0]], normal(3, 4, seed=1)
    run("ScatterND", *arrays, reduction=reduction, opset=29, expected=by_reference)


def test_scatter_nd_with_empty_tuples_addresses_the_whole_tensor():
    x, updates = normal(3), normal(2, 3)
    run("ScatterND", x, np.zeros((2, 0), np.int64), updates, reduction="add", expected=[x + updates.sum(0)])


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_an_integer_mean_rounds_down_and_does_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates = np.array([high, low, 7], dtype), np.array([high, high - 1, low, low + 2], dtype)
    means = np.array([(3 * high - 1) // 3, (3 * low + 2) // 3, 7], dtype)
    run("ScatterElements", x, [0, 0, 1, 1], updates, reduction="mean", opset=29, expected=[means])


def test_a_float_mean_is_infinite_only_if_a_term_is():
    x, updates = np.array([1e308, 1e308, np.inf]), np.array([1e308, 1e308, -np.inf, -np.inf])
    means = np.array([1e308, -np.inf, np.nan])
    run("ScatterElements", x, [0, 1, 1, 2], updates, reduction="mean", opset=29, expected=[means])


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 13])])
def test_tensor_scatter_writes_each_row_at_its_own_index(mode, starts):
    run("TensorScatter", normal(2, 3, 5, 4), normal(2, 3, 2, 4), starts, mode=mode, opset=24)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("op", "arrays", "attributes", "message"),
    [
        ("Gather", [normal(3), ints(0, 3)], {}, "index 3 is out of range"),
        ("GatherElements", [normal(2, 2), np.zeros((2, 3), np.int64)], {}, "out of range"),
        ("GatherND", [normal(3, 3), np.zeros((1, 3), np.int64)], {}, "too many"),
        ("GatherND", [normal(3, 2), np.zeros((1, 1), np.int64)], {"batch_dims": 1}, "batch axes"),
        ("ScatterElements", [normal(3), ints(0, 1), normal(1)], {}, "for the updates"),
        ("ScatterND", [np.ones(2, bool), [[0]], [True]], {"reduction": "mean"}, "not defined for bool"),
        ("TensorScatter", [normal(1, 3, 1), normal(1, 2, 1), ints(2)], {}, "out of range"),
        ("TensorScatter", [normal(1, 3, 1), normal(1, 2, 1), ints(-1)], {}, "negative"),
        ("TensorScatter", [normal(1, 3, 1), normal(1, 2, 1), ints(-1)], {"mode": "circular"}, "negative"),
        ("RotaryEmbedding", [normal(1, 1, 1, 2), normal(3, 1), normal(3, 1), [[-1]]], {}, "negative"),
    ],
)
def test_operands_that_do_not_fit_are_refused(engine, op, arrays, attributes, message):
    feeds = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    proto = model([node(op, " ".join(feeds), **attributes)], feeds, opset=29)
    with pytest.raises(OperandError, match=message):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)


@pytest.mark.parametrize(
    ("op", "indices"), [("ScatterElements", ints()), ("ScatterND", ints().reshape(0, 1))]
)
def test_combining_no_updates_keeps_a_narrow_type(op, indices):
    feeds = {"x": np.float16([1, 2]), "i": indices, "u": np.float16([])}
    check(model([node(op, "x i u", reduction="add")], feeds), feeds, [feeds["x"]])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("low", "high", "picked"), [(0, 3, [0, 1, 3]), (-1, 3, [3, 1, 3]), (0, 4, None)])
def test_clamped_indices_go_unchecked_only_if_their_limits_are_in_range(engine, low, high, picked):
    feeds = {"x": normal(4), "i": np.array([-7, 1, 9], np.int32)}
    nodes = [node("Max", "i low", "a"), node("Min", "a high", "b"), node("Gather", "x b")]
    proto = model(nodes, feeds, constants={"low": np.int32(low), "high": np.int32(high)})
    session = onnxkiln.InferenceSession(proto, engine=engine)
    if picked is None:
        with pytest.raises(OperandError, match="Gather"):
            session.run(None, feeds)
    else:
        assert session.run(None, feeds)[0].tolist() == feeds["x"][picked].tolist()
