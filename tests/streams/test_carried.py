"""A stream gives what feeding its outputs back through `run` would."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ENGINES, by_onnxruntime, ints, model, node, normal

import onnxkiln
from onnxkiln import InferenceSession, InputError, OperandError
from onnxkiln.compiler import target
from onnxkiln.compiler.pipeline import compile_region
from onnxkiln.compiler.program import Branch, Launch, all_steps, buffers_of, buffers_written_by
from onnxkiln.frontend.source import read_graph
from onnxkiln.runtime.plan import plan_execution
from onnxkiln.streams.opening import Request, Streaming

engines = pytest.mark.parametrize("engine", ENGINES)
EMPTY = np.zeros((2, 3, 0, 8), np.float32)


def decoder(past="past_key_values.0.key", present="present.0.key"):
    """Each token's embedding attends to those so far. A token outside the table fails late in the run."""
    nodes = [
        node("Tanh", "x", "new"),
        node("Concat", f"{past} new", present, axis=2),
        node("Transpose", present, "keys", perm=[0, 1, 3, 2]),
        node("MatMul", "x keys", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", f"weights {present}", "mixed"),
        node("ArgMax", "mixed", "best", axis=3),
        node("Add", "best shift", "index"),
        node("Gather", "table index", "token"),
    ]
    feeds = {"x": normal(2, 3, 1, 8), "shift": ints(0), past: EMPTY}
    shapes = {"x": ["batch", 3, "new", 8], past: ["batch", 3, "past", "size"]}
    return model(nodes, feeds, f"mixed {present} token", {"table": np.arange(8)}, shapes=shapes)


def tokens(*lengths, seed=0):
    return [{"x": normal(2, 3, n, 8, seed=seed + i), "shift": ints(0)} for i, n in enumerate(lengths)]


def assert_fed_back(stream, proto, carried, state, calls):
    names = [y.name for y in proto.graph.output]
    for feeds in calls:
        wanted = dict(zip(names, by_onnxruntime(proto, feeds | state)))
        state = {name: wanted[output] for name, output in carried.items()}
        for name, found in zip(names, stream.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, wanted[name], 1e-5, 1e-5, strict=True)
    for name, found in stream.state().items():
        np.testing.assert_allclose(found, state[name], 1e-5, 1e-5, strict=True)
    return state


CACHE = {"past_key_values.0.key": "present.0.key"}


@pytest.fixture(scope="module", params=ENGINES)
def session(request):
    return InferenceSession(decoder(), engine=request.param)


def test_the_usual_names_pair_up_and_start_empty(session):
    stream = session.stream()
    for _ in range(2):
        assert_fed_back(stream, decoder(), CACHE, dict.fromkeys(CACHE, EMPTY), tokens(5, 1, 1, 70, 1, 200, 2))
        stream.reset()


def test_a_first_value_is_copied(session):
    first = normal(2, 3, 4, 8)
    state = dict.fromkeys(CACHE, first.copy())
    stream = session.stream(CACHE, initial=dict.fromkeys(CACHE, first))
    first[:] = 0
    stream.state()["past_key_values.0.key"][:] = 0
    assert_fed_back(stream, decoder(), CACHE, state, tokens(1, 3))


def test_a_call_that_fails_changes_nothing(session):
    stream = session.stream()
    state = assert_fed_back(stream, decoder(), CACHE, dict.fromkeys(CACHE, EMPTY), tokens(3))
    for length in (1, 300):
        with pytest.raises(OperandError, match="out of range"):
            stream.run(["token"], tokens(length, seed=9)[0] | {"shift": ints(99)})
    with pytest.raises(OperandError):
        stream.run(["token"], {"x": normal(5, 3, 1, 8), "shift": ints(0)})
    assert_fed_back(stream, decoder(), CACHE, state, tokens(1, 2))


def test_copies_and_threads_are_independent(session):
    stream = session.stream()
    state = assert_fed_back(stream, decoder(), CACHE, dict.fromkeys(CACHE, EMPTY), tokens(3))
    streams = [stream, stream.copy(), copy.copy(stream), copy.deepcopy(stream)]

    def go_on(seed):
        assert_fed_back(streams[seed], decoder(), CACHE, state, tokens(1, 2, 1, seed=10 * seed))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(go_on, range(4)))
    with pytest.raises(TypeError, match="initial"):
        pickle.dumps(stream)


def test_an_empty_call_after_others_keeps_the_cache(session):
    stream = session.stream()
    state = assert_fed_back(stream, decoder(), CACHE, dict.fromkeys(CACHE, EMPTY), tokens(3))
    assert stream.run(["mixed"], tokens(0)[0])[0].shape == (2, 3, 0, 8)
    assert_fed_back(stream, decoder(), CACHE, state, tokens(1))


def program_of(proto, carried):
    streaming = Streaming(lambda: read_graph(proto), Request.of(carried, None), in_place=True, mirrors=True)
    return compile_region(plan_execution(streaming.graph(streaming.plan())).whole.region, target.AVX2)


def test_only_what_is_new_is_written():
    launches = [step for step in all_steps(program_of(decoder(), CACHE).steps) if isinstance(step, Launch)]
    (writer,) = (step for step in launches if any(x.kind == "state" for x in buffers_written_by(step)))
    assert writer.kernel.name == "tanh"


@engines
def test_a_history_slides(engine):
    nodes = [
        node("Concat", "history x", "joined", axis=2),
        node("Conv", "joined w", "y", dilations=[4]),
        node("Slice", "joined start stop axis", "next"),
    ]
    state = {"history": np.zeros((1, 16, 8), np.float32)}
    constants = {"w": normal(5, 16, 3), "start": ints(-8), "stop": ints(2**62), "axis": ints(2)}
    proto = model(nodes, {"x": normal(1, 16, 1), **state}, "y next", constants, shapes={"x": [1, 16, "time"]})
    stream = InferenceSession(proto, engine=engine).stream({"history": "next"})
    calls = [{"x": normal(1, 16, n, seed=i)} for i, n in enumerate([1, 1, 30, 40, 1, 100, 3] * 2)]
    assert_fed_back(stream, proto, {"history": "next"}, state, calls)
    assert any(buffer.kind == "state" for buffer, _ in program_of(proto, {"history": "next"}).inputs)


def recurrent():
    nodes = [node("GRU", "x w r _ _ h0", "y hn", hidden_size=6)]
    feeds = {"x": normal(4, 2, 5), "h0": np.zeros((1, 2, 6), np.float32)}
    constants = {"w": normal(1, 18, 5), "r": normal(1, 18, 6)}
    return model(nodes, feeds, "y hn", constants, shapes={"x": ["time", "n", 5], "h0": [1, "n", 6]}), feeds


@engines
def test_a_recurrent_state_starts_as_zeros_for_the_first_call_s_batch(engine):
    proto, feeds = recurrent()
    stream = InferenceSession(proto, engine=engine).stream()
    assert stream.state()["h0"].shape == (1, 1, 6)
    stream.run(["hn"], {"x": feeds["x"]})[0][:] = 9
    state = {"h0": by_onnxruntime(proto, feeds)[1]}
    assert_fed_back(stream, proto, {"h0": "hn"}, state, [{"x": normal(n, 2, 5)} for n in (1, 3)])


@engines
def test_the_memory_limit_counts_the_state(engine):
    nodes = [node("Concat", "past x", "present", axis=0), node("ReduceSum", "present", "y")]
    feeds = {"x": np.ones((100, 100), np.float32), "past": np.ones((0, 100), np.float32)}
    proto = model(nodes, feeds, "y present", shapes={"past": ["n", 100]})
    options = onnxkiln.SessionOptions(memory_limit=150_000)
    stream = InferenceSession(proto, options, engine=engine).stream()
    assert [stream.run(["y"], {"x": feeds["x"]})[0].item() for _ in range(3)] == [10_000, 20_000, 30_000]
    with pytest.raises(OperandError, match="memory_limit"):
        stream.run(["y"], {"x": feeds["x"]})
    assert stream.state()["past"].shape == (300, 100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"carried": {"nothing": "hn"}}, "no input 'nothing' to carry"),
        ({"carried": {"h0": "nothing"}}, "no output 'nothing' to carry"),
        ({"carried": {"h0": "y"}}, "'y' is float32 .* cannot feed 'h0'"),
        ({"carried": ["h0"]}, "`carried` must map input names"),
        ({"carried": {}}, "nothing is carried"),
        ({"initial": {"x": 0}}, "'x', which is not carried"),
        ({"initial": {"h0": np.zeros((1, 2, 7), np.float32)}}, r"'h0' has shape \[1, 2, 7\]"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        InferenceSession(recurrent()[0], engine="numpy").stream(**arguments)


def test_names_that_do_not_pair_up_say_what_to_pass():
    with pytest.raises(InputError, match=r"no names pair up .* stream\(\{"):
        InferenceSession(decoder("before", "after"), engine="numpy").stream()
    with pytest.raises(InputError, match="'past_keys' has no matching output"):
        InferenceSession(decoder("past_keys", "after"), engine="numpy").stream()


def test_a_carried_input_is_not_fed(session):
    with pytest.raises(InputError, match="is carried"):
        session.stream().run(None, tokens(1)[0] | dict.fromkeys(CACHE, EMPTY))
    with pytest.raises(InputError, match="no output 'scores'"):
        session.stream().run(["scores"], tokens(1)[0])


def test_one_query_reads_the_cache_where_it_lies():
    (branch,) = (step for step in program_of(decoder(), CACHE).steps if isinstance(step, Branch))
    readers = [step for step in branch.then if any(x.kind == "state" for x in buffers_of(step))]
    assert [step.kernel.name for step in readers] == ["mul_reduce_add"] * 2


def static_cache():
    nodes = [
        node("TensorScatter", "past x at", "present", mode="circular"),
        node("ReduceSum", "present axes", "total"),
        node("Cast", "total", "whole", to=7),
        node("Mul", "whole shift", "index"),
        node("Gather", "axes index", "checked"),
    ]
    feeds = {"x": normal(2, 3, 1, 8), "at": ints(0, 0), "shift": ints(0), "past": normal(2, 3, 10, 8)}
    shapes = {"x": [2, 3, "new", 8]}
    return model(nodes, feeds, "total present checked", {"axes": ints(2)}, opset=24, shapes=shapes)


@engines
def test_rows_of_a_fixed_cache_are_replaced(engine):
    cache, stream = (
        np.zeros((2, 3, 10, 8), np.float32),
        InferenceSession(static_cache(), engine=engine).stream(),
    )
    for step, (at, length) in enumerate([(0, 3), (3, 1), (4, 0), (4, 1), (9, 4), (2, 1), (3, 2)]):
        feeds = {"x": normal(2, 3, length, 8, seed=step), "at": ints(at, at + 1), "shift": ints(0)}
        if step in (3, 5):
            with pytest.raises(OperandError, match="out of range"):
                stream.run(None, {"x": normal(2, 3, 5, 8) * 50, "at": ints(7, 1), "shift": ints(9)})
            np.testing.assert_array_equal(stream.state()["past"], cache)
        if step == 4:
            stream, original = stream.copy(), stream
            original.run(None, feeds | {"x": -feeds["x"]})
        for item in range(2):
            cache[item][:, (at + item + np.arange(length)) % 10] = feeds["x"][item]
        total, present, _ = stream.run(None, feeds)
        np.testing.assert_array_equal(present, cache)
        np.testing.assert_allclose(total, cache.sum(2, keepdims=True), atol=1e-5)


def test_a_fixed_cache_is_not_copied():
    steps = all_steps(program_of(static_cache(), {"past": "present"}).steps)
    writers = [
        x for x in steps if isinstance(x, Launch) and any(y.kind == "state" for y in buffers_written_by(x))
    ]
    assert len(writers) == 2 and all(step.kernel.work.ordered for step in writers)
