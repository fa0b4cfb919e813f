"""What C leaves undefined has one result or one error, whether operands are fed, constant or lengths."""

import numpy as np
import pytest
from support import ENGINES, check, ints, model, node, normal

import onnxkiln

LOWEST, HIGHEST = -(2**63), 2**63 - 1
DIVISIONS = [node("Div", "a b", "q"), node("Mod", "a b", "r"), node("Mod", "a b", "f", fmod=1)]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("fed", ["a b", "a", ""])
def test_division_by_zero_gives_zero_and_overflow_wraps(dtype, fed):
    lowest = np.iinfo(dtype).min
    operands = {"a": np.array([7, lowest, lowest], dtype), "b": np.array([0, 0, -1], dtype)}
    feeds = {name: operands.pop(name) for name in fed.split()}
    expected = np.array([[0, 0, lowest], [0, 0, 0], [0, 0, 0]], dtype)
    check(model(DIVISIONS, feeds, "q r f", operands), feeds, list(expected))


@pytest.mark.parametrize(("a", "length", "quotient"), [(7, 1, 0), (LOWEST, 0, LOWEST)])
def test_division_by_a_length_does_the_same(a, length, quotient):
    nodes = [node("Shape", "x", "n"), node("Sub", "n one", "b"), *DIVISIONS]
    feeds = {"x": normal(length)}
    proto = model(nodes, feeds, "q r f", {"a": ints(a), "one": ints(1)}, shapes={"x": ["n"]})
    check(proto, feeds, [ints(quotient), ints(0), ints(0)])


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
