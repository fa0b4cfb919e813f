"""Damaged copies of a random graph. Each must be refused with a message, or be a model that simply runs."""

import random
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
from compiler.trial import grown
from onnx import numpy_helper

import onnxkiln

COPIES = 20
_SECONDS = 2
_NUMBERS = [0, 1, 2, 3, 7, -1, -2, -9, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**31), -(2**63)]
_OPTIONS = {"memory_limit": 10**8, "intra_op_num_threads": 1}


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _nodes(proto):
    return [node for graph in _graphs(proto.graph) for node in graph.node]


def _cut(proto, rng):
    data = proto.SerializeToString()
    return data[: rng.randrange(len(data))]


def _byte(proto, rng):
    """Not among the zeros of a number, or in weights, where most bytes are and no harm is done."""
    data = bytearray(proto.SerializeToString())
    weights = [
        x.raw_data for graph in _graphs(proto.graph) for x in graph.initializer if len(x.raw_data) > 16
    ]
    spared = {i for raw in weights for start in [data.find(raw)] for i in range(start, start + len(raw))}
    data[rng.choice([i for i, byte in enumerate(data) if byte and i not in spared])] ^= 1 << rng.randrange(8)
    return bytes(data)


def _attribute(proto, rng):
    if found := [a for node in _nodes(proto) for a in node.attribute if a.HasField("i") or a.ints]:
        attribute, number = rng.choice(found), rng.choice(_NUMBERS)
        if not attribute.ints:
            attribute.i = number
        elif rng.random() < 0.8:
            attribute.ints[rng.randrange(len(attribute.ints))] = number
        else:
            attribute.ints.pop()
        return proto.SerializeToString()
    return _byte(proto, rng)


def _constant(proto, rng):
    """Shapes, axes, indices and pads are int64."""
    tensors = [x for graph in _graphs(proto.graph) for x in graph.initializer]
    if found := [x for x in tensors if x.data_type == x.INT64 and x.raw_data]:
        array = numpy_helper.to_array(tensor := rng.choice(found)).copy()
        array.flat[rng.randrange(array.size)] = rng.choice(_NUMBERS)
        tensor.raw_data = array.tobytes()
        return proto.SerializeToString()
    return _byte(proto, rng)


def _operand(proto, rng):
    node = rng.choice([node for node in _nodes(proto) if node.input])
    node.input[rng.randrange(len(node.input))] = rng.choice([x for each in _nodes(proto) for x in each.input])
    return proto.SerializeToString()


def _operator(proto, rng):
    node = rng.choice(_nodes(proto))
    alike = [s.name for s in onnx.defs.get_all_schemas() if s.min_input <= len(node.input) <= s.max_input]
    node.op_type = rng.choice(sorted(alike))
    del node.attribute[:]
    return proto.SerializeToString()


_HARMS = (_cut, _byte, _byte, _attribute, _attribute, _constant, _constant, _operand, _operator)


def _outcome(data, feeds, engine):
    """The error, or the outputs' types and shapes. Their numbers may now be ill-conditioned, or random."""
    options = onnxkiln.RunOptions()
    timer = threading.Timer(_SECONDS, setattr, [options, "terminate", True])  # a Loop may now be endless
    try:
        session = onnxkiln.InferenceSession(data, onnxkiln.SessionOptions(**_OPTIONS), engine=engine)
        timer.start()
        results = session.run(None, feeds, options)
    except onnxkiln.OnnxkilnError as error:
        return str(error)
    finally:
        timer.cancel()
    return [(y.dtype, y.shape) if isinstance(y, np.ndarray) else type(y) for y in results]


def _fate(data, feeds):
    with suppress(onnxkiln.OnnxkilnError):
        onnxkiln.infer_shapes(data)
    eager = _outcome(data, feeds, "numpy")
    if "memory_limit" in eager:  # a fused kernel would need no memory, but might take days
        return "refused by NumPy for their size"
    native = _outcome(data, feeds, "native")
    if refusals := isinstance(eager, str) + isinstance(native, str):
        return "refused by both engines" if refusals == 2 else "refused by one engine"
    assert eager == native
    return "ran in both engines"


def trial(seed, folder):
    """Raises at any error but onnxkiln's own, and leaves that copy in the folder."""
    grower, proto = grown(seed)
    rng, counts = random.Random(seed), Counter()
    for _ in range(COPIES):
        data = rng.choice(_HARMS)(onnx.load_from_string(proto.SerializeToString()), rng)
        (folder / "damaged.onnx").write_bytes(data)
        counts[_fate(data, grower.feed_sets[0])] += 1
    return counts
