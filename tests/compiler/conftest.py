from dataclasses import replace

import pytest

from onnxkiln.compiler import chains, memory


def in_threes(program, batch):
    return replace(program, batch=(batch, 3))


@pytest.fixture
def tiny_blocks(monkeypatch, tmp_path):
    """Chains are cut into many blocks, and batches into slices, even in a small model."""
    monkeypatch.setattr(chains, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(chains, "_FEWEST_ROWS", 5)
    monkeypatch.setattr(memory, "sliced", in_threes)
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
