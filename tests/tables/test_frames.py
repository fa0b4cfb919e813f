import subprocess
import sys
from decimal import Decimal
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from support import by_onnxruntime, model, node, normal, package

import onnxkiln
from onnxkiln import InputError, UnsupportedError

COLUMNS = {"id": [2**63 - 1, None, 3], "a": [1.0, None, 3.0], "b": [1, 2, 3], "c": [True, False, False]}


def interpreted(nodes, shape, **options):
    proto = model(nodes, {"x": normal(1)}, shapes={"x": shape}, **options)
    return onnxkiln.InferenceSession(proto, engine="numpy")


@pytest.mark.parametrize("kind", ["table", "record_batch", "polars", "pandas"])
def test_a_table_comes_back_as_its_kind(weighted, arrow, kind):
    table = arrow.table(COLUMNS)
    data = {
        "table": lambda: arrow.concat_tables([table[:1], table[1:]]),
        "record_batch": lambda: arrow.record_batch(COLUMNS),
        "polars": lambda: package("polars").from_arrow(table),
        "pandas": lambda: table.to_pandas(types_mapper=pd.ArrowDtype),
    }[kind]()
    scores = onnxkiln.score(weighted, data, keep=["id"], batch_size=2)
    assert type(scores) is type(data)
    assert arrow.table(scores)["id"].to_pylist() == COLUMNS["id"]
    np.testing.assert_array_equal(np.asarray(scores["y"]), [111, np.nan, 33])
    empty = onnxkiln.score(weighted, data[:0], keep=["id"])
    assert (len(empty), arrow.table(empty).column_names) == (0, ["id", "y"])


def test_pandas_keeps_its_index_and_columns_that_arrow_cannot_hold(weighted):
    data = pd.DataFrame({0: [1, 2], 1: [0, 0], 2: [0, 1], "tag": [object(), 1]}, index=["r", "r"])
    scores = onnxkiln.score(weighted, data, keep="tag")
    pd.testing.assert_frame_equal(
        scores, data[["tag"]].assign(y=np.float32([1, 102])), check_column_type=False
    )


def test_columns_feed_inputs_by_name_and_a_null_string_is_empty(echo):
    data = pd.DataFrame(
        {" City": pd.Categorical(["x", None]), "AGE": [Decimal("1.5"), None], "count": [1.0, 2]}
    )
    scores = onnxkiln.score(echo, data.assign(other=0), keep=["count"])
    assert scores.fillna(-1).values.tolist() == [[1, 1.5, 1, "x"], [2, -1, 2, ""]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": [1, 2, None]}, "row 3 of the column 'count' holds an empty cell.*no NaN"),
        ({"count": [1, 2.5, 3]}, "row 2 of the column 'count' holds 2.5"),
        ({"count": np.uint64([1, 2, 2**63])}, "row 3 .* int64 can hold"),
        ({"age": ["1", "old", "2"]}, "row 2 of the column 'age' holds 'old'"),
        ({"age": [pd.Timestamp(0)] * 3}, "'age' is of type timestamp"),
        ({"age": [1, "a", 2]}, "'age' must hold cells of one plain type"),
        ({"age": [1, 1e300, 3]}, "row 2 .* float32 can hold"),
        ({"city": 1.5}, "'city' is of type double; expected text"),
    ],
)
def test_a_cell_that_does_not_fit_is_named(echo, change, message):
    data = pd.DataFrame({"age": [1, 2, 3], "count": 1, "city": "x"} | change)
    with pytest.raises(InputError, match=message):
        onnxkiln.score(echo, data, batch_size=2)


def test_a_matrix_takes_columns_in_order_or_as_chosen(weighted):
    data = pd.DataFrame({"x": [1], "v": [2], "z": [3]})
    assert onnxkiln.score(weighted, data).y[0] == 321
    assert onnxkiln.score(weighted, data, columns=["z", "v", "x"], keep=["x"]).values.tolist() == [[1, 123]]


def test_a_column_of_lists_fills_a_matrix(weighted):
    assert onnxkiln.score(weighted, pd.DataFrame({"n": 0, "x": [[1, 2, 3], [0, 0, 1]]})).y.tolist() == [
        321,
        100,
    ]
    with pytest.raises(InputError, match="row 2 of the column 'x' holds a list of 4"):
        onnxkiln.score(weighted, pd.DataFrame({"x": [[1, 2], [3, 4, 5, 6]]}))


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("abcd", {}, "takes 3 columns .* offers 4"),
        ("abc", {"keep": ["id"]}, "no column 'id'"),
        (["f2", "f0", "f1"], {}, "numbered, but not in order"),
        ("aab", {}, "all match 'a'"),
        ("abcy", {"keep": ["y"]}, "--prefix"),
        ("abc", {"output": "scores.csv"}, "are for files"),
        ("abc", {"batch_size": 0}, "positive"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(weighted, names, options, message):
    with pytest.raises(InputError, match=message):
        onnxkiln.score(weighted, pd.DataFrame([range(len(names))], columns=list(names)), **options)


def test_a_zipmap_gives_a_column_for_each_class_without_dictionaries(zipped, monkeypatch):
    x, session = normal(5, 2), onnxkiln.InferenceSession(zipped, engine="numpy")
    expected = pd.DataFrame(by_onnxruntime(zipped, {"x": x})[0], dtype=np.float32).add_prefix("my_p_")
    monkeypatch.setattr("onnxkiln.base.dtypes.box", None)
    scores = onnxkiln.score(session, pd.DataFrame(x), prefix="my_")
    pd.testing.assert_frame_equal(scores, expected, check_like=True)


def test_a_fixed_batch_size_and_rows_of_any_rank_are_served():
    x = normal(7, 4)
    scores = onnxkiln.score(interpreted([node("Neg", "x")], [3, 2, 2]), pd.DataFrame(x))
    assert list(scores) == ["y_0", "y_1", "y_2", "y_3"]
    np.testing.assert_array_equal(scores, -x)


def test_an_output_without_rows_is_refused_and_another_value_may_be_chosen():
    session = interpreted([node("Neg", "x", "h"), node("ReduceSum", "h")], ["n"])
    data = pd.DataFrame({"x": [1, 2]})
    with pytest.raises(UnsupportedError, match="'y' has shape"):
        onnxkiln.score(session, data)
    assert onnxkiln.score(session, data, output_names=["h"]).h.tolist() == [-1, -2]


def test_a_model_that_lists_its_features_takes_them_in_any_order():
    proto = model([node("Neg", "x")], {"x": normal(1, 2)}, shapes={"x": ["n", 2]})
    proto.metadata_props.add(key="feature_names", value='["width", "height"]')
    session = onnxkiln.InferenceSession(proto, engine="numpy")
    data = pd.DataFrame({"height": [1], "other": 5, "width": 2})
    assert onnxkiln.score(session, data).values.tolist() == [[-2, -1]]
    with pytest.raises(InputError, match="no column 'width'"):
        onnxkiln.score(session, data.drop(columns="width"))


def test_one_column_does_not_feed_two_inputs():
    feeds = {"t": normal(1), "T": normal(1)}
    session = onnxkiln.InferenceSession(model([node("Sub", "t T")], feeds), engine="numpy")
    with pytest.raises(InputError, match="matches both 't' and 'T'"):
        onnxkiln.score(session, pd.DataFrame({"t": [1]}))


@pytest.mark.parametrize("permutation", list(permutations(range(3))))
def test_an_arrow_tensor_is_fed_in_its_logical_order(arrow, permutation):
    stored = normal(5, 2, 3, 4)
    logical = stored.transpose(0, *(axis + 1 for axis in permutation))
    kind = arrow.fixed_shape_tensor(arrow.float32(), [2, 3, 4], permutation=list(permutation))
    cells = arrow.ExtensionArray.from_storage(kind, arrow.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    session = interpreted([node("Neg", "x")], ["n", *logical.shape[1:]])
    scores = onnxkiln.score(session, arrow.table({"x": cells}), batch_size=2)
    np.testing.assert_array_equal(scores.to_pandas(), -logical.reshape(5, -1))


@pytest.mark.parametrize("row", [[3, 2, 4], [3, "h", 4]])
@pytest.mark.parametrize("kind", ["lists", "tensor"])
def test_cells_whose_axes_differ_from_the_inputs_are_refused(arrow, kind, row):
    x = normal(5, 2, 4, 3)
    cells = x.tolist() if kind == "lists" else arrow.FixedShapeTensorArray.from_numpy_ndarray(x)
    with pytest.raises(InputError, match=r"cells of shape \[2, 4, 3\]"):
        onnxkiln.score(interpreted([node("Neg", "x")], ["n", *row]), arrow.table({"x": cells}))
    scores = onnxkiln.score(interpreted([node("Neg", "x")], ["n", 1, 2, 4, 3]), arrow.table({"x": cells}))
    np.testing.assert_array_equal(scores.to_pandas(), -x.reshape(5, -1))


def test_a_model_that_mixes_its_rows_is_not_run_in_parts():
    session = interpreted([node("Softmax", "x", axis=0)], ["n"])
    data = pd.DataFrame({"x": np.log([1, 2, 3, 4])})
    np.testing.assert_allclose(onnxkiln.score(session, data).y, [0.1, 0.2, 0.3, 0.4], rtol=1e-6)
    with pytest.raises(UnsupportedError, match="depends on the other rows"):
        onnxkiln.score(session, data, batch_size=3)


def test_a_model_that_draws_random_numbers_is_run_in_parts():
    session = interpreted([node("RandomUniformLike", "x")], ["n"])
    assert onnxkiln.score(session, pd.DataFrame({"x": range(9)}), batch_size=4).y.between(0, 1).sum() == 9


def test_a_missing_library_names_its_extra():
    code = "import sys, onnxkiln; sys.modules['pyarrow'] = None; onnxkiln.score"
    assert (
        "extra 'tables'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
