import csv

import pandas as pd
import pytest

import onnxkiln

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-1e3*2"]
HARMLESS = ["-5", "-1.5e-3", "+7", "-1,5", "-", "a=b", ""]


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(tmp_path, echo, dtype, suffix, delimiter):
    texts = FORMULAS + HARMLESS
    data = pd.DataFrame({"=id": pd.Series(texts, dtype=dtype), "age": -1.5, "count": -2, "city": texts})
    data.to_parquet(source := tmp_path / "in.parquet")
    onnxkiln.score(echo, source, output := tmp_path / f"out.{suffix}", keep=["=id"], prefix="@")
    with output.open(newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["'=id", "'@age_out", "'@count_out", "'@city_out"]
    assert rows == [[text, "-1.5", "-2", text] for text in [f"'{each}" for each in FORMULAS] + HARMLESS]


def test_parquet_holds_text_unchanged(score_text):
    assert score_text("id,a,b,c\n=1+1,1,0,0\n") == [["=1+1", 1]]
