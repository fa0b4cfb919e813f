"""Export a pair potential with its gradient, for simulate.cpp. Its network has random weights."""

import sys

import numpy as np
import onnx

import onnxkiln

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    potential (float[atoms, 3] positions) => (float energy) <int64[1] one = {1}, int64[1] two = {2}> {
        rows = Unsqueeze(positions, one)
        offsets = Sub(rows, positions)
        squares = ReduceSumSquare(offsets, two)
        scaled = Mul(squares, widths)
        features = Exp(scaled)
        sums = MatMul(features, hidden)
        units = Tanh(sums)
        pairs = MatMul(units, readout)
        energy = ReduceSum <keepdims = 0> (pairs)
    }
""")
random = np.random.default_rng(0)
weights = {
    "widths": -np.geomspace(0.1, 2, 8),
    "hidden": random.normal(0, 0.5, (8, 16)),
    "readout": random.normal(0, 0.1, (16, 1)),
}
model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), n) for n, x in weights.items())

forces = onnxkiln.gradient(model, of="energy", wrt=["positions"])
onnxkiln.export(forces, sys.argv[1], name="potential")
