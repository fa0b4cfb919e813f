"""Thresholds are changed, so that small models take the paths of large ones, and of other CPUs."""

import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from onnxkiln.compiler.passes import tiling
from onnxkiln.compiler.plan import memory
from onnxkiln.runtime import building
from onnxkiln.runtime.jit import cache


def _in_threes(program, batch):
    return replace(program, batch=(batch, 3))


@contextmanager
def tiny_blocks():
    """Chains are cut into many blocks, and batches into slices, even in a small model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "_BLOCK_BYTES", 64)
        patch.setattr(tiling, "_FEWEST_ROWS", 5)
        patch.setattr(memory, "sliced", _in_threes)
        yield


@contextmanager
def all_work_shared():
    """Every kernel with more than one task goes to the pool."""
    compiled = cache.compiled

    def sharing(*units, **options):
        return compiled(
            *(re.sub(r"(?<=#define KILN_SHARED_CYCLES )\d+", "0", unit) for unit in units), **options
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "compiled", sharing)
        yield


@contextmanager
def tuned_for(cpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "this_machine", lambda: cpu)
        yield
