import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import onnxkiln


@pytest.fixture
def python_without_onnxruntime(tmp_path):
    """Runs this environment's Python as if onnxruntime had been uninstalled, and gives what it printed."""
    (packages := tmp_path / "site-packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("onnxruntime"):
            (packages / entry.name).symlink_to(entry)

    def run(*arguments, first=()):
        path = os.pathsep.join(map(str, [Path(onnxkiln.__file__).parents[1], *first, packages]))
        environment = os.environ | {"PYTHONPATH": path}
        command = [sys.executable, "-S", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
