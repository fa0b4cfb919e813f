"""The hand-written attention against the same in float64, which is ordinary tensor code."""

import numpy as np
import pytest
from compiler.stages import after, printed
from exporting.building import SANITIZED, build, run
from support import model, node, normal, program

from onnxkiln import InferenceSession, SessionOptions


def operands(queries, past, heads=6, shared=2, depth=20, width=37, batch=2):
    shapes = {"q": (heads, queries, depth), "k": (shared, queries, depth), "v": (shared, queries, width)}
    shapes |= {"past_k": (shared, past, depth), "past_v": (shared, past, width)}
    return {name: normal(batch, *shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def attention(feeds, **attributes):
    shapes = {name: ["n", f"{name} heads", f"{name} length", x.shape[3]] for name, x in feeds.items()}
    layer = node("Attention", "q k v _ past_k past_v", **attributes)
    return model([layer], feeds, opset=25, shapes=shapes)


def exact(feeds, **attributes):
    feeds = {name: x.astype(float) for name, x in feeds.items()}
    return InferenceSession(attention(feeds, **attributes), engine="numpy").run(None, feeds)[0]


def native(proto, threads=1):
    options = SessionOptions()
    options.intra_op_num_threads = threads
    return InferenceSession(proto, options, engine="native")


def test_tiles_and_chunks_are_right_on_every_target(every_target):
    sizes = [
        (1, 0),
        (1, 300),
        (2, 127),
        (7, 0),
        (45, 90),
        (3, 1100),
        (1, 130, 7, 1),
        (1, 5, 2, 2),
        (33, 1, 1, 1),
    ]
    session = native(attention(operands(1, 1), is_causal=1))
    for feeds in (operands(*each) for each in sizes):
        np.testing.assert_allclose(session.run(None, feeds)[0], exact(feeds, is_causal=1), atol=3e-6)


@pytest.mark.parametrize("engine", ["numpy", "native"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"left_window_size": 140, "is_causal": 1, "softcap": 2.0},
        {"left_window_size": 0, "right_window_size": 3},
        {},
    ],
    ids=["causal window", "both sides", "unmasked"],
)
def test_a_query_sees_its_window(engine, attributes):
    session = InferenceSession(attention(operands(1, 1), **attributes), engine=engine)
    for feeds in (operands(1, 400), operands(2, 139), operands(50, 120)):
        np.testing.assert_allclose(session.run(None, feeds)[0], exact(feeds, **attributes), atol=3e-6)


@pytest.mark.parametrize("engine", ["numpy", "native"])
@pytest.mark.parametrize("queries", [2, 21])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_reaches_only_the_queries_that_see_it(engine, queries, name):
    feeds = operands(queries, 40)
    expected = exact(feeds, is_causal=1)
    feeds[name][0, 0, -1, 3] = expected[0, :3, -1, 3 if name == "v" else slice(None)] = np.nan
    (y,) = InferenceSession(attention(feeds, is_causal=1), engine=engine).run(None, feeds)
    np.testing.assert_allclose(y, expected, atol=3e-6)


def test_threads_do_not_change_a_bit():
    proto = attention(operands(1, 1), is_causal=1)
    alone, together = native(proto), native(proto, 3)
    for feeds in (operands(1, 3000), operands(200, 100)):
        np.testing.assert_array_equal(alone.run(None, feeds)[0], together.run(None, feeds)[0])


@pytest.mark.parametrize("engine", ["numpy", "native"])
@pytest.mark.parametrize("queries", [1, 9])
def test_the_error_does_not_grow_with_the_length(engine, queries):
    feeds = operands(queries, 200_000, 1, 1, 16, 4, 1)
    feeds["q"] *= 0
    feeds["v"][:] = feeds["past_v"][:] = 0.1
    (y,) = InferenceSession(attention(feeds), engine=engine).run(None, feeds)
    np.testing.assert_allclose(y, 0.1, rtol=1e-5)


def test_keys_and_values_are_read_where_they_lie():
    feeds = {"q": normal(2, 1, 32), "cache": normal(2, 2, 300, 16), "end": np.int64([200])}
    nodes = [
        node("Slice", "cache start end axis", "k"),
        node("MultiHeadAttention", "q k k", domain="com.microsoft", num_heads=2),
    ]
    constants = {"start": np.int64([3]), "axis": np.int64([2])}
    proto = model(nodes, feeds, constants=constants, shapes={"cache": [2, 2, "capacity", 16]})
    assert "input1[" not in printed("fuse", proto).partition("kiln_attend")[0]
    expected = InferenceSession(proto, engine="numpy").run(None, feeds)[0]
    np.testing.assert_allclose(native(proto).run(None, feeds)[0], expected, atol=3e-6)


@pytest.mark.parametrize(("compiler", "target"), [("gcc", "avx2"), ("clang", "avx512-vnni")])
def test_an_export_has_no_warnings_and_stays_within_its_memory(tmp_path, compiler, target):
    attributes = {"is_causal": 1, "softcap": 3.0}
    proto = attention(operands(1, 1), **attributes)
    built = build(proto, tmp_path, *SANITIZED, compiler=program(compiler), target=target)
    for feeds in (operands(1, 130), operands(19, 50)):
        np.testing.assert_allclose(run(built, *feeds.values())[0], exact(feeds, **attributes), atol=3e-6)


def test_the_items_of_a_batch_are_independent():
    proto = attention(operands(3, 3), is_causal=1)
    assert "Attend" in printed("batch", proto)
    assert after("batch", proto).batch is not None
