import threading

import numpy as np
import pytest
from support import assert_same, graph, ints, model, node, port

import onnxkiln


def collatz():
    halve, grow = (
        graph([node("Div", "s two", "half")], outputs="half"),
        graph([node("Add", "s one", "more")], outputs="more"),
    )
    nodes = [node("Mod", "s two", "rest"), node("Cast", "rest", "odd", to=9)]
    nodes.append(node("If", "odd", "t", then_branch=grow, else_branch=halve, name="choose"))
    body = graph(nodes, [port("i", np.int64, []), port("go", bool, []), port("s")], "go t t")
    nodes = [
        node("Loop", "n _ x", "last all", body=body, name="walk"),
        node("Gather", "two last", name="pick"),
    ]
    feeds = {"n": np.array(0), "x": ints(0), "one": ints(1)}
    return onnxkiln.InferenceSession(model(nodes, feeds, "y all", {"one": ints(1), "two": ints(2)}))


def test_every_node_comes_with_its_values_and_its_place():
    steps = list(collatz().trace({"n": np.array(2), "x": ints(-1), "one": ints(1)}))
    assert [step.op_type for step in steps] == [
        "Mod",
        "Cast",
        "Add",
        "If",
        "Mod",
        "Cast",
        "Div",
        "If",
        "Loop",
        "Gather",
    ]
    assert steps[6].path == (("node 'walk' (Loop)", "body", 1), ("node 'choose' (If)", "else_branch", 0))
    assert_same(
        [steps[2].inputs["s"], steps[2].outputs["more"], steps[-1].outputs["y"]], [ints(-1), ints(0), ints(2)]
    )
    assert (steps[-1].name, steps[-1].path) == ("pick", ())
    with pytest.raises(ValueError, match="read-only"):
        steps[0].inputs["s"][0] = 5


def test_a_loop_that_never_runs_shows_no_body():
    assert [step.op_type for step in collatz().trace({"n": np.array(0), "x": ints(0)})] == ["Loop", "Gather"]


def test_the_steps_before_an_error_come_first():
    steps = collatz().trace({"n": np.array(0), "x": ints(9)})
    assert next(steps).name == "walk"
    with pytest.raises(onnxkiln.OperandError, match=r"'pick'.*index 9"):
        next(steps)


def test_an_endless_trace_can_be_abandoned():
    before = set(threading.enumerate())
    steps = collatz().trace({"n": np.array(2**62), "x": ints(7)})
    assert next(steps).op_type == "Mod"
    (walker,) = set(threading.enumerate()) - before
    del steps
    walker.join(60)
    assert not walker.is_alive()


def test_a_value_inside_a_body_points_to_the_trace():
    with pytest.raises(onnxkiln.InputError, match=r"only inside node 'choose' \(If\); session.trace"):
        collatz().run(["half"], {"n": np.array(1), "x": ints(0)})
