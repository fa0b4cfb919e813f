"""For a model with narrow types: what the compiler makes of them on this machine."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from onnxkiln.base.dtypes import BOOL
from onnxkiln.compiler import summary
from onnxkiln.compiler.pipeline import compile_region
from onnxkiln.compiler.target import this_machine
from onnxkiln.errors import OperandError, UnsupportedError
from onnxkiln.runtime.plan import plan_execution
from onnxkiln.tools.inspection.subject import Subject


class Narrowness(NamedTuple):
    integer_nodes: frozenset[str] = frozenset()
    weight_bytes: int | None = None
    """None if the model has no narrow types, or is not compiled in one piece."""


def narrowness(subject: Subject) -> Narrowness:
    types = (x for x in subject.facts.types.values() if isinstance(x, np.dtype))
    if any(x.itemsize < 4 and x != BOOL for x in types):
        with suppress(OperandError, UnsupportedError):
            if (whole := plan_execution(subject.running).whole) and whole.is_wholly_native:
                program = compile_region(whole.region, this_machine())
                return Narrowness(frozenset(summary.integer_nodes(program)), summary.weight_bytes(program))
    return Narrowness()
