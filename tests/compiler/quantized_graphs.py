"""Random networks of quantised layers, in QDQ form, in QOperator form or in both.

Each layer is also a float model of its own, which onnxruntime runs: first to choose the layer's scale, and
later to judge it on the very codes that an engine gave it.
"""

import random
from dataclasses import dataclass

import numpy as np
from support import by_onnxruntime, model, node, normal

_OPSET = 21
_CHANNELS = [1, 3, 4, 8, 16, 19, 32, 40]
_QLINEAR = "Add AveragePool Concat Conv Gemm GlobalAveragePool LeakyRelu MatMul Mul Sigmoid Softmax"


@dataclass(frozen=True)
class Codes:
    """A quantised tensor. Those of a layer are the codes of the first run."""

    name: str
    array: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    axis: int = 1

    @property
    def operands(self):
        return f"{self.name} {self.name}_scale {self.name}_zero"

    def floats(self, results):
        """`results` has the codes of the layers, and not those of the constants."""
        codes = results.get(self.name, self.array)
        shape = [-1 if axis == self.axis else 1 for axis in range(codes.ndim)]
        return np.float32((codes - np.float64(self.zero).reshape(shape)) * self.scale.reshape(shape))


@dataclass(frozen=True)
class Layer:
    op: str
    inputs: list[Codes]
    attributes: dict
    plain: dict
    """Further inputs by name, which are not quantised."""
    activation: str | None

    def nodes(self, inputs, y):
        operands = " ".join([*inputs, *self.plain])
        if self.activation is None:
            return [node(self.op, operands, y, **self.attributes)]
        return [
            node(self.op, operands, f"{y}_linear", **self.attributes),
            node(self.activation, f"{y}_linear", y),
        ]

    def floats(self, results):
        feeds = {f"x{i}": x.floats(results) for i, x in enumerate(self.inputs)}
        constants = {name: array for name, array in self.plain.items() if name != "_"}
        return by_onnxruntime(model(self.nodes(feeds, "y"), feeds, "y", constants, _OPSET), feeds)[0]


class Network:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.qlinear_share, self.dtype = [0, 1, 0.5][seed % 3], rng.choice([np.uint8, np.int8])
        self.nodes, self.constants, self.layers = [], {}, []
        shape = rng.choice([1, 2, 3]), rng.choice(_CHANNELS[1:]), rng.randint(5, 14), rng.randint(5, 19)
        self.values = [self._registered(self._rounded("x", normal(*shape, seed=seed), self.dtype))]
        moves = [self._conv] * 5 + [self._binary, self._pool, self._activation] * 2
        moves += [self._transposed, self._concat, self._resize, self._matmul]
        for _ in range(rng.randint(4, 8)):
            rng.choice(moves)(self.values[-1])
        if rng.random() < 0.4:
            self._classify(self.values[-1])

    def model(self, outputs):
        x = self.values[0].array
        shapes = {"x": ["n", *x.shape[1:]]}
        return model(self.nodes, {"x": x}, " ".join(outputs), self.constants, _OPSET, shapes=shapes)

    def feeds(self, batch):
        """Codes from the whole range, so that some layers saturate."""
        shape = batch, *self.values[0].array.shape[1:]
        return {"x": np.random.default_rng(batch).integers(0, 256, shape).astype(self.dtype)}

    def _rounded(self, name, floats, dtype):
        low, high = min(floats.min(), 0), max(floats.max(), 1e-3)
        scale, least = np.float32((high - low) / 255), np.iinfo(dtype).min
        zero = np.array(least + round(-low / scale), dtype)
        return Codes(
            name, np.clip(np.rint(floats / scale) + zero, least, least + 255).astype(dtype), scale, zero
        )

    def _registered(self, x, is_constant=False):
        self.constants |= {f"{x.name}_scale": x.scale, f"{x.name}_zero": x.zero}
        if is_constant:
            self.constants[x.name] = x.array
        return x

    def _weights(self, shape, axis):
        """Signed or not, symmetric or not, and with one scale or one for each output."""
        rng, name = self.random, f"w{len(self.layers)}"
        noise = np.random.default_rng(rng.randrange(2**32))
        each, dtype = rng.choice([(), (shape[axis],)]), rng.choice([np.int8, np.int8, np.uint8])
        zero = noise.integers(-9, 10, each) * (rng.random() < 0.3) + (128 if dtype == np.uint8 else 0)
        scale = np.array(noise.uniform(0.5, 2, each) / 300, np.float32)
        codes = noise.integers(0, 256, shape).astype(dtype)
        return self._registered(Codes(name, codes, scale, np.array(zero, dtype), axis), is_constant=True)

    def _with_bias(self, x, w, count):
        if self.random.random() < 0.3:
            return [x, w]
        codes, scale = np.int32(normal(count, seed=len(self.layers)) * 3000), np.asarray(x.scale * w.scale)
        bias = Codes(f"b{len(self.layers)}", codes, scale, np.zeros(scale.shape, np.int32), 0)
        return [x, w, self._registered(bias, is_constant=True)]

    def _add(self, op, inputs, plain=None, keeps_scale=False, **attributes):
        rng, name = self.random, f"y{len(self.layers)}"
        is_qlinear = rng.random() < self.qlinear_share and op in _QLINEAR.split()
        has_relu = not is_qlinear and op in ("Conv", "Add", "Gemm") and rng.random() < 0.4
        layer = Layer(op, inputs, attributes, plain or {}, "Relu" if has_relu else None)
        floats = layer.floats({})
        if keeps_scale:
            x = inputs[0]
            y = Codes(name, (np.rint(floats / x.scale) + x.zero).astype(self.dtype), x.scale, x.zero)
        else:
            y = self._rounded(name, floats, self.dtype)
        self.constants |= {key: array for key, array in layer.plain.items() if key != "_"}
        self.nodes += _as_qlinear(layer, name) if is_qlinear else _as_qdq(layer, name)
        self.layers.append((layer, y))
        self.values.append(self._registered(y))
        return y

    def _conv(self, x):
        rng, channels = self.random, x.array.shape[1]
        group = rng.choice([1, 1, channels, 2 - channels % 2])
        count = channels * rng.choice([1, 1, 2]) if group == channels > 1 else group * rng.choice(_CHANNELS)
        size, dilation = rng.choice([1, 1, 3, 3, 5]), rng.choice([1, 1, 1, 2])
        reach = size // 2 * dilation
        pad = rng.choice([0, reach, reach]) if min(x.array.shape[2:]) > 2 * reach else reach
        inputs = self._with_bias(x, self._weights([count, channels // group, size, size], 0), count)
        window = {"strides": [rng.choice([1, 1, 2])] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
        self._add("Conv", inputs, group=group, **window)

    def _transposed(self, x):
        count, size = self.random.choice(_CHANNELS), self.random.choice([2, 3])
        inputs = self._with_bias(x, self._weights([x.array.shape[1], count, size, size], 1), count)
        self._add("ConvTranspose", inputs, strides=[1 + (x.array.size < 5000)] * 2)

    def _binary(self, x):
        alike = [each for each in self.values[:-1] if each.array.shape == x.array.shape]
        other = self.random.choice(alike) if alike else self._add("GlobalAveragePool", [x])
        self._add(self.random.choice(["Add", "Mul"]), self.random.sample([x, other], 2))

    def _concat(self, x):
        alike = [each for each in self.values if each.array.shape[2:] == x.array.shape[2:]]
        self._add("Concat", [self.random.choice(alike), x], axis=1)

    def _pool(self, x):
        rng = self.random
        window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [rng.choice([1, 2])] * 2}
        if min(x.array.shape[2:]) > 3 and rng.random() < 0.5:
            window = {"kernel_shape": [2, 2], "strides": [2, 2]}
        if rng.random() < 0.5:
            self._add("MaxPool", [x], keeps_scale=rng.random() < 0.8, **window)
        else:
            self._add("AveragePool", [x], count_include_pad=rng.randint(0, 1), **window)

    def _resize(self, x):
        factor, mode = 2 if x.array.size < 5000 else 1, self.random.choice(["nearest", "linear"])
        plain = {"_": None, f"factors{len(self.layers)}": np.float32([1, 1, factor, factor])}
        self._add("Resize", [x], plain, keeps_scale=self.random.random() < 0.8, mode=mode)

    def _activation(self, x):
        self._add(self.random.choice(["Sigmoid", "LeakyRelu", "HardSwish", "Tanh", "Relu"]), [x])

    def _matmul(self, x):
        self._add("MatMul", [x, self._weights([x.array.shape[-1], self.random.choice([5, 16, 19])], 1)])

    def _classify(self, x):
        x = self._add("Flatten", [self._add("GlobalAveragePool", [x])], keeps_scale=True)
        x = self._add("Gemm", self._with_bias(x, self._weights([10, x.array.shape[1]], 0), 10), transB=1)
        self._add("Softmax", [x], axis=-1)


def _as_qdq(layer, y):
    floats = [f"{y}_input{i}" for i in range(len(layer.inputs))]
    nodes = [node("DequantizeLinear", x.operands, name, axis=x.axis) for x, name in zip(layer.inputs, floats)]
    nodes += layer.nodes(floats, f"{y}_float")
    return [*nodes, node("QuantizeLinear", f"{y}_float {y}_scale {y}_zero", y)]


def _as_qlinear(layer, y):
    operands, result = [x.operands for x in layer.inputs[:2]], f"{y}_scale {y}_zero"
    bias = [x.name for x in layer.inputs[2:]]
    match layer.op:
        case "Conv" | "MatMul":
            return [node(f"QLinear{layer.op}", " ".join([*operands, result, *bias]), y, **layer.attributes)]
        case "Gemm":
            op, inputs = "QGemm", [*operands, *(bias or "_"), result]
        case "Concat":
            op, inputs = "QLinearConcat", [result, *operands]
        case _:
            op, inputs = f"QLinear{layer.op}", [*operands, result]
    attributes = layer.attributes | ({"opset": _OPSET} if layer.op == "Softmax" else {})
    return [node(op, " ".join(inputs), y, domain="com.microsoft", **attributes)]
