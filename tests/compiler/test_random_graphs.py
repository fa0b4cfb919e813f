"""A quick slice of what scripts/fuzz.py runs."""

import os

import pytest
from compiler import damage, long_sums
from compiler.trial import long_trial, trial

FIRST, _, LAST = os.environ.get("ONNXKILN_TEST_GRAPHS", "0-30").partition("-")
SEEDS = range(int(FIRST), int(LAST))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_the_same_everywhere(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    assert trial(seed, tmp_path)["native"]


@pytest.mark.parametrize(("seed", "summing"), list(enumerate(long_sums.CASES)))
def test_a_long_sum_does_not_drift(seed, summing, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    long_trial(summing, seed)


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_a_damaged_copy_is_refused_or_runs(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    assert damage.trial(seed, tmp_path)["refused by both engines"]
