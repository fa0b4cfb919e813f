"""What the benchmark models may cost once compiled. A change that lowers a figure lowers it here too."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from compiler.stages import after

from onnxkiln import dims
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.program import Launch, all_steps

FOLDER = Path(__file__).parents[2] / "benchmarks" / "models"
LENGTHS = {"threads": 1, "batch": 8, "height": 128, "width": 128, "steps": 20, "particles": 30}
LENGTHS |= {"nodes": 100, "links": 500}


class Budget(NamedTuple):
    kernels: int
    launches: int
    copies: int
    """The launches that only move elements, or fill a border."""
    arena_bytes: int


BUDGETS = {
    "cnn": Budget(11, 11, 5, 266_240),
    "gan2d": Budget(14, 14, 8, 1_010_048),
    "gan3d": Budget(14, 14, 9, 2_750_720),
    "gnn": Budget(15, 41, 6, 447_296),
    "loop_if": Budget(5, 6, 2, 4_096),
    "lstm": Budget(8, 9, 3, 221_184),
    "mlp": Budget(5, 5, 0, 6_208),
    "resnet50": Budget(49, 93, 37, 71_174_144),
    "set_transformer": Budget(19, 46, 6, 441_472),
    "unet": Budget(36, 38, 22, 5_114_368),
}


def loaded(name):
    proto = onnx.load(next(FOLDER.glob(f"{name}.*")), format="protobuf")
    for weight in proto.graph.initializer if name == "resnet50" else ():  # its file has no weights
        weight.raw_data = np.arange(math.prod(weight.dims), dtype=np.float32).tobytes()
    return proto


def cost(name):
    program = after("memory", loaded(name))
    launches = [step for step in all_steps(program.steps) if isinstance(step, Launch)]
    copies = sum(step.kernel.name == "copy" for step in launches)
    arena = dims.evaluate(memory.arena_size(program), lambda symbol: LENGTHS[symbol.name])
    return Budget(len({step.kernel for step in launches}), len(launches), copies, arena)


@pytest.mark.parametrize("name", BUDGETS)
def test_a_model_keeps_to_its_budget(name):
    found = cost(name)
    assert all(spent <= allowed for spent, allowed in zip(found, BUDGETS[name])), found
