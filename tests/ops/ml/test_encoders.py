import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from support import ML, check, ints, model, node, symbolic

from onnxkiln.errors import ModelError, OperandError

CITIES = np.array([["Oslo", "東京"], ["", "Zürich"]], object)


def encoder(op, x, version=4, **attributes):
    feeds = {"x": x}
    return model(
        [node(op, "x", domain=ML, **attributes)], feeds, ml_opset=version, shapes=symbolic(feeds)
    ), feeds


@given(st.lists(st.integers(-6, 6) | st.sampled_from([-(2**63), 2**63 - 1]), min_size=1, max_size=20))
def test_the_last_of_equal_keys_wins(keys):
    x, table = ints(-(2**63), *range(-7, 8), 2**63 - 1), {key: i for i, key in enumerate(keys)}
    expected = ints(*(table.get(key, -1) for key in x.tolist()))
    check(*encoder("LabelEncoder", x, keys_int64s=keys, values_int64s=range(len(keys))), [expected])


def test_nan_is_a_key_like_any_other():
    x = np.float32([np.nan, -0.0, np.inf, 1])
    attributes = {"keys_floats": [np.inf, np.nan, 0.0], "values_strings": ["inf", "nan", "zero"]}
    check(*encoder("LabelEncoder", x, **attributes), [np.array(["nan", "zero", "inf", "_Unused"])])


def test_tensors_of_values_keep_their_type():
    values, default = map(numpy_helper.from_array, (np.int16([4, 5]), np.int16([9])))
    attributes = {"keys_strings": ["東京", ""], "values_tensor": values, "default_tensor": default}
    check(*encoder("LabelEncoder", CITIES, **attributes), [np.int16([[9, 4], [5, 9]])])


@pytest.mark.parametrize("x", [CITIES, ints(1, 0, 7, -1)])
def test_categories_map_both_ways(x):
    names = ["Zürich", "Oslo"]
    check(*encoder("CategoryMapper", x, cats_strings=names, cats_int64s=[7, 1], default_string="?"))
    check(*encoder("LabelEncoder", x, 1, classes_strings=names, default_int64=5))


@pytest.mark.parametrize("x", [ints(3, 9, -2), np.float32([[3.7, np.nan, -2.5, 0]]), np.float64([0, 3])])
def test_numbers_are_truncated_to_their_category(x):
    expected = np.float32(np.trunc(x)[..., None] == [3, -2, 0])
    check(*encoder("OneHotEncoder", x, cats_int64s=[3, -2, 0]), [expected])


def test_an_unknown_category_is_zeros_or_an_error():
    check(*encoder("OneHotEncoder", CITIES, cats_strings=["Zürich", "Oslo"]))
    with pytest.raises(OperandError, match="in none of the categories"):
        check(*encoder("OneHotEncoder", CITIES, cats_strings=["Oslo"], zeros=0), [])


def test_tables_that_do_not_fit_are_refused():
    with pytest.raises(ModelError, match="2 keys and 1 values"):
        check(*encoder("LabelEncoder", ints(1), keys_int64s=[1, 2], values_int64s=[1]), [])
    with pytest.raises(ModelError, match="exactly one of"):
        check(*encoder("OneHotEncoder", ints(1), cats_int64s=[1], cats_strings=["a"]), [])
    with pytest.raises(OperandError, match="among string keys"):
        check(*encoder("OneHotEncoder", ints(1), cats_strings=["a"]), [])


@pytest.mark.parametrize("dtype", [np.int64, np.float32, np.float64])
@pytest.mark.parametrize("step", [-1, 1000003, 2**40])
def test_each_of_many_sparse_keys_is_found_and_nothing_else(dtype, step):
    x = (np.arange(6000) * step).astype(dtype)
    keys, expected = numpy_helper.from_array(x[::2]), np.where(np.arange(6000) % 2, -1, np.arange(6000) // 2)
    check(*encoder("LabelEncoder", x, keys_tensor=keys, values_int64s=range(3000)), [expected])


def test_float_keys_match_by_value_and_not_by_their_bits():
    x = np.float32([0, -0.0, np.nan, -np.nan, 1e-45])
    attributes = {"keys_floats": [0.0, np.nan, -0.0, -np.nan], "values_int64s": range(4)}
    check(*encoder("LabelEncoder", x, **attributes), [ints(2, 2, 3, 3, -1)])
    check(*encoder("LabelEncoder", x, keys_floats=[1.0], values_int64s=[5]), [ints(-1, -1, -1, -1, -1)])
