"""An exported weights file belongs to the code beside it, so what is pinned is its layout."""

import struct

import numpy as np
from support import model, node

import onnxkiln


def test_format_1_is_a_header_of_64_bytes_and_then_the_weights(tmp_path):
    table = np.arange(32, dtype=np.float32) + 0.5
    proto = model([node("Gather", "table x")], {"x": np.zeros(2, np.int64)}, constants={"table": table})
    data = onnxkiln.export(proto, tmp_path, weights="file")[-1].read_bytes()
    magic, version, size, fingerprint, rest = struct.unpack("<8sQQ32s8s", data[:64])
    assert (magic, version, size, rest) == (b"KILNWGTS", 1, table.nbytes, bytes(8))
    assert len(set(fingerprint)) > 8
    assert data[64:] == table.astype("<f4").tobytes()
