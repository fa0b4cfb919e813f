"""A session as a function from rows to rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import OperandError, UnsupportedError
from onnxkiln.session import InferenceSession, signature_of, source_of

if TYPE_CHECKING:
    from onnxkiln.frontend.graph import Graph, Node

_RELAYS = ("Identity", "Cast", "Reshape")


@dataclass(frozen=True)
class Output:
    name: str
    value: str
    """What is fetched. For a ZipMap that is its input, which spares a dictionary for each row."""
    classes: Sequence[Any] | None = None


@dataclass(frozen=True)
class Predictor:
    session: InferenceSession
    outputs: Sequence[Output]

    @staticmethod
    def of(session: InferenceSession, names: Sequence[str] = ()) -> Predictor:
        declared = {port.name: port.type for port in signature_of(session).outputs}
        outputs = [
            Output(name, name) if isinstance(declared.get(name), np.dtype) else _unzipped(session, name)
            for name in names or declared
        ]
        if not session.get_inputs():
            raise UnsupportedError("the model has no inputs for a table to feed")
        return Predictor(session, outputs)

    @property
    def inputs(self) -> Sequence[Port]:
        return signature_of(self.session).inputs

    @property
    def fixed_rows(self) -> int | None:
        return next((p.shape[0] for p in self.inputs if p.shape and isinstance(p.shape[0], int)), None)

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Each output, with a row for each row of the feeds."""
        rows = _length(feeds)
        if fixed := self.fixed_rows:
            runs = [self._padded(feeds, start, fixed) for start in range(0, max(rows, 1), fixed)]
            return [np.concatenate(parts)[:rows] for parts in zip(*runs)]
        if not rows:  # many models cannot take an empty batch, and the rest would be compiled again for it
            with suppress(OperandError):
                return [y[:0] for y in self._padded(feeds, 0, 1)]
        return self._run(feeds)

    def _padded(self, feeds: Mapping[str, Array], start: int, rows: int) -> list[Array]:
        return self._run({name: _filled(x[start : start + rows], rows) for name, x in feeds.items()})

    def _run(self, feeds: Mapping[str, Array]) -> list[Array]:
        results, rows = self.session.run([y.value for y in self.outputs], dict(feeds)), _length(feeds)
        for output, y in zip(self.outputs, results):
            if not (isinstance(y, np.ndarray) and y.shape[:1] == (rows,)):
                found = f"has shape {list(y.shape)}" if isinstance(y, np.ndarray) else "is no tensor"
                raise UnsupportedError(
                    f"the output {output.name!r} {found}; expected a row for each of {rows} rows. "
                    "Choose other outputs with --output-name"
                )
        return results


def producer(graph: Graph, name: str, through: Sequence[str] = _RELAYS) -> Node | None:
    """The node that a value comes from, behind those that only pass it on."""
    for node in reversed(graph.nodes):
        if name in node.outputs:
            if node.op_type not in through:
                return node
            name = node.inputs[0]
    return None


def class_labels(node: Node) -> list[Any] | None:
    lists = (list(value) for key, value in node.attributes.items() if key.startswith("classlabels_"))
    return next((np.asarray(labels).tolist() for labels in lists if labels), None)


def _unzipped(session: InferenceSession, name: str) -> Output:
    node = producer(source_of(session).graph, name, through=["Identity"])
    if node is None or node.op_type != "ZipMap":
        return Output(name, name)
    return Output(name, node.inputs[0], class_labels(node))


def _length(feeds: Mapping[str, Array]) -> int:
    return len(next(iter(feeds.values())))


def _filled(x: Array, rows: int) -> Array:
    """Real rows are repeated if there are any, since the model may refuse made-up ones."""
    shape = (rows, *x.shape[1:])
    return np.resize(x, shape) if len(x) else np.full(shape, "" if x.dtype == dtypes.STRING else 0, x.dtype)
