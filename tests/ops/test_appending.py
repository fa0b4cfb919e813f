"""Loops that append to a sequence."""

import numpy as np
import onnx.parser
import pytest
from exporting.building import SANITIZED, build, run
from support import ENGINES, assert_inferred, assert_same, by_onnxruntime, check, ints, normal

import onnxkiln
from onnxkiln.errors import OperandError
from onnxkiln.frontend.source import read_graph
from onnxkiln.runtime.plan import plan_execution

CONSTANTS = """bool go = {1}, int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3},
    int64 last = {-1}, int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2}"""
EMPTY = "e = SequenceEmpty()"
ROW = "row = Gather(x, i)"
RAGGED = "r = Mod(i, three) end = Unsqueeze(r, at0) whole = Gather(x, i) row = Slice(whole, at0, end, at1)"
"""Elements of the shapes [2, 0, 4], [2, 1, 4], [2, 2, 4], [2, 0, 4] and so on."""
APPEND = "t = SequenceInsert(s, row)"
JOIN = "y = ConcatFromSequence<axis = 0>(all)"


def parsed(inputs, outputs, text):
    header = '<ir_version: 10, opset_import: ["": 22]>'
    return onnx.parser.parse_model(f"{header} net ({inputs}) => ({outputs}) <{CONSTANTS}> {{ {text} }}")


def looping(body, after=JOIN, outputs="y", before=EMPTY, trips="n"):
    step = f"step (int64 i, bool c, s) => (d, t) {{ d = Identity(c) {body} }}"
    loop = f"all = Loop({trips}, go, e) <body = {step}>"
    return parsed("float[rows, 2, 3, 4] x, int64 n", outputs, f"{before} {loop} {after}")


def feeds(n):
    return {"x": normal(max(n, 1), 2, 3, 4), "n": np.array(n)}


def is_one_program(proto):
    segment = plan_execution(read_graph(proto)).whole
    return segment is not None and segment.is_wholly_native


def check_compiled_once(proto, cases, oracle=by_onnxruntime):
    assert is_one_program(proto)
    sessions = [onnxkiln.InferenceSession(proto, engine=engine) for engine in ENGINES]
    for case in cases:
        case = feeds(case) if isinstance(case, int) else case
        expected = oracle(proto, case)
        for session in sessions:
            assert_same(session.run(None, case), expected)
        assert_inferred(proto, case, expected)


def test_equal_elements_are_joined_on_any_axis():
    ways = [(axis, new) for new in (0, 1) for axis in (0, 1, -1)]
    joins = [
        f"y{i} = ConcatFromSequence<axis = {a}, new_axis = {new}>(all)" for i, (a, new) in enumerate(ways)
    ]
    proto = looping(f"{ROW} {APPEND}", " ".join(joins), "y0, y1, y2, y3, y4, y5")
    check_compiled_once(proto, [1, 2, 100])


def test_the_number_of_elements_is_inferred_from_the_trip_count():
    before = f"{EMPTY} shape = Shape(x) rows = Gather(shape, zero)"
    proto = looping(
        f"{ROW} u = SequenceInsert(s, row) t = SequenceInsert(u, row)", before=before, trips="rows"
    )
    assert list(map(str, onnxkiln.infer_shapes(proto)["y"])) == ["4*rows", "3", "4"]
    check_compiled_once(proto, [1, 70])


@pytest.mark.parametrize(("order", "axis"), [("1, 0, 2", 0), ("0, 1, 2", 1), ("0, 2, 1", -1)])
def test_elements_may_differ_on_the_joined_axis(order, axis):
    body = f"{RAGGED} moved = Transpose<perm = [{order}]>(row) t = SequenceInsert(s, moved)"
    check_compiled_once(looping(body, f"y = ConcatFromSequence<axis = {axis}>(all)"), [1, 2, 6, 100])


def test_ragged_elements_are_counted_picked_and_returned():
    after = """count = SequenceLength(all) final = SequenceAt(all, last)
        half = Div(n, two) y = SequenceAt(all, half)"""
    check_compiled_once(looping(f"{RAGGED} {APPEND}", after, "all, count, final, y"), [1, 5, 99])


def test_a_sequence_that_stays_empty_is_returned():
    proto = looping(f"{RAGGED} {APPEND}", "count = SequenceLength(all)", "all, count")
    check_compiled_once(proto, [0], lambda *_: [[], np.array(0)])


def test_elements_come_before_and_after_those_of_the_loop():
    before = "a = Gather(x, zero) b = Concat<axis = 0>(a, a) e = SequenceConstruct(a, b)"
    after = "more = SequenceInsert(all, b) y = ConcatFromSequence<axis = 0>(more)"
    check_compiled_once(looping(f"{ROW} {APPEND}", after, "y, more", before), [0, 1, 70])


def test_the_body_may_ask_for_the_length():
    body = "u = SequenceInsert(s, i) count = SequenceLength(u) t = SequenceInsert(u, count)"
    after = "y = ConcatFromSequence<axis = 0, new_axis = 1>(all)"
    check_compiled_once(looping(body, after, before="e = SequenceConstruct(three)"), [0, 70])


def test_a_branch_decides_whether_to_append():
    body = f"""{RAGGED} sum = ReduceSum<keepdims = 0>(whole)
        nought = CastLike(zero, sum) keep = Less(sum, nought)
        t = If(keep) <then_branch = yes () => (u) {{ u = SequenceInsert(s, row) }},
                      else_branch = no () => (v) {{ v = Identity(s) }}>"""
    check_compiled_once(looping(body, "y = ConcatFromSequence<axis = 1>(all)", "y, all"), [9, 100])


@pytest.mark.parametrize("inner_trips", ["i", "two"])
def test_a_nested_loop_appends_to_the_same_sequence(inner_trips):
    body = f"""{ROW} u = SequenceInsert(s, row)
        t = Loop({inner_trips}, go, u) <body = inner (int64 j, bool cj, sj) => (dj, tj) {{
            dj = Identity(cj) other = Gather(x, j) tj = SequenceInsert(sj, other) }}>"""
    check_compiled_once(looping(body), [2, 20])


def test_a_loop_appends_on_one_side_of_a_branch():
    text = f"""a = Gather(x, zero) e = SequenceConstruct(a) many = Greater(n, two)
        all = If(many) <else_branch = no () => (v) {{ v = Identity(e) }}, then_branch = yes () => (u) {{
            u = Loop(n, go, e) <body = step (int64 i, bool c, s) => (d, t) {{
                d = Identity(c) {RAGGED} {APPEND} }}> }}>
        y = ConcatFromSequence<axis = 1>(all)"""
    check_compiled_once(parsed("float[rows, 2, 3, 4] x, int64 n", "y", text), [1, 70])


def test_two_sequences_grow_beside_a_state_and_a_scan_output():
    text = f"""{EMPTY} f = SequenceEmpty<dtype = 7>() all, sum, counts, rows = Loop(n, go, e, zero, f) <
        body = step (int64 i, bool c, s, h, p) => (d, t, g, q, whole) {{
            d = Identity(c) {RAGGED} {APPEND} g = Add(h, i) q = SequenceInsert(p, g) }}>"""
    check_compiled_once(parsed("float[k, 2, 3, 4] x, int64 n", "all, sum, counts, rows", text), [1, 70])


def test_a_later_loop_reads_the_sequence():
    after = """count = SequenceLength(all)
        again, y = Loop(count, go, all) <body = read (int64 j, bool cj, sj) => (dj, tj, total) {
            dj = Identity(cj) tj = Identity(sj) each = SequenceAt(sj, j)
            total = ReduceSum<keepdims = 0>(each) }>"""
    check_compiled_once(looping(f"{RAGGED} {APPEND}", after), [2, 70])


def test_a_while_loop_stops_on_data():
    text = """e = SequenceEmpty()
        all, rest = Loop("", go, e, x) <body = step (int64 i, bool c, s, h) => (d, t, g) {
        t = SequenceInsert(s, h) divisor = CastLike(two, h) g = Div(h, divisor)
        most = ReduceMax<keepdims = 0>(g) d = Greater(most, divisor) }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(all)"""
    cases = [{"x": np.float32(x)} for x in ([1], [9, 3], [1e30, 5, 7])]
    check_compiled_once(parsed("float[k] x", "y", text), cases)


def test_half_precision_elements_keep_their_type():
    proto = looping(f"{RAGGED} narrow = Cast<to = 10>(row) t = SequenceInsert(s, narrow)", "", "all")

    def expected(_, case):
        return [[row[:, : i % 3].astype(np.float16) for i, row in enumerate(case["x"])]]

    check_compiled_once(proto, [5], expected)


@pytest.mark.parametrize(
    ("body", "after"),
    [
        (f"{ROW} t = SequenceInsert(s, row, zero)", JOIN),
        (f"{ROW} before = SequenceAt(s, last) sum = Add(before, row) t = SequenceInsert(s, sum)", JOIN),
        (f"{ROW} {APPEND}", "fewer = SequenceErase(all, one) y = ConcatFromSequence<axis = 0>(fewer)"),
        (f"{ROW} t = SequenceConstruct(row)", JOIN),
        ("row = Gather(x, i) flat = Flatten(row) t = SequenceInsert(s, flat)", "y = SequenceAt(all, last)"),
    ],
)
def test_other_uses_of_a_sequence_still_work(body, after):
    check(looping(body, after, before="a = Gather(x, zero) e = SequenceConstruct(a)"), feeds(3))


def test_a_fixed_trip_count_keeps_ragged_shapes_known():
    proto = looping(f"{RAGGED} {APPEND}", "y = ConcatFromSequence<axis = 1>(all)", trips="three")
    assert onnxkiln.infer_shapes(proto)["y"] == (2, 3, 4)


@pytest.mark.parametrize(
    ("after", "n", "message"),
    [
        (JOIN, 0, "the sequence is empty"),
        (JOIN, 3, r"the lengths of axis 1 must agree, but they are \[0, 1\]"),
        (
            "y = ConcatFromSequence<axis = 0, new_axis = 1>(all)",
            3,
            r"axis 2 must agree, but they are \[0, 1\]",
        ),
        ("y = SequenceAt(all, n)", 3, "position 3 is out of range for a sequence of length 3"),
    ],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_misuse_is_refused_in_the_same_words(engine, after, n, message):
    proto = looping(f"{RAGGED} {APPEND}", after)
    assert is_one_program(proto)
    with pytest.raises(OperandError, match=message):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds(n))


def test_an_element_that_is_empty_on_the_joined_axis_may_have_any_other_lengths():
    body = "r = Mod(i, two) end = Unsqueeze(r, at0) wide = Add(end, at1) ends = Concat<axis = 0>(wide, end)"
    body += (
        f" origin = Concat<axis = 0>(at0, at0) whole = Gather(x, i) row = Slice(whole, origin, ends) {APPEND}"
    )
    proto = looping(body, "y = ConcatFromSequence<axis = 1>(all)")
    check_compiled_once(proto, [5], lambda _, case: [np.concatenate(case["x"][1::2, :, :1], axis=1)])


def embedding_bag(reduction):
    """As PyTorch's dynamo exporter writes it: a `while` loop over the bags, with zeros for an empty one."""
    text = f"""rows = Gather(w, indices) size = Shape(indices) bags = Size(offsets)
        bounds = Concat<axis = 0>(offsets, size) e = SequenceEmpty() any = Less(zero, bags)
        all, done = Loop("", any, e, zero) <body = step (int64 unused, bool c, s, i) => (d, t, next) {{
            a = Unsqueeze(i, at0) b = Add(a, at1) f = Add(a, at2)
            start = Slice(bounds, a, b) end = Slice(bounds, b, f) empty = Equal(start, end)
            row = If(empty) <then_branch = yes () => (zeros) <float[1, 3] zeros = {{0, 0, 0}}> {{ }},
                else_branch = no () => (reduced) {{
                    bag = Slice(rows, start, end) reduced = {reduction}(bag, at0) }}>
            {APPEND} next = Add(i, one) d = Less(next, bags) }}>
        {JOIN}"""
    return parsed("float[9, 3] w, int64[k] indices, int64[bags] offsets", "y", text)


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean", "ReduceMax"])
def test_an_embedding_bag_is_one_program(reduction):
    offsets = [ints(0), ints(0, 3, 3, 200), np.arange(0, 200, 2)]
    cases = [{"w": normal(9, 3), "indices": np.arange(200) * 7 % 9, "offsets": each} for each in offsets]
    proto = embedding_bag(reduction)
    check_compiled_once(proto, cases)
    assert list(map(str, onnxkiln.infer_shapes(proto)["y"])) == ["bags", "3"]


def test_a_slice_from_a_position_to_the_next_is_right_at_the_ends():
    proto = parsed("float[k] x, int64[1] i", "y", "j = Add(i, at2) y = Slice(x, i, j)")
    cases = [{"x": normal(4), "i": ints(i)} for i in (-9, -5, -3, -2, -1, 0, 3, 4, 2**63 - 1)]
    check_compiled_once(proto, cases)


def test_data_may_decide_how_many_axes_are_sliced():
    text = """end = Unsqueeze(n, at0) starts = Slice(lows, at0, end) ends = Slice(highs, at0, end)
        y = Slice(x, starts, ends)"""
    proto = parsed("float[a, 5] x, int64[2] lows, int64[2] highs, int64 n", "y", text)
    cases = [{"x": normal(4, 5), "lows": ints(1, 2), "highs": ints(3, -1), "n": np.array(n)} for n in (1, 2)]
    check_compiled_once(proto, cases)


def test_one_export_serves_any_number_of_bags(tmp_path):
    proto = embedding_bag("ReduceMean")
    program = build(proto, tmp_path, *SANITIZED)
    for offsets in (ints(0), ints(0, 3, 3), np.arange(100)):
        case = {"w": normal(9, 3), "indices": np.arange(200) * 7 % 9, "offsets": offsets}
        assert_same(run(program, *case.values()), by_onnxruntime(proto, case))


def test_ragged_elements_are_exported(tmp_path):
    proto = looping(f"{RAGGED} {APPEND}", "y = ConcatFromSequence<axis = 1>(all)")
    program = build(proto, tmp_path, *SANITIZED)
    for case in map(feeds, (1, 100)):
        assert_same(run(program, *case.values()), by_onnxruntime(proto, case))


@pytest.mark.parametrize(("starts", "limit"), [("go", '""'), ("any", '""'), ("any", "three")])
def test_a_counting_loop_has_a_known_number_of_rows(starts, limit):
    text = f"""size = Size(x) any = Less(two, size)
        done, y = Loop({limit}, {starts}, two) <body = step (int64 unused, bool c, i) => (d, next, row) {{
            next = Add(one, i) d = Less(next, size) row = Identity(i) }}>"""
    proto = parsed("float[k] x", "y", text)
    check_compiled_once(proto, [{"x": normal(k)} for k in (1, 2, 3, 9)])
    assert onnxkiln.infer_shapes(proto)["y"][0].evaluate({"k": 4}) == 2
