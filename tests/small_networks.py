"""Small float32 networks to put through onnxruntime's tools. Each has a symbolic batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from support import ints, model, node, port


@dataclass(frozen=True)
class Network:
    proto: onnx.ModelProto
    feeds: Callable[[int], dict]
    """Inputs from a seed."""


class _Builder:
    """`b.Relu(x)` adds a node and gives its output's name. An operand that is not a name is a constant."""

    def __init__(self):
        self.nodes, self.constants, self.rng = [], {}, np.random.default_rng(0)

    def __getattr__(self, op):
        def add(*operands, **attributes):
            name = f"{op.lower()}{len(self.nodes)}"
            self.nodes.append(node(op, " ".join(map(self._named, operands)), name, name=name, **attributes))
            return name

        return add

    def _named(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.float32(operand) if isinstance(operand, float) else operand
        return name

    def random(self, *shape, depth=16):
        """Weights that keep the variance of a sum of `depth` terms."""
        return (self.rng.standard_normal(shape) / np.sqrt(depth)).astype(np.float32)

    def conv(self, x, inputs, outputs, size, group=1, **attributes):
        w = self.random(outputs, inputs // group, size, size, depth=inputs // group * size * size / 2)
        return self.Conv(x, w, self.random(outputs), group=group, pads=[size // 2] * 4, **attributes)

    def dense(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.random(inputs, outputs, depth=inputs)), self.random(outputs))

    def layer_norm(self, x, width):
        return self.LayerNormalization(x, 1 + self.random(width), self.random(width), axis=-1)

    def network(self, feeds, shapes, outputs, opset):
        proto = model(self.nodes, feeds(0), " ".join(outputs), self.constants, opset, shapes=shapes)
        return Network(onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True), feeds)


@cache
def convolutional(opset=21):
    """Gives a map, and the probabilities of ten classes."""
    b = _Builder()
    stem = b.Relu(b.conv("image", 3, 16, 3))
    pooled = b.MaxPool(stem, kernel_shape=[2, 2], strides=[2, 2])
    depthwise = b.Clip(b.conv(pooled, 16, 16, 3, group=16), 0.0, 6.0)
    block = b.Relu(b.Add(b.conv(depthwise, 16, 16, 1), pooled))
    gated = b.Mul(block, b.Sigmoid(b.conv(b.GlobalAveragePool(block), 16, 16, 1)))
    down = b.LeakyRelu(b.conv(gated, 16, 8, 3, group=2, strides=[2, 2]), alpha=0.1)
    up = b.ConvTranspose(down, b.random(8, 8, 2, 2, depth=8), b.random(8), strides=[2, 2])
    resized = b.Resize(down, "_", np.float32([1, 1, 2, 2]), mode="nearest")
    joined = b.Concat(up, resized, axis=1)
    heat = b.HardSigmoid(b.conv(joined, 16, 4, 1))
    features = b.Flatten(b.AveragePool(joined, kernel_shape=[3, 3], strides=[3, 3]))
    classes = b.Softmax(b.Gemm(features, b.random(10, 64, depth=16), b.random(10), transB=1), axis=1)

    def feeds(seed):
        return {"image": np.random.default_rng(seed).standard_normal((2, 3, 12, 12), np.float32)}

    return b.network(feeds, {"image": ["batch", 3, 12, 12]}, [heat, classes], opset)


@cache
def transformer(opset=21):
    """An embedding, masked attention, a perceptron with Gelu, and a gated one after an RMS normalization."""
    b, width, heads = _Builder(), 64, 4
    embedded = b.Add(b.Gather(b.random(50, width, depth=1), "ids"), b.random(6, width))
    x = b.layer_norm(embedded, width)
    q, k, v = (
        b.Transpose(b.Reshape(b.dense(x, width, width), ints(0, 0, heads, -1)), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = b.Where(np.tri(6, dtype=bool), b.Div(b.MatMul(q, k), 4.0), -8.0)
    mixed = b.Transpose(b.MatMul(b.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
    x = b.layer_norm(b.Add(b.dense(b.Reshape(mixed, ints(0, 0, width)), width, width), x), width)
    h = b.dense(x, width, 80)
    gelu = b.Mul(b.Mul(h, b.Add(b.Erf(b.Div(h, 2**0.5)), 1.0)), 0.5)
    x = b.Add(b.dense(gelu, 80, width), x)
    squares = b.Pow(x, 2.0)
    mean = b.ReduceMean(squares, ints(-1)) if opset >= 18 else b.ReduceMean(squares, axes=[-1])
    x = b.Mul(b.Div(x, b.Sqrt(b.Add(mean, 1e-5))), 1 + b.random(width))
    gate, value = (b.MatMul(x, b.random(width, 32, depth=width)) for _ in range(2))
    logits = b.MatMul(b.Mul(b.Mul(gate, b.Sigmoid(gate)), value), b.random(32, 11, depth=32))

    def feeds(seed):
        return {"ids": np.random.default_rng(seed).integers(0, 50, (2, 6))}

    return b.network(feeds, {"ids": ["batch", 6]}, [logits], opset)


@cache
def recurrent(opset=21):
    """A bidirectional LSTM, and a dense layer on each step."""
    b, hidden = _Builder(), 16
    weights = b.random(2, 4 * hidden, 12), b.random(2, 4 * hidden, hidden), b.random(2, 8 * hidden)
    y = b.LSTM("steps", *weights, hidden_size=hidden, direction="bidirectional")
    tags = b.dense(b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), ints(0, 0, 2 * hidden)), 2 * hidden, 5)

    def feeds(seed):
        return {"steps": np.random.default_rng(seed).standard_normal((7, 2, 12), np.float32)}

    return b.network(feeds, {"steps": ["length", "batch", 12]}, [tags], opset)


@cache
def fused_transformer(opset=21):
    """A layer of BERT as onnxruntime's optimiser for transformers leaves it."""
    b, width, fused = _Builder(), 32, {"domain": "com.microsoft"}
    tables = [b.random(rows, width, depth=1) for rows in (50, 6, 2)]
    x = b.EmbedLayerNormalization(
        "ids", "kinds", *tables, 1 + b.random(width), b.random(width), "mask", **fused
    )
    b.nodes[-1].output.append("lengths")
    weights = b.random(width, 3 * width, depth=width), b.random(3 * width)
    mixed = b.Attention(x, *weights, "lengths", num_heads=4, **fused)
    y = b.SkipLayerNormalization(b.dense(mixed, width, width), x, 1 + b.random(width), **fused)

    def feeds(seed):
        ids, mask = np.random.default_rng(seed).integers(0, 50, (2, 6), np.int32), np.tri(2, 6, 4, np.int32)
        return {"ids": ids, "kinds": ids % 2, "mask": mask}

    shapes = {name: ["batch", 6] for name in feeds(0)}
    proto = model(b.nodes, feeds(0), y, b.constants, opset, shapes=shapes)
    proto.graph.output[0].CopyFrom(port(y, np.float32, ["batch", 6, width]))
    proto.graph.value_info.extend(port(name, np.float32, ["batch", 6, width]) for name in (x, mixed))
    return Network(proto, feeds)


NETWORKS = {each.__name__: each for each in (convolutional, transformer, recurrent, fused_transformer)}
