import pandas as pd
import pytest

import onnxkiln
from onnxkiln import InputError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def scored(session, folder, **options):
    rows = onnxkiln.score(session, folder, folder.parent / "out.parquet", **options)
    scores = pd.read_parquet(folder.parent / "out.parquet")
    assert rows == len(scores)
    return scores.values.tolist()


def test_a_folder_is_read_in_the_order_of_its_numbered_parts(folder, weighted):
    for n in range(12):
        part = pd.DataFrame({"id": [n], "a": n + 0.5 if n % 2 else n, "b": 0, "c": 0})
        part[list(part)[:: -1 if n == 5 else 1]].to_parquet(folder / f"part.{n}.parquet")
    (folder / "_SUCCESS").touch()
    (folder / ".part.0.parquet.crc").touch()
    assert scored(weighted, folder, keep=["id"]) == [[n, n + n % 2 / 2] for n in range(12)]


def test_the_keys_of_partitions_are_columns(folder, weighted):
    data = pd.DataFrame({"shop": ["007", "a/b"], "a": [1, 2], "b": [3, 4], "c": 0})
    data.to_parquet(folder, partition_cols=["shop", "a"])
    assert scored(weighted, folder, keep=["shop"], columns=["a", "b", "c"]) == [["007", 31], ["a/b", 42]]
    with pytest.raises(InputError, match="--column"):
        scored(weighted, folder, keep=["shop"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: pd.DataFrame({"a": [1], "b": 2}).to_parquet(folder / "1.pq"), r"columns \['c'\]"),
        (lambda folder: pd.DataFrame({"a": [1], "b": 2, "c": "x"}).to_parquet(folder / "1.pq"), "type"),
        (lambda folder: (folder / "more.csv").write_text("a,b,c\n1,2,3\n"), "more.csv as Parquet"),
        (lambda folder: (folder / "_delta_log").mkdir(), "deleted rows"),
        (lambda folder: (folder / "0.pq").unlink(), "is empty"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(folder, weighted, spoil, message):
    pd.DataFrame({"a": [1], "b": 2, "c": 3}).to_parquet(folder / "0.pq")
    spoil(folder)
    with pytest.raises(InputError, match=message):
        scored(weighted, folder)


def test_the_output_may_not_join_the_input(folder, weighted):
    with pytest.raises(InputError, match="part of the input"):
        onnxkiln.score(weighted, folder, folder / "scores.parquet")
