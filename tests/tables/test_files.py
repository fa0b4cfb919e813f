import json

import numpy as np
import pandas as pd
import pytest

import onnxkiln
from onnxkiln import InputError
from onnxkiln.cli import main

CLEAN = "id,a,b,c\n007,1.5,2,3\n9223372036854775809,,0,1\nNA,1e1,0,0\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def score_text(tmp_path, weighted):
    def score(text, session=weighted, keep=("id",), **options):
        (tmp_path / "in.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        onnxkiln.score(session, tmp_path / "in.csv", tmp_path / "out.parquet", keep=keep, **options)
        return pd.read_parquet(tmp_path / "out.parquet").fillna(-1).values.tolist()

    return score


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {"batch_size": 2}),
        ("\ufeff" + CLEAN.upper().replace("\n", "\r\n\r\n"), {}),
        (CLEAN.replace(",,", ",NA,").replace("1.5", '" 1.5 "').replace("\n", ",\n"), {}),
        (EUROPEAN, {"delimiter": ";", "decimal": ","}),
        ("Report\n" + CLEAN, {"skip_rows": 1}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_csv_as_people_save_it_gives_the_same_scores_and_identifiers(score_text, text, options):
    assert score_text(text, **options) == [["007", 321.5], ["9223372036854775809", -1], ["NA", 10]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (EUROPEAN, {}, "--delimiter"),
        (CLEAN.replace(",", ";"), {}, "--delimiter"),
        (EUROPEAN, {"delimiter": ";"}, "row 1 of the column 'a' holds '1,5'.*--decimal ','"),
        ("id;a;b;c\n1;1.234;1,5;0\n", {"delimiter": ";", "decimal": ","}, "'1.234'.*grouping"),
        ("Report\n" + CLEAN, {}, "--skip-rows"),
        ("Report,,,\n" + CLEAN, {}, "--skip-rows"),
        ("1.5,2,3\n4,5,6\n", {"keep": ()}, "expected a header"),
        (CLEAN.encode("utf-16"), {}, "--encoding"),
        (CLEAN.replace("NA", "é").encode("cp1252"), {}, "--encoding"),
        (CLEAN + "1,2\n", {}, "as many cells as the header"),
        ("", {}, "Empty"),
    ],
)
def test_csv_that_is_unclear_names_the_cause(score_text, text, options, message):
    with pytest.raises(InputError, match=message):
        score_text(text, **options)


def test_blank_rows_are_skipped_with_a_warning(score_text):
    with pytest.warns(UserWarning, match="skipped 2 of its rows"):
        assert score_text(CLEAN + ",,,\n,,,\n") == score_text(CLEAN)


def test_text_reaches_integer_and_string_inputs_exactly(score_text, echo):
    text = "age,count,city\nTrue,9223372036854775807,007\n2,3.0,NA\n"
    assert score_text(text, echo, ()) == [[1, 2**63 - 1, "007"], [2, 3, "NA"]]


@pytest.mark.parametrize("rows", [0, 1000])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_parquet_streams_in_order_without_its_pandas_index(tmp_path, weighted, rows, suffix):
    n = np.arange(rows)
    data = pd.DataFrame({"a": n, "id": 2**63 - 1 - n, "b": 1.0, "c": 0}, index=n.astype(str))
    data.to_parquet(tmp_path / "in.parquet", row_group_size=300)
    output = tmp_path / f"out.{suffix}"
    assert onnxkiln.score(weighted, tmp_path / "in.parquet", output, keep=["id"], batch_size=70) == rows
    assert getattr(pd, f"read_{suffix}")(output).to_dict("list") == {"id": list(data.id), "y": list(n + 10)}


def test_a_late_failure_leaves_the_old_output_and_nothing_else(tmp_path, score_text):
    before = score_text(CLEAN)
    with pytest.raises(InputError, match="row 400004 of the column 'b'"):
        score_text(CLEAN + "0123456789,1,2,3\n" * 400_000 + "1,2,x,4\n")
    assert len(pd.read_parquet(tmp_path / "out.parquet")) == len(before)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.parquet"]


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("in.csv", "in.csv", "is the input"),
        ("link.csv", "in.csv", "is the input"),
        ("in.csv", "out.xlsx", "ends in .parquet"),
        ("in.csv", "absent/out.csv", "cannot write"),
        ("absent.csv", "out.csv", "no such file"),
        ("link.parquet", "out.csv", "as Parquet"),
    ],
)
def test_bad_paths_are_refused(tmp_path, weighted, source, output, message):
    (tmp_path / "in.csv").write_text(CLEAN)
    for name in ("link.csv", "link.parquet"):
        (tmp_path / name).symlink_to("in.csv")
    with pytest.raises(InputError, match=message):
        onnxkiln.score(weighted, tmp_path / source, tmp_path / output, keep=["id"])
    assert (tmp_path / "in.csv").read_text() == CLEAN


def test_the_command_writes_odd_class_names_as_text(tmp_path, zipped, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(zipped.SerializeToString())
    (tmp_path / "in.txt").write_text("u\tid\tv\n1\t01\t2\n")
    main(["score", "m.onnx", "in.txt", "-o", "out.csv", "--keep", "id", "--delimiter", r"\t", "--json"])
    assert json.loads(capsys.readouterr().out)["rows"] == 1
    assert pd.read_csv("out.csv", dtype=str).to_dict("list") == {
        "id": ["01"],
        "p_b": ["-1"],
        'p_a,"\n': ["-2"],
    }
