import json

import numpy as np
import pandas as pd
import pytest
from support import model, node, normal

import onnxkiln
from onnxkiln import InputError
from onnxkiln.cli import main

CLEAN = "id,a,b,c\n007,1.5,2,3\n9223372036854775809,,0,1\nNA,1e1,0,0\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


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
        (CLEAN + "  \n", {}, "Row #5.* only spaces"),
        ("", {}, "Empty"),
    ],
)
def test_csv_that_is_unclear_names_the_cause(score_text, text, options, message):
    with pytest.raises(InputError, match=message):
        score_text(text, **options)


def test_a_row_of_empty_cells_is_scored_like_any_other(score_text):
    assert score_text("a,b,c\n,,\n1,0,0\n,,\n", keep=()) == [[-1], [1], [-1]]


def test_an_empty_line_is_a_row_in_a_file_of_one_column(score_text):
    session = onnxkiln.InferenceSession(
        model([node("Neg", "x")], {"x": normal(1)}, shapes={"x": ["n"]}), engine="numpy"
    )
    assert score_text('x\n2\n\n""\n3\n', session, ()) == [[-2], [-1], [-1], [-3]]
    with pytest.raises(InputError, match="--skip-rows"):
        score_text("\nx\n2\n", session, ())


@pytest.mark.parametrize(
    "first", ["1,NA,3", "True,False,True", "NA,nan,null", "0,1,2", "1.5,?,x", "-inf,?,NA"]
)
def test_a_first_row_is_never_taken_for_the_header(score_text, first):
    with pytest.raises(InputError, match="a header"):
        score_text(f"{first}\n4,5,6\n", keep=())


@pytest.mark.parametrize(
    ("text", "options"),
    [("Mg,NA,K\n1,2,3\n", {}), (",0,1,2\n0,1,2,3\n", {}), ("7,8,9\n1,2,3\n", {"columns": [7, 8, 9]})],
)
def test_a_header_may_look_a_little_like_data(score_text, text, options):
    assert score_text(text, keep=(), **options) == [[321]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Total,,,\n", "row 4 .* totals: it begins with 'Total'"),
        ("TOTAL:,2,2,2\n,,,\n", "row 4 .* totals"),
        ("Subtotal,1,1,1\nz,1,1,1\n", "row 4 .* totals"),
        (",7.5,9,\n", "row 4 .* sums of those above"),
        ("id,a,b,c\n", "row 4 .* repeats the header"),
    ],
)
def test_a_line_that_is_no_row_is_refused(score_text, rows, message):
    with pytest.raises(InputError, match=message):
        score_text("id,a,b,c\nu,1,2,3\nv,2.5,3,4\nw,4,4,5\n" + rows, batch_size=2)


def test_a_row_that_is_a_sum_by_chance_is_scored(score_text):
    assert score_text("id,a,b,c\nTotal,1,0,0\nv,2,0,0\nw,3,0,0\n") == [["Total", 1], ["v", 2], ["w", 3]]


@pytest.mark.parametrize(("cell", "options"), [("25.000", {}), ('"25,000"', {"decimal": ","})])
def test_a_whole_number_that_may_be_thousands_is_refused(score_text, echo, cell, options):
    with pytest.raises(InputError, match=r"row 2 of the column 'count'.*expected 25 or 25000"):
        score_text(f"age,count,city\n1,2,x\n1,{cell},x\n", echo, (), **options)


def test_points_that_may_all_be_grouping_are_refused_among_semicolons(score_text):
    text = "id;a;b;c\nu;7;0;0\nv;25.000;0;0\n"
    with pytest.raises(InputError, match=r"row 2 of the column 'a' holds '25.000'.*--decimal '\.'"):
        score_text(text, delimiter=";")
    assert score_text(text, delimiter=";", decimal=".") == [["u", 7], ["v", 25]]
    assert score_text(text + "w;0;0.5;0\n", delimiter=";", batch_size=1) == [["u", 7], ["v", 25], ["w", 5]]


def test_spaces_after_every_comma_are_no_part_of_the_cells(score_text, echo):
    assert score_text("age, count, city\n30, 1, Paris\n", echo, ()) == [[30, 1, "Paris"]]
    assert score_text("age,count,city\n30,1, Paris\n", echo, ()) == [[30, 1, " Paris"]]


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("in.feather", pd.DataFrame.to_feather, "a Feather"),
        ("in.csv.zip", pd.DataFrame.to_csv, "a zip archive"),
        ("in.csv", pd.DataFrame.to_parquet, "a Parquet file"),
        ("in.csv.xz", pd.DataFrame.to_csv, "xz"),
        ("in.pkl", pd.DataFrame.to_pickle, "not text"),
    ],
)
def test_a_file_of_another_format_is_called_what_it_is(tmp_path, weighted, name, save, message):
    save(pd.DataFrame({"a": [1], "b": 2, "c": 3}), tmp_path / name)
    with pytest.raises(InputError, match=message) as caught:
        onnxkiln.score(weighted, tmp_path / name, tmp_path / "out.csv")
    assert str(caught.value).isascii()
    assert str(caught.value).isprintable()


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
