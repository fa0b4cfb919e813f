import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder
from sklearn.tree import DecisionTreeRegressor
from support import ML, model, node, package

import onnxkiln
from onnxkiln import InputError


def interpreted(proto):
    return onnxkiln.InferenceSession(proto, engine="numpy")


def encoder(*keys):
    """The position of `city` among the keys, or -1."""
    lookup = node("LabelEncoder", "city", domain=ML, keys_strings=keys, values_int64s=range(len(keys)))
    return interpreted(model([lookup], {"city": np.array([""], object)}, shapes={"city": ["n"]}))


@pytest.mark.parametrize("gap", [np.nan, None])
@pytest.mark.parametrize(
    "kind", [OneHotEncoder(sparse_output=False), OrdinalEncoder(encoded_missing_value=7), TargetEncoder()]
)
def test_gaps_and_odd_column_names_give_what_scikit_learn_gives(score_text, kind, gap):
    columns = {"home town": ["Oslo", gap, "Rome", "Oslo"] * 5, "2nd-choice": ["1", "1", "2", gap] * 5}
    data = pd.DataFrame(columns, dtype=object).assign(**{"net income": np.arange(20.0)})
    original = make_column_transformer((kind, list(columns)), remainder="passthrough").fit(
        data, [0, 1, 1, 1] * 5
    )
    session, expected = interpreted(to_onnx(original, data)), original.transform(data)
    np.testing.assert_allclose(onnxkiln.score(session, data), expected, rtol=1e-6)
    for text in (data.to_csv(), data.to_csv(na_rep="NA"), data.to_csv().replace(",", ", ")):
        np.testing.assert_allclose(score_text(text, session, ()), expected, rtol=1e-6)
    as_pandas_reads_it = data.astype({"2nd-choice": float})
    np.testing.assert_allclose(onnxkiln.score(session, as_pandas_reads_it), expected, rtol=1e-6)


def test_each_column_of_a_matrix_has_its_own_categories(score_text):
    x = np.array([["1", "1.0"], ["2", "2.0"]], object)
    session = interpreted(to_onnx(OrdinalEncoder().fit(x), x))
    assert score_text("u,v\n2.0,1\n1,2\n", session, ()) == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("keys", "cell", "position"),
    [
        (["Oslo", "Paris"], " Paris", 1),
        (["Oslo", "Paris"], ' "Paris"', 1),
        (["Oslo", "New York"], "New\u00a0York\u200b ", 1),
        (["Oslo", " Paris"], "Paris", 1),
        (["Oslo", "Paris"], "Paris\0", 1),
        (["Paris", " Paris"], " Paris", 1),
        (["Oslo", "Z\u00fcrich"], "Zu\u0308rich", 1),
        (["Oslo", "Zu\u0308rich"], "Z\u00fcrich", 1),
        (["0", "1"], "1.0", 1),
        (["False", "True"], "TRUE", 1),
        (["NA", "nan"], "NA", 0),
        (["NA", "nan"], "", 1),
        (["Brick", "None", "Stone", "nan"], "", 3),
        (["Brick", "None", "Stone"], "", -1),
        (["Oslo", ""], "N/A", 1),
        (["Oslo", "nan"], "Lima", -1),
    ],
)
def test_a_cell_finds_the_category_that_it_surely_means(score_text, keys, cell, position):
    assert score_text(f"id,city\nu,{cell}\n", encoder(*keys)) == [["u", position]]


@pytest.mark.parametrize(
    ("keys", "cell", "message"),
    [
        (["Paris"], "paris", "category 'Paris'"),
        (["007"], "7", "category '007'"),
        (["25"], "25.000", "category '25'"),
        (["L'Aquila"], "L\u2019Aquila", 'category "L\'Aquila"'),
        (["Oslo ", " Oslo"], "Oslo", "spelled exactly"),
        (["Oslo", "None", "nan"], "", "each may mean a missing value"),
        (["", "nan"], "", "each may mean a missing value"),
    ],
)
def test_a_cell_that_may_mean_a_category_is_refused(score_text, keys, cell, message):
    with pytest.raises(InputError, match=f"row 2 of the column 'city'.*{message}"):
        score_text(f"id,city\nu,Lima\nv,{cell}\n", encoder(*keys), batch_size=1)


def test_a_table_in_memory_tells_a_missing_value_from_empty_text():
    assert onnxkiln.score(encoder("", "nan"), pd.DataFrame({"city": ["", None]})).y.tolist() == [0, 1]


def test_a_category_is_neither_a_header_nor_a_label_of_totals(score_text):
    session = encoder("Shell", "Total")
    assert score_text("brand\nShell\nTotal\n", session, ()) == [[0], [1]]
    with pytest.raises(InputError, match="expected a header"):
        score_text("Shell\nTotal\n", session, ())


SHOPS = pd.DataFrame({"shop": pd.Categorical([10, 20, 30, 40] * 30), "size": 1.0})
SALES = np.float32([3, 9, 1, 5] * 30)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_pandas_category_is_not_fed_by_value_to_trees_that_learnt_its_codes(tmp_path, ordered):
    data = SHOPS.assign(shop=SHOPS.shop.cat.as_ordered()) if ordered else SHOPS
    original = package("lightgbm").LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=1).fit(data, SALES)
    kind = package("onnxmltools.convert.common.data_types").FloatTensorType([None, 2])
    session = interpreted(package("onnxmltools").convert_lightgbm(original, initial_types=[("x", kind)]))
    data.to_parquet(tmp_path / "in.parquet")
    for arguments in ([data], [tmp_path / "in.parquet", tmp_path / "out.csv"]):
        with pytest.raises(InputError, match=r"'shop' is a pandas category.*\.cat\.codes"):
            onnxkiln.score(session, *arguments)
    for codes in (data.shop.cat.codes, data.shop.cat.codes.astype("category")):
        scores = onnxkiln.score(session, data.assign(shop=codes))
        np.testing.assert_allclose(scores.variable, original.predict(data), rtol=1e-6)


def test_a_pandas_category_is_fed_by_value_to_trees_of_scikit_learn():
    session = interpreted(to_onnx(DecisionTreeRegressor().fit(SHOPS, SALES), np.zeros((1, 2), np.float32)))
    np.testing.assert_array_equal(onnxkiln.score(session, SHOPS).variable, SALES)
