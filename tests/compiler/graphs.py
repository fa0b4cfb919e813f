"""Random valid graphs that stress fusion, layouts and placement.

A graph grows one move at a time. The judge runs each on every set of feeds, and it is kept if it works on all
of them and its bounds are narrow. So the generator needs no shape rules of its own.
"""

import copy
import itertools
import random

import ml_dtypes
import numpy as np
from compiler import judge
from compiler.bounds import Bounds, Undecided
from compiler.moves import Unfit, control, layers, need, scalars, shapes
from onnx import helper
from support import model, normal

import onnxkiln
from onnxkiln.base import dtypes, limits
from onnxkiln.frontend.source import read_graph

_LENGTHS = [1, 2, 3, 4, 5, 8, 9, 16, 19]
_SIZES = [(1, 4), (17, 1), (1, 1), (8, 2), (0, 5), (2, 0), (0, 0), (7, 16)]
_COMMON = [np.float32] * 5 + [np.float64, np.int32, np.int64, bool]
_RARE = [
    np.float16,
    np.float16,
    ml_dtypes.bfloat16,
    np.int8,
    np.uint8,
    np.int16,
    np.uint16,
    np.uint32,
    np.uint64,
]
_MOST_ELEMENTS = 30_000
_WIDEST_BOUNDS = 0.02
"""As a share of the value's largest element."""
_OPSET = 23
_MOVES = [*scalars.MOVES, *shapes.MOVES, *layers.MOVES, *control.MOVES]
_STYLES = {
    "mixed": _MOVES,
    "fused": [*layers.FUSED, *shapes.FUSED, *scalars.FUSED],
    "layered": [*_MOVES, *layers.CHAINED * 16, *shapes.CHAINED * 5, *scalars.CHAINED * 8],
    "image": [*layers.ON_IMAGES * 3, *scalars.ON_IMAGES * 2, *shapes.CHAINED],
}
"""A fused graph makes a few deep kernels. A layered one is mostly products, one after another. An image has
enough channels to tempt a compiler into convolving by tiles, and starts with a convolution."""
_STYLE_BY_SEED = [*["mixed", "fused", "layered"] * 3, "image", "image"]


class Grower:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.style, self.depth = _STYLE_BY_SEED[seed % len(_STYLE_BY_SEED)], 0
        layered = self.style in ("layered", "image")
        self.exotic = not layered and rng.random() < 0.4  # onnxruntime has few kernels for the rare types
        self.types = [np.dtype(each) for each in _COMMON + _RARE * self.exotic]
        self._numbers, self._noise = itertools.count(), np.random.default_rng(seed)
        declared = [
            rng.choice(["n", "m", *_LENGTHS[:: rng.choice([1, 4])]]) for _ in range(rng.randint(2, 4))
        ]
        if layered and rng.random() < 0.5:  # a batch, which may run in slices
            declared = ["n", *("m" if n == "n" else n for n in declared[1:])]
        if self.style == "image":
            declared = self._image_shape()
        self.shapes = {"x": declared, "z": [n if rng.random() < 0.7 else 1 for n in declared]}
        first = rng.choice(self.types if self.style == "mixed" else self.types[:6])
        if self.style == "image":
            first = np.dtype(np.float32)
        types = {"x": first, "z": rng.choice([first, first, rng.choice(self.types)])}
        sizes = [(rng.choice([3, 7]), 11), *rng.sample(_SIZES, rng.randint(0, 2))]
        if self.style == "image":  # no filter fits an empty side
            sizes = [(n, max(m, 1)) for n, m in sizes]
        self.feed_sets = [self._feeds(types, n=n, m=m) for n, m in sizes]
        self.nodes, self.constants = [], {}
        self.values = {name: [Bounds.exactly(feeds[name]) for feeds in self.feed_sets] for name in ("z", "x")}
        """The bounds of each value, for each set of feeds."""

    def _image_shape(self):
        if self.chance(0.25):
            return [1, 128, self.random.choice([66, 75])]
        sides = (self.random.choice([8, 13, 14, 18, "m"]) for _ in range(2))
        return [self.random.choice([1, 1, 2]), self.random.choice([16, 19, 32]), *sides]

    def _feeds(self, types, **sizes):
        return {x: self.array([sizes.get(n, n) for n in self.shapes[x]], types[x]) for x in self.shapes}

    def hostile_feeds(self, position):
        """One set of feeds, with a third of the elements replaced by the strangest of their type."""
        return {x: self._spoiled(array) for x, array in self.feed_sets[position].items()}

    def _spoiled(self, array):
        if dtypes.is_float(array.dtype):
            most = float(ml_dtypes.finfo(array.dtype).max)
            strange = [np.nan, np.inf, -np.inf, -0.0, most, -most, 6e4, 1e-40]
        else:
            strange = [0, 1, *dtypes.limits(array.dtype)]
        chosen = self._noise.choice(np.array(strange, array.dtype), array.shape)
        return np.where(self._noise.random(array.shape) < 1 / 3, chosen, array)

    def array(self, shape, dtype, scale=1):
        """Integers are mostly small, and now and then at the ends of their type."""
        numbers = normal(*shape, seed=self.random.randrange(2**32))
        if dtypes.is_float(dtype):
            return np.asarray(numbers * scale).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(numbers > 0)
        small = np.asarray(np.rint(3 * (abs(numbers) if dtype.kind == "u" else numbers))).astype(dtype)
        if self.random.random() < 0.15:
            small[numbers < -1], small[numbers > 1] = dtypes.limits(dtype)
        return small

    def grow(self, count):
        """The model, with about so many values. Most of those that nothing reads are its outputs."""
        if self.style == "image":
            self.extend(1, [layers.filter_image], "x")
            count = min(count, 8)
        self.extend(count - len(self.values))
        *names, last = self.values
        read = set(_reads(self.nodes))
        unread = [name for name in names[2:] if name not in read]
        others = self.random.sample(names, self.random.randint(0, 1 + (self.style == "mixed")))
        if self.style == "image":
            others.append([*names, last][2])
        self.outputs = list(dict.fromkeys([last, *unread[-4:], *others]))
        return self._model(self.nodes, self.feed_sets[0], self.outputs, self.shapes)

    def extend(self, count, moves=None, x=None):
        goal = len(self.values) + count
        while len(self.values) < goal:
            y = self.name()
            try:
                nodes = self.random.choice(moves or _STYLES[self.style])(self, x or self.pick(), y)
                self.values[y] = self._results(nodes, y)
            except (Unfit, Undecided, onnxkiln.OnnxkilnError):
                continue
            self.nodes += nodes

    def inner(self, **params):
        """A grower for a body, which sees the values so far, and these last."""
        inner = copy.copy(self)
        inner.nodes, inner.depth = [], self.depth + 1
        inner.values = {name: each for name, each in self.values.items() if name not in params} | params
        return inner

    def _model(self, nodes, feeds, outputs, shapes):
        constants = {name: self.constants[name] for name in _reads(nodes) if name in self.constants}
        return model(nodes, feeds, " ".join(outputs), constants, _OPSET, shapes=shapes)

    def _results(self, nodes, y):
        feeds = {name: self[name] for name in _reads(nodes) if name in self.values}
        graph, results = read_graph(self._model(nodes, feeds, [y], dict.fromkeys(feeds))), []
        for position in range(len(self.feed_sets)):
            with limits.memory(64 * _MOST_ELEMENTS):
                results += judge.output_bounds(graph, [self.values[x][position] for x in feeds])
            first, latest = results[0].array, results[-1].array
            need(latest.size < _MOST_ELEMENTS and latest.ndim == first.ndim < 6)
            need((first.size > 0 or self.random.random() < 0.1) and _is_tame(results[-1]))
        return results

    def __getitem__(self, name):
        return self.values[name][0].array

    def name(self):
        return f"v{next(self._numbers)}_"

    def pick(self, like=None):
        """Mostly a recent value. `like` is one whose type it must have."""
        names = [x for x in self.values if like is None or self[x].dtype == self[like].dtype]
        return self.random.choice(names[-1 - (self.style == "mixed") :] if self.chance(0.7) else names)

    def operand(self, x):
        """A value or a constant of the same type, which may broadcast with it."""
        if self.chance(0.65):
            return self.pick(like=x)
        shape = [n if n and self.chance(0.5) else 1 for n in self.fixed_lengths(x)]
        return self.weights(x, *shape[self.random.randint(0, 2) :])

    def fixed_lengths(self, x):
        """None where a length differs between the sets of feeds."""
        return [n[0] if len(set(n)) == 1 else None for n in zip(*(each.shape for each in self.values[x]))]

    def axis(self, x):
        need(self[x].ndim > 0)
        return self.random.randrange(self[x].ndim)

    def constant(self, contents, dtype=np.int64):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(contents, dtype)
        return name

    def weights(self, like, *shape):
        need(np.prod(shape) < 4 * _MOST_ELEMENTS)
        return self.constant(self.array(shape, self[like].dtype, 0.4), None)

    def code(self, dtype):
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def numbers(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def chance(self, probability):
        return self.random.random() < probability

    def flag(self):
        return self.random.randint(0, 1)

    def one_of(self, words):
        return self.random.choice(words.split())


def _is_tame(x):
    if not x.is_float:
        return not x.inexact.any()
    largest = np.maximum(-x.low, x.high).max(initial=1)
    return largest < 1e3 and (x.high - x.low).max(initial=0) <= _WIDEST_BOUNDS * largest


def _reads(nodes):
    for each in nodes:
        yield from each.input
        for attribute in each.attribute:
            yield from _reads(attribute.g.node)
