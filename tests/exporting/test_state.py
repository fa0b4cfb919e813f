"""Exports that carry values from one run to the next."""

import copy
import ctypes
import re
import sys

import numpy as np
import onnx
import pytest
from exporting.building import SANITIZED, STRICT, assert_refused, build, call, run_source, succeed
from ops.test_microsoft_decoders import grouped, step
from streams.test_along import CUTS, LAYERS, built, dilated_network, signal
from streams.test_carried import CACHE, decoder, recurrent, tokens
from support import assert_same, by_onnxruntime, ints, model, node, normal

import onnxkiln
from onnxkiln import InferenceSession, InputError, UnsupportedError, VerificationError
from onnxkiln.exporting import state_tables

ALONG = {"x": 2}
COMMAND = [sys.executable, "-m", "onnxkiln", "compile"]
OK, BAD_ARGUMENT, BAD_OPERAND, OUT_OF_MEMORY, FULL = range(5)


def attempt_calls(program, calls, outputs=1):
    arguments, results = [], []
    for number, feeds in enumerate(calls):
        paths = [program.parent / f"{number}_{i}.npy" for i in range(len(feeds) + outputs)]
        for path, array in zip(paths, feeds.values()):
            np.save(path, array)
        arguments += paths
        results.append(paths[len(feeds) :])
    return call(program, *arguments), results


def run_calls(program, calls, outputs=1):
    done, results = attempt_calls(program, calls, outputs)
    assert done.returncode == 0, done.stderr
    return [[np.load(path) for path in paths] for paths in results]


def assert_as_stream(program, stream, names, calls):
    for found, feeds in zip(run_calls(program, calls, len(names)), calls, strict=True):
        assert_same(found, stream.run(names, feeds), rtol=1e-4, atol=1e-5)


def assert_as_whole(program, proto, x, cuts):
    blocks = np.split(x, np.cumsum(cuts), axis=2)[:-1]
    results = run_calls(program, [{"x": block} for block in blocks])
    found = np.concatenate([y for (y,) in results], axis=2)
    assert_same([found], by_onnxruntime(proto, {"x": x[:, :, : sum(cuts)]}), rtol=1e-4, atol=1e-4)


def macro(folder, name):
    found = re.search(rf"^#define net_{name} (\d+)$", (folder / "net.h").read_text(), re.MULTILINE)
    return found and int(found[1])


def test_a_cache_grows_on_the_heap(tmp_path):
    program = build(decoder(), tmp_path, *SANITIZED, carry=True)
    stream = InferenceSession(decoder(), engine="numpy").stream()
    assert_as_stream(program, stream, ["mixed", "token"], tokens(5, 1, 0, 1, 70, 1, 200, 2))
    assert macro(tmp_path, "STATE_SIZE") is None


def test_a_capacity_needs_no_heap_and_says_when_it_is_full(tmp_path):
    initial = dict.fromkeys(CACHE, normal(2, 3, 4, 8))
    options = {"carry": CACHE, "initial": initial, "capacity": 12, "dims": {"batch": 2}, "verify": True}
    program = build(decoder(), tmp_path, "-DKILN_NO_HEAP", **options)
    stream = InferenceSession(decoder(), engine="numpy").stream(initial=initial)
    assert_as_stream(program, stream, ["mixed", "token"], tokens(5, 1, 2))
    done, _ = attempt_calls(program, tokens(5, 1, 3), outputs=2)
    assert_refused(done, "the state is full: value 0 needs room for 13 steps, and has 12")


def test_grouped_attention_fills_its_capacity_without_a_heap(tmp_path):
    """A padded batch would make it turn back to the general program, which needs more room."""
    ends = np.cumsum(lengths := [5, 1, 4, 1, 1])
    calls = [step(n, end - n, batch=1) for n, end in zip(lengths, ends)]
    proto, carried = grouped(calls[0]), {"past_key": "keys", "past_value": "values"}
    calls = [{name: x for name, x in feeds.items() if name not in carried} for feeds in calls]
    program = build(proto, tmp_path, "-O1", "-DKILN_NO_HEAP", carry=carried, capacity=12, dims={"batch": 1})
    assert "#define KILN_MAY_TURN_BACK 1" in (tmp_path / "net.c").read_text()
    assert_as_stream(program, InferenceSession(proto, engine="numpy").stream(carried), ["y"], calls)


def test_blocks_of_any_length_give_the_whole_run_s_result(tmp_path):
    program = build(dilated_network(), tmp_path, *SANITIZED, along=ALONG)
    assert_as_whole(program, dilated_network(), signal(400), [*CUTS, 90, *[7] * 30, 50])


def stack(*names):
    return built(lambda net, x: [x := LAYERS[name](net, x) for name in names][-1])


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (("padded", "strided", "gru", "transposed"), {"capacity": 16}),
        (("down and up", "sum"), {"block": 3}),
        (("softmax",), {"block": 3}),
    ],
)
def test_blocks_with_a_bound_fit_the_header_s_sizes(tmp_path, layers, options):
    proto = stack(*layers)
    onnxkiln.export(proto, tmp_path, name="net", along=ALONG, dims={"batch": 2}, harness=True, **options)
    main = (tmp_path / "net_main.c").read_text()
    fixed = main.replace(
        "allocate(context.workspace_size)", "allocate(context.workspace_size = net_WORKSPACE_SIZE)"
    )
    assert fixed != main
    (tmp_path / "net_main.c").write_text(fixed)
    succeed("cc", *STRICT, "-O1", "-DKILN_NO_HEAP", "net.c", "net_main.c", "-o", "net", "-lm", cwd=tmp_path)
    assert_as_whole(tmp_path / "net", proto, signal(150), [3] * 40 if "block" in options else CUTS * 4)


def test_a_recurrent_state_takes_the_first_call_s_batch(tmp_path):
    proto, _ = recurrent()
    program = build(proto, tmp_path, "-O1", carry=True)
    calls = [{"x": normal(n, 5, 5, seed=n)} for n in (4, 1, 2)]
    assert_as_stream(program, InferenceSession(proto, engine="numpy").stream(), ["y"], calls)


def test_a_value_whose_shape_depends_on_data_is_carried_and_shown(tmp_path):
    nodes = [
        node("Concat", "kept x", "all", axis=0),
        node("Greater", "all limit", "mask"),
        node("Compress", "all mask", "rest"),
    ]
    feeds, shapes = {"x": normal(3), "kept": normal(1)}, {"x": ["n"], "kept": ["m"]}
    proto = model(nodes, feeds, "rest", {"limit": np.float32(0)}, shapes=shapes)
    arguments = {"kept": "rest"}, {"kept": np.float32([5, -1])}
    program = build(proto, tmp_path, *SANITIZED, carry=arguments[0], initial=arguments[1])
    stream = InferenceSession(proto, engine="numpy").stream(arguments[0], initial=arguments[1])
    assert_as_stream(program, stream, ["rest"], [{"x": normal(n, seed=n)} for n in (3, 40, 0, 300, 2)])


def assorted():
    """A counter with a first value of its own, a constant, a flag, and a mask as long as all the calls."""
    nodes = [
        node("Add", "count one", "next_count"),
        node("Identity", "table", "same_table"),
        node("Not", "flag", "next_flag"),
        node("Concat", "past x", "present", axis=0),
        node("Mul", "present mask", "masked"),
        node("ReduceSum", "masked", "total", keepdims=0),
        node("Gather", "table count", "entry"),
        node("Where", "flag entry total", "y"),
    ]
    state = {"count": np.array(1), "table": normal(9, 2), "flag": np.array([True, False]), "past": normal(0)}
    shapes = {"x": [2], "mask": ["all"], "past": ["old"], "table": ["rows", 2]}
    feeds, constants = (
        {"x": normal(2), "mask": normal(2), **state},
        {"one": np.array(1), "count": np.array(1)},
    )
    proto = model(nodes, feeds, "y next_count same_table next_flag present", constants, shapes=shapes)
    carried = dict(zip(state, ["next_count", "same_table", "next_flag", "present"]))
    return proto, carried, {name: state[name] for name in ("table", "flag")}


@pytest.mark.parametrize("options", [{"single_header": True}, {"capacity": 10, "weights": "file"}])
def test_values_of_every_kind_are_carried_together(tmp_path, options):
    proto, carried, initial = assorted()
    program = build(proto, tmp_path, *SANITIZED, carry=carried, initial=initial, verify=True, **options)
    stream = InferenceSession(proto, engine="numpy").stream(carried, initial=initial)
    calls = [{"x": normal(2, seed=i), "mask": normal(2 * i + 2)} for i in range(5)]
    assert_as_stream(program, stream, ["y"], calls)


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 16))


class Context:
    """Of the decoder's export."""

    def __init__(self, library):
        self.library, self.memory = library, (ctypes.c_uint64 * 128)()
        assert library.net_init(self.memory, None, ctypes.c_size_t(0)) == OK

    def run(self, feeds):
        inputs, outputs = (
            (Tensor * 2)(*(Tensor(x.ctypes.data, x.shape) for x in feeds.values())),
            (Tensor * 2)(),
        )
        if status := self.library.net_plan(self.memory, inputs, outputs, None):
            return status
        results = [np.empty(y.shape[:4], kind) for y, kind in zip(outputs, (np.float32, np.int64))]
        outputs[0].data, outputs[1].data = (y.ctypes.data for y in results)
        return self.library.net_run(self.memory, inputs, outputs) or results

    def get(self):
        value = Tensor()
        assert self.library.net_get_state(self.memory, 0, ctypes.byref(value)) == OK
        value.data = (array := np.empty(value.shape[:4], np.float32)).ctypes.data
        assert self.library.net_get_state(self.memory, 0, ctypes.byref(value)) == OK
        return array

    def set(self, array, index=0):
        return self.library.net_set_state(
            self.memory, index, ctypes.byref(Tensor(array.ctypes.data, array.shape))
        )

    def assert_as(self, stream, calls):
        for feeds in calls:
            assert_same(self.run(feeds), stream.run(["mixed", "token"], feeds), rtol=1e-4, atol=1e-5)
        assert_same([self.get()], list(stream.state().values()), atol=1e-5)


@pytest.fixture(scope="module", params=[{}, {"capacity": 400, "dims": {"batch": 2}}], ids=["heap", "bounded"])
def library(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    onnxkiln.export(decoder(), folder, name="net", carry=True, **request.param)
    succeed("cc", "-shared", "-fPIC", "net.c", "-o", "net.so", "-lm", cwd=folder)
    return ctypes.CDLL(folder / "net.so")


@pytest.fixture
def stream():
    return InferenceSession(decoder(), engine="numpy").stream()


def test_a_call_that_fails_changes_nothing(library, stream):
    context = Context(library)
    assert context.run({"x": normal(7, 3, 1, 8), "shift": ints(99)}) in (BAD_ARGUMENT, BAD_OPERAND)
    context.assert_as(stream, tokens(3))
    for length in (1, 300):
        assert context.run(tokens(length, seed=9)[0] | {"shift": ints(99)}) == BAD_OPERAND
    assert context.run({"x": normal(5, 3, 1, 8), "shift": ints(0)}) in (BAD_ARGUMENT, BAD_OPERAND)
    context.assert_as(stream, tokens(1, 2))


@pytest.mark.parametrize("function", ["net_reset", "net_release"])
def test_a_context_starts_again(library, stream, function):
    context = Context(library)
    for _ in range(2):
        context.assert_as(stream, tokens(80, 1))
        library[function](context.memory)
        stream.reset()
        assert context.get().shape[2] == 0


def test_the_state_is_copied_and_set(library, stream):
    first, second, third = (Context(library) for _ in range(3))
    first.assert_as(stream, tokens(3, 1))
    assert library.net_copy_state(second.memory, first.memory) == OK
    assert third.set(first.get()) == OK
    assert third.set(normal(2, 4, 1, 8)) == third.set(first.get(), index=1) == BAD_ARGUMENT
    for seed, context in enumerate((first, second, third)):
        context.assert_as(copy.copy(stream), tokens(1, 90, seed=10 * seed))


COUNTING = r"""
    #include <cstdio>
    #include <cstdlib>
    #include "net.hpp"
    extern "C" void *__libc_malloc(size_t);
    static int allocations;
    extern "C" void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
    using namespace kiln::net;
"""


def test_the_cpp_class_runs_without_allocating_and_copies_its_state(tmp_path):
    onnxkiln.export(dilated_network(), tmp_path, name="net", along=ALONG, capacity=4, dims={"batch": 1})
    text = r"""
        static void feed(Session &session, int first, int last, float *y) {
          for (int i = first; i < last; i++) {
            const float x[3] = {i * .01f, 1, -1};
            session.infer_into({x, {1, 3, 1}}, {y, 3});
          }
        }
        int main() {
          Session session;
          float y[3][3], x[120] = {};
          const int before = allocations;
          feed(session, 0, 99, y[0]);
          const int made = allocations - before;
          Session copy = session;
          feed(session, 99, 100, y[0]);
          feed(copy, 99, 100, y[1]);
          session.reset();
          feed(session, 0, 1, y[2]);
          std::printf("%d\n%.9g\n%.9g\n%.9g\n", made, y[0][1], y[1][1], y[2][1]);
          Tensor<float> result;
          std::printf("%zu\n", session.infer_into({x, {1, 3, 2}}, result)[0]);
          try { session.infer_into(result, result); } catch (const Error &e) { std::puts(e.what()); }
          try { session.infer_into({x, {1, 3, 2}}, {*y, 3}); } catch (const Error &e) { std::puts(e.what()); }
          try { session.infer({x, {1, 3, 40}}); } catch (const Error &e) { std::printf("%d\n", e.status); }
        }"""
    made, *samples, size, shared, short, status = run_source(tmp_path, COUNTING + text, cpp=True)
    x = np.float32([[np.arange(100) * 0.01, np.ones(100), -np.ones(100)]])
    (whole,) = by_onnxruntime(dilated_network(), {"x": x})
    np.testing.assert_allclose(np.float32(samples), whole[0, 1, [99, 99, 0]], atol=1e-4)
    assert (int(made), int(size), int(status)) == (0, 6, FULL)
    assert "shares its memory" in shared
    assert "has 6 elements, and its buffer has room for 3" in short


def test_verification_makes_calls_that_depend_on_the_state(tmp_path, monkeypatch):
    options = {"along": ALONG, "block": 1, "dims": {"batch": 1}, "verify": True}
    onnxkiln.export(dilated_network(), tmp_path, **options)
    source = state_tables.source
    monkeypatch.setattr(
        state_tables, "source", lambda *x: source(*x).replace("window[0] && held", "0 && held")
    )
    with pytest.raises(VerificationError, match="differs"):
        onnxkiln.export(dilated_network(), tmp_path, **options)


def test_the_command_takes_every_option(tmp_path):
    onnx.save(decoder("a=b", "c"), tmp_path / "net.onnx")
    np.save(tmp_path / "first.npy", normal(2, 3, 4, 8))
    options = ["--carry", "a=b=c", "--initial", "a=b=first.npy", "--capacity", "9", "--dim", "batch=2"]
    succeed(*COMMAND, "net.onnx", "-o", ".", *options, cwd=tmp_path)
    assert macro(tmp_path, "STATE_SIZE") > 2 * 3 * 9 * 8 * 4
    onnx.save(dilated_network(), tmp_path / "net.onnx")
    trace = succeed(*COMMAND, "net.onnx", "--along", "x:-1", "--block", "5", "--emit", "trace", cwd=tmp_path)
    assert "float[batch, 3, 5]" in trace
    assert "Write" in trace
    for option in ("--along=x", "--carry=x"):
        assert "expected INPUT" in call(*COMMAND, "net.onnx", "-o", ".", option, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("proto", "options", "message"),
    [
        (decoder, {"carry": True, "to": "python"}, "keeps no state"),
        (decoder, {"capacity": 4}, "no effect without carry"),
        (decoder, {"carry": True, "block": 4}, "no effect without along"),
        (decoder, {"carry": True, "capacity": 0}, "expected an integer"),
        (decoder, {"carry": True, "capacity": 4}, "fix the other lengths with --dim"),
        (decoder, {"carry": {"x": "nothing"}}, "no output 'nothing'"),
        (decoder, {"carry": True, "initial": {"x": normal(1)}}, "not carried"),
        (
            decoder,
            {"carry": True, "initial": dict.fromkeys(CACHE, normal(2, 3, 5, 8)), "capacity": 4},
            "5 steps",
        ),
        (lambda: recurrent()[0], {"carry": True, "capacity": 4}, "nothing grows"),
        (dilated_network, {"carry": True}, "no names pair up"),
        (dilated_network, {"along": ALONG, "dims": {"time": 4}}, "with --block"),
    ],
)
def test_bad_options_are_named(tmp_path, proto, options, message):
    with pytest.raises(InputError, match=message):
        onnxkiln.export(proto(), tmp_path, **options)
    assert not any(tmp_path.iterdir())


def test_carried_strings_are_refused(tmp_path):
    proto = model([node("Identity", "x")], {"x": np.array(["a"], object)})
    with pytest.raises(UnsupportedError, match="not a tensor of numbers"):
        onnxkiln.export(proto, tmp_path, carry={"x": "y"})


def test_caches_with_one_name_for_their_lengths_may_part_ways(tmp_path):
    nodes = [node("Concat", "p x", "grown", axis=0), node("Concat", "q x", "both", axis=0)]
    nodes += [node("Slice", "both one end", "slid"), node("Concat", "grown both", "all", axis=0)]
    feeds = {"x": normal(1), "p": normal(3), "q": normal(3, seed=1)}
    constants, shapes = {"one": ints(1), "end": ints(2**63 - 1)}, {"p": ["past"], "q": ["past"]}
    proto = model([*nodes, node("ReduceSum", "all")], feeds, "y grown slid", constants, shapes=shapes)
    state = {"carry": {"p": "grown", "q": "slid"}, "initial": {"p": feeds["p"], "q": feeds["q"]}}
    assert onnxkiln.export(proto, tmp_path, verify=True, **state)
    with pytest.raises(InputError, match="give --capacity"):
        onnxkiln.export(proto, tmp_path, target="cortex-m4", library="static", **state)
