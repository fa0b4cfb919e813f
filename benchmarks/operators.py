"""Time each operator alone, at a large size, beside onnxruntime on one thread, and print a Markdown table.

The time is the least CPU time of several runs. The memory is what opening the model and running it add to the
process at its peak, outputs included. Where onnxruntime lacks an operator, only onnxkiln runs. Needs Linux.
"""

import argparse
import ctypes
import gc
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from networks import peak_megabytes
from onnx import helper
from operator_cases import CASES, ELSEWHERE

import onnxkiln

SCHEMAS = {s.name: s for s in onnx.defs.get_all_schemas() if s.domain in ("", "ai.onnx.ml")}
UNCHECKED = re.compile("Random|Bernoulli|Multinomial|Cast: to string")
"""ONNX leaves their results open."""
LEAST_SECONDS, LEAST_MEGABYTES = 1e-4, 4
"""Differences below these say nothing about an operator."""


def type_of(x, free):
    """With `free`, each axis longer than 4 is named after its length."""
    if isinstance(x, list):
        return helper.make_sequence_type_proto(type_of(x[0], free))
    if isinstance(x, dict):
        return helper.make_map_type_proto(onnx.TensorProto.INT64, type_of(np.float32(0), free))
    shape = [f"d{n}" if free and n > 4 else n for n in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def build_graph(case, free=False):
    """The case's graph, and its feeds."""
    random, schema = np.random.default_rng(0), SCHEMAS[case.name.partition(":")[0]]
    inputs = {f"x{i}": x for i, x in enumerate(case.inputs)}
    feeds = {name: x(random) for name, x in inputs.items() if callable(x)}
    constants = {name: np.asarray(x) for name, x in inputs.items() if x is not None and name not in feeds}
    names = ["" if x is None else name for name, x in inputs.items()]
    names = names[: schema.max_input]  # any others are for a subgraph to read
    outputs = [f"y{i}" for i in range(case.outputs)]
    results = ["z"] if case.then else outputs
    nodes = [helper.make_node(schema.name, names, results, domain=schema.domain, **case.attributes)]
    if case.then:
        nodes.append(helper.make_node(case.then, results, outputs))
    graph = helper.make_graph(
        nodes,
        schema.name,
        [helper.make_value_info(name, type_of(x, free)) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    return graph, feeds


def open_session(runtime, path):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return runtime.InferenceSession(path, options)


def save_model(graph, path, peer):
    """Save it in the latest opset in which the peer opens it, or else in the latest. Says which it was."""
    latest = onnx.defs.onnx_opset_version()
    for version in [*range(latest, 8, -1), None]:
        opsets = [helper.make_opsetid("", version or latest), helper.make_opsetid("ai.onnx.ml", 4)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        try:
            open_session(peer, path)
        except Exception:  # its errors have no common base
            continue
        return True
    return False


def measure(runtime, path, feeds):
    """The outputs, seconds and megabytes. An earlier session pays for imports and compiling."""
    outputs = open_session(runtime, path).run(None, feeds)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_megabytes()
    session = open_session(runtime, path)
    held = session.run(None, feeds)
    megabytes = peak_megabytes() - before
    del held
    times = []
    while len(times) < 3 or (len(times) < 10 and sum(times) < 0.1):
        began = time.process_time()
        session.run(None, feeds)
        times.append(time.process_time() - began)
    return outputs, min(times), megabytes


def agree(ours, theirs):
    if isinstance(theirs, dict):
        return agree(np.array([*ours.items()]), np.array([*theirs.items()]))
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    return np.allclose(ours, theirs, 1e-3, 1e-3, equal_nan=True)


def compare(case, free, path, peer):
    """A row's cells. The last is what is wrong, if anything."""
    graph, feeds = build_graph(case, free)
    has_peer = save_model(graph, path, peer)
    ours, seconds, megabytes = measure(onnxkiln, path, feeds)
    if not has_peer:
        return [f"{seconds * 1e3:.2f}", "", f"{megabytes:.0f}", ""]
    theirs, peer_seconds, peer_megabytes = measure(peer, path, feeds)
    faults = {
        "slow": seconds > 2 * peer_seconds + LEAST_SECONDS,
        "large": megabytes > 2 * peer_megabytes + LEAST_MEGABYTES,
        "differs": not UNCHECKED.match(case.name) and not agree(ours, theirs),
    }
    return [
        f"{seconds * 1e3:.2f}",
        f"{peer_seconds / seconds:.2f}x",
        f"{megabytes:.0f} ({peer_megabytes:.0f})",
        ", ".join(fault for fault, found in faults.items() if found),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the cases' names")
    parser.add_argument("--free", action="store_true", help="leave the inputs' lengths open in the models")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    if missing := SCHEMAS.keys() - {case.name.partition(":")[0] for case in CASES} - set(ELSEWHERE.split()):
        print("No case for", ", ".join(sorted(missing)), file=sys.stderr)
    print("| Operator | Time, ms | vs onnxruntime | Peak MB (onnxruntime) | |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as os.environ["ONNXKILN_CACHE_DIR"]:
        path = Path(os.environ["ONNXKILN_CACHE_DIR"], "operator.onnx")
        for case in CASES:
            if re.search(arguments.match, case.name):
                try:
                    cells = compare(case, arguments.free, path, onnxruntime)
                except Exception as error:  # one failure should not cost the rest of the table
                    cells = ["", "", "", f"fails: {error!r:.200}"]
                print("|", " | ".join([case.name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
