"""A model as a Python module: a line for each node, and Python's own `if` and `for`."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, MapType, OptionalType, Port, SequenceType
from onnxkiln.errors import InputError, ModelError, UnsupportedError
from onnxkiln.exporting import python_text as text
from onnxkiln.frontend import archives, calls
from onnxkiln.frontend.gradients import is_gradient
from onnxkiln.frontend.graph import Graph, Node
from onnxkiln.inference.facts import Facts, infer
from onnxkiln.ops.registry import ML

Scope: TypeAlias = dict[str, str]
"""The identifier for each of the model's names."""
Lines: TypeAlias = Iterator[str]

_OPSET_NAMES = {"": "op", ML: "ml"}
_ELEMENT_TYPES = {float: dtypes.FLOAT32, int: dtypes.INT64, str: dtypes.STRING}


def render(name: str, graph: Graph) -> dict[str, bytes]:
    if not text.is_plain(name) or name in {*sys.stdlib_module_names, "numpy", "onnx", "onnxkiln"}:
        raise InputError(
            f"the name {name!r} cannot be imported, or would hide another module; choose another (--name)"
        )
    module = _Module(graph)
    files = {f"{name}.py": "".join(f"{line}\n" for line in module.lines()).encode()}
    return files | ({f"{name}.npz": archives.packed(module.arrays)} if module.arrays else {})


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines] or ["    pass"]


def _assignment(targets: Iterable[str], values: Iterable[str]) -> Lines:
    if pairs := [(target, value) for target, value in zip(targets, values) if target != value]:
        yield " = ".join(map(", ".join, zip(*pairs)))


def _summary(port: Port) -> str:
    kind = port.type if isinstance(port.type, np.dtype) else None
    shape = "" if port.shape is None else f" {list(port.shape)}"
    line = f"{port.name!r}: {'str' if kind == dtypes.STRING else port.type}{shape}".removesuffix(": None")
    return line.replace("\\", "\\\\").replace('"', '\\"')


def _check_body(node: Node, body: Graph, inputs: int, outputs: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) < outputs:
        raise ModelError(
            f"{node.label}: its body has {len(body.inputs)} inputs and {len(body.outputs)} outputs;"
            f" expected {inputs} inputs and at least {outputs} outputs"
        )


class _Module:
    def __init__(self, graph: Graph) -> None:
        self.arrays: dict[str, Array] = {}
        self._graph = graph
        self._names = text.Identifiers(["np", "eager", "weights", "run", *_OPSET_NAMES.values()])
        self._opsets: dict[str, str] = {}
        self._globals: list[str] = []
        self._is_recorded = False
        """In a Gradient's body the values are symbolic, so Python's `if` and `for` cannot read them."""
        # An input whose name is an identifier keeps it, for calls by keyword.
        inputs = sorted((port.name for port in graph.inputs), key=lambda name: not text.is_plain(name))
        self._inputs = {name: self._names.new(name) for name in inputs}

    def lines(self) -> Lines:
        run = list(self._run())
        yield '"""An ONNX model, written out by onnxkiln. Call `run`."""'
        yield from ["", "import numpy as np", "", "from onnxkiln import eager", ""]
        for domain, name in self._opsets.items():
            arguments = [self._graph.opsets[domain], *filter(None, [domain])]
            yield f"{name} = eager.Opset({', '.join(map(text.literal, arguments))})"
        if self.arrays:
            yield "weights = eager.load_weights(__file__)"
        yield from ["", *self._globals] if self._globals else []
        yield from ["", "", *run]

    def _run(self) -> Lines:
        graph, scope = self._graph, {"": "None", **self._inputs}
        body = list(self._block(graph, scope))
        parameters = [scope[port.name] for port in graph.inputs]
        for position, port in reversed(list(enumerate(graph.inputs))):
            if not isinstance(port.type, OptionalType):
                break
            parameters[position] += "=None"
        defaults = [
            f"{scope[p.name]}={scope[p.name]}" for p in graph.overridable if p.name in graph.initializers
        ]
        if graph.is_seeded:
            yield "@eager.counted"
        yield from text.listed("def run(", [*parameters, *(["*", *defaults] if defaults else [])], "):")
        inputs, outputs = (
            _indented(map(_summary, ports)) if ports else [] for ports in (graph.inputs, graph.outputs)
        )
        yield from _indented(['"""Takes:', *inputs, "", "Returns:", *outputs, '"""'])
        for port in graph.inputs:
            if isinstance(port.type, MapType):
                yield f'    {scope[port.name]} = eager.Map({scope[port.name]}, "{port.type}")'
        yield from _indented([*body, f"return {', '.join(_results(graph, scope))}"])

    def _block(self, graph: Graph, scope: Scope, wishes: Mapping[str, str] | None = None) -> Lines:
        """Adds the graph's values to the scope. `wishes` are identifiers for some of its nodes' outputs."""
        for name, array in graph.initializer_arrays().items():
            scope[name] = self._names.new(name)
            self._globals.append(f"{scope[name]} = {self._array(array, scope[name])}")
        for node in graph.nodes:
            targets = [(wishes or {}).get(n) or self._names.new(n) if n else "_" for n in node.outputs]
            yield from self._node(node, scope, targets)
            scope.update((name, target) for name, target in zip(node.outputs, targets) if name)

    def _node(self, node: Node, scope: Scope, targets: list[str]) -> Lines:
        match node.domain, node.op_type, node.operator:
            case "", "Constant", operator if operator is not None:
                (value,) = operator([], node.attributes, 1)
                yield f"{targets[0]} = {self._array(value.numpy(), targets[0])}"
            case _ if self._is_recorded:
                yield from self._call(node, scope, targets)
            case "", "If", _:
                yield from self._if(node, scope, targets)
            case "", "Loop", _:
                yield from self._loop(node, scope, targets)
            case "", "Scan", _ if self._graph.opsets[""] >= 9:
                yield from self._scan(node, scope, targets)
            case _:
                yield from self._call(node, scope, targets)

    def _array(self, array: Array, key: str) -> str:
        return text.literal(array) if text.is_short(array) else self._stored(array, key)

    def _stored(self, array: Array, key: str) -> str:
        key = self._names.new(key) if key in self.arrays else key
        self.arrays[key] = array
        return f'weights["{key}"]'

    def _call(self, node: Node, scope: Scope, targets: list[str]) -> Lines:
        arguments = [scope[name] for name in node.inputs]
        for name, value in calls.keywords(node).items():
            if name == "outputs":
                raise UnsupportedError(f"{node.label}: an attribute named 'outputs' has no form in Python")
            if isinstance(value, Graph):
                source = self._names.new(name)
                outside, self._is_recorded = self._is_recorded, self._is_recorded or is_gradient(node)
                yield from self._function(source, value, scope)
                self._is_recorded = outside
            else:
                source = self._attribute(name, value)
            arguments.append(
                f"{name}={source}" if text.is_plain(name) else f"**{{{text.literal(name)}: {source}}}"
            )
        if len(targets) != 1:
            arguments.append(f"outputs={len(targets)}")
        if node.domain not in self._opsets:
            self._opsets[node.domain] = _OPSET_NAMES.get(node.domain) or self._names.new(node.domain)
        member = f".{node.op_type}" if text.is_plain(node.op_type) else f"[{text.literal(node.op_type)}]"
        yield f"{', '.join(targets) or '_'} = {self._opsets[node.domain]}{member}({', '.join(arguments)})"

    def _attribute(self, name: str, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return self._array(value, self._names.new(name))
        if isinstance(value, list) and not text.is_short(value):
            array = np.array(value, _ELEMENT_TYPES[type(value[0])])
            return f"{self._stored(array, self._names.new(name))}.tolist()"
        is_type = isinstance(value, np.dtype | SequenceType | OptionalType | MapType)
        return text.literal(dtypes.describe(value) if is_type else value)

    def _entered(self, body: Graph, outer: Scope) -> tuple[Scope, list[str]]:
        parameters = [self._names.new(port.name) for port in body.inputs]
        return outer | dict(zip((port.name for port in body.inputs), parameters)), parameters

    def _function(self, name: str, body: Graph, outer: Scope) -> Lines:
        scope, parameters = self._entered(body, outer)
        yield from ["", f"def {name}({', '.join(parameters)}):"]
        yield from _indented([*self._block(body, scope), f"return {', '.join(_results(body, scope))}"])
        yield ""

    def _if(self, node: Node, outer: Scope, targets: list[str]) -> Lines:
        for opening, name in ((f"if {outer[node.inputs[0]]}:", "then_branch"), ("else:", "else_branch")):
            branch, scope = node.attributes[name], dict(outer)
            _check_body(node, branch, 0, len(targets))
            wishes = {port.name: target for port, target in zip(branch.outputs, targets) if target != "_"}
            yield opening
            yield from _indented(
                [*self._block(branch, scope, wishes), *_assignment(targets, _results(branch, scope))]
            )

    def _loop(self, node: Node, outer: Scope, targets: list[str]) -> Lines:
        body = node.attributes["body"]
        limit, condition, *initial = (
            outer[name] for name in (*node.inputs, "", "")[: max(len(node.inputs), 2)]
        )
        _check_body(node, body, 2 + len(initial), 1 + max(len(initial), len(targets)))
        scope, (counter, going, *states) = self._entered(body, outer)
        lines = [f"if not {going}:", "    break"]
        for port in body.inputs[:2]:
            if port.shape:
                lines.append(f"{scope[port.name]} = {scope[port.name]}.reshape(1)")
        if body.inputs[1].shape == () and condition != "None" and self._facts.shapes.get(node.inputs[1]):
            lines.append(f"{going} = {going}.reshape(())")
        lines += self._block(body, scope)
        again, *results = _results(body, scope)
        stacks = {i: self._names.new(f"{targets[i]}_rows") for i in range(len(states), len(targets))}
        lines += [f"{rows}.append({results[i]})" for i, rows in stacks.items()]
        lines += _assignment([going, *states], [again, *results])
        yield from _assignment(
            [going, *states], ["np.array(True)" if condition == "None" else condition, *initial]
        )
        yield from (f"{rows} = []" for rows in stacks.values())
        yield f"for {counter} in eager.trips({'' if limit == 'None' else limit}):"
        yield from _indented(lines)
        yield from _assignment(targets, states)
        yield from (f"{targets[i]} = {self._stack(rows, node.outputs[i])}" for i, rows in stacks.items())

    def _scan(self, node: Node, outer: Scope, targets: list[str]) -> Lines:
        def course(side: str, position: int) -> list[int]:
            lists = (node.attributes.get(f"scan_{side}_{what}") for what in ("axes", "directions"))
            return [values[position] if values else 0 for values in lists]

        body, count = node.attributes["body"], len(node.inputs) - node.attributes["num_scan_inputs"]
        _check_body(node, body, len(node.inputs), max(count, len(targets)))
        scope, parameters = self._entered(body, outer)
        states, sources = parameters[:count], []
        for position, name in enumerate(node.inputs[count:]):
            axis, backward = course("input", position)
            sources.append(
                (f"np.moveaxis({outer[name]}, {axis}, 0)" if axis else outer[name])
                + ("[::-1]" if backward else "")
            )
        lines, results = list(self._block(body, scope)), _results(body, scope)
        stacks = {i: self._names.new(f"{targets[i]}_rows") for i in range(count, len(targets))}
        lines += [f"{rows}.append({results[i]})" for i, rows in stacks.items()]
        yield from _assignment(states, (outer[name] for name in node.inputs))
        yield from (f"{rows} = []" for rows in stacks.values())
        yield f"for [{', '.join(parameters[count:])}] in eager.slices({', '.join(sources)}):"
        yield from _indented([*lines, *_assignment(states, results)])
        yield from _assignment(targets, states)
        for i, rows in stacks.items():
            yield f"{targets[i]} = {self._stack(rows, node.outputs[i], *course('output', i - count))}"

    def _stack(self, rows: str, name: str, axis: int = 0, backward: int = 0) -> str:
        """Without rows to look at, the result's shape comes from inference."""
        stack = f"np.stack({rows}{'[::-1]' if backward else ''}{f', {axis}' if axis else ''})"
        kind, shape = self._facts.types.get(name), self._facts.shapes.get(name)
        if not isinstance(kind, np.dtype) or not shape:
            return stack
        known = {
            dims.lone_atom(length): f"{self._inputs[port.name]}.shape[{position}]"
            for port in self._graph.inputs
            for position, length in enumerate(self._facts.shapes.get(port.name) or ())
        }
        lengths = [text.length(n, known) if dims.symbols_of(n) <= known.keys() else "0" for n in shape]
        lengths[axis] = "0"
        return f"{stack} if {rows} else np.empty([{', '.join(lengths)}], {text.dtype(kind)})"

    @cached_property
    def _facts(self) -> Facts:
        return infer(self._graph)


def _results(graph: Graph, scope: Scope) -> Sequence[str]:
    return [scope[port.name] for port in graph.outputs]
