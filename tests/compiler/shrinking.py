from contextlib import contextmanager
from dataclasses import replace

import pytest

from onnxkiln.compiler import chains, memory


def _in_threes(program, batch):
    return replace(program, batch=(batch, 3))


@contextmanager
def tiny_blocks():
    """Chains are cut into many blocks, and batches into slices, even in a small model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chains, "_BLOCK_BYTES", 64)
        patch.setattr(chains, "_FEWEST_ROWS", 5)
        patch.setattr(memory, "sliced", _in_threes)
        yield
