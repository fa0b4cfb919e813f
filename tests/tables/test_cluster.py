import os

import numpy as np
import pandas as pd
import pytest
from support import package

import onnxkiln

ROWS = np.arange(2000)
DATA = pd.DataFrame({"id": 2**63 - 1 - ROWS, "a": ROWS, "b": 1, "c": 0.0})
EXPECTED = DATA[["id"]].assign(y=np.float32(ROWS + 10))


@pytest.fixture
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    distributed = package("distributed")
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def watch(client, folder):
    """Workers log each session that they open, and one of them dies in its fifth run."""

    def patch(doomed, dask_worker):
        kind = onnxkiln.InferenceSession
        load, run, runs = kind.__setstate__, kind.run, []

        def logged(session, state):
            with open(folder / "opened", "a") as log:
                print(os.getpid(), file=log)
            load(session, state)

        def fatal(*arguments):
            runs.append(None)
            if dask_worker.address == doomed and len(runs) >= 5:
                (folder / "died").touch()
                os._exit(1)
            return run(*arguments)

        kind.__setstate__, kind.run = logged, fatal

    client.run(patch, min(client.nthreads()))


@pytest.mark.parametrize("kind", ["file", "frame"])
def test_no_row_is_lost_or_doubled_when_a_worker_dies(client, weighted, tmp_path, kind):
    watch(client, tmp_path)
    if kind == "file":
        DATA.to_parquet(source := tmp_path / "in.parquet")
        output, address = tmp_path / "out.parquet", client.scheduler.address
        onnxkiln.score(weighted, source, output, keep=["id"], batch_size=50, scheduler=address)
        scores = pd.read_parquet(output)
    else:
        frame = package("dask.dataframe").from_pandas(DATA, npartitions=40)
        scores = onnxkiln.score(weighted, frame, keep=["id"]).compute()
    pd.testing.assert_frame_equal(scores, EXPECTED)
    assert (tmp_path / "died").exists()
    assert sorted((tmp_path / "opened").read_text().split()) == sorted(
        set((tmp_path / "opened").read_text().split())
    )


def test_a_dask_frame_is_lazy_and_may_have_empty_partitions(weighted):
    frame = package("dask.dataframe").from_pandas(DATA, npartitions=4)
    scores = onnxkiln.score(weighted, frame[frame.a >= 1200], keep=["id"])
    assert type(scores) is type(frame)
    assert scores.dtypes.equals(EXPECTED.dtypes)
    pd.testing.assert_frame_equal(scores.compute(scheduler="sync"), EXPECTED[1200:])
