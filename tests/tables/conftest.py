import numpy as np
import pandas as pd
import pytest
from support import ML, model, node, package

import onnxkiln


@pytest.fixture(autouse=True, scope="session")
def arrow():
    return package("pyarrow")


@pytest.fixture(scope="session")
def weighted():
    """y = a + 10 b + 100 c, from a matrix called x."""
    feeds, weights = {"x": np.zeros((1, 3), np.float32)}, np.float32([[1], [10], [100]])
    proto = model([node("MatMul", "x w")], feeds, constants={"w": weights}, shapes={"x": ["n", 3]})
    return onnxkiln.InferenceSession(proto)


@pytest.fixture(scope="session")
def echo():
    """Gives back a float, an integer and a string."""
    feeds = {
        "age": np.zeros((1, 1), np.float32),
        "count": np.zeros(1, np.int64),
        "city": np.array([""], object),
    }
    nodes = [node("Identity", name, f"{name}_out") for name in feeds]
    shapes = {"age": ["n", 1], "count": ["n"], "city": ["n"]}
    return onnxkiln.InferenceSession(
        model(nodes, feeds, "age_out count_out city_out", shapes=shapes), engine="numpy"
    )


@pytest.fixture
def score_text(tmp_path, weighted):
    """The rows that a CSV file gives, with -1 for NaN."""

    def score(text, session=weighted, keep=("id",), **options):
        (tmp_path / "in.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        onnxkiln.score(session, tmp_path / "in.csv", tmp_path / "out.parquet", keep=keep, **options)
        return pd.read_parquet(tmp_path / "out.parquet").fillna(-1).values.tolist()

    return score


@pytest.fixture(scope="session")
def zipped():
    nodes = [node("Neg", "x", "s"), node("ZipMap", "s", "p", domain=ML, classlabels_strings=["b", 'a,"\n'])]
    return model(nodes, {"x": np.zeros((1, 2), np.float32)}, "p", shapes={"x": ["n", 2]})
