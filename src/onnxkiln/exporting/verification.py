"""Compare an export with the NumPy engine."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np

from onnxkiln.base import dtypes, feeds, samples
from onnxkiln.base.differences import TOLERANCE, Difference, check_tolerance, difference
from onnxkiln.base.dtypes import STRING, Array
from onnxkiln.errors import InputError, OperandError, VerificationError
from onnxkiln.exporting.calling import Built
from onnxkiln.exporting.programs import ExportedPort, Programs
from onnxkiln.exporting.references import Calls, ReferenceModel, ReferenceStream
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.scalars import nudged_rounding

_LENGTHS = [(3, 32), (3, 3), (1, 224), (1, 1)]
"""For made-up inputs, the first that the model accepts: the length of a first axis, and of any other."""
_QUANTISING = ("Quantize", "QLinear", "QGemm", "QAttention", "MatMulNBits")
_NUDGE = 2.0**-7
"""A code this near a tie may go either way, and moves all after it. An export may differ by as much."""
_MOST_NOISE = 0.25

Engine: TypeAlias = Callable[[Calls], Calls]
"""From each call's inputs to its outputs. The first call starts from the first state."""


@dataclass(frozen=True)
class Check:
    given: Mapping[str, Any]
    tolerance: float

    @classmethod
    def of(cls, verify: bool | Mapping[str, Any], tolerance: float | None) -> Self | None:
        if verify is False and tolerance is not None:
            raise InputError("the tolerance has no effect without verify")
        tolerance = TOLERANCE if tolerance is None else tolerance
        if not isinstance(verify, bool | Mapping):
            raise InputError(f"verify is a {type(verify).__name__}; expected True, False or some feeds")
        check_tolerance(tolerance)
        return None if verify is False else cls({} if verify is True else verify, tolerance)

    def run(self, graph: Graph, programs: Programs, name: str, files: Mapping[str, bytes]) -> None:
        """Build the C for this machine, and compare that."""
        self.compare(graph, programs, lambda calls: Built(name, files, programs)(calls))

    def compare(self, graph: Graph, programs: Programs, export: Engine) -> None:
        """There is one call, or several if the export has state."""
        engine = ReferenceStream(programs.state.stream) if programs.state else ReferenceModel(graph)
        calls, expected = self._example(engine, programs.strings)
        again, results = engine(calls), export(calls)
        nudged = [_with_nudge(engine, calls, sign * _NUDGE) for sign in (1, -1) if _quantises(graph)]
        compared = 0
        for position, y in enumerate(programs.outputs):
            wanted, other, *near = (
                _joined([_as_array(outputs[position], y) for outputs in each])
                for each in (expected, again, *nudged)
            )
            if difference(other, wanted).error:
                warnings.warn(f"the output '{y.name}' is random, so it was not verified", stacklevel=4)
                continue
            compared += 1
            found = [outputs[position] for outputs in results]
            _check_shapes(y, found, [outputs[position] for outputs in expected])
            noise = max((_gap(each, wanted).error for each in near), default=0)
            gap = _gap(_joined(found), wanted) if noise else difference(_joined(found), wanted)
            if gap.error > self.tolerance + min(2 * noise, _MOST_NOISE):
                raise VerificationError(
                    f"the export's output '{y.name}' differs from the NumPy engine's: {gap}"
                )
        if not compared:
            raise VerificationError("every output is random; give inputs for which the model draws no noise")

    def _example(self, engine: ReferenceModel | ReferenceStream, table: list[str]) -> tuple[Calls, Calls]:
        texts = {port.name for port in engine.inputs if port.type == STRING}
        given = {name: _spelt_out(x, table) if name in texts else x for name, x in self.given.items()}
        given = feeds.checked(given, (), engine.inputs)
        failures, words = [], [*table, _outside(table)]
        for lengths in _LENGTHS:
            made = partial(samples.made_up, engine.inputs, given, lengths=lengths, words=words)
            try:
                return engine.example(given, made)
            except OperandError as error:
                if len(given) == len(engine.inputs):
                    raise
                failures.append(error)
        raise InputError(f"cannot make up inputs that the model accepts, so give some. {failures[0]}")


def _quantises(graph: Graph) -> bool:
    return any(word in node.op_type for node in graph.all_nodes() for word in _QUANTISING)


def _with_nudge(engine: Engine, calls: Calls, steps: float) -> Calls:
    with nudged_rounding(steps):
        return engine(calls)


def _check_shapes(y: ExportedPort, found: list[Array], expected: list[Any]) -> None:
    for number, (x, wanted) in enumerate(zip(found, expected, strict=True), 1):
        if len(found) > 1 and x.shape != (shape := _as_array(wanted, y).shape):
            raise VerificationError(
                f"in call {number} the export's output '{y.name}' has shape {x.shape};"
                f" the NumPy engine's has {shape}"
            )


def _joined(results: list[Array]) -> Array:
    """One sample has no scale of its own, so all the calls' results are measured against their largest."""
    return results[0] if len(results) == 1 else np.concatenate([x.ravel() for x in results])


def _gap(found: Array, wanted: Array) -> Difference:
    """Codes count as the numbers that they are."""
    are_codes = found.dtype == wanted.dtype and dtypes.is_integer(found.dtype) and found.dtype.itemsize <= 2
    return difference(*(x.astype(float) if are_codes else x for x in (found, wanted)))


def _outside(table: list[str]) -> str:
    return max(table, key=len, default="") + "?"


def _spelt_out(value: Any, table: list[str]) -> Any:
    """A string input may be given as the export takes it."""
    if not (isinstance(value, np.ndarray) and dtypes.is_integer(value.dtype)):
        return value
    if ((value < -1) | (value >= len(table))).any():
        raise InputError(f"the index of a string must be from -1 to {len(table) - 1}")
    return np.array([*table, _outside(table)], object)[value]


def _as_array(result: Any, y: ExportedPort) -> Array:
    if y.labels is None:
        return np.asarray(result)
    rows: Any = dtypes.unbox(result)
    return np.array([[row[key] for key in y.labels] for row in rows], y.type).reshape(-1, len(y.labels))
