"""Random valid graphs that stress fusion, layouts and placement.

A graph grows one node at a time. Each candidate is run by the NumPy engine on every set of feeds, and
kept if it works on all of them, so the generator needs no shape rules of its own.
"""

import random

import numpy as np
from support import graph, model, node, normal, port

import onnxkiln

_LENGTHS = [1, 2, 3, 4, 5, 8, 9, 16, 19]
_MOST_ELEMENTS = 30_000


class Grower:
    def __init__(self, seed, layered=False):
        """A layered graph is mostly products, one after another."""
        self.layered = layered
        self.random = rng = random.Random(seed)
        self.dtype = rng.choice([np.float32] * 4 + [np.float64])
        declared = [
            rng.choice(["n", "m", *_LENGTHS[:: rng.choice([1, 4])]]) for _ in range(rng.randint(2, 4))
        ]
        self.shapes = {"x": declared, "z": [n if rng.random() < 0.7 else 1 for n in declared]}
        sizes = [{"n": 3, "m": 11}, {"n": 1, "m": 4}, {"n": 17, "m": 1}][: rng.randint(1, 3)]
        self.feed_sets = [self.feeds(each) for each in sizes]
        self.nodes, self.constants = [], {}
        self.values = dict(self.feed_sets[0])

    def feeds(self, sizes):
        return {
            name: normal(*(sizes.get(n, n) for n in shape), dtype=self.dtype, seed=seed)
            for seed, (name, shape) in enumerate(self.shapes.items())
        }

    def model(self, outputs, extra=()):
        nodes = [*self.nodes, *extra]
        return model(nodes, self.feed_sets[0], " ".join(outputs), self.constants, shapes=self.shapes)

    def grow(self, count):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        moves += [self.move_binary] * 3 + [self.move_unary, self.move_transpose, self.move_matmul]
        if self.layered:
            moves += [self.move_matmul, self.move_convolve, self.move_shrink, self.move_softmax] * 6
            moves += [self.move_take, self.move_slice, self.move_reshape, self.move_unary] * 3
        while len(self.values) < count:
            y = f"v{len(self.values)}"
            try:
                nodes = self.random.choice(moves)(self.pick(), y)
                session = onnxkiln.InferenceSession(self.model([y], nodes), engine="numpy")
                results = [session.run(None, feeds)[0] for feeds in self.feed_sets]
            except (onnxkiln.OnnxkilnError, IndexError, ValueError):
                continue
            if all(0 < r.size < _MOST_ELEMENTS and r.ndim < 6 and np.abs(r).max() < 1e3 for r in results):
                self.nodes += nodes
                self.values[y] = results[0]
        names = list(self.values)
        return self.model(
            [names[-1], *self.random.sample(names, self.random.randint(0, 3 - 2 * self.layered))]
        )

    def pick(self):
        names = list(self.values)
        return self.random.choice(names[-2 + self.layered :] if self.random.random() < 0.7 else names)

    def axis(self, x):
        return self.random.randrange(self.values[x].ndim)

    def constant(self, contents, dtype=np.int64):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(contents, dtype)
        return name

    def weights(self, *shape):
        return self.constant(normal(*shape, seed=len(self.constants)) * 0.4, self.dtype)

    def numbers(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def move_unary(self, x, y):
        return [node(self.random.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Erf", "Sin", "LeakyRelu"]), x, y)]

    def move_binary(self, x, y):
        shape = [n if self.random.random() < 0.5 else 1 for n in self.values[x].shape]
        other = (
            self.pick() if self.random.random() < 0.7 else self.weights(*shape[self.random.randint(0, 2) :])
        )
        operands = " ".join(self.random.sample([x, other], 2))
        return [node(self.random.choice(["Add", "Sub", "Mul", "Max"]), operands, y)]

    def move_where(self, x, y):
        other = self.pick()
        return [node("Less", f"{x} {other}", f"{y}c"), node("Where", f"{y}c {other} {x}", y)]

    def move_transpose(self, x, y):
        rank = self.values[x].ndim
        return [node("Transpose", x, y, perm=self.random.sample(range(rank), rank) or None)]

    def move_reshape(self, x, y):
        shape, axis = self.values[x].shape, self.axis(x)
        tail = self.random.choice([[-1], [-1, 1], [2, -1], [-1, shape[-1]], [-1, 4]])
        return [node("Reshape", f"{x} {self.constant([0] * axis + tail)}", y)]

    def move_expand(self, x, y):
        return [node("Shape", self.pick(), f"{y}s"), node("Expand", f"{x} {y}s", y)]

    def move_slice(self, x, y):
        spans = [(1, 99, 1), (0, -1, 1), (-1, -99, -1), (0, 99, 2), (0, 8, 1), (-2, 99, 1)]
        start, end, step = self.random.choice(spans)
        limits = " ".join(self.constant([n]) for n in (start, end, self.axis(x), step))
        return [node("Slice", f"{x} {limits}", y)]

    def move_pad(self, x, y):
        pads = [self.random.choice([0, 0, 0, 1, 2, -1]) for _ in range(2 * self.values[x].ndim)]
        mode = self.random.choice(["constant", "reflect", "edge", "wrap"])
        return [node("Pad", f"{x} {self.constant(pads)}", y, mode=mode)]

    def move_concat(self, x, y):
        return [node("Concat", f"{x} {self.pick()}", y, axis=self.axis(x))]

    def move_reduce(self, x, y):
        op = self.random.choice(["ReduceSum", "ReduceMax", "ReduceMean", "ReduceL2"])
        axes = self.constant(sorted({self.axis(x), self.axis(x)}))
        return [node(op, f"{x} {axes}", y, keepdims=int(self.random.random() < 0.7))]

    def move_softmax(self, x, y):
        return [node(self.random.choice(["Softmax", "LogSoftmax"]), x, y, axis=self.axis(x))]

    def move_normalize(self, x, y):
        scale = self.weights(self.values[x].shape[-1])
        return [node("LayerNormalization", f"{x} {scale}", y, epsilon=0.1)]

    def move_cumulate(self, x, y):
        return [node("CumSum", f"{x} {self.constant(self.axis(x))}", y)]

    def move_gather(self, x, y):
        indices = self.numbers(self.random.choice([1, 3, 8]), -2, 1)
        return [node("Gather", f"{x} {self.constant(indices)}", y, axis=self.axis(x))]

    def move_take(self, x, y):
        return [node("Gather", f"{x} {self.constant(self.random.choice([0, 0, -1]))}", y, axis=self.axis(x))]

    def move_scatter(self, x, y):
        rows = self.constant([[n] for n in self.numbers(3, -1, 1)])
        updates = node("GatherND", f"{self.pick()} {rows}", f"{y}u")
        return [updates, node("ScatterND", f"{x} {rows} {y}u", y, reduction="add")]

    def move_matmul(self, x, y):
        if self.random.random() < 0.6:
            columns = self.random.choice([*_LENGTHS, 70])
            return [node("MatMul", f"{x} {self.weights(self.values[x].shape[-1], columns)}", y)]
        other = self.pick()
        *batch, rows, columns = range(self.values[other].ndim)
        return [
            node("Transpose", other, f"{y}t", perm=[*batch, columns, rows]),
            node("MatMul", f"{x} {y}t", y),
        ]

    def move_convolve(self, x, y):
        channels, rank = self.values[x].shape[1], self.values[x].ndim - 2
        groups = self.random.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
        features, taps = self.random.choice([1, 3, 8, 17]), self.numbers(rank, 1, 4)
        op, shape = self.random.choice(
            [("Conv", (features * groups, channels // groups)), ("ConvTranspose", (channels, features))]
        )
        steps = {"strides": self.numbers(rank, 1, 3), "dilations": self.numbers(rank, 1, 2)}
        pads = self.numbers(2 * rank, 0, 2)
        return [node(op, f"{x} {self.weights(*shape, *taps)}", y, group=groups, pads=pads, **steps)]

    def move_pool(self, x, y):
        rank = self.values[x].ndim - 2
        window = {"kernel_shape": self.numbers(rank, 2, 3), "strides": self.numbers(rank, 1, 2)}
        op = self.random.choice(["MaxPool", "AveragePool"])
        return [node(op, x, y, pads=self.numbers(2 * rank, 0, 1), **window)]

    def move_shrink(self, x, y):
        strides = self.numbers(self.values[x].ndim - 2, 1, 3)
        taps = [self.random.randint(1, stride) for stride in strides]
        return [
            node(self.random.choice(["MaxPool", "AveragePool"]), x, y, kernel_shape=taps, strides=strides)
        ]

    def move_branch(self, x, y):
        first = graph(self.move_binary(x, f"{y}a"), outputs=f"{y}a")
        second = graph(self.random.choice([self.move_unary, self.move_pad])(x, f"{y}b"), outputs=f"{y}b")
        return [
            node("ReduceMax", "x", f"{y}m", keepdims=0),
            node("Greater", f"{y}m {self.constant(2, self.dtype)}", f"{y}c"),
            node("If", f"{y}c", y, then_branch=first, else_branch=second),
        ]

    def move_loop(self, x, y):
        step = self.random.choice(
            [node("Add", f"{y}s {self.pick()}", f"{y}t"), node("Concat", f"{y}s {x}", f"{y}t", axis=0)]
        )
        inputs = [port(f"{y}i", np.int64, []), port(f"{y}c", bool, []), port(f"{y}s")]
        nodes = [step, node("Tanh", f"{y}t", f"{y}n"), node("ReduceSum", f"{y}n", f"{y}r", keepdims=0)]
        body = graph(nodes, inputs, f"{y}c {y}n {y}r")
        outputs = self.random.choice([f"{y} {y}x", f"{y}x {y}"])
        return [node("Loop", f"{self.constant(self.random.randint(1, 3))} _ {x}", outputs, body=body)]
