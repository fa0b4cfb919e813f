"""Run a causal network on audio as it arrives, and compare that with one run on the whole signal."""

import numpy as np
import onnx

import onnxkiln

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 22]>
    causal (float[batch, 1, samples] audio) => (float[batch, 1, samples] filtered) {
        a = Conv<pads = [2, 0]>(audio, w0)
        b = Tanh(a)
        c = Conv<pads = [8, 0], dilations = [4]>(b, w1)
        d = Tanh(c)
        e = Add(b, d)
        filtered = Conv<pads = [32, 0], dilations = [16]>(e, w2)
    }
""")
random = np.random.default_rng(0)
for name, shape in {"w0": (8, 1, 3), "w1": (8, 8, 3), "w2": (1, 8, 3)}.items():
    weights = random.normal(0, 0.3, shape).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))

session = onnxkiln.InferenceSession(model)
audio = np.sin(np.arange(16_000, dtype=np.float32) * 0.17).reshape(1, 1, -1)

stream = session.stream(along={"audio": 2})
blocks = np.split(audio, [1, 2, 3, *range(160, 16_000, 160)], axis=2)  # of any lengths
filtered = np.concatenate([stream.run(None, {"audio": block})[0] for block in blocks], axis=2)

(whole,) = session.run(None, {"audio": audio})
np.testing.assert_allclose(filtered, whole, atol=1e-5)
print(f"{len(blocks)} blocks gave the same {filtered.shape[2]:,} samples as one run")
