"""A PyTorch module or `.pt2` file as ONNX, through PyTorch's own exporter."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxkiln.errors import InputError, ModelError


def is_program(model: object) -> bool:
    """Whoever has a module has imported PyTorch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def converted(model: Any, example_inputs: Any, dynamic_shapes: Any) -> bytes:
    """`model` is a module, an exported program, or the path of one."""
    try:
        torch, _ = map(importlib.import_module, ("torch", "onnxscript"))
    except ImportError as error:
        raise ModelError(f"a PyTorch model needs {error.name}; install onnxkiln's extra 'torch'") from error
    if isinstance(model, torch.nn.Module) == (example_inputs is None):
        raise InputError("example_inputs must be given for a torch.nn.Module, and for no other model")
    if dynamic_shapes is not None and example_inputs is None:
        raise InputError("an exported program has its shapes already; give dynamic_shapes to torch.export")
    named = example_inputs if isinstance(example_inputs, Mapping) else {}
    given = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    args = () if named or example_inputs is None else tuple(given)
    what = model if isinstance(model, Path) else f"the {type(model).__name__}"
    try:
        program = torch.export.load(model) if isinstance(model, Path) else model
        options = {"kwargs": dict(named), "dynamic_shapes": dynamic_shapes, "dynamo": True, "verbose": False}
        return bytes(torch.onnx.export(program, args, **options).model_proto.SerializeToString())
    except Exception as error:  # PyTorch's have no common base
        raise ModelError(f"PyTorch cannot turn {what} into ONNX: {error.__cause__ or error}") from error
