import pytest
from compiler import shrinking

from onnxkiln.compiler import target
from onnxkiln.runtime import building


@pytest.fixture
def tiny_tiles(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
    with shrinking.tiny_tiles():
        yield


@pytest.fixture(params=["AVX2", "AVX512", "NEON", "BASELINE"])
def every_target(request, monkeypatch, tmp_path):
    monkeypatch.setattr(building, "this_machine", lambda: getattr(target, request.param))
    monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path))
