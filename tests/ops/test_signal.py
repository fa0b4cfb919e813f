import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ENGINES, by_reference, check, model, node, normal, symbolic

import onnxkiln
from onnxkiln.errors import ModelError, OperandError


def joined(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def parted(z):
    return np.stack([z.real, z.imag], -1)


@given(st.integers(1, 9), st.integers(1, 150), st.integers(1, 2), st.booleans())
def test_every_transform_cuts_or_fills_to_its_length(length, n, parts, fed):
    feeds = {"x": normal(length, 2, parts, dtype=np.float64)}
    z, constants = joined(feeds["x"]), {"axis": 0}
    (feeds if fed else constants)["n"] = np.array(n)
    half = parted(np.fft.rfft(z, n, 0)) if parts == 1 else np.fft.irfft(z, n, 0)[..., None]
    nodes = [
        node("DFT", "x n axis", "forward"),
        node("DFT", "x n axis", "back", inverse=1),
        node("DFT", "x n axis", "half", onesided=1, inverse=parts - 1),
    ]
    expected = [parted(np.fft.fft(z, n, 0)), parted(np.fft.ifft(z, n, 0)), half]
    proto = model(nodes, feeds, "forward back half", constants, shapes={"x": ["length", "batch", parts]})
    check(proto, feeds, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("n", [400, 509, 2 * 521, 1 << 15])
def test_long_transforms_keep_full_precision_whatever_their_factors(n):
    feeds = {"x": normal(2, n, 1, dtype=np.float64)}
    expected = parted(np.fft.fft(joined(feeds["x"])))
    check(model([node("DFT", "x")], feeds), feeds, [expected], rtol=0, atol=1e-14 * n**0.5)


def test_opset_17_transforms_axis_one_of_any_shape():
    feeds = {"x": normal(2, 6, 3, 1)}
    proto = model([node("DFT", "x")], feeds, opset=17, shapes={"x": list("abcd")})
    check(proto, feeds, [parted(np.fft.fft(joined(feeds["x"]), axis=1))], atol=1e-5)


@pytest.mark.parametrize(("inputs", "parts"), [("x step w", 1), ("x step _ n", 2), ("x step w n", 1)])
def test_stft_transforms_each_frame(inputs, parts):
    feeds = {"x": normal(2, 200, parts), "step": np.array(30), "w": normal(80), "n": np.array(80)}
    frames = np.lib.stride_tricks.sliding_window_view(joined(feeds["x"]), 80, 1)[:, ::30]
    spectra = (np.fft.rfft if parts == 1 else np.fft.fft)(frames * (feeds["w"] if "w" in inputs else 1))
    proto = model([node("STFT", inputs, onesided=2 - parts)], feeds, shapes={"x": ["batch", "time", parts]})
    check(proto, feeds, [parted(spectra)], atol=2e-5)


def test_stft_takes_a_real_signal_as_pytorch_exports_it():
    feeds = {"x": normal(2, 60)}
    constants = {"step": 5, "w": normal(20), "n": 20}
    check(
        model([node("STFT", "x step w n")], feeds, "y", constants, shapes=symbolic(feeds)), feeds, atol=1e-4
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("n", [20, 400, 512])
def test_the_first_and_middle_bins_of_a_real_signal_are_exactly_real(n, engine):
    feeds = {"x": normal(3, n, 1)}
    session = onnxkiln.InferenceSession(model([node("DFT", "x", onesided=1)], feeds), engine=engine)
    assert not session.run(None, feeds)[0][:, [0, -1], 1].any()


def test_symmetric_windows_are_numpys():
    feeds, names = {"n": np.array(9, np.int32)}, ["Hann", "Hamming", "Blackman"]
    nodes = [node(f"{name}Window", "n", name, periodic=0, output_datatype=11) for name in names]
    expected = [np.hanning(9), np.hamming(9), np.blackman(9)]
    check(model(nodes, feeds, " ".join(names), opset=29), feeds, expected, rtol=0, atol=1e-14)


def test_the_hamming_window_of_opset_17_has_unrounded_coefficients():
    feeds = {"n": np.array(8)}
    check(model([node("HammingWindow", "n")], feeds, opset=17), feeds)


@pytest.mark.parametrize(("bands", "n", "lower"), [(80, 400, 0), (12, 64, 125)])
def test_mel_weights_agree_with_the_reference(bands, n, lower):
    feeds = {"bands": np.array(bands), "n": np.array(n), "rate": np.array(16000)}
    feeds |= {"lower": np.array(lower, np.float32), "upper": np.array(7600, np.float32)}
    check(model([node("MelWeightMatrix", " ".join(feeds))], feeds), feeds, by_reference)


@pytest.mark.parametrize(
    ("each", "error", "message"),
    [
        (node("DFT", "w"), OperandError, "expected a shape"),
        (node("DFT", "x zero"), OperandError, "positive"),
        (node("DFT", "x _ two"), OperandError, "last axis"),
        (node("DFT", "x", onesided=1), OperandError, "real signal"),
        (node("STFT", "x zero"), OperandError, "frame_step is 0"),
        (node("STFT", "x two w"), OperandError, "does not fit"),
        (node("STFT", "x two w two"), OperandError, "must agree"),
        (node("HannWindow", "two", output_datatype=8), ModelError, "output_datatype"),
    ],
)
def test_bad_signals_are_refused(each, error, message):
    feeds = {"x": normal(1, 4, 2), "w": normal(5)}
    proto = model([each], feeds, "y", {"zero": 0, "two": 2})
    with pytest.raises(error, match=message):
        onnxkiln.InferenceSession(proto, engine="numpy").run(None, feeds)
