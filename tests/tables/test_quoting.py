import gzip

import pytest

import onnxkiln
from onnxkiln import InputError

HEADER, ROW = "a,b,c,note\n", "1,2,3,fine\n"


@pytest.mark.parametrize("rows", [0, 3, 100_000, 400_000])
@pytest.mark.parametrize("later", ["", '4,5,6,"Another\n', '4,5,6,"quoted, rightly"\n'])
def test_a_quote_that_does_not_close_is_named(score_text, rows, later):
    with pytest.raises(InputError, match=r"line 3 of .* opens a quote"):
        score_text(HEADER + ROW + '1,2,3,"Best ever\n' + ROW * rows + later, keep=["note"])


@pytest.mark.parametrize("rows", [0, 50])
def test_two_stray_quotes_do_not_swallow_the_rows_between(score_text, rows):
    with pytest.raises(InputError, match=f"row 2 of the column 'note' .* the next {rows + 1} rows"):
        score_text(
            HEADER + ROW + '1,2,3,"Best ever\n' + ROW * rows + '4,5,6,12"\n', columns=["a", "b", "c"], keep=()
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_cells_may_span_lines_and_hold_quotes(score_text, encoding):
    notes = ['say ""hi""\r\nthen go', "red, green\nblue, pink, grey", "x" * 200_000 + "\n"]
    text = '"Title\n"a",b,c,note\n1,0,0,12" wide\n' + "".join(f'2,0,0,"{note}"\n' for note in notes)
    expected = [['12" wide', 1], *([note.replace('""', '"'), 2] for note in notes)]
    assert score_text(text.encode(encoding), keep=["note"], encoding=encoding, skip_rows=1) == expected


def test_a_compressed_file_is_checked_too(tmp_path, weighted):
    (source := tmp_path / "in.csv.gz").write_bytes(gzip.compress(f'{HEADER}1,2,3,"Best\n{ROW}'.encode()))
    with pytest.raises(InputError, match=r"line 2 of .* opens a quote"):
        onnxkiln.score(weighted, source, tmp_path / "out.csv", keep=["note"])
