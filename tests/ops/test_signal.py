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


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_compilation_is_accurate_at_every_length(dtype, engine):
    nodes = [node("DFT", "x", "forward"), node("DFT", "x", "back", inverse=1)]
    proto = model(nodes, {"x": normal(1, 1, 2, dtype=dtype)}, "forward back", shapes={"x": ["rows", "n", 2]})
    session = onnxkiln.InferenceSession(proto, engine=engine)
    for n in [*range(1, 140), 29 * 31, 2048, 2049, 3000, 16_000, 16_001, 100_003]:
        x = normal(1 + n % 19 if n < 3000 else 2, n, 2, dtype=dtype)
        z = joined(x.astype(np.float64))
        for result, expected in zip(session.run(None, {"x": x}), (np.fft.fft(z), np.fft.ifft(z))):
            error = np.linalg.norm(joined(result) - expected) / np.linalg.norm(expected)
            assert error < 6 * np.finfo(dtype).eps, n


@pytest.mark.parametrize("rows", [0, 11])
@pytest.mark.parametrize("n", [200, 1009])
def test_a_sample_that_is_not_finite_spoils_only_its_own_signal(n, rows):
    x = normal(11, n, 1)
    expected = parted(np.fft.rfft(joined(x)))
    x[1, 0], x[4, 7], x[10, -1] = np.inf, np.nan, -np.inf
    expected[[1, 4, 10]] = np.nan
    feeds = {"x": x[:rows]}
    proto = model([node("DFT", "x", onesided=1)], feeds, shapes={"x": ["rows", n, 1]})
    check(proto, feeds, [expected[:rows]], atol=3e-5)


def test_a_spectrum_has_the_same_bits_alone_in_a_batch_and_on_any_threads():
    feeds = {"x": normal(203, 360, 1)}
    proto = model([node("DFT", "x")], feeds, shapes={"x": ["rows", 360, 1]})
    results = []
    for threads in (1, 3):
        options = onnxkiln.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxkiln.InferenceSession(proto, options, engine=ENGINES[-1])
        results += session.run(None, feeds)
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(session.run(None, {"x": feeds["x"][:1]})[0], results[0][:1])


@pytest.mark.parametrize(
    ("n", "step", "parts"), [(16, 4, 1), (5, 3, 2), (67, 20, 1), (16, 2**62, 1), (400, 160, 1), (401, 7, 2)]
)
def test_stft_of_a_fixed_window_is_right_for_short_and_long_frames(n, step, parts):
    feeds, window = {"x": normal(3, 2000, parts)}, normal(n)
    frames = np.lib.stride_tricks.sliding_window_view(joined(feeds["x"]), n, 1)[:, ::step]
    spectra = (np.fft.rfft if parts == 1 else np.fft.fft)(frames * window)
    nodes, constants = [node("STFT", "x step w", onesided=2 - parts)], {"step": step, "w": window}
    proto = model(nodes, feeds, "y", constants, shapes={"x": ["batch", "time", parts]})
    check(proto, feeds, [parted(spectra)], atol=5e-5)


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
@pytest.mark.parametrize("n", [20, 400, 512, 2 * 521])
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
