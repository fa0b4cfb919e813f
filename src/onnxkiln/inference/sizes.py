"""Bytes and arithmetic without running. Working memory comes from the planner that a run uses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.pipeline import compile_region
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.program import THREADS, Allocate, Fetch, Program, TileLoop, all_steps, buffers_of
from onnxkiln.compiler.target import this_machine
from onnxkiln.dims import Size, Symbol
from onnxkiln.errors import OperandError, UnsupportedError
from onnxkiln.frontend.graph import Graph
from onnxkiln.inference import InputShapes, Sizes
from onnxkiln.inference.facts import infer, with_overrides
from onnxkiln.inference.flops import flops_by_node, total
from onnxkiln.ir.constants import Stored
from onnxkiln.runtime.plan import plan_execution


def sizes(graph: Graph, overrides: InputShapes | None) -> Sizes:
    facts = infer(graph, overrides)
    graph = replace(graph, inputs=tuple(with_overrides(graph.inputs, overrides)))
    labels = [node.label for node in graph.all_nodes()]
    scratch: dict[str, Size | None] = dict.fromkeys(labels)
    peak = None
    if (program := _first_program(graph)) is not None:
        scratch, peak = {**dict.fromkeys(labels, 0), **_scratch(program)}, _peak(program)
    flops = flops_by_node(facts)
    names = {n for port in graph.inputs for n in port.shape or () if isinstance(n, str)}

    def public(size: Size | None) -> Size | None:
        """Over the symbols of `infer_shapes`. The compiler's have the same names, but are at least 1."""
        if size is None:
            return None
        symbols = dims.symbols_of(size := dims.substitute(size, {THREADS: 1}))
        if any(symbol.opaque or symbol.name not in names for symbol in symbols):
            return None
        return dims.substitute(size, {symbol: Symbol(symbol.name).dim for symbol in symbols if symbol.low})

    return Sizes(
        value_bytes={name: public(facts.bytes_of(name)) for name in facts.shapes},
        scratch_bytes={label: public(size) for label, size in scratch.items()},
        node_flops={label: public(count) for label, count in flops.items()},
        flops=public(total(flops.values())),
        weight_bytes=_held_bytes(graph),
        peak_bytes=public(peak),
    )


def _held_bytes(holder: object) -> int:
    """The numbers in initializers and in attributes, where classical models keep theirs."""
    match holder:
        case Graph():
            attributes = (value for node in holder.nodes for value in node.attributes.values())
            return sum(map(_held_bytes, (*holder.initializers.values(), *attributes)))
        case np.ndarray() | Stored() if not holder.dtype.hasobject:
            return holder.nbytes
        case [float(), *_] if isinstance(holder, Sequence):
            return len(holder) * dtypes.FLOAT32.itemsize
    if is_dataclass(holder):
        return sum(_held_bytes(getattr(holder, field.name)) for field in fields(holder))
    return 0


def _first_program(graph: Graph) -> Program | None:
    """The program that a session starts with; None unless that is one native call for all inputs."""
    with suppress(OperandError, UnsupportedError):
        segment = plan_execution(graph.pruned([port.name for port in graph.outputs])).whole
        if segment is not None and segment.is_wholly_native:
            return compile_region(segment.region, this_machine())
    return None


def _peak(program: Program) -> Size | None:
    """The arena, with room to align it. What goes on the heap beside it has a size that a run decides."""
    for step in all_steps(program.steps):
        if isinstance(step, Allocate) and step.slots and step is not program.arena:
            return None
        if any(buffer.kind == "growing" for buffer in buffers_of(step)):
            return None
    return memory.arena_size(program) + memory.ALIGNMENT


def _scratch(program: Program) -> dict[str, Size]:
    """A buffer is a node's scratch if every kernel that touches it works for that node."""
    owners: dict[Buffer, list[str]] = {buffer: [] for buffer, _ in program.outputs}
    for step in (step for step in all_steps(program.steps) if not isinstance(step, TileLoop)):
        origins = getattr(step, "origins", ())
        for buffer in () if isinstance(step, Fetch) else buffers_of(step):
            owners[buffer] = [label for label in owners.get(buffer, origins) if label in origins]
    scratch: dict[str, Size] = {}
    lives = memory.lifetimes(program)
    for buffer, labels in owners.items():
        if labels and buffer.kind == "arena":
            scratch[labels[0]] = scratch.get(labels[0], 0) + lives[buffer].nbytes
    return scratch
