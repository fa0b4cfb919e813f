"""A model that mixes its rows, whose scores would depend on where a table is cut into batches."""

from collections.abc import Mapping

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array
from onnxkiln.errors import OperandError, UnsupportedError
from onnxkiln.session import source_of
from onnxkiln.tables.predictor import Predictor

SAMPLE_ROWS = 16

_NOISY = ("Bernoulli", "Dropout", "DynamicQuantize", "Multinomial", "Random")
"""Operators that draw numbers, or round by the range of the batch."""


def require_independent_rows(predictor: Predictor, sample: Mapping[str, Array]) -> None:
    """The first and the last row of a sample must give alone what they give among the others."""
    rows = len(next(iter(sample.values())))
    if rows < 2:
        return
    try:
        together = predictor(sample)
        ends = {
            row: predictor({name: x[row : row + 1] for name, x in sample.items()}) for row in (0, rows - 1)
        }
    except (OperandError, UnsupportedError):  # a model need not take a single row; real batches report faults
        return
    for row, alone in ends.items():
        for output, y, expected in zip(predictor.outputs, alone, together):
            if (
                y.shape[1:] == expected.shape[1:]
                and _differs(y[0], expected, row)
                and not _is_noisy(predictor)
            ):
                raise UnsupportedError(
                    f"a row of the output {output.name!r} depends on the other rows, so the table cannot be "
                    "scored in parts. Give a --batch-size that holds all of it, or use InferenceSession.run"
                )


def _differs(alone: Array, together: Array, row: int) -> bool:
    if not dtypes.is_float(together.dtype):
        return not np.array_equal(alone, together[row])
    together = together.astype(np.float64)
    scale = np.abs(together[np.isfinite(together)]).max(initial=0)
    return not np.allclose(np.float64(alone), together[row], rtol=0, atol=0.02 * scale + 1e-5, equal_nan=True)


def _is_noisy(predictor: Predictor) -> bool:
    return any(node.op_type.startswith(_NOISY) for node in source_of(predictor.session).graph.all_nodes())
