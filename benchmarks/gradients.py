"""Time a value with its input gradient, beside the value alone and beside PyTorch's autograd.

They take turns on one thread, and a ratio is the median over the turns. It needs the `published` extra.
"""

import argparse
import io
import itertools
import re
import statistics
import time
import warnings

import numpy as np
import torch
from torch import nn

import onnxkiln

TURNS, SECONDS_FOR_A_TURN = 15, 0.03
NEIGHBOURS = 12


class Potential(nn.Module):
    """Messages pass along the edges, weighted by a filter of their lengths. It gives the total energy."""

    def __init__(self, width=32, basis=16, rounds=2):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, 5, basis))
        self.embedding, self.readout = nn.Embedding(8, width), nn.Linear(width, 1)
        self.filters = nn.ModuleList(mlp(basis, width, width) for _ in range(rounds))
        self.updates = nn.ModuleList(mlp(width, width, width) for _ in range(rounds))

    def forward(self, x, species, sources, targets):
        lengths = (x[targets] - x[sources]).square().sum(1, keepdim=True).sqrt()
        features, h = torch.exp(-(lengths - self.centres).square()), self.embedding(species)
        for weights, update in zip(self.filters, self.updates):
            messages = h[sources] * weights(features)
            h = h + update(torch.zeros_like(h).scatter_add(0, targets[:, None].expand_as(messages), messages))
        return self.readout(h).sum()


def mlp(*widths):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def cnn():
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 8), (8, 16))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), mlp(16 * 7 * 7, 32, 10))


def atoms(count):
    targets = torch.arange(count).repeat_interleave(NEIGHBOURS)
    sources = (targets + torch.randint(1, count, targets.shape)) % count
    return {
        "x": torch.randn(count, 3),
        "species": torch.randint(8, [count]),
        "sources": sources,
        "targets": targets,
    }


CASES = {
    "MLP": (
        lambda: mlp(20, 128, 128, 1),
        lambda n: {"x": torch.randn(n, 20)},
        {"1 row": 1, "4,096 rows": 4096},
    ),
    "Message passing": (Potential, atoms, {"20 atoms": 20, "2,000 atoms": 2000}),
    "CNN": (cnn, lambda n: {"x": torch.randn(n, 1, 28, 28)}, {"1 image": 1, "256 images": 256}),
}


def sessions(module, feeds):
    """For the value alone, and with its gradient. One of each serves all sizes."""
    axes = {name: {0: "edges" if name in ("sources", "targets") else "n"} for name in feeds}
    with io.BytesIO() as file, warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(feeds), "output_names": ["y"]}
        torch.onnx.export(module, tuple(feeds.values()), file, dynamic_axes=axes, dynamo=False, **names)
        models = file.getvalue(), onnxkiln.gradient(file.getvalue(), of="y", wrt="x")
    options = onnxkiln.SessionOptions(intra_op_num_threads=1)
    return [onnxkiln.InferenceSession(model, options, engine="native") for model in models]


def seconds(call):
    call()
    count, start = 0, time.perf_counter()
    while (taken := time.perf_counter() - start) < SECONDS_FOR_A_TURN:
        call()
        count += 1
    return taken / count


def measure(module, forward, both, tensors):
    feeds = {name: x.numpy() for name, x in tensors.items()}
    x = tensors["x"].requires_grad_()

    def eager():
        return torch.autograd.grad(module(*tensors.values()).sum(), x)[0].numpy()

    # Rounding may pick another winner in a pool, which moves a few elements of the gradient.
    expected = eager()
    assert np.mean(abs(both.run(None, feeds)[1] - expected) > 1e-4 * abs(expected).max()) < 1e-3
    calls = lambda: both.run(None, feeds), lambda: forward.run(None, feeds), eager
    turns = [list(map(seconds, calls)) for _ in range(TURNS)]
    return [statistics.median(column) for column in zip(*((a, a / b, c / a) for a, b, c in turns))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression on the models' names")
    match = parser.parse_args().match
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Model | Value and gradient, µs | Over the value alone | vs PyTorch |\n|---|--:|--:|--:|")
    for title, (build, feeds, sizes) in CASES.items():
        if re.search(match, title):
            module = build().eval().requires_grad_(False)
            forward, both = sessions(module, feeds(5))
            for name, size in sizes.items():
                taken, cost, lead = measure(module, forward, both, feeds(size))
                print(f"| {title}, {name} | {taken * 1e6:,.1f} | {cost:.2f}x | {lead:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
