"""The vector functions keep the error bounds that kiln_math.h states."""

import math
import platform

import numpy as np
import pytest
from support import model, node, program

import onnxkiln

EXACT = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 2),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "Erf": (np.vectorize(math.erf), 5),
    "Tanh": (np.tanh, 7),
}


def run(op, x):
    proto = model([node(op, "x")], {"x": x}, shapes={"x": ["n"]})
    return onnxkiln.InferenceSession(proto, engine="native").run(None, {"x": x})[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", EXACT)
def test_error_stays_within_the_stated_bound(op, dtype):
    every_scale = np.arange(0, 2**32, 40009, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([every_scale[np.isfinite(every_scale)], np.linspace(-12, 12, 200_001)]).astype(dtype)
    function, bound = EXACT[op]
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64 if op == "Erf" else np.longdouble))
        rounded, found = exact.astype(dtype), run(op, x)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    unit = np.maximum(np.spacing(np.abs(rounded[finite])), np.finfo(dtype).smallest_normal * (op != "Exp"))
    assert (np.abs(found[finite] - exact[finite]) / unit).max() <= bound


@pytest.mark.parametrize("op", EXACT)
def test_special_values_come_out_exactly(op):
    x = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1e30, -1e30], np.float32)
    with np.errstate(all="ignore"):
        expected = EXACT[op][0](x.astype(np.float64)).astype(np.float32)
    found = run(op, x)
    np.testing.assert_array_max_ulp(found[5:6], expected[5:6], 1 if op == "Log" else 0)
    np.testing.assert_array_equal(np.delete(found, 5), np.delete(expected, 5))
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("flag", ["-funsafe-math-optimizations", "-mfpmath=387"])
def test_gcc_flags_that_would_break_them_are_refused(monkeypatch, flag):
    if flag.startswith("-m") and platform.machine() != "x86_64":
        pytest.skip("only x86 has the flag")
    monkeypatch.setenv("ONNXKILN_CC", f"{program('gcc')} {flag}")
    with pytest.raises(onnxkiln.ToolchainError, match="would give wrong results"):
        run("Exp", np.float32([0.3]))


def test_clang_may_not_regroup_their_sums(monkeypatch):
    monkeypatch.setenv("ONNXKILN_CC", f"{program('clang')} -fassociative-math -fno-signed-zeros")
    np.testing.assert_allclose(run("Exp", np.float32([0.3])), [math.exp(0.3)], rtol=1e-6)


def test_a_long_sum_does_not_drift():
    x = np.full(30_000_000, 0.1, np.float32)
    np.testing.assert_allclose(run("ReduceSum", x), [3e6], rtol=1e-4)
