"""What C leaves undefined has one result or one error, whether operands are fed, constant or lengths."""

import numpy as np
import pytest
from exporting.building import assert_refused, attempt, build
from support import ENGINES, assert_same, by_onnxruntime, check, graph, ints, model, node, normal, port

import onnxkiln
from onnxkiln.base.specs import declared_spec
from onnxkiln.compiler import tracing
from onnxkiln.frontend.source import Source
from onnxkiln.ir.elementwise import Map

LOWEST, HIGHEST = -(2**63), 2**63 - 1
DIVISIONS = [node("Div", "a b", "q"), node("Mod", "a b", "r"), node("Mod", "a b", "f", fmod=1)]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("fed", ["a b", "a", ""])
def test_a_quotient_that_overflows_wraps(dtype, fed):
    lowest = np.iinfo(dtype).min
    operands = {"a": np.array([7, lowest], dtype), "b": np.array([-1, -1], dtype)}
    feeds = {name: operands.pop(name) for name in fed.split()}
    expected = np.array([[-7, lowest], [0, 0], [0, 0]], dtype)
    check(model(DIVISIONS, feeds, "q r f", operands), feeds, list(expected))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("division", DIVISIONS, ids=["Div", "Mod", "fmod"])
@pytest.mark.parametrize(("dtype", "fed"), [(np.uint8, "a b"), (np.int32, "a"), (np.int64, "")])
def test_integer_division_by_zero_is_an_error(engine, division, dtype, fed):
    operands = {"a": np.array([7, 8], dtype), "b": np.array([2, 0], dtype)}
    feeds = {name: operands.pop(name) for name in fed.split()}
    proto = model([division], feeds, division.output[0], operands)
    with pytest.raises(onnxkiln.OperandError, match=rf"\({division.op_type}\).*by zero"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)


@pytest.mark.parametrize("engine", ENGINES)
def test_division_by_a_length_does_the_same(engine):
    nodes = [node("Shape", "x", "n"), node("Sub", "n one", "b"), *DIVISIONS]
    proto = model(nodes, {"x": normal(1)}, "q r f", {"a": ints(LOWEST), "one": ints(1)}, shapes={"x": ["n"]})
    session = onnxkiln.InferenceSession(proto, engine=engine)
    with pytest.raises(onnxkiln.OperandError, match="by zero"):
        session.run(None, {"x": normal(1)})
    assert session.run(None, {"x": normal(0)}) == [LOWEST, 0, 0]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_zero_divisor_is_found_anywhere_in_a_large_batch(engine):
    b = np.arange(1, 1_200_001, dtype=np.int32).reshape(-1, 4)
    nodes = [node("Sub", "b one", "a"), node("Mul", "a a", "square"), node("Div", "square b")]
    proto = model(nodes, {"b": b}, constants={"one": np.int32(1)}, shapes={"b": ["batch", 4]})
    session = onnxkiln.InferenceSession(proto, engine=engine)
    assert_same(session.run(None, {"b": b}), by_onnxruntime(proto, {"b": b}))
    for row in (0, 123_456, -1):
        spoiled = b.copy()
        spoiled[row, 2] = 0
        with pytest.raises(onnxkiln.OperandError, match="by zero"):
            session.run(None, {"b": spoiled})


def test_a_division_that_is_never_reached_is_no_error():
    ports = [port("i", np.int64, []), port("go", bool, []), port("s", np.int64, [])]
    branches = {
        "then_branch": graph([node("Div", "n n", "q")], outputs="q"),
        "else_branch": graph([node("Neg", "n", "m")], outputs="m"),
    }
    nodes = [
        node("Size", "x", "n"),
        node("Loop", "n _ n", body=graph([node("Mod", "s n", "t")], ports, "go t")),
        node("Cast", "n", "any", to=9),
        node("If", "any", "z", **branches),
    ]
    check(model(nodes, {"x": normal(0)}, "y z", shapes={"x": ["n"]}), {"x": normal(0)})


def test_an_export_reports_a_zero_divisor(tmp_path):
    feeds = {"a": ints(7, 8), "b": ints(2, 0)}
    done, _ = attempt(build(model([node("Div", "a b", name="share")], feeds), tmp_path), *feeds.values())
    assert_refused(done, "'share' (Div): it divides an integer by zero")


def test_constant_divisors_and_lengths_need_no_kernel_to_check_them():
    nodes = [node("Div", "x many", "q"), node("Shape", "x", "n"), node("Div", "n n", "ones")]
    proto = model(nodes, {"x": ints(1)}, "q ones", {"many": np.arange(1, 5001)}, shapes={"x": ["n", 5000]})
    whole = Source.of(proto).graph
    region = tracing.trace(whole, list(map(declared_spec, whole.inputs)), optimistic=True).region
    assert [type(each.prim) for each in region.nodes if each.inputs] == [Map]


def test_nan_casts_to_zero_and_infinity_saturates():
    x = np.tile(np.float32([np.nan, np.inf, -np.inf]), 7)  # whole vectors, and a rest
    nodes = [node("Cast", "x", "y", to=6), node("Cast", "c", "z", to=7)]
    expected = [np.tile(np.int32([0, 2**31 - 1, -(2**31)]), 7), np.tile(ints(0, HIGHEST, LOWEST), 7)]
    check(model(nodes, {"x": x}, "y z", {"c": x}), {"x": x}, expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_out_of_range_is_an_error(engine, op):
    def feeds(index):
        return {"x": normal(3), "i": np.full((1,) * (1 + op.endswith("ND")), index, np.int64)}

    nodes = [node(op, "x i u" if "Scatter" in op else "x i", name="pick")]
    proto = model(nodes, feeds(0), constants={"u": normal(1)}, shapes={"x": ["n"]})
    session = onnxkiln.InferenceSession(proto, engine=engine)
    for index in (3, -4, 2**32, LOWEST, HIGHEST):
        with pytest.raises(onnxkiln.OperandError, match=f"'pick'.*index {index} is out of range"):
            session.run(None, feeds(index))
    session.run(None, feeds(-3))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_hash_of_a_length_wraps_around(dtype):
    nodes = [
        node("Shape", "x", "s"),
        node("CastLike", "s a", "n"),
        node("Mul", "n a", "p"),
        node("Mod", "p b", "r"),
        node("Mul", "r c", "q"),
        node("Mod", "q b"),
    ]
    numbers = [2654435761, 4294967291, 4000000007] if dtype == np.int64 else [1103515245, 2147483647, 48271]
    a, b, c = (np.array([n], dtype) for n in numbers)
    feeds = {"x": normal(3)}
    check(model(nodes, feeds, "y", {"a": a, "b": b, "c": c}, shapes={"x": ["n"]}), feeds, [3 * a % b * c % b])


def test_a_product_of_lengths_that_overflows_is_an_error():
    nodes = [node("Shape", "x", "n"), node("Mul", "n n", "square"), node("Mul", "square square")]
    proto = model(nodes, {"x": normal(2)}, shapes={"x": ["n"]})
    session = onnxkiln.InferenceSession(proto, engine="native")
    assert session.run(None, {"x": normal(20_000)})[0] == 20_000**4
    with pytest.raises(onnxkiln.OperandError, match=r"\(Mul\).*too large"):
        session.run(None, {"x": normal(70_000)})


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("op", ["Tile", "Expand"])
@pytest.mark.parametrize(("repeats", "length"), [(HIGHEST, 2), (2**62, 4), (2**48, 2**16)])
def test_a_value_that_is_never_stored_may_not_overflow_either(engine, op, repeats, length):
    feeds, constants = {"x": np.ones((1, length), np.float32)}, {"by": ints(repeats, 1)}
    proto = model(
        [node(op, "x by", "t"), node("ReduceSum", "t")], feeds, "y", constants, shapes={"x": [1, "n"]}
    )
    with pytest.raises(onnxkiln.OperandError, match=f"{op}.*too many elements"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)
