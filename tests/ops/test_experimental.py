import numpy as np
import pytest
from single import check_each, check_op, fixed, run_op
from support import ints, normal

from onnxkiln import ModelError, OperandError

X = normal(2, 3, 5, 6)


def test_activations_agree_with_onnxruntime():
    check_each(
        "Affine ScaledTanh ParametricSoftplus", {"x": X * 50}, opset=7, alpha=1.5, beta=-0.7, atol=1e-5
    )
    check_each("Affine Scale ThresholdedRelu MemcpyFromHost MemcpyToHost", {"x": X}, opset=7)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Scale", {"scale": 2.5}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, -2.0, 3.0]}),
        ("Crop", {"border": [1, 0, 3, 2]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [2, 3]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
    ],
)
def test_operators_on_images_agree_with_onnxruntime(op, attributes):
    check_op(op, X, opset=8, **attributes)


def test_dynamic_slice_takes_its_bounds_as_inputs():
    check_op("DynamicSlice", X, ints(1, -4), ints(99, -1), fixed([3, 2]), opset=9)
    check_op("DynamicSlice", X.astype(np.int32), np.int32([1]), np.int32([2]), opset=9)


@pytest.mark.parametrize("activation", ["ScaledTanh", "ParametricSoftplus"])
def test_a_fused_gemm_may_end_in_one(activation):
    a, b = normal(3, 4), normal(4, 5)
    fused = {"domain": "com.microsoft", "activation": activation, "activation_alpha": 1.5}
    check_op("FusedGemm", a, b, **fused, activation_beta=0.5, atol=1e-5)
    with pytest.raises(ModelError, match="activation_beta"):
        run_op("FusedGemm", a, b, **fused)


@pytest.mark.parametrize(
    ("op", "attributes", "error", "message"),
    [
        ("Affine", {"gamma": 1.0}, ModelError, "unknown attribute 'gamma'"),
        ("ScaledTanh", {"alpha": 1.0}, ModelError, "'beta' is missing"),
        ("ImageScaler", {"bias": [1.0]}, OperandError, "1 biases for 3 channels"),
        ("Crop", {"border": [1, 1]}, ModelError, "four numbers"),
        ("Crop", {"border": [4, 0, 4, 0]}, OperandError, "axis of length 6"),
        ("Crop", {"border": [0, 4, 0, 0], "scale": [2, 2]}, OperandError, "axis of length 5"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(op, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op(op, X, opset=7, **attributes)
