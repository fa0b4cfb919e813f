"""The compiler's work on a model, one stage at a time, for `onnxkiln compile --emit`."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from onnxkiln.compiler.c.module import Module
from onnxkiln.compiler.pipeline import PASSES, run_passes
from onnxkiln.compiler.printing import format_ir
from onnxkiln.compiler.program import Program
from onnxkiln.compiler.target import Target
from onnxkiln.exporting.programs import exportable_region
from onnxkiln.frontend.graph import Graph

STAGES = ("trace", *PASSES, "c")


class ShownStage(NamedTuple):
    name: str
    seconds: float
    text: Callable[[], str]


def compile_in_stages(graph: Graph, target: Target) -> Iterator[ShownStage]:
    """For the program that an export runs on usual inputs. Each stage is verified."""
    start = time.perf_counter()
    region, _, _ = exportable_region(graph.pruned([port.name for port in graph.outputs]))
    yield ShownStage("trace", time.perf_counter() - start, partial(format_ir, region))
    for stage in run_passes(region, target, verify=True):
        yield ShownStage(stage.name, stage.seconds, partial(format_ir, stage.ir))
    assert isinstance(stage.ir, Program)
    start, module = time.perf_counter(), Module(target)
    module.add("model", stage.ir)
    yield ShownStage("c", time.perf_counter() - start, module.generated)
