"""The discrete Fourier transform."""

from dataclasses import dataclass

import numpy as np

from onnxkiln.base.dtypes import Array
from onnxkiln.dims import Shape, Size
from onnxkiln.ir.graph import Fact, Prim, Value, numbers

_LARGEST_RADIX = 31
"""As in `kiln_fourier.h`."""
_SAMPLES_AT_ONCE = 1 << 16


def has_small_factors(n: int) -> bool:
    """Whether a transform of this length splits into short ones. If not, it takes several times the work."""
    for factor in range(2, _LARGEST_RADIX + 1):
        while n > 1 and n % factor == 0:
            n //= factor
    return n == 1


@dataclass(frozen=True)
class Fourier(Prim):
    """The spectra of frames: [signals, samples, 1 or 2 parts] becomes [signals, frames, bins, 2].

    Frame `i` is the `length` samples from `i * step`, times the second operand if there is one. The first
    and the middle bin of a real frame are exactly real. A frame with a NaN or an infinity gives only NaN.
    """

    shape: Shape
    length: Size
    step: Size
    inverse: bool

    def infer(self, *inputs: Value) -> Fact:
        return inputs[0].dtype, self.shape

    def compute(self, *inputs: Array) -> Array:
        x, *window = inputs
        result, n = np.empty(numbers(self.shape), x.dtype), int(self.length)
        if result.size == 0:
            return result
        pairs = np.result_type(x.dtype, np.complex64)
        signals = x if x.shape[-1] == 1 else np.ascontiguousarray(x).view(pairs)
        frames = np.lib.stride_tricks.sliding_window_view(signals[..., 0], n, 1)[:, :: int(self.step)]
        spectra = result.view(pairs)[..., 0]
        # Frames overlap, so a copy of them all could be far larger than the signals.
        most_frames = max(_SAMPLES_AT_ONCE // n, 1)
        most_signals = max(most_frames // frames.shape[1], 1)
        for i in range(0, len(frames), most_signals):
            for j in range(0, frames.shape[1], most_frames):
                part = np.s_[i : i + most_signals, j : j + most_frames]
                spectra[part] = self._spectra(frames[part] * window[0] if window else frames[part])
        return result

    def _spectra(self, frames: Array) -> Array:
        n, bins, is_real = frames.shape[-1], int(self.shape[2]), frames.dtype.kind == "f"
        if self.inverse:
            spectra = np.fft.ifft(frames)
        else:
            spectra = np.fft.rfft(frames) if is_real and bins <= n // 2 + 1 else np.fft.fft(frames)
        if is_real:
            spectra.imag[..., [0] if n % 2 else [0, n // 2]] = 0
        spectra[~np.isfinite(frames).all(-1)] = complex(np.nan, np.nan)
        return spectra[..., :bins]
