import pytest
from compiler import shrinking


@pytest.fixture
def tiny_blocks(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
    with shrinking.tiny_blocks():
        yield
