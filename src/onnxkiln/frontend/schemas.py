"""What ONNX's schemas say about a node: which attributes and types it may have, and its function body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import DType, SequenceType, Type
from onnxkiln.errors import ModelError, OperandError, UnsupportedError
from onnxkiln.frontend import experimental
from onnxkiln.frontend.types import proto_of, type_of
from onnxkiln.ops.registry import REVIEWED_OPSETS

_OPTION = OpSchema.FormalParameterOption

_FORERUNNERS = {
    ("", "LayerNormalization"): ("LayerNormalization", 17),
    ("", "SimplifiedLayerNormalization"): ("RMSNormalization", 23),
    ("", "ThresholdedRelu"): ("ThresholdedRelu", 10),
    ("", "MemcpyFromHost"): ("Identity", 1),
    ("", "MemcpyToHost"): ("Identity", 1),
}
"""What onnxruntime runs in the default domain at any opset, and the standard operator that it became."""


@dataclass(frozen=True)
class _Formal:
    name: str
    variable: str | None
    """Inputs with one type variable must have one type."""
    allowed: frozenset[DType]
    required: bool
    takes_sequences: bool


def exists(domain: str, name: str) -> bool:
    return bool(onnx.defs.has(name, domain))


def version(domain: str, name: str, opset: int) -> int | None:
    """The opset that brought the operator's schema."""
    found = _lookup(domain, name, opset)
    return found and found[0].since_version


@cache
def _lookup(domain: str, name: str, opset: int) -> tuple[OpSchema, list[_Formal]] | None:
    name, since = _FORERUNNERS.get((domain, name), (name, opset))
    try:
        schema = onnx.defs.get_schema(name, max(opset, since), domain)
    except onnx.defs.SchemaError:
        if domain or name not in experimental.SCHEMAS:
            return None
        schema = experimental.SCHEMAS[name]
    formals = []
    for formal in schema.inputs:
        allowed = {dtype for dtype in dtypes.NAMES if dtypes.describe(dtype) in formal.types}
        if dtypes.FLOAT32 in allowed:
            allowed.add(dtypes.FLOAT64)
        shared = formal.is_homogeneous and "(" not in formal.type_str
        required = formal.option == _OPTION.Single
        sequences = any("seq(" in kind for kind in formal.types)
        formals.append(
            _Formal(formal.name, formal.type_str if shared else None, frozenset(allowed), required, sequences)
        )
    return schema, formals


@dataclass(frozen=True)
class Schema:
    """One node beside its operator's schema."""

    _node: onnx.NodeProto
    opsets: Mapping[str, int]
    _schema: OpSchema
    _formals: Sequence[_Formal]

    @staticmethod
    def of(node: onnx.NodeProto, domain: str, opsets: Mapping[str, int]) -> "Schema | None":
        found = _lookup(domain, node.op_type, opsets[domain])
        return found and Schema(node, opsets, *found)

    @property
    def name(self) -> str:
        return str(self._schema.name)

    @property
    def has_body(self) -> bool:
        return bool(self._schema.has_function or self._schema.has_context_dependent_function)  # type: ignore[attr-defined]

    @property
    def is_variadic(self) -> bool:
        """Whether the number of outputs has a meaning, so that unnamed ones count."""
        return bool(self._schema.outputs[-1].option == _OPTION.Variadic)

    def check_node(self) -> None:
        node, schema = self._node, self._schema
        if schema.since_version > REVIEWED_OPSETS.get(schema.domain, 0):
            raise UnsupportedError(
                f"version {schema.since_version} of {schema.name} is newer than this onnxkiln;"
                " upgrade onnxkiln, or export the model with an older opset"
            )
        declared = schema.attributes
        for attribute in node.attribute:
            if attribute.name not in declared:
                known = ", ".join(sorted(declared)) or "none"
                raise ModelError(
                    f"it has the unknown attribute '{attribute.name}'; {schema.name} has: {known}"
                )
            expected: Any = declared[attribute.name].type
            if attribute.type != expected.value:
                found = onnx.AttributeProto.AttributeType.Name(attribute.type)
                raise ModelError(f"the attribute '{attribute.name}' is {found}; expected {expected.name}")
        given = {attribute.name for attribute in node.attribute}
        for name, declaration in declared.items():
            if declaration.required and name not in given:
                raise ModelError(f"the attribute '{name}' is missing")
        for kind, count, least, most in (
            ("inputs", len(node.input), schema.min_input, schema.max_input),
            ("outputs", len(node.output), schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                limit = f"at least {least}" if count < least else f"at most {most}"
                raise ModelError(f"it has {count} {kind}; expected {limit}")
        for name, formal in zip(node.input, self._formals):
            if formal.required and not name:
                raise ModelError(f"the input '{formal.name}' is missing")

    def check_types(self, types: Sequence[Type | None]) -> None:
        """Check the tensors among the inputs. float64 is allowed wherever float32 is."""
        bound: dict[str, DType] = {}
        for position, kind in enumerate(types):
            formal = self._formals[min(position, len(self._formals) - 1)]
            if isinstance(kind, SequenceType) and not formal.takes_sequences:
                raise OperandError(f"the input '{self._node.input[position]}' is {kind}; expected a tensor")
            if isinstance(kind, np.dtype) and kind != dtypes.BOXED:
                expected = {bound.get(formal.variable or "", kind)} & formal.allowed
                if kind not in expected:
                    names = sorted(dtypes.NAMES[dtype] for dtype in expected or formal.allowed)
                    raise OperandError(
                        f"the input '{self._node.input[position]}' is {dtypes.describe(kind)};"
                        f" expected {' or '.join(names) or 'no tensor'}"
                    )
                if formal.variable:
                    bound[formal.variable] = kind

    def body(self, types: Sequence[Type | None], ranks: Sequence[int | None]) -> onnx.FunctionProto:
        """The function that defines the operator, with the node's attributes filled in."""
        schema, opset = self._schema, self.opsets[self._schema.domain]
        dependent = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
        versions = dependent or schema.function_opset_versions  # type: ignore[attr-defined]
        version = max((v for v in versions if v <= opset), default=min(versions))
        if dependent:
            protos = [proto_of(kind, rank).SerializeToString() for kind, rank in zip(types, ranks)]
            node = self._node.SerializeToString()
            text = schema.get_context_dependent_function_with_opset_version(version, node, protos)  # type: ignore[attr-defined]
        else:
            text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        function = onnx.FunctionProto.FromString(text)
        if not function.node:
            raise UnsupportedError("its schema has no function body for these inputs")
        values = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        fill(function.node, values | {attribute.name: attribute for attribute in self._node.attribute})
        return function

    def output_types(self, types: Mapping[str, Type | None]) -> list[Type | None]:
        """The types by the schema's own rule, for when shapes are too vague to trace the operator."""
        found = {value.name: type_of(value.type) for value in self._inferred(types).value_info}
        return [
            self._constrained(position, types) if found.get(name) is None else found[name]
            for position, name in enumerate(self._node.output)
        ]

    def subgraph_input_types(self, types: Mapping[str, Type | None]) -> dict[str, Type | None]:
        """By the same rule. A body need not declare them."""
        (node,) = self._inferred(types).node
        return {
            value.name: type_of(value.type) for attribute in node.attribute for value in attribute.g.input
        }

    def _constrained(self, position: int, types: Mapping[str, Type | None]) -> Type | None:
        """Some rules give up without shapes, though the output's type constraint leaves no choice."""
        formal = self._schema.outputs[min(position, len(self._schema.outputs) - 1)]
        if len(formal.types) == 1:
            return dtypes.parse(*formal.types)
        alike = (name for name, f in zip(self._node.input, self._formals) if f.variable == formal.type_str)
        return types.get(next(alike, ""))

    def _inferred(self, types: Mapping[str, Type | None]) -> onnx.GraphProto:
        opsets = [onnx.helper.make_opsetid(*pair) for pair in self.opsets.items()]
        inputs = [onnx.helper.make_value_info(name, proto_of(kind)) for name, kind in types.items()]
        graph = onnx.helper.make_graph([self._node], "node", inputs, [])
        return onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=opsets)).graph


def fill(nodes: Sequence[onnx.NodeProto], values: Mapping[str, onnx.AttributeProto]) -> None:
    """Resolve references to a function's attributes. One that has no value leaves the attribute out."""
    for node in nodes:
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference and reference in values:
                attribute.CopyFrom(values[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
            else:
                fill(attribute.g.node, values)
