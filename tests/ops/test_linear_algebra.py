import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from single import check_op, run_op
from support import ints, normal

from onnxkiln.errors import OperandError


@settings(max_examples=8)
@given(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4, max_dims=2))
def test_matmul_follows_numpy(shapes):
    a, b = (normal(*shape) for shape in shapes.input_shapes)
    check_op("MatMul", a, b, gives=a @ b)


@settings(max_examples=6)
@given(st.booleans(), st.booleans(), st.sampled_from([(), (4,), (2, 1), (2, 4)]))
def test_gemm_transposes_scales_and_adds(trans_a, trans_b, bias):
    a, b = normal(3, 2) if trans_a else normal(2, 3), normal(4, 3) if trans_b else normal(3, 4)
    check_op("Gemm", a, b, normal(*bias), alpha=0.5, beta=-2.0, transA=trans_a, transB=trans_b)


def test_gemm_ignores_c_when_beta_is_zero():
    a, b = normal(2, 3), normal(3, 4)
    check_op("Gemm", a, b, np.float32([np.nan]), gives=a @ b, beta=0.0)


@pytest.mark.parametrize(("a", "alpha", "expected"), [(2**60 + 1, -2.0, -(2**61) - 1), (7, 0.5, 4)])
def test_integer_gemm_is_exact_for_whole_factors(a, alpha, expected):
    check_op("Gemm", ints([a]), ints([1]), ints(1), gives=ints([expected]), alpha=alpha)


def test_gemm_takes_any_rank_from_opset_29():
    a, b = normal(5, 3, 2), normal(3, 4)
    check_op("Gemm", a, b, gives=a.swapaxes(1, 2) @ b, opset=29, transA=1)
    with pytest.raises(OperandError, match="rank 2"):
        run_op("Gemm", a, b, transA=1)


def test_old_gemm_broadcasts_only_on_request():
    a, b, c = normal(2, 3), normal(3, 4), normal(4)
    check_op("Gemm", a, b, c, gives=a @ b + c, opset=6, broadcast=1)
    with pytest.raises(OperandError, match="broadcast=1"):
        run_op("Gemm", a, b, c, opset=6)


@pytest.mark.parametrize("groups", [ints([0, 2], [2, 2], [3, 0]), np.zeros((3, 0), np.int32)])
def test_grouped_matmul_uses_each_tokens_groups(groups):
    x, w, bias = normal(3, 5), normal(4, 6, 5), normal(4, 6)
    expected = np.einsum("mk,msnk->msn", x, w[groups]) + bias[groups]
    check_op("GroupedMatMul", x, w, groups, bias, gives=expected, opset=29, transB=1)


@pytest.mark.parametrize("group", [-1, 2])
def test_a_group_that_does_not_exist_is_refused(group):
    with pytest.raises(OperandError, match="group index"):
        run_op("GroupedMatMul", normal(1, 3), normal(2, 3, 4), ints([group]), opset=29)


@pytest.mark.parametrize(
    "x",
    [
        normal(2, 3, 7, 7, dtype=np.float64),
        np.float64([[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]]]),
        np.zeros((2, 0, 0)),
    ],
)
def test_det_pivots_and_takes_singular_matrices(x):
    check_op("Det", x, gives=np.linalg.det(x), rtol=1e-12, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [2, 3, 4, 5, 8, 9, 38])
def test_det_is_right_on_both_sides_of_a_panel(n, dtype):
    x = normal(5, n, n, dtype=dtype)
    expected = np.linalg.det(x.astype(np.float64)).astype(dtype)
    x[1, -1], expected[1] = x[1, 0], 0
    x[3, 0, -1] = expected[3] = np.nan
    check_op("Det", x, gives=expected, rtol=1e-6 if dtype == np.float32 else 1e-11, atol=0)


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_det_refuses_what_is_not_square(shape):
    with pytest.raises(OperandError, match="square"):
        run_op("Det", normal(*shape))
