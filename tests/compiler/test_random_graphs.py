"""A quick slice of what scripts/fuzz.py runs."""

import os

import pytest
from compiler import damage
from compiler.trial import trial

FIRST, _, LAST = os.environ.get("ONNXKILN_TEST_GRAPHS", "0-30").partition("-")
SEEDS = range(int(FIRST), int(LAST))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_the_same_everywhere(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    assert trial(seed, tmp_path)["native"]


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_a_damaged_copy_is_refused_or_runs(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path / "cache"))
    assert damage.trial(seed, tmp_path)["refused by both engines"]
