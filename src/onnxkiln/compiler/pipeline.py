"""The compiler as a list of passes, from a traced graph to a program that only needs printing as C."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxkiln.base import limits
from onnxkiln.compiler.kernel.building import build_kernels
from onnxkiln.compiler.kernel.scheduling import schedule_kernels
from onnxkiln.compiler.passes.appending import append_in_place
from onnxkiln.compiler.passes.batches import find_batch
from onnxkiln.compiler.passes.folding import fold_constants
from onnxkiln.compiler.passes.products import lower_products
from onnxkiln.compiler.passes.rewriting import rewrite
from onnxkiln.compiler.passes.tiling import fuse_tiles
from onnxkiln.compiler.plan.memory import plan_memory
from onnxkiln.compiler.plan.planner import FusionPlan, plan_fusion
from onnxkiln.compiler.program import Program
from onnxkiln.compiler.target import Target
from onnxkiln.ir.graph import Region

IR: TypeAlias = Region | FusionPlan | Program

PASSES: dict[str, Callable[[Any, Target], IR]] = {
    "batch": find_batch,
    "append": append_in_place,
    "rewrite": rewrite,
    "lower": lower_products,
    "fold": fold_constants,
    "tile": fuse_tiles,
    "fuse": plan_fusion,
    "kernels": build_kernels,
    "schedule": schedule_kernels,
    "memory": plan_memory,
}
"""Each takes what the one before it gives, and leaves that as it is."""


@dataclass(frozen=True)
class Stage:
    name: str
    ir: IR
    seconds: float


def run_passes(region: Region, target: Target, *, verify: bool = False) -> Iterator[Stage]:
    """What each pass gives. `ONNXKILN_VERIFY_IR=1` verifies it in every compilation, as the tests do."""
    ir: IR = region
    for name, run in PASSES.items():
        start = time.perf_counter()
        with limits.compiler_depth():
            ir = run(ir, target)
        seconds = time.perf_counter() - start
        if verify or os.environ.get("ONNXKILN_VERIFY_IR") == "1":
            from onnxkiln.compiler.verification import verify_ir

            verify_ir(ir, after=name)
        yield Stage(name, ir, seconds)


def compile_region(region: Region, target: Target) -> Program:
    *_, last = run_passes(region, target)
    assert isinstance(last.ir, Program)
    return last.ir
