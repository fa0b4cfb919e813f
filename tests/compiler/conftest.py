import pytest
from compiler import shrinking


@pytest.fixture
def tiny_tiles(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
    with shrinking.tiny_tiles():
        yield
