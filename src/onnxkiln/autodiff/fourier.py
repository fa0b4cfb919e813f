"""The rule for the Fourier transform, whose adjoint is the transform in the other direction."""

from collections.abc import Sequence

from onnxkiln import tensor as tn
from onnxkiln.autodiff.moves import padded_on, spread
from onnxkiln.ir.fourier import Fourier
from onnxkiln.tensor import Tensor
from onnxkiln.tensor.core import apply


def of_fourier(prim: Fourier, position: int, g: Tensor, y: Tensor, xs: Sequence[Tensor]) -> Tensor:
    x, *window = xs
    (signals, frames, bins, _), (_, samples, parts), n = g.shape, x.shape, prim.length
    spectra = tn.reshape(padded_on(g, 2, 0, n - bins), [signals * frames, n, 2])
    back = apply(Fourier((signals * frames, 1, n, 2), n, 1, not prim.inverse), spectra)
    back = tn.narrow(tn.reshape(back, [signals, frames, n, 2]), 3, 0, parts)
    back = back / n if prim.inverse else back * n
    places = tn.unsqueeze(tn.iota(frames) * prim.step, 1) + tn.iota(n)
    if position == 1:
        return tn.reduce_sum(back * tn.gather(x, [places], 1), [0, 1, 3])
    if window:
        back *= tn.reshape(window[0], [n, 1])
    return padded_on(back, 2, 0, samples - n) if frames == 1 else spread(back, [places], 1, (samples,))
