"""Compare an export with the NumPy engine."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxkiln.base import dtypes, feeds, samples
from onnxkiln.base.differences import TOLERANCE, Difference, check_tolerance, difference
from onnxkiln.base.dtypes import STRING, Array
from onnxkiln.errors import InputError, OperandError, VerificationError
from onnxkiln.exporting.calling import Built
from onnxkiln.exporting.programs import ExportedPort, Programs
from onnxkiln.frontend.graph import Graph
from onnxkiln.ir.scalars import nudged_rounding
from onnxkiln.runtime.interpreter import Interpreter

_LENGTHS = [(3, 32), (3, 3), (1, 224), (1, 1)]
"""For made-up inputs, the first that the model accepts: the length of a first axis, and of any other."""
_QUANTISING = ("Quantize", "QLinear", "QGemm", "QAttention", "MatMulNBits")
_NUDGE = 2.0**-7
"""A code this near a tie may go either way, and moves all after it. An export may differ by as much."""
_MOST_NOISE = 0.25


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
        engine = Interpreter(graph)
        inputs, expected = self._example(graph, engine, programs.strings)
        again = engine(inputs)
        results = Built(name, files, programs)(inputs)
        compared = 0
        nudged = [_with_nudge(engine, inputs, sign * _NUDGE) for sign in (1, -1) if _quantises(graph)]
        for y, found, wanted, other, *near in zip(programs.outputs, results, expected, again, *nudged):
            wanted, other = _as_array(wanted, y), _as_array(other, y)
            if difference(other, wanted).error:
                warnings.warn(f"the output '{y.name}' is random, so it was not verified", stacklevel=3)
                continue
            compared += 1
            noise = max((_gap(_as_array(each, y), wanted).error for each in near), default=0)
            gap = _gap(found, wanted) if noise else difference(found, wanted)
            if gap.error > self.tolerance + min(2 * noise, _MOST_NOISE):
                raise VerificationError(
                    f"the export's output '{y.name}' differs from the NumPy engine's: {gap}"
                )
        if not compared:
            raise VerificationError("every output is random; give inputs for which the model draws no noise")

    def _example(self, graph: Graph, engine: Interpreter, table: list[str]) -> tuple[list[Any], list[Any]]:
        texts = {port.name for port in graph.inputs if port.type == STRING}
        given = {name: _spelt_out(x, table) if name in texts else x for name, x in self.given.items()}
        given = feeds.checked(given, (), graph.inputs)
        failures = []
        for lengths in _LENGTHS:
            made = samples.made_up(graph.inputs, given, lengths=lengths, words=[*table, _outside(table)])
            inputs = [(given | made)[port.name] for port in graph.inputs]
            try:
                return inputs, engine(inputs)
            except OperandError as error:
                if not made:
                    raise
                failures.append(error)
        raise InputError(f"cannot make up inputs that the model accepts, so give some. {failures[0]}")


def _quantises(graph: Graph) -> bool:
    return any(word in node.op_type for node in graph.all_nodes() for word in _QUANTISING)


def _with_nudge(engine: Interpreter, inputs: list[Any], steps: float) -> list[Any]:
    with nudged_rounding(steps):
        return engine(inputs)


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
