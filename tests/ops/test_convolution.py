import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ENGINES, by_onnxruntime, check, model, node, normal, symbolic

import onnxkiln


def convolve(op, x, w, *, bias=False, fed=False, free=False, oracle=by_onnxruntime, opset=22, **attributes):
    weights = {"w": w}
    if bias:
        features = w.shape[0] if op == "Conv" else w.shape[1] * attributes.get("group", 1)
        weights["b"] = normal(features, dtype=x.dtype)
    feeds, constants = ({"x": x, **weights}, {}) if fed else ({"x": x}, weights)
    shapes = {"x": ["batch", x.shape[1], *"hwdt"[: x.ndim - 2]]} if free else None
    nodes = [node(op, " ".join(["x", *weights]), **attributes)]
    proto = model(nodes, feeds, constants=constants, shapes=shapes, opset=opset)
    expected = [scattered(x, *weights.values(), **attributes)] if oracle is scattered else oracle
    tolerance = 1e-12 if x.dtype == np.float64 else 1e-4
    return check(proto, feeds, expected, tolerance, tolerance)[0]


def scattered(x, w, b=None, *, group=1, auto_pad="NOTSET", output_shape=None, **attributes):
    """ConvTranspose as the spec describes it: every input position adds a copy of the kernel."""
    rank = x.ndim - 2
    strides, dilations = (np.array(attributes.get(name, [1] * rank)) for name in ("strides", "dilations"))
    extras, pads = attributes.get("output_padding", 0), np.array(attributes.get("pads", [0] * 2 * rank))
    whole = (np.array(x.shape[2:]) - 1) * strides + (np.array(w.shape[2:]) - 1) * dilations + 1 + extras
    before, lengths = pads[:rank], whole - pads[:rank] - pads[rank:]
    if output_shape or auto_pad.startswith("SAME"):
        lengths = np.array(output_shape or x.shape[2:] * strides)
        excess = np.maximum(whole - lengths, 0)
        before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
    y = np.zeros((len(x), w.shape[1] * group, *np.maximum(whole, before + lengths)))
    for tap in np.ndindex(w.shape[2:]):
        places = map(
            slice, tap * dilations, tap * dilations + (np.array(x.shape[2:]) - 1) * strides + 1, strides
        )
        parts = zip(np.split(x.astype(float), group, 1), np.split(w[:, :, *tap], group))
        y[:, :, *places] += np.concatenate([np.einsum("nc...,cf->nf...", *pair) for pair in parts], 1)
    y = y[:, :, *map(slice, before, before + lengths)]
    return (y if b is None else y + b.reshape(-1, *[1] * rank)).astype(x.dtype)


TRANSPOSED = {
    "strided": ((2, 3, 7), (3, 4, 3), {"strides": [2], "pads": [1, 0], "output_padding": [1]}),
    "stride beyond the kernel": ((1, 2, 5), (2, 3, 2), {"strides": [5]}),
    "dilated": ((1, 2, 4, 5), (2, 3, 3, 2), {"strides": [2, 3], "dilations": [2, 2], "pads": [1, 0, 2, 1]}),
    "grouped": ((2, 6, 3, 4), (6, 2, 2, 3), {"group": 3, "strides": [2, 1], "kernel_shape": [2, 3]}),
    "depthwise": ((1, 19, 4, 4), (19, 1, 4, 4), {"group": 19, "strides": [2, 2], "pads": [1] * 4}),
    "many channels": ((1, 70, 9), (70, 37, 8), {"strides": [4], "pads": [2, 2]}),
    "same upper": ((1, 2, 3, 4), (2, 2, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
    "same lower": ((1, 2, 3, 4), (2, 2, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
    "valid": ((1, 1, 4), (1, 1, 3), {"strides": [2], "auto_pad": "VALID"}),
    "smaller shape": ((1, 2, 4, 4), (2, 1, 3, 3), {"strides": [2, 2], "output_shape": [8, 6]}),
    "larger shape": ((1, 1, 3, 3), (1, 2, 3, 3), {"strides": [3, 2], "output_shape": [10, 8]}),
    "volume": ((1, 2, 2, 3, 4), (2, 3, 2, 2, 3), {"strides": [2, 1, 2], "pads": [0, 1, 1, 1, 0, 0]}),
}


@pytest.mark.parametrize("case", TRANSPOSED)
def test_conv_transpose_agrees_with_onnxruntime_for_symbolic_lengths(case):
    x, w, attributes = TRANSPOSED[case]
    convolve("ConvTranspose", normal(*x), normal(*w), bias=True, free=True, **attributes)


@pytest.mark.parametrize("case", ["dilated", "grouped", "many channels"])
def test_conv_transpose_keeps_full_precision_with_fed_float64_weights(case):
    x, w, attributes = TRANSPOSED[case]
    x, w = (normal(*shape, dtype=np.float64) for shape in (x, w))
    convolve("ConvTranspose", x, w, bias=True, fed=True, oracle=scattered, **attributes)


def test_conv_transpose_has_four_spatial_axes():
    x, w = normal(1, 2, 2, 3, 2, 3), normal(2, 3, 2, 2, 1, 3)
    convolve("ConvTranspose", x, w, oracle=scattered, strides=[2, 1, 3, 2], opset=1)


def test_far_beyond_the_natural_size_there_is_only_the_bias():
    x, w = normal(1, 2, 3), normal(2, 2, 2)
    y = convolve("ConvTranspose", x, w, bias=True, oracle=scattered, strides=[2], output_shape=[15])
    assert (normal(2) == y[0, :, 6:].T).all()


def test_conv_transpose_takes_an_empty_batch():
    y = convolve("ConvTranspose", normal(0, 2, 3), normal(2, 4, 2), free=True, oracle=scattered, strides=[2])
    assert y.shape == (0, 4, 6)


@st.composite
def windows(draw, op):
    rank, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 5]))
    channels, features = (draw(st.sampled_from([1, 2, 3, 9, 17])) for _ in range(2))

    def numbers(low, high, count=rank):
        return np.array(draw(st.lists(st.integers(low, high), min_size=count, max_size=count)))

    taps, strides, dilations, lengths = numbers(1, 4), numbers(1, 4), numbers(1, 3), numbers(1, 6)
    attributes = {"group": group, "strides": strides, "dilations": dilations}
    if op == "Conv":
        w, lengths = (features * group, channels), lengths + (taps - 1) * dilations
        choices = [{"pads": numbers(0, 3, 2 * rank)}]
        choices += [{"auto_pad": mode, "dilations": [1] * rank} for mode in ("SAME_UPPER", "SAME_LOWER")]
    else:
        w, attributes["output_padding"] = (channels * group, features), numbers(0, 3) % strides
        room = np.tile(((lengths - 1) * strides + (taps - 1) * dilations) // 2, 2)
        choices = [{"pads": np.minimum(numbers(0, 4, 2 * rank), room)}, {"output_shape": numbers(1, 12)}]
        choices += [{"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER")]
    attributes |= draw(st.sampled_from(choices))
    x = normal(draw(st.integers(1, 2)), channels * group, *lengths)
    flags = {name: draw(st.booleans()) for name in ("bias", "fed", "free")}
    return x, normal(*w, *taps), flags | {name: np.asarray(v).tolist() for name, v in attributes.items()}


@given(windows("ConvTranspose"))
def test_any_conv_transpose_follows_the_formula(case):
    x, w, options = case
    convolve("ConvTranspose", x, w, oracle=scattered, **options)


@given(windows("Conv"))
def test_any_conv_agrees_with_onnxruntime(case):
    x, w, options = case
    convolve("Conv", x, w, **options)


@pytest.mark.parametrize(("w", "group"), [((20, 1, 3, 3), 20), ((40, 1, 3, 3), 20), ((12, 5, 3, 3), 4)])
def test_conv_is_depthwise_or_grouped(w, group):
    convolve("Conv", normal(2, 20, 7, 6), normal(*w), bias=True, free=True, group=group, pads=[1, 0, 1, 2])


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_even_the_weights_may_have_symbolic_lengths(op):
    feeds = {"x": normal(2, 3, 9), "w": normal(3, 3, 4)}
    check(model([node(op, "x w", strides=[2])], feeds, shapes=symbolic(feeds)), feeds, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Conv", "x w", {"group": 2}, "2 groups"),
        ("Conv", "x w", {"kernel_shape": [2]}, "kernel_shape"),
        ("Conv", "x w", {"strides": [0]}, "strides"),
        ("Conv", "x w", {"dilations": [9]}, "does not fit"),
        ("Conv", "x w", {"auto_pad": "SAME"}, "auto_pad"),
        ("Conv", "x w b", {}, "bias"),
        ("ConvTranspose", "x w", {"group": 0}, "groups"),
        ("ConvTranspose", "x w", {"output_padding": [1]}, "output_padding"),
        ("ConvTranspose", "x w", {"output_shape": [4, 4]}, "output_shape"),
        ("ConvTranspose", "x w", {"output_shape": [-4]}, "lengths"),
        ("ConvTranspose", "x w", {"output_shape": [2**62]}, "too many"),
        ("ConvTranspose", "x w", {"pads": [5, 5]}, "lengths"),
        ("ConvTranspose", "x w", {"pads": [1, 1], "auto_pad": "SAME_UPPER"}, "together"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(engine, op, inputs, attributes, message):
    feeds, constants = {"x": normal(1, 2, 5)}, {"w": normal(2, 2, 3), "b": normal(3)}
    proto = model([node(op, inputs, name="layer", **attributes)], feeds, constants=constants)
    with pytest.raises(onnxkiln.OnnxkilnError, match=f"'layer'.*{message}"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("stride", [1, 2])
def test_an_axis_shorter_than_the_filter_is_refused(engine, stride):
    feeds, nodes = {"x": normal(1, 1, 2)}, [node("Conv", "x w", strides=[stride])]
    proto = model(nodes, feeds, constants={"w": normal(1, 1, 3)}, shapes=symbolic(feeds))
    with pytest.raises(onnxkiln.OperandError, match="spans 3 does not fit a padded axis of length 2"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)


@pytest.mark.parametrize("engine", ENGINES)
def test_pads_may_not_crop_a_transposed_convolution_to_nothing(engine):
    feeds = {"x": normal(1, 1, 1)}
    proto = model([node("ConvTranspose", "x w", pads=[1, 1])], feeds, constants={"w": normal(1, 1, 2)})
    with pytest.raises(onnxkiln.OperandError, match=r"would have lengths \[0\]"):
        onnxkiln.InferenceSession(proto, engine=engine).run(None, feeds)
