from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ENGINES, assert_same, check, ints, model, node, normal, symbolic

import onnxkiln
from onnxkiln import OperandError

MODES = ["constant", "reflect", "edge", "wrap"]
LARGEST, SMALLEST = 2**63 - 1, -(2**63)
# These tests feed the sizes, so that one library serves all their examples.
many = settings(max_examples=10 * settings().max_examples)
lengths = st.integers(0, 5)


@cache
def sessions(op, rank, counts, outputs="y", **attributes):
    """For each engine, the operator on a tensor of any lengths and on fed vectors of these lengths."""
    feeds = {"x": normal(*[1] * rank)} | {
        f"v{i}": ints(*[0] * count) for i, count in enumerate(counts) if count
    }
    names = ["x", *(f"v{i}" if count else "_" for i, count in enumerate(counts))]
    nodes = [node(op, " ".join(names), outputs, name="it", **attributes)]
    proto = model(nodes, feeds, outputs, shapes={"x": [None] * rank})
    return [onnxkiln.InferenceSession(proto, engine=engine) for engine in ENGINES]


def check_fed(op, x, *vectors, expected, **attributes):
    """`expected` is a list of outputs, or None for a refusal."""
    feeds = {"x": x} | {f"v{i}": ints(*vector) for i, vector in enumerate(vectors) if vector}
    for session in sessions(op, x.ndim, tuple(map(len, vectors)), **attributes):
        if expected is None:
            with pytest.raises(OperandError, match=r"'it'|too large|allocate"):
                session.run(None, feeds)
        else:
            assert_same(session.run(None, feeds), expected)


def check_constant(op, x, *constants, outputs="y", opset=22, expected=None, **attributes):
    named = {f"c{i}": array for i, array in enumerate(constants) if array is not None}
    names = ["x", *("_" if array is None else f"c{i}" for i, array in enumerate(constants))]
    nodes, feeds = [node(op, " ".join(names), outputs, **attributes)], {"x": x}
    proto = model(nodes, feeds, outputs, named, opset, shapes=symbolic(feeds))
    return check(proto, feeds) if expected is None else check(proto, feeds, expected)


def padded(x, pads, mode):
    """Crop and then extend, or None where that cannot be done."""
    pairs = list(zip(pads, pads[x.ndim :]))
    shape = [n + low + high for n, (low, high) in zip(x.shape, pairs)]
    if min(shape) < 0:
        return None
    if 0 in shape:
        return [np.zeros(shape, x.dtype)]
    kept = x[tuple(slice(max(-low, 0), max(n + min(high, 0), 0)) for n, (low, high) in zip(x.shape, pairs))]
    if kept.size == 0:
        return [np.zeros(shape, x.dtype)] if mode == "constant" else None
    return [np.pad(kept, np.maximum(pairs, 0), mode)]


@pytest.mark.parametrize("mode", MODES)
@many
@given(st.tuples(lengths, lengths), st.tuples(*[st.integers(-3, 12)] * 4))
def test_fed_pads_crop_and_extend_even_past_the_axis(mode, shape, pads):
    check_fed("Pad", normal(*shape), pads, expected=padded(normal(*shape), pads, mode), mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pads", [(0, 2, 1, 0, 1, 3), (-1, -2, 9, 0, 7, -1)])
def test_constant_pads_serve_symbolic_lengths(mode, pads):
    x = normal(3, 4, 5)
    check_constant("Pad", x, ints(*pads), mode=mode, expected=padded(x, pads, mode))


@pytest.mark.parametrize(
    "pads", [(LARGEST, 0, -LARGEST, 0), (SMALLEST, 0, 0, 0), (2**40,) * 4, (2**50, 0, 0, 0)]
)
def test_huge_fed_pads_are_refused(pads):
    check_fed("Pad", normal(2, 3), pads, expected=None, mode="constant")


def test_pad_takes_axes_and_a_value():
    check_constant("Pad", normal(2, 3, 4), ints(1, -1, 2, 3), np.float32(7), ints(-1, 0))
    check_constant("Pad", np.arange(6, dtype=np.uint8).reshape(2, 3), ints(1, 1), None, ints(1), mode="edge")


def test_pad_takes_its_old_attributes():
    x = normal(2, 3)
    check_constant("Pad", x, opset=2, pads=[1, 0, -1, 2], value=1.5)
    check_constant(
        "Pad", x, opset=1, paddings=[0, 1, 0, 2], mode="edge", expected=padded(x, [0, 1, 0, 2], "edge")
    )


def reshaped(x, shape, allowzero):
    if min(shape) < -1 or (not allowzero and 0 in shape[x.ndim :]):
        return None
    try:
        return [x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])]
    except ValueError:
        return None


@pytest.mark.parametrize("allowzero", [0, 1])
@many
@given(st.tuples(lengths, lengths), st.tuples(*[st.sampled_from([-1, 0, 1, 1, 2, 3, 4, -2])] * 3))
def test_a_fed_shape_copies_zeros_and_solves_for_minus_one(allowzero, shape, wanted):
    x = normal(*shape)
    check_fed("Reshape", x, wanted, expected=reshaped(x, wanted, allowzero), allowzero=allowzero)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((2, 2), (2**62 + 1, 4, 1)),
        ((0, 2), (2**32, 2**32, 1)),
        ((0, 2), (0, 2**62, 2**62)),
        ((0, 2), (-1, LARGEST, LARGEST)),
        ((2, 2), (SMALLEST, -1, 1)),
    ],
)
def test_a_fed_shape_cannot_match_by_wrapping_around(shape, wanted):
    check_fed("Reshape", normal(*shape), wanted, expected=None, allowzero=1)


@pytest.mark.parametrize(
    ("shape", "wanted", "allowzero"),
    [
        ((2, 3, 4), (0, -1), 0),
        ((2, 3, 4), (-1, 0, 2), 0),
        ((0, 3), (3, 0), 1),
        ((0, 4), (-1, 2), 0),
        ((1,), (), 0),
    ],
)
def test_a_constant_shape_serves_symbolic_lengths(shape, wanted, allowzero):
    check_constant("Reshape", normal(*shape), ints(*wanted), allowzero=allowzero)


def test_reshape_takes_its_old_attribute():
    check_constant("Reshape", normal(2, 3), opset=1, shape=[3, -1], expected=[normal(2, 3).reshape(3, 2)])


def test_more_axes_than_numpy_has_are_refused():
    feeds = {"x": normal(1)}
    proto = model([node("Reshape", "x s")], feeds, constants={"s": ints(*[1] * 70)})
    with pytest.raises(OperandError, match="70 axes"):
        onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)


positions = st.integers(-7, 7) | st.sampled_from([LARGEST, SMALLEST, 2**31 - 1])


def sliced(x, start, end, step):
    # Going backwards, Python takes nothing from a start before the axis; ONNX starts at the first element.
    return None if step == 0 else [x[max(start, -len(x)) : end : step]]


@many
@given(lengths, positions, positions, positions)
def test_a_fed_slice_clamps_its_ends(length, start, end, step):
    x = normal(length, 3)
    check_fed("Slice", x, [start], [end], [], [step], expected=sliced(x, start, end, step))


@given(lengths, positions, positions, positions.filter(bool))
def test_a_constant_slice_clamps_its_ends_for_symbolic_lengths(length, start, end, step):
    x = normal(length, 3)
    check_constant("Slice", x, *map(ints, (start, end, 0, step)), expected=sliced(x, start, end, step))


def test_slice_takes_its_old_attributes():
    check_constant("Slice", normal(4, 5), opset=9, starts=[-3, 1], ends=[100, -1], axes=[1, 0])


@many
@given(st.tuples(*[st.integers(0, 2)] * 2), st.tuples(*[st.integers(-1, 2)] * 3))
def test_expand_broadcasts_both_ways_to_a_fed_shape(shape, wanted):
    x = normal(*shape)
    try:
        expected = [x * np.ones(wanted, x.dtype)]
    except ValueError:
        expected = None
    check_fed("Expand", x, wanted, expected=expected)


@pytest.mark.parametrize("wanted", [(2**62, 4, 1), (2**25, 2**25, 1), (0, 2**62, 2**62)])
def test_expanding_beyond_all_memory_is_refused(wanted):
    check_fed("Expand", normal(1, 1), wanted, expected=None)


@many
@given(lengths, st.tuples(*[st.integers(-1, 3) | st.just(LARGEST)] * 2))
def test_fed_split_lengths_must_add_up(length, parts):
    x = normal(length, 2)
    expected = np.split(x, parts[:1]) if min(parts) >= 0 and sum(parts) == length else None
    check_fed("Split", x, parts, expected=expected, outputs="a b")


def test_split_makes_equal_parts_or_a_shorter_last_one():
    check_constant("Split", normal(2, 7), outputs="a b c", axis=-1, num_outputs=3)
    check_constant("Split", normal(6, 2), outputs="a b c", opset=13)
    check_constant("Split", normal(5, 2), outputs="a b c", opset=11, split=[2, 0, 3])


def test_squeeze_removes_the_given_axes_or_all_of_length_one():
    check_constant("Squeeze", normal(1, 3, 1), ints(-1))
    check_constant("Squeeze", normal(1, 3, 1), opset=11, axes=[0, 2])
    for shape in [(1, 3), (4, 3), (0, 1), (1, 1)]:
        check_fed("Squeeze", normal(*shape), expected=[normal(*shape).squeeze()])


def test_squeeze_refuses_a_longer_axis():
    check_fed("Squeeze", normal(1, 3), [1], expected=None)
    check_fed("Squeeze", normal(1, 3), [2], expected=None)
    check_fed("Squeeze", normal(1, 3), [0], expected=[normal(1, 3)[0]])


@pytest.mark.parametrize("way", ["equal", "constant", "fed"])
def test_a_split_has_any_number_of_outputs(way):
    names, sizes = " ".join(f"y{i}" for i in range(70)), {"sizes": np.arange(70) % 3}
    feeds = {"x": normal(140 if way == "equal" else 69, 2)} | (sizes if way == "fed" else {})
    split = node("Split", "x", names, num_outputs=70) if way == "equal" else node("Split", "x sizes", names)
    constants = sizes if way == "constant" else None
    check(model([split], feeds, names, constants, shapes={"x": ["n", 2]}), feeds)


def test_a_sequence_is_split_off_in_any_number_of_parts():
    nodes = [node("SplitToSequence", "x two", "parts"), node("ConcatFromSequence", "parts", axis=1)]
    feeds = {"x": normal(140, 2)}
    check(model(nodes, feeds, constants={"two": np.int64(2)}), feeds)


@pytest.mark.parametrize(
    "shapes", [[(0, 0), (2, 4), (1, 4)], [(2, 3), (0, 50), (0, 1)], [(0, 3), (0, 5), (0, 0)]], ids=str
)
def test_an_empty_operand_of_concat_may_have_any_other_lengths(shapes):
    feeds = {name: normal(*shape) for name, shape in zip("abc", shapes)}
    nodes = [node("Neg", "b", "m"), node("Concat", "a m c", axis=0), node("SequenceConstruct", "a b c", "s")]
    nodes.append(node("ConcatFromSequence", "s", "z", axis=0))
    free = model(nodes, feeds, "y z", shapes={name: [f"{name}0", f"{name}1"] for name in feeds})
    expected = check(free, feeds)
    check(model(nodes, feeds, "y z"), feeds, expected)
    rows_free = {name: [f"{name}0", x.shape[1]] for name, x in feeds.items()}
    check(model(nodes, feeds, "y z", shapes=rows_free), feeds, expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [(4, 0), (1, 2)])
def test_an_operand_that_adds_rows_must_fit_concat(engine, shape):
    feeds = {"a": normal(2, 3), "b": normal(*shape)}
    proto = model([node("Concat", "a b", axis=0)], feeds, shapes={"a": ["m", "n"], "b": ["p", "q"]})
    with pytest.raises(OperandError, match="axis 1 must agree"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)
