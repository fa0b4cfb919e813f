"""Bytes and arithmetic without running. Working memory comes from the planner that a run uses."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.plan.planner import compile_region
from onnxkiln.compiler.program import THREADS, Fetch, Pool, Program, TileLoop, all_steps, buffers_of
from onnxkiln.compiler.target import this_machine
from onnxkiln.compiler.tracing import Stuck, declared_spec, trace
from onnxkiln.dims import Size, Symbol
from onnxkiln.errors import OperandError
from onnxkiln.frontend.graph import Graph
from onnxkiln.inference import InputShapes, Sizes
from onnxkiln.inference.facts import infer, with_overrides
from onnxkiln.inference.flops import flops_by_node, total
from onnxkiln.runtime.building import is_wholly_native
from onnxkiln.tensor.trace import deferring_weights


def sizes(graph: Graph, overrides: InputShapes | None) -> Sizes:
    facts = infer(graph, overrides)
    graph = replace(graph, inputs=tuple(with_overrides(graph.inputs, overrides)))
    labels = [node.label for node in graph.all_nodes()]
    scratch: dict[str, Size | None] = dict.fromkeys(labels)
    peak = None
    if (program := _planned(graph)) is not None:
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
        case np.ndarray() if not holder.dtype.hasobject:
            return holder.nbytes
        case [float(), *_] if isinstance(holder, Sequence):
            return len(holder) * dtypes.FLOAT32.itemsize
    if is_dataclass(holder):
        return sum(_held_bytes(getattr(holder, field.name)) for field in fields(holder))
    return 0


def _planned(graph: Graph) -> Program | None:
    """The program that a session starts with; None unless that is one native call for all inputs."""
    specs = [declared_spec(port) for port in graph.inputs]
    if None in specs:
        return None
    with deferring_weights():
        try:
            region = trace(graph.pruned([port.name for port in graph.outputs]), specs, optimistic=True).region
        except (Stuck, OperandError):  # inference found no fault, so only an assumption failed
            return None
        with suppress(RecursionError):  # a session would run it in NumPy
            return compile_region(region, this_machine()) if is_wholly_native(region) else None
    return None


def _peak(program: Program) -> Size | None:
    """The arena, with room to align it. What goes on the heap beside it has a size that a run decides."""
    for step in all_steps(program.steps):
        if isinstance(step, Pool) and step.slots and step is not program.arena:
            return None
        if any(buffer.kind == "growing" for buffer in buffers_of(step)):
            return None
    return memory.arena_size(program) + memory.ALIGNMENT


def _scratch(program: Program) -> dict[str, Size]:
    """A buffer is a node's scratch if every kernel that touches it works for that node."""
    owners: dict[Buffer, list[str]] = {buffer: [] for buffer, _ in program.outputs}
    steps = (step.body if isinstance(step, TileLoop) else [step] for step in all_steps(program.steps))
    for step in itertools.chain.from_iterable(steps):
        origins = getattr(step, "origins", ())
        for buffer in () if isinstance(step, Fetch) else buffers_of(step):
            owners[buffer] = [label for label in owners.get(buffer, origins) if label in origins]
    scratch: dict[str, Size] = {}
    for buffer, labels in owners.items():
        if labels and buffer.kind == "arena":
            scratch[labels[0]] = scratch.get(labels[0], 0) + buffer.nbytes
    return scratch
