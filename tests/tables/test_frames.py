import subprocess
import sys
from decimal import Decimal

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
    monkeypatch.setattr("onnxkiln.dtypes.box", None)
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


def test_a_missing_library_names_its_extra():
    code = "import sys, onnxkiln; sys.modules['pyarrow'] = None; onnxkiln.score"
    assert (
        "extra 'tables'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
