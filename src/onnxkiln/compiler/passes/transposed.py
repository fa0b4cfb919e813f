"""A transposed convolution as plain ones.

Outputs whose positions are equal modulo the stride form a phase. Each phase uses a fixed subset of the
taps on neighbouring inputs, so it is a small dense convolution, with no zeros to skip and no overlap to add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.compiler.passes.contraction import contract, variables
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size
from onnxkiln.ir.graph import numbers
from onnxkiln.ir.kernels import ConvTranspose
from onnxkiln.tensor import Tensor


def conv_transpose(prim: ConvTranspose, x: Tensor, w: Tensor, target: Target) -> Tensor:
    taps, lengths = numbers(w.shape[2:]), prim.shape[2:]
    narrow = dims.lt(w.shape[1], target.lanes(w.dtype)) == 1
    even = all(k % s == 0 and d == 1 for k, s, d in zip(taps, prim.strides, prim.dilations))
    merged = narrow and even
    # Where the crop is not built into the phases, the uncropped result is computed and then cut.
    cuts = [crop if merged or isinstance(crop, dims.Dim) else 0 for crop in prim.crops]
    phases = [
        _Phases.of(k, s, d, int(crop - cut))
        for k, s, d, crop, cut in zip(taps, prim.strides, prim.dilations, prim.crops, cuts)
    ]
    counts = [dims.ceil_div(n + cut, s) for n, cut, s in zip(lengths, cuts, prim.strides)]
    widths = [(p.before, count + p.after - n) for p, count, n in zip(phases, counts, x.shape[2:])]
    x = tn.move_axis(tn.pad(x, [(low, dims.maximum(high, 0)) for low, high in widths]), 1, -1)

    w = tn.reshape(w, [prim.groups, w.shape[0] // prim.groups, *w.shape[1:]])
    for axis, p in enumerate(phases):  # to [groups, channels, features, phase, tap, phase, tap, ...]
        w = tn.gather(w, [tn.constant(p.taps)], 3 + 2 * axis)
    y = (_merged_phases if merged else _separate_phases)(x, w, phases, counts, target)
    y = tn.reshape(y, [prim.shape[0], *(n * s for n, s in zip(counts, prim.strides)), prim.shape[1]])
    for axis, (cut, length) in enumerate(zip(cuts, lengths), 1):
        y = tn.narrow(y, axis, cut, length)
    return tn.move_axis(y, -1, 1)


def _separate_phases(
    x: Tensor, w: Tensor, phases: list["_Phases"], counts: list[Size], target: Target
) -> Tensor:
    rank, (groups, channels, _, *table) = len(phases), w.shape
    interleaved = [length for pair in zip(counts, table[::2]) for length in pair]
    n, *spots, group = axes = variables("x", [x.shape[0], *interleaved, groups])
    *offsets, channel = depths = variables("k", [*table[1::2], channels])
    at = [
        i.dim + _lookup(p.starts, phase.dim) + t.dim * p.step
        for p, i, phase, t in zip(phases, spots[::2], spots[1::2], offsets)
    ]
    limits = [*(_lookup(p.counts, phase.dim) for p, phase in zip(phases, spots[1::2])), channels]
    w = tn.transpose(w, [*range(3, w.rank, 2), 0, *range(4, w.rank, 2), 1, 2])
    w = tn.unsqueeze(w, 0, *range(1, 2 * rank, 2))
    return contract(target, x, w, axes, depths, [n.dim, *at, group.dim * channels + channel.dim], limits)


def _merged_phases(
    x: Tensor, w: Tensor, phases: list["_Phases"], counts: list[Size], target: Target
) -> Tensor:
    """With few features, the phases fill the vectors. Uncropped, they all read the same inputs."""
    rank, (groups, channels, features, *table) = len(phases), w.shape
    n, *spots, group = axes = variables("x", [x.shape[0], *counts, groups])
    *offsets, channel = depths = variables("k", [*table[1::2], channels])
    w = tn.transpose(w, [0, *range(4, w.rank, 2), 1, *range(3, w.rank, 2), 2])
    w = tn.reshape(w, [*[1] * (1 + rank), *w.shape[: 2 + rank], dims.product(w.shape[2 + rank :])])
    index = [n.dim, *(i.dim + t.dim for i, t in zip(spots, offsets)), group.dim * channels + channel.dim]
    y = tn.reshape(
        contract(target, x, w, axes, depths, index), [*(a.extent for a in axes), *table[::2], features]
    )
    pairs = (axis for i in range(1, 1 + rank) for axis in (i, i + rank + 1))
    return tn.transpose(y, [0, *pairs, rank + 1, y.rank - 1])


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution.

    Output `i * stride + phase` sums `counts[phase]` products: number `t` is of tap `taps[phase][t]`
    and input `i + starts[phase] + t * step`, counted after padding the input by `before`.
    """

    taps: list[list[int]]
    counts: list[int]
    starts: list[int]
    step: int
    before: int
    after: int

    @staticmethod
    def of(length: int, stride: int, dilation: int, crop: int) -> "_Phases":
        sources = [
            {
                k: (phase + crop - k * dilation) // stride
                for k in reversed(range(length))
                if (phase + crop - k * dilation) % stride == 0
            }
            for phase in range(stride)
        ]
        offsets = [offset for found in sources for offset in found.values()]
        before, longest = max(0, -min(offsets)), max(map(len, sources))
        return _Phases(
            [[*found, *[0] * (longest - len(found))] for found in sources],
            [len(found) for found in sources],
            [before + min(found.values(), default=0) for found in sources],
            dilation // math.gcd(stride, dilation),
            before,
            max(offsets),
        )


def _lookup(table: Sequence[int], position: Size) -> Size:
    steps = (dims.ge(position, i) * (table[i] - table[i - 1]) for i in range(1, len(table)))
    return sum(steps, start=table[0])
