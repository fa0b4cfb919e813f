"""Fourier transforms, window functions and the mel scale.

A signal's last axis holds its real part and, if it has one, its imaginary part.
"""

import math
from collections.abc import Sequence

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import FLOAT64, Array, DType
from onnxkiln.dims import Size
from onnxkiln.errors import OperandError
from onnxkiln.ir.fourier import Fourier, has_small_factors
from onnxkiln.ops.reductions import one_axis
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.shaping import first_windows

_MOST_PRODUCTS = 64
"""Up to this many bins times parts, a matrix product is faster than an FFT."""
_MOST_PRODUCTS_WITH_LARGE_FACTOR = 256


def _transform(
    x: Tensor, n: Size, step: Size, bins: Size, window: Tensor | None = None, *, inverse: bool = False
) -> Tensor:
    """Frames of `n` samples to spectra: [signals, samples, parts] to [signals, frames, bins, 2]."""
    signals, samples, parts = x.shape
    windows = [] if window is None else [window]
    if not dtypes.is_float(tn.same_dtype(x, *windows)):
        raise OperandError(f"expected a signal of floats, found {dtypes.NAMES[x.dtype]}")
    shape = (signals, (samples - n) // step + 1, bins, 2)
    if isinstance(n, int) and isinstance(step, int) and step <= n:
        most = _MOST_PRODUCTS if has_small_factors(n) else _MOST_PRODUCTS_WITH_LARGE_FACTOR
        if int(bins * parts) <= most:
            matrix = tn.constant(_matrix(n, int(bins), inverse)[:, : int(parts)], x.dtype)
            if window is not None:
                matrix *= tn.reshape(window, [n, 1, 1, 1])
            frames = x if samples == n else first_windows(x, [shape[1], 1], [n, parts], [step, 1], [1, 1])
            rows = tn.reshape(frames, [*shape[:2], n * parts])
            return tn.reshape(tn.matmul(rows, tn.reshape(matrix, [n * parts, bins * 2])), shape)
    return apply(Fourier(shape, n, step, inverse), x, *windows)


def _matrix(n: int, bins: int, inverse: bool) -> Array:
    """What each part of each sample adds to each part of each bin: [n, 2, bins, 2].

    Half a turn is exactly real, or rounding would choose between π and -π for the phase of the last bin.
    """
    steps = np.outer(np.arange(n), np.arange(bins)) % n
    angle = steps * (math.tau if inverse else -math.tau) / n
    real, imaginary = np.cos(angle), np.where(2 * steps == n, 0, np.sin(angle))
    matrix = np.stack([np.stack([real, imaginary], -1), np.stack([-imaginary, real], -1)], 1)
    return matrix / n if inverse else matrix


def _whole_transform(x: Tensor, bins: Size, *, inverse: bool = False) -> Tensor:
    """[..., n, parts] becomes [..., bins, 2]."""
    *batch, n, parts = x.shape
    y = _transform(tn.reshape(x, [dims.product(batch), n, parts]), n, 1, bins, inverse=inverse)
    return tn.reshape(y, [*batch, bins, 2])


def _conjugate(x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 else x * tn.constant([1, -1], x.dtype)


def _fitted(x: Tensor, n: Size) -> Tensor:
    """A signal cut, or filled with zeros, to this length."""
    return tn.reshape(tn.pad(x, [(0, n - x.shape[-2]), (0, 0)]), [*x.shape[:-2], n, x.shape[-1]])


def _mirrored(half: Tensor, n: Size) -> Tensor:
    """The whole spectrum of a real signal of length `n`, from its first half."""
    k = tn.iota(n)
    whole = tn.gather(_fitted(half, n // 2 + 1), [tn.minimum(k, n - k)], -2)
    return tn.where(tn.unsqueeze(2 * k > n, 1), _conjugate(whole), whole)


def _as_signal(x: Tensor) -> Tensor:
    """`x` with a last axis whose length is known before the model runs."""
    parts = x.shape[-1] if x.rank >= 2 else 0
    fits = dims.any_of(dims.eq(parts, 1), dims.eq(parts, 2))
    tn.require(fits, "expected a shape [..., length, 1] or [..., length, 2], found {}", x.shape)
    return x if isinstance(parts, int) else tn.reshape(tn.pad(x, [(0, 2 - parts)]), [*x.shape[:-1], 2])


def _positive(name: str, size: Size) -> Size:
    tn.require(dims.gt(size, 0), f"{name} is {{}}; expected a positive number", size)
    return dims.maximum(size, 1) if any(symbol.opaque for symbol in dims.symbols_of(size)) else size


def _bins(x: Tensor, n: Size, onesided: int) -> Size:
    if onesided:
        tn.require(
            dims.eq(x.shape[-1], 1), "a one-sided transform needs a real signal, not shape {}", x.shape
        )
    return n // 2 + 1 if onesided else n


@op("DFT", since=20, widen=True)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    signal = _as_signal(x)
    along = x.rank - 2 if axis is None else one_axis(axis, x.rank)
    if along == x.rank - 1:
        raise OperandError("the last axis holds the real and imaginary parts, so it cannot be transformed")
    signal = tn.move_axis(signal, along, -2)
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    n = _positive("the length of the transform", natural if dft_length is None else dft_length.as_size())
    if not inverse:
        y = _whole_transform(_fitted(signal, n), _bins(x, n, onesided))
    elif onesided:
        tn.require(dims.eq(x.shape[-1], 2), "a one-sided spectrum must be complex, not shape {}", x.shape)
        y = tn.narrow(_whole_transform(_mirrored(signal, n), n, inverse=True), -1, 0, 1)
    else:
        y = _whole_transform(_fitted(signal, n), n, inverse=True)
    return tn.move_axis(y, -2, along)


@op("DFT", since=17, widen=True)
def dft_by_attribute(
    x: Tensor, dft_length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, dft_length, tn.constant(axis), inverse=inverse, onesided=onesided)


@op("STFT", since=17, widen=True)
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if x.rank == 2:  # PyTorch exports a real signal without the axis of parts, and onnxruntime takes it
        x = tn.unsqueeze(x, 2)
    tn.require(x.rank == 3, "expected a shape [batch, length, 1 or 2], found {}", x.shape)
    tn.require(window is None or window.rank == 1, "the window must be a vector")
    given = [] if window is None else [window.size]
    given += [] if frame_length is None else [frame_length.as_size()]
    n = _positive("the frame length", tn.agreed("the window and frame_length", *given or [x.shape[1]]))
    step = _positive("frame_step", frame_step.as_size())
    tn.require(dims.le(n, x.shape[1]), "a frame of {} does not fit a signal of length {}", n, x.shape[1])
    window = None if window is None else tn.reshape(window, [n])
    return _transform(_as_signal(x), n, step, _bins(x, n, onesided), window)


def _output_type(code: int) -> DType:
    choice("output_datatype", code, *range(1, 8), *range(10, 14), 16)
    return dtypes.BY_CODE[code]


def _cosine_sum(size: Tensor, coefficients: Sequence[float], periodic: int, output_datatype: int) -> Tensor:
    choice("periodic", periodic, 0, 1)
    n = size.as_size()
    angle = tn.cast(tn.iota(n), FLOAT64) * math.tau / (n if periodic else n - 1)
    window = tn.constant(coefficients[0], FLOAT64)
    for harmonic, coefficient in enumerate(coefficients[1:], 1):
        window += coefficient * tn.cos(harmonic * angle)
    return tn.cast(window, _output_type(output_datatype))


@op("HannWindow", since=17)
def hann_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, [0.5, -0.5], periodic, output_datatype)


@op("HammingWindow", since=29)
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Tensor:
    return _cosine_sum(size, [alpha, -beta], periodic, output_datatype)


@op("HammingWindow", since=17)
def hamming_window_unrounded(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, [25 / 46, -21 / 46], periodic, output_datatype)


@op("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands, n = num_mel_bins.as_size(), _positive("dft_length", dft_length.as_size())
    rate = _positive("sample_rate", sample_rate.as_size())
    tn.require(dims.ge(bands, 0), "num_mel_bins is {}; expected 0 or more", bands)
    lower, upper = (tn.cast(tn.reshape(edge, []), FLOAT64) for edge in (lower_edge_hertz, upper_edge_hertz))
    tn.require_all((lower >= 0) & (lower <= upper), "the lower edge must be from 0 to the upper edge")

    # The mel scale's constant factor cancels out. As in ONNX's example, the last step stops short of the top.
    low, high = tn.log1p(lower / 700), tn.log1p(upper / 700)
    mels = low + tn.cast(tn.iota(bands + 2), FLOAT64) * (high - low) / (bands + 2)
    hertz = tn.maximum(700 * tn.expm1(mels), lower)
    edges = tn.floor(hertz * (n + 1) / rate)
    left, peak, right = (tn.narrow(edges, 0, first, bands) for first in range(3))
    k = tn.unsqueeze(tn.cast(tn.iota(n // 2 + 1), FLOAT64), 1)
    slopes = tn.where(k < peak, (k - left) / (peak - left), (right - k) / (right - peak))
    return tn.cast(tn.where(tn.equal(k, peak), 1, tn.maximum(slopes, 0)), _output_type(output_datatype))
