import numpy as np
import pytest
from support import ENGINES, assert_same, by_onnxruntime, check, graph, ints, model, node, normal, port

import onnxkiln
from onnxkiln import OperandError
from onnxkiln.base.specs import declared_spec
from onnxkiln.compiler.tracing import trace
from onnxkiln.frontend.source import Source
from onnxkiln.ir.control import Check

YES, NO = np.array(True), np.array(False)
ANY = {"x": ["rows", "columns"]}


def branch(then, otherwise, outputs="y", condition="c"):
    """Each side is a list of nodes, whose last gives the result."""
    then, otherwise = (graph(nodes, outputs=nodes[-1].output[0]) for nodes in (then, otherwise))
    return node("If", condition, outputs, then_branch=then, else_branch=otherwise)


def loop(inputs, outputs, nodes, states, results, tag=""):
    """The body's counter is `i`. Its condition is `going`, handed on unless a node defines `again`."""
    i, going, again = (name + tag for name in ("i", "going", "again"))
    if not any(again in each.output for each in nodes):
        nodes = [*nodes, node("Identity", going, again)]
    ports = [port(i, np.int64, []), port(going, bool, []), *(port(s, np.float32) for s in states.split())]
    results = [port(again, bool), *(port(name, np.float32) for name in results.split())]
    return node("Loop", inputs, outputs, body=graph(nodes, ports, results))


def check_all(nodes, *runs, outputs="y", **options):
    """One model on several feeds, against onnxruntime."""
    proto = model(nodes, runs[0], outputs, **options)
    for feeds in runs:
        check(proto, feeds)


def trips(*counts, **feeds):
    return [{"n": np.array(count), **feeds} for count in counts]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_branches_capture_values_and_differ_in_shape(shape):
    nodes = [
        node("Neg", "x", "m"),
        branch([node("Concat", "x m", "a", axis=0)], [node("Transpose", "m", "b")], "z"),
    ]
    runs = [{"c": np.full(shape, c), "x": normal(2, 3)} for c in (True, False)]
    check_all([*nodes, node("Relu", "z")], *runs, shapes=ANY)


def test_branches_differ_in_rank():
    nodes = [
        branch([node("ReduceSum", "x", "a", keepdims=0)], [node("Neg", "x", "b")], "z"),
        node("Abs", "z"),
    ]
    check_all(nodes, *({"c": c, "x": normal(2, 3)} for c in (YES, NO, YES)), shapes=ANY)


def test_branches_nest_and_reach_the_outermost_scope():
    inner = branch([node("Add", "x m", "p")], [node("Identity", "x", "q")], "a", "d")
    nodes = [branch([node("Exp", "x", "m"), inner], [node("Neg", "x", "b")])]
    check_all(nodes, *({"c": c, "d": d, "x": normal(3)} for c in (YES, NO) for d in (YES, NO)))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shapes", [None, ANY])
def test_only_the_branch_taken_can_fail(engine, shapes):
    feeds = {"c": NO, "x": normal(2, 3)}
    nodes = [branch([node("Gather", "x far", "a", name="lookup")], [node("Neg", "x", "b")])]
    proto = model(nodes, feeds, constants={"far": ints(0, 7)}, shapes=shapes)
    session = onnxkiln.InferenceSession(proto, engine=engine)
    with pytest.raises(OperandError, match=r"'lookup'.*index 7"):
        session.run(None, feeds | {"c": YES})
    assert_same(session.run(None, feeds), [-feeds["x"]])


def test_a_branch_that_fails_only_under_an_assumption_still_runs():
    feeds = {"c": YES, "x": normal(1), "v": normal(1)}
    nodes = [
        branch(
            [node("Add", "x v", "s"), node("Squeeze", "x zero", "t"), node("Add", "s t", "a")],
            [node("Neg", "v", "b")],
        )
    ]
    check_all(nodes, feeds | {"v": normal(4)}, constants={"zero": ints(0)}, shapes={"x": ["n"], "v": ["n"]})


@pytest.mark.filterwarnings("ignore::onnxkiln.FallbackWarning")
def test_branches_may_give_strings():
    sides = [[node("Constant", "", name, value_strings=[name])] for name in "ab"]
    check(model([branch(*sides)], {"c": YES}), {"c": NO}, [np.array(["b"])], engines=["numpy", "auto"])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_condition_has_one_element(engine):
    feeds = {"c": np.array([True, True]), "x": normal(2)}
    proto = model([branch([node("Abs", "x", "a")], [node("Neg", "x", "b")])], feeds, shapes={"c": ["n"]})
    with pytest.raises(OperandError, match="one element"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)


def test_a_loop_carries_and_stacks_for_any_number_of_trips():
    body = [node("Add", "s x", "t"), node("Neg", "t", "row")]
    runs = trips(3, 1, 0, -2, x=(x := normal(2, 3)))
    proto = model([loop("n _ x", "y rows", body, "s", "t row")], runs[0], "y rows", shapes=ANY)
    for feeds in runs:
        count = max(int(feeds["n"]), 0)
        check(proto, feeds, [x * (count + 1), -x * np.arange(2, count + 2, dtype=x.dtype)[:, None, None]])


@pytest.mark.parametrize("limit", ["n", "_"])
def test_a_loop_stops_on_its_condition_and_stacks_that_many_rows(limit):
    body = [node("Add", "s s", "t"), node("Less", "t top", "again"), node("Neg", "t", "row")]
    runs = [{"n": np.array(n), "c": YES, "x": np.array(1, np.float32)} for n in (2, 6, 7, 2**63 - 1)]
    nodes = [loop(f"{limit} c x", "y rows", body, "s", "t row")]
    check_all(nodes, *runs, runs[0] | {"c": NO}, outputs="y rows", constants={"top": np.float32(100)})


def test_a_state_grows():
    nodes = [loop("n _ x", "y", [node("Concat", "s x s", "t", axis=1)], "s", "t")]
    check_all(nodes, *trips(0, 1, 6, x=normal(2, 3)), *trips(2, x=normal(2, 0)), shapes=ANY)


def test_states_swap_with_their_shapes():
    nodes = [loop("n _ x v", "y z", [node("Identity", "b", "p"), node("Neg", "a", "q")], "a b", "p q")]
    check_all(nodes, *trips(0, 1, 2, 5, x=normal(2), v=normal(5)), outputs="y z")


def test_a_state_changes_its_rank():
    nodes = [loop("n _ x", "y", [node("Unsqueeze", "s zero", "t")], "s", "t")]
    check_all(nodes, *trips(0, 3, x=normal(2)), constants={"zero": ints(0)})


def test_an_inner_loop_carries_the_growing_state_of_an_outer_one():
    inner = loop("n _ s", "q", [node("Neg", "u", "w")], "u", "w", tag="2")
    nodes = [loop("n _ x", "z", [inner, node("Concat", "q s", "t", axis=0)], "s", "t"), node("Neg", "z")]
    check_all(nodes, *trips(0, 1, 5, x=normal(2, 30)))


def test_loops_nest_with_a_branch_and_a_bound_from_the_outer_counter():
    choice = [
        node("Less", "i2 two", "early"),
        branch([node("Add", "u x", "a")], [node("Neg", "u", "b")], "w", "early"),
    ]
    nodes = [loop("n _ x", "y", [loop("i _ s", "t", choice, "u", "w", tag="2")], "s", "t")]
    check_all(nodes, *trips(0, 1, 5, x=normal(2, 3)), constants={"two": np.int64(2)}, shapes=ANY)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shapes", [None, ANY])
def test_a_body_that_cannot_work_fails_only_if_it_runs(engine, shapes):
    body = [node("Squeeze", "x zero", "row", name="first"), node("Add", "s row", "t")]
    feeds = {"n": np.array(0), "x": normal(0, 3), "v": normal(3)}
    proto = model(
        [loop("n _ v", "y rows", body, "s", "t row")], feeds, "y rows", {"zero": ints(0)}, shapes=shapes
    )
    session = onnxkiln.InferenceSession(proto, engine=engine)
    with pytest.raises(OperandError, match="'first'"):
        session.run(None, feeds | {"n": np.array(1)})
    last, rows = session.run(None, feeds)
    assert (last.tolist(), len(rows), rows.dtype) == (feeds["v"].tolist(), 0, np.float32)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([node("Concat", "s s", "t", axis=0), node("Neg", "t", "row")], "length"),
        ([node("Neg", "s", "t"), node("Gather", "s i", "row")], "index 2"),
        ([node("Neg", "s", "t"), node("SequenceConstruct", "s", "row")], "must be tensors"),
    ],
)
def test_a_bad_iteration_is_an_error(engine, body, message):
    (feeds,) = trips(3, x=normal(2))
    proto = model([loop("n _ x", "y rows", body, "s", "t row")], feeds, "y rows")
    with pytest.raises(OperandError, match=message):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)


def scan(inputs, **attributes):
    ports = [port(name, np.float32) for name in ("s", "item", "t", "row")]
    body = graph([node("Add", "s item", "t"), node("Mul", "t item", "row")], ports[:2], ports[2:])
    return [node("Scan", inputs, "y rows", body=body, num_scan_inputs=1, **attributes)]


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scan_input_axes": [-1], "scan_input_directions": [1]},
        {"scan_output_axes": [1], "scan_output_directions": [1]},
    ],
)
def test_scan_follows_its_axes_and_directions(attributes):
    check_all(scan("v x", **attributes), {"v": normal(4), "x": normal(4, 4)}, outputs="y rows", shapes=ANY)


def test_scanning_nothing_leaves_the_state():
    feeds = {"v": normal(3), "x": normal(0, 3)}
    for shapes in (None, {"x": ["steps", 3]}):
        check(model(scan("v x"), feeds, "y rows", shapes=shapes), feeds, [feeds["v"], feeds["x"]])


def test_scan_checks_no_bounds_in_its_body():
    proto = model(scan("v x"), {"v": normal(3), "x": normal(5, 3)}, "y rows", shapes={"x": ["steps", 3]})
    whole = Source.of(proto).graph
    traced = trace(whole, [declared_spec(each) for each in whole.inputs], optimistic=False)
    assert not [each for each in traced.region.walk() if isinstance(each.prim, Check)]


@pytest.mark.parametrize(
    ("inputs", "directions"), [("_ v x", [0]), ("lengths v x", [0]), ("lengths v x", [1])]
)
def test_scan_8_has_batches_with_their_own_lengths(inputs, directions):
    feeds = {"lengths": ints(4, 2), "v": normal(2, 3), "x": normal(2, 4, 3)}
    proto = model(scan(inputs, directions=directions), feeds, "y rows", opset=8)
    check(proto, feeds, by_onnxruntime)


@pytest.mark.parametrize(
    ("nodes", "second", "expected"),
    [
        ([node("Concat", "a b", "a2", axis=0), node("Identity", "x", "b2")], 0, [1, 2, 3] * 3),
        (
            [node("Shape", "b", "n"), node("Slice", "a zero n", "a2"), node("Slice", "b one far", "b2")],
            3,
            [1],
        ),
    ],
)
def test_a_state_may_begin_to_change_in_a_later_iteration(nodes, second, expected):
    feeds = {"x": np.float32([1, 2, 3]), "z": normal(second), "trips": np.array(3)}
    nodes = [loop("trips _ x z", "y rest", nodes, "a b", "a2 b2")]
    constants = {"zero": ints(0), "one": ints(1), "far": ints(99)}
    check(model(nodes, feeds, "y", constants), feeds, [np.float32(expected)])


def test_a_branch_that_the_lengths_rule_out_takes_no_memory():
    pairs = [node("Transpose", "x", "t"), node("MatMul", "x t", "p"), node("Transpose", "p", "q")]
    nodes = [
        node("Size", "x", "n"),
        node("Less", "n few", "c"),
        branch([*pairs, node("MatMul", "q x", "a")], [node("Neg", "x", "b")]),
    ]
    proto = model(nodes, {"x": normal(3, 2)}, constants={"few": np.array(100)}, shapes={"x": ["rows", 2]})
    for rows in (5, 300_000):
        check(proto, {"x": normal(rows, 2)})


def breaking_loop(shape):
    """It stops itself after three trips, and stacks the counter and the condition that its body sees."""
    nodes = [node("Less", "i two", "again"), node("Identity", "i", "count"), node("Not", "going", "stop")]
    body = graph(nodes, [port("i", np.int64, shape), port("going", bool, shape)], "again count stop")
    return model([node("Loop", "n _", "y z", body=body)], {"n": np.array(0)}, "y z", {"two": np.int64(2)})


@pytest.mark.parametrize("shape", [[], [1]], ids=str)
def test_a_body_gets_the_declared_shapes_and_may_break_with_no_condition_input(shape):
    assert check(breaking_loop(shape), {"n": np.array(10)})[0].shape == (3, *shape)
    check(breaking_loop(shape), {"n": np.array(2)})
