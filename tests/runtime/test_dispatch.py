import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, graph, ints, model, node, normal

from onnxkiln import FallbackWarning, InferenceSession, OperandError, UnsupportedError
from onnxkiln.runtime import building


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each library that is built."""
    calls, build = [], building.compile_region
    monkeypatch.setattr(building, "compile_region", lambda *args: calls.append(args) or build(*args))
    return calls


def test_one_library_serves_all_batch_sizes(builds):
    w = normal(5, 7)
    proto = model(
        [node("MatMul", "x w")], {"x": normal(1, 5)}, constants={"w": w}, shapes={"x": ["batch", 5]}
    )
    session = InferenceSession(proto, engine="native")
    for batch in (1, 2, 7, 100):
        assert_same(session.run(None, {"x": normal(batch, 5)}), [normal(batch, 5) @ w], atol=1e-5)
    assert len(builds) == 1


def test_axes_with_one_name_may_be_empty_or_broadcast_but_not_clash():
    proto = model([node("Add", "a b")], {"a": normal(1), "b": normal(1)}, shapes={"a": ["n"], "b": ["n"]})
    session = InferenceSession(proto, engine="native")
    with pytest.raises(OperandError, match=r"cannot broadcast shapes \[2\] and \[3\]"):
        session.run(None, {"a": normal(2), "b": normal(3)})
    for a, b in [(3, 3), (1, 4), (4, 1), (0, 0), (1, 0), (2, 2)]:
        assert_same(session.run(None, {"a": normal(a), "b": normal(b)}), [normal(a) + normal(b)])


def test_an_input_of_unknown_rank_takes_any():
    session = InferenceSession(
        model([node("Neg", "x")], {"x": normal(1)}, shapes={"x": None}), engine="native"
    )
    for x in (normal(), normal(2, 3)):
        assert_same(session.run(None, {"x": x}), [-x])


def test_fed_axes_cost_one_library_for_each_value(builds):
    feeds = {"x": normal(2, 3), "axes": ints(0)}
    proto = model([node("ReduceSum", "x axes", name="total", keepdims=0)], feeds)
    session = InferenceSession(proto, engine="native")
    for axis in (0, 1, 0, 1):
        assert_same(session.run(None, feeds | {"axes": ints(axis)}), [feeds["x"].sum(axis)])
    assert len(builds) == 2
    assert "'total' (ReduceSum): native, compiled for each value" in session.explain()


def test_threads_may_make_the_first_run_together():
    feeds = {"x": normal(2, 3), "axes": ints(0)}
    proto = model([node("ReduceSum", "x axes", keepdims=0)], feeds, shapes={"x": None})
    session, barrier = InferenceSession(proto, engine="native"), threading.Barrier(4)

    def run(_):
        barrier.wait()
        return session.run(None, feeds)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, range(4))), [[feeds["x"].sum(0)]] * 4)


def test_the_graph_is_cut_where_computed_axes_decide_a_shape():
    nodes = [node("ArgMax", "v", "axes"), node("Neg", "x", "m"), node("ReduceSum", "m axes", keepdims=0)]
    feeds = {"x": normal(2, 3), "v": normal(2)}
    session = InferenceSession(model(nodes, feeds, "y m x"), engine="native")
    for axis, v in enumerate(np.eye(2, dtype=np.float32)):
        assert_same(session.run(None, feeds | {"v": v}), [-feeds["x"].sum(axis), -feeds["x"], feeds["x"]])


def with_strings_in_branches():
    def choice(name):
        sides = [
            graph([node("StringConcat", f"text {other}", "t")], outputs="t") for other in ("text", "mark")
        ]
        return node("If", "c", name, name=name, then_branch=sides[0], else_branch=sides[1])

    feeds = {"c": np.array(False), "text": np.array(["a"], object), "x": normal(2)}
    nodes = [choice("first"), node("Neg", "x"), choice("second")]
    return feeds, model(nodes, feeds, "first y second", {"mark": np.array(["!"], object)})


def test_native_refuses_by_name_what_it_cannot_compile():
    with pytest.raises(UnsupportedError, match=r"node 'first' \(If\).*engine='auto'"):
        InferenceSession(with_strings_in_branches()[1], engine="native")


def test_auto_warns_once_and_explains_each_fallback():
    feeds, proto = with_strings_in_branches()
    with pytest.warns(FallbackWarning, match="'first'") as caught:
        session = InferenceSession(proto)
        results = [session.run(None, feeds) for _ in range(2)]
    assert len(caught) == 1
    assert_same(results, [[np.array(["a!"]), -feeds["x"], np.array(["a!"])]] * 2)
    assert all(f"'{name}' (If): runs in NumPy" in session.explain() for name in ("first", "second"))


def test_auto_runs_more_axes_than_compiled_code_takes():
    feeds = {"x": normal(2, *[1] * 19)}
    with pytest.warns(FallbackWarning):
        assert_same(InferenceSession(model([node("Neg", "x")], feeds)).run(None, feeds), [-feeds["x"]])
