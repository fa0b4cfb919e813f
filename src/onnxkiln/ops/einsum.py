"""Einsum, as a chain of batched matrix products."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.dims import Shape
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.einsum_order import contraction_order
from onnxkiln.ops.registry import op
from onnxkiln.tensor import Tensor

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_TYPICAL_LENGTH = 48
"""What a symbol counts as when orders of contraction are compared."""


@dataclass(frozen=True)
class _Term:
    tensor: Tensor
    labels: list[str]
    """One for each axis: a letter, or a number for an axis under the ellipsis."""

    def lengths(self, labels: Sequence[str]) -> Shape:
        return tuple(self.tensor.shape[self.labels.index(label)] for label in labels)

    def typical_lengths(self) -> dict[str, int]:
        sizes = (dims.evaluate(n, lambda _: _TYPICAL_LENGTH) for n in self.tensor.shape)
        return {label: max(n, 1) for label, n in zip(self.labels, sizes)}

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return tn.transpose(self.tensor, [self.labels.index(label) for label in labels])

    def summed_to(self, needed: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(tn.reduce_sum(self.tensor, axes), [label for label in self.labels if label in needed])


@op("Einsum", since=12, widen=True)
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    subscripts, output = _parse(equation, [x.rank for x in inputs])
    terms = list(map(_diagonal, inputs, subscripts))
    for i, j in contraction_order([term.typical_lengths() for term in terms], output):
        b, a = terms.pop(j), terms.pop(i)
        terms.insert(i, _contract(a, b, set(output).union(*(term.labels for term in terms))))
    return terms[0].summed_to(output).arranged(output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input, and of the output."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(_SUBSCRIPTS.fullmatch(text) for text in (*texts, right)):
        raise ModelError(f"cannot read the equation '{equation}'")
    if len(texts) != len(ranks):
        raise ModelError(f"the equation '{equation}' has {len(texts)} terms for {len(ranks)} inputs")
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks)]
    inputs = list(map(_labels, texts, hidden))
    for text, labels, rank in zip(texts, inputs, ranks):
        if len(labels) != rank:
            raise OperandError(f"the term '{text}' does not fit an input of rank {rank}")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = _labels(right, max(hidden))
    if len(set(output)) != len(output) or set(output).difference(*inputs):
        raise ModelError(f"the output of '{equation}' repeats a letter, or has one that no input has")
    return inputs, output


def _labels(text: str, hidden: int) -> list[str]:
    """Axes under the ellipsis are numbered from the right, which is how they broadcast."""
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(hidden if ellipsis else 0, 0, -1)), *after]


def _diagonal(x: Tensor, labels: list[str]) -> _Term:
    """A term in which no label repeats."""
    lengths = {
        label: tn.agreed(f"the lengths of '{label}'", *(n for n, own in zip(x.shape, labels) if own == label))
        for label in labels
    }
    if len(lengths) < len(labels):
        grid = {label: tn.along(tn.iota(n), i, len(lengths)) for i, (label, n) in enumerate(lengths.items())}
        x = tn.gather(x, [grid[label] for label in labels])
    return _Term(x, list(lengths))


def _contract(a: _Term, b: _Term, needed: set[str]) -> _Term:
    """The product of two terms, summed over every label that is not needed later."""
    a, b = a.summed_to(needed.union(b.labels)), b.summed_to(needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depth = tn.broadcast_shapes(a.lengths(inner), b.lengths(inner))

    def matrices(term: _Term, labels: list[str], first: Shape, second: Shape) -> Tensor:
        full = tn.broadcast_to(term.arranged(batch + labels), term.lengths(batch) + first + second)
        return tn.reshape(full, [*term.lengths(batch), dims.product(first), dims.product(second)])

    left = matrices(a, rows + inner, a.lengths(rows), depth)
    right = matrices(b, inner + columns, depth, b.lengths(columns))
    product = tn.matmul(left, right) if inner else left * right
    shape = product.shape[:-2] + a.lengths(rows) + b.lengths(columns)
    return _Term(tn.reshape(product, shape), batch + rows + columns)
