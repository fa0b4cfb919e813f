import pytest

from onnxkiln.compiler import chains


@pytest.fixture
def tiny_blocks(monkeypatch, tmp_path):
    """Chains are cut into many blocks even in a small model."""
    monkeypatch.setattr(chains, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(chains, "_FEWEST_ROWS", 5)
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
