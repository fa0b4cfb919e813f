"""Exports for Cortex-M: on QEMU's boards, and with sanitizers on this machine."""

import re

import numpy as np
import pytest
from exporting.boards import keyword_spotter, run_on_board
from exporting.building import SANITIZED, build, dense, run
from onnxruntime_tools import dynamic
from small_networks import convolutional
from support import assert_same, by_onnxruntime, by_reference, model, node, normal

import onnxkiln
from onnxkiln.errors import InputError
from onnxkiln.exporting.platforms import Platform
from onnxkiln.frontend.source import Source
from onnxkiln.tools.stages import compile_in_stages

CONVOLUTIONS = [
    # The input's shape, the features, the taps and the attributes.
    ((1, 8, 5, 3), 8, (1, 1), {}),
    ((2, 12, 5, 4), 5, (1, 1), {"strides": [2, 3]}),
    ((1, 4, 3, 3), 4, (1, 1), {"pads": [1, 0, 0, 2]}),
    ((1, 3, 7, 6), 7, (3, 2), {"pads": [2, 0, 1, 3], "strides": [2, 1], "dilations": [1, 2]}),
    ((3, 8, 3, 3), 6, (3, 3), {"pads": [1, 1, 1, 1], "group": 2}),
    ((1, 3, 4, 5), 6, (2, 2), {"group": 3}),
    ((2, 8, 5, 4), 8, (3, 3), {"pads": [1, 1, 1, 1], "group": 8}),
    ((2, 6, 7, 8), 6, (3, 3), {"pads": [0, 0, 1, 0], "strides": [2, 2], "group": 6}),
    ((1, 7, 9, 5), 7, (2, 3), {"pads": [3, 4, 0, 0], "strides": [4, 1], "dilations": [2, 2], "group": 7}),
    ((1, 4, 6, 3), 4, (2, 1), {"pads": [3, 0, 0, 0], "strides": [2, 1], "group": 4}),
    ((2, 5, 11), 5, (4,), {"pads": [3, 0], "group": 5}),
    ((1, 5, 11), 3, (3,), {"dilations": [3]}),
]


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def layers(shapes=None):
    """Each scale is a power of two, so floats compute the codes exactly, and there are ties."""
    rng, nodes, constants, feeds = np.random.default_rng(0), [], {}, {}
    products = [((1, 9), 3), ((2, 3, 16), 6)]
    for i, (shape, features, *conv) in enumerate([*CONVOLUTIONS, *products]):
        given, made = [np.int8, np.uint8][i % 2], [np.int8, np.uint8][i // 2 % 2]
        feeds[f"x{i}"] = codes(rng, given, *shape)
        taps, attributes = conv or (None, {})
        filters = (features, shape[1] // attributes.get("group", 1), *taps) if conv else (shape[-1], features)
        w, scales = codes(rng, np.int8, *filters), np.float32(2.0 ** -rng.integers(7, 11, features))
        if conv:  # a column of small weights has a large scale
            w[0], scales[0] = rng.integers(-1, 2, filters[1:]), [0.5, 0.125][i % 2]
        own = {"w": w, "scales": scales, "zero": codes(rng, given), "next": np.array(9, made)}
        own["bias"] = rng.integers(-99, 99, features).astype(np.float32) * scales
        constants |= {f"{name}{i}": value for name, value in own.items()}
        nodes += [
            node("DequantizeLinear", f"x{i} one zero{i}", f"a{i}"),
            node("DequantizeLinear", f"w{i} scales{i}", f"b{i}", axis=0 if conv else 1),
            node(
                "Conv" if conv else "MatMul", f"a{i} b{i} {f'bias{i}' if conv else ''}", f"s{i}", **attributes
            ),
            node("Clip", f"s{i} low high", f"c{i}") if i % 3 == 0 else node("Identity", f"s{i}", f"c{i}"),
            node("QuantizeLinear", f"c{i} one next{i}", f"y{i}"),
        ]
    constants |= {"one": np.float32(1), "low": np.float32(-20.5), "high": np.float32(70)}
    outputs = " ".join(name.replace("x", "y") for name in feeds)
    return model(nodes, feeds, outputs, constants, opset=21, shapes=shapes), feeds


def printed(proto):
    *_, last = (
        x
        for x in compile_in_stages(Source.of(proto).graph, Platform.named("cortex-m4").target)
        if x.name == "memory"
    )
    return last.text()


def test_quantised_layers_share_two_kernels():
    text = printed(layers()[0])
    assert (text.count("kiln_dense_layer("), text.count("kiln_depthwise_layer(")) == (9, 5)
    assert "gemm" not in text


@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4"])
def test_layers_give_exactly_the_codes(core, tmp_path):
    proto, feeds = layers()
    assert_same(run_on_board(proto, feeds, core, tmp_path).outputs, by_onnxruntime(proto, feeds))


def test_layers_of_any_size_keep_to_their_buffers(tmp_path):
    free = {f"x{i}": [f"n{i}", shape[1], f"h{i}", *shape[3:]] for i, (shape, *_) in enumerate(CONVOLUTIONS)}
    proto, feeds = layers(free)
    program = build(proto, tmp_path, *SANITIZED, target="cortex-m4")
    larger = {name: np.tile(x, [2, 1, 3, 1][: x.ndim]) if name in free else x for name, x in feeds.items()}
    for given in (feeds, larger):
        assert_same(run(program, *given.values(), outputs=len(given)), by_onnxruntime(proto, given))


def test_a_layer_does_not_overwrite_an_input_that_is_read_again(tmp_path):
    rng = np.random.default_rng(0)
    feeds = {"x": codes(rng, np.uint8, 1, 4, 5, 5)}
    constants = {
        "w": codes(rng, np.int8, 4, 4, 1, 1),
        "s": np.float32(2**-8),
        "z": np.uint8(128),
        "o": np.int8(0),
    }
    nodes = [node("QLinearConv", f"{x} s z w s o s z", y) for x, y in ("xa", "ab", "bc")]
    proto = model([*nodes, node("BitwiseXor", "a c")], feeds, constants=constants)
    assert_same(run(build(proto, tmp_path, target="cortex-m4"), *feeds.values()), by_reference(proto, feeds))


@pytest.mark.parametrize(
    ("w", "bias", "scale"), [(255, 0, 1), (1, 0.3, 1), (1, 2.0**31, 2.0**-24), (1, 0, 2.0**-30)]
)
def test_a_layer_that_integers_cannot_rescale_takes_the_usual_way(w, bias, scale):
    """Its weights exceed int8, its bias is not whole steps, or 32 bits would overflow."""
    nodes = [
        node("DequantizeLinear", "x one", "a"),
        node("DequantizeLinear", "w one", "b"),
        node("Conv", "a b bias", "sums"),
        node("QuantizeLinear", "sums scale"),
    ]
    constants = {"w": np.full((1, 4, 1), w, np.uint8), "bias": np.float32([bias]), "one": np.float32(1)}
    proto = model(
        nodes, {"x": np.ones((1, 4, 3), np.uint8)}, constants=constants | {"scale": np.float32(scale)}
    )
    assert "kiln_dense_layer" not in printed(proto)


@pytest.mark.parametrize(("core", "instructions"), [("cortex-m0", 25_000_000), ("cortex-m4", 7_000_000)])
def test_the_keyword_spotter_keeps_to_its_budgets(core, instructions, tmp_path):
    network = keyword_spotter()
    done = run_on_board(network.proto, network.feeds(9), core, tmp_path)
    (probabilities, logits), expected = done.outputs, by_onnxruntime(network.proto, network.feeds(9))
    assert_same(probabilities, expected[0], atol=1.01 / 255)
    assert_same(logits, expected[1], atol=1.01 * np.ptp(expected[1]) / 200)
    assert 2_000_000 < done.instructions < instructions
    assert done.flash < 42_000
    assert done.ram < 10_500
    assert done.stack <= done.declared_stack < 1.6 * done.stack


def test_the_stack_s_bound_covers_the_sort_s_second_round(tmp_path):
    feeds = {"x": np.append(np.arange(99)[::-1] * 3 % 100, 2**62)}
    proto = model([node("TopK", "x k", "y places")], feeds, "y places", {"k": np.int64([100])})
    done = run_on_board(proto, feeds, "cortex-m4", tmp_path)
    assert_same(done.outputs, by_onnxruntime(proto, feeds))
    assert done.stack <= done.declared_stack


def test_a_library_with_state_has_its_sizes_and_needs_no_heap(tmp_path):
    nodes, constants = [node("Conv", "x w", pads=[2, 0])], {"w": normal(3, 2, 3)}
    proto = model(nodes, {"x": normal(1, 2, 9)}, constants=constants, shapes={"x": [1, 2, "time"]})
    onnxkiln.export(
        proto, tmp_path, name="net", along={"x": 2}, block=4, target="cortex-m33", library="static"
    )
    sizes = dict(re.findall(r"#define net_(\w+)_SIZE (\d+)", (tmp_path / "net.h").read_text()))
    assert all(int(sizes[kind]) > 0 for kind in ("WORKSPACE", "STATE", "STACK"))
    assert not re.search(rb"malloc|printf", (tmp_path / "libnet.a").read_bytes())


def test_other_products_use_the_usual_kernels(tmp_path):
    """Convolutions of integers and of floats, with activations and pools between them."""
    network = dynamic(convolutional(), "QUInt8")
    done = run_on_board(network.proto, network.feeds(9), "cortex-m4", tmp_path)
    assert_same(done.outputs, by_onnxruntime(network.proto, network.feeds(9)), atol=5e-3)
    assert done.stack <= done.declared_stack < 2048


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "arm-none-eabihf:cortex-m3"}, "no floating-point unit"),
        ({"target": "cortex-m4", "threads": 2}, "a microcontroller has no threads"),
        ({"target": "cortex-m4", "library": "shared"}, "no shared libraries"),
        ({"target": "arm-none-eabi"}, "a core such as cortex-m4"),
        ({"target": "arm-linux-gnueabihf:cortex-m4"}, "a core such as cortex-m4"),
    ],
)
def test_what_a_microcontroller_cannot_do_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        onnxkiln.export(dense(4), tmp_path, **options)
