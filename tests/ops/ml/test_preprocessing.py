import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ML, check, ints, model, node, normal, symbolic

from onnxkiln.errors import OperandError


def single(op, *inputs, **attributes):
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    return model([node(op, " ".join(feeds), domain=ML, **attributes)], feeds, shapes=symbolic(feeds)), feeds


@given(
    st.sampled_from(["MAX", "L1", "L2"]),
    st.sampled_from([(4,), (3, 4), (5, 1)]),
    st.sampled_from([np.float32, np.float64, np.int64]),
)
def test_each_row_is_normalised_unless_its_norm_is_zero(norm, shape, dtype):
    x = (4 * normal(*shape)).astype(dtype)
    x[0] = 0
    check(*single("Normalizer", x, norm=norm))


@pytest.mark.parametrize(("count", "dtype"), [(1, np.float32), (3, np.float64), (3, np.int32)])
def test_a_scaler_subtracts_and_then_multiplies(count, dtype):
    x = (9 * normal(4, 3)).astype(dtype)
    check(*single("Scaler", x, offset=normal(count).tolist(), scale=normal(count, seed=1).tolist()))


@pytest.mark.parametrize("missing", [np.nan, 2.0])
def test_an_imputer_fills_each_feature_with_its_own_value(missing):
    x = np.float32([[np.nan, 2], [2, np.nan], [0, np.inf]])
    check(*single("Imputer", x, imputed_value_floats=[7.0, 8.0], replaced_value_float=missing))


def test_an_imputer_keeps_large_integers_exact():
    x = ints(2**62, 2**62 + 1)[None]
    check(*single("Imputer", x, imputed_value_int64s=[2**61 + 1], replaced_value_int64=2**62))


def test_a_binarizer_compares_integers_with_a_fraction():
    check(*single("Binarizer", ints(-2, -1, 0), threshold=-1.5), [ints(0, 1, 1)])


@pytest.mark.parametrize("x", [normal(4), normal(2, 3, 4), np.array([list("abcd")], object)])
def test_features_are_extracted_from_the_last_axis(x):
    check(*single("ArrayFeatureExtractor", x, ints(3, 0, 3)[None]))


def test_vectorised_inputs_are_cut_or_padded():
    check(*single("FeatureVectorizer", normal(2, 3), normal(2, 4), inputdimensions=[5, 2]))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("Scaler", normal(2, 3), offset=[1.0, 2.0]), "has 3 features; expected 2"),
        (single("Imputer", normal(2, 3), imputed_value_int64s=[1]), "cannot impute int64"),
        (single("ArrayFeatureExtractor", normal(2, 3), ints(3)), "3"),
        (single("ArrayFeatureExtractor", normal(2, 3), ints(0, -1)), "negative"),
        (single("Imputer", np.int32([[0, 1]]), imputed_value_int64s=[2**40]), "fit in int32"),
    ],
)
def test_features_that_do_not_fit_are_refused(case, message):
    with pytest.raises(OperandError, match=message):
        check(*case, [])
