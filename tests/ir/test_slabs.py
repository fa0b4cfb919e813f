import numpy as np
import pytest

from onnxkiln import tensor as tn
from onnxkiln.ir import slabs
from onnxkiln.ir.constants import Stored, evaluate
from onnxkiln.ir.indexing import Pad
from onnxkiln.tensor.core import apply
from onnxkiln.tensor.trace import Trace


def moved(x, random):
    shape = list(x.shape)
    axis = random.integers(x.rank)
    match random.integers(5):
        case 0:
            return tn.transpose(x, random.permutation(x.rank).tolist())
        case 1:
            factor = int(np.gcd(shape[axis], random.choice([1, 2, 3, 4])))
            return tn.reshape(x, [*shape[:axis], shape[axis] // factor, factor, *shape[axis + 1 :]])
        case 2:
            return tn.reshape(x, [*shape[:axis], int(np.prod(shape[axis : axis + 2])), *shape[axis + 2 :]])
        case 3:
            shape[axis] += 2
            before = tuple(int(random.integers(2)) if a == axis else 0 for a in range(x.rank))
            return apply(Pad(tuple(shape), before, "constant"), x, tn.constant(-1, x.dtype))
    return tn.cast(x, np.dtype(np.float64))


@pytest.mark.parametrize("slab_bytes", [4, 700, 5000])
def test_slabs_put_together_are_the_constant(monkeypatch, slab_bytes):
    monkeypatch.setattr(slabs, "SLAB_BYTES", slab_bytes)
    flat, cut = np.arange(46 * 6 * 12, dtype=np.float32), 0
    for seed in range(200):
        random = np.random.default_rng(seed)
        with Trace().region():
            x = tn.constant(Stored(flat.dtype, (46, 6, 12), lambda start, stop: flat[start:stop]))
            for _ in range(random.integers(6)):
                x = moved(x, random)
        if (found := slabs.slabs_of(x.value)) is not None:
            room = np.zeros(x.value.nbytes, np.uint8)
            cut += len(list(found.copied_into(room))) > 1
            assert room.tobytes() == evaluate(x.value).tobytes(), seed
    assert cut > 100
