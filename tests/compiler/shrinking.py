"""Thresholds are changed, so that small models take the paths of large ones, and of other CPUs."""

import re
from contextlib import contextmanager

import pytest

from onnxkiln.compiler.passes import tiling
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.target import Target
from onnxkiln.runtime import building
from onnxkiln.runtime.jit import cache


@contextmanager
def tiny_tiles():
    """Values are cut into many tiles, and batches into slices, even in a small model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "tile_bytes", 64)
        patch.setattr(tiling, "_FEWEST_ROWS", 5)
        patch.setattr(
            memory, "_longest_slice", lambda program, _: 3 if memory.can_be_sliced(program) else None
        )
        yield


@contextmanager
def all_work_shared():
    """Every kernel with more than one task goes to the pool."""
    compile_library = cache.compile_library

    def sharing(units, audience):
        return compile_library(
            [re.sub(r"(?<=#define KILN_SHARED_CYCLES )\d+", "0", x) for x in units], audience
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "compile_library", sharing)
        yield


@contextmanager
def tuned_for(cpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "this_machine", lambda: cpu)
        yield
