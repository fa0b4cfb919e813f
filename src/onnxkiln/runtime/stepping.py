"""Run a graph in NumPy, and pause after each node.

The walk calls back into operators, which call it again for their bodies, so it cannot itself be a generator.
It runs on a thread of its own instead, in turns with its reader.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from onnxkiln.base import dtypes, limits, runs
from onnxkiln.base.items import mapped
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.frontend.walker import Scope, Walker
from onnxkiln.tensor import Item, Tensor, trace


@dataclass(frozen=True)
class Step:
    """One node that has run. Its arrays are read-only."""

    label: str
    """As messages name the node: `node 'conv1' (Conv)`."""
    name: str
    op_type: str
    inputs: dict[str, Any] = field(repr=False)
    outputs: dict[str, Any] = field(repr=False)
    path: tuple[tuple[str, str, int], ...]
    """For each body around the node, outermost first: its holder's label, its attribute and its iteration."""


def steps(graph: Graph, inputs: Sequence[Any], memory_limit: int = 2**62, run: int = 0) -> Iterator[Step]:
    made: SimpleQueue[Step | BaseException | None] = SimpleQueue()
    wanted: SimpleQueue[bool] = SimpleQueue()

    def report(step: Step) -> None:
        made.put(step)
        if not wanted.get():
            raise GeneratorExit

    def walk() -> None:
        try:
            with limits.memory(memory_limit), runs.numbered(run):
                _Stepper(report).run_on(graph, inputs)
            made.put(None)
        except BaseException as error:
            made.put(error)

    threading.Thread(target=walk, name="onnxkiln trace", daemon=True).start()
    try:
        while (step := made.get()) is not None:
            if isinstance(step, BaseException):
                raise step
            yield step
            wanted.put(True)
    finally:
        wanted.put(False)


@dataclass
class _Frame:
    node: Node
    attribute: str = ""
    iteration: int = -1


@dataclass
class _Stepper(Walker):
    report: Callable[[Step], None]
    frames: list[_Frame] = field(default_factory=list)

    def enter(self, graph: Graph, values: Scope) -> None:
        if self.frames and trace.current() is None:
            frame = self.frames[-1]
            frame.attribute = next(name for name, value in frame.node.attributes.items() if value is graph)
            frame.iteration += 1

    def step(self, node: Node, scope: Scope) -> Sequence[Item]:
        if trace.current() is not None:  # a loop of no iterations is traced, for the shapes of its outputs
            return super().step(node, scope)
        self.frames.append(_Frame(node))
        results = super().step(node, scope)
        self.frames.pop()
        inputs = {name: mapped(_shown, scope[name]) for name in node.inputs if name}
        outputs = {name: mapped(_shown, item) for name, item in zip(node.outputs, results) if name}
        path = tuple((frame.node.label, frame.attribute, frame.iteration) for frame in self.frames)
        self.report(Step(node.label, node.name, node.op_type, inputs, outputs, path))
        return results


def _shown(x: Tensor) -> Any:
    if x.dtype == dtypes.BOXED:
        return dtypes.unbox(x.numpy())
    view = x.numpy().view()
    view.flags.writeable = False
    return view
