import os

import pytest
from hypothesis import HealthCheck, settings

# An example may cost a compilation, so there are few, and always the same ones.
settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("ONNXKILN_TEST_EXAMPLES", "7")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
os.environ.setdefault("ONNXKILN_VERIFY_IR", "1")
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
