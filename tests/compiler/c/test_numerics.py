"""The kernels for Fourier transforms, determinants and overlap-add, as exported C."""

import numpy as np
import pytest
from exporting.building import SANITIZED, build, run
from support import assert_same, model, node, normal, program

import onnxkiln

OUTPUTS = "spectra frames determinants image"
NODES = [
    node("DFT", "x", "spectra", inverse=1),
    node("STFT", "wide step window", "frames"),
    node("Det", "matrices", "determinants"),
    node("Col2Im", "blocks lengths taps", "image", pads=[1, 2, 0, 1]),
]
CONSTANTS = {"step": 9, "window": normal(84, dtype=np.float64), "lengths": [4, 40], "taps": [2, 3]}


def feeds(rows, n):
    signals = {"x": normal(rows, n, 2), "wide": normal(rows, 99 + n, 1, dtype=np.float64)}
    return signals | {"matrices": normal(rows, n % 14, n % 14), "blocks": normal(rows, 12, 4 * 41)}


@pytest.mark.parametrize(
    ("compiler", "target", "flags"),
    [("gcc", "avx512", SANITIZED), ("gcc", "neon", []), ("clang", "avx2", [])],
)
def test_they_build_without_warnings_and_are_right_for_any_vector_width(tmp_path, compiler, target, flags):
    shapes = {"x": ["rows", "n", 2], "wide": ["rows", "time", 1], "matrices": ["rows", "side", "side"]}
    proto = model(NODES, feeds(1, 1), OUTPUTS, CONSTANTS, shapes=shapes | {"blocks": ["rows", 12, 4 * 41]})
    built = build(proto, tmp_path, *flags, compiler=program(compiler), target=target, threads=2)
    session = onnxkiln.InferenceSession(proto, engine="numpy")
    for rows, n in [(1, 1), (0, 5), (3, 37), (9, 14), (19, 930), (1, 4099)]:
        given = feeds(rows, n)
        assert_same(run(built, *given.values(), outputs=4), session.run(None, given), rtol=1e-5, atol=1e-5)
