"""What ONNX's schemas say about a node: which attributes and types it may have, and its function body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import DType, SequenceType, Type
from onnxkiln.errors import ModelError, OperandError, UnsupportedError
from onnxkiln.frontend import schema_table
from onnxkiln.frontend.external import ModelFiles
from onnxkiln.frontend.messages import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnxkiln.frontend.schema_table import Signature
from onnxkiln.frontend.types import proto_of, type_of
from onnxkiln.ops.registry import REVIEWED_OPSETS

if TYPE_CHECKING:
    from onnx.defs import OpSchema

_FORERUNNERS = {
    ("", "LayerNormalization"): ("LayerNormalization", 17),
    ("", "SimplifiedLayerNormalization"): ("RMSNormalization", 23),
    ("", "ThresholdedRelu"): ("ThresholdedRelu", 10),
    ("", "MemcpyFromHost"): ("Identity", 1),
    ("", "MemcpyToHost"): ("Identity", 1),
}
"""What onnxruntime runs in the default domain at any opset, and the standard operator that it became."""


def exists(domain: str, name: str) -> bool:
    import onnx

    return bool(onnx.defs.has(name, domain))


def check_opset(opset: int) -> None:
    if opset > schema_table.newest_opsets()[""]:
        import onnx

        if opset > (newest := onnx.defs.onnx_opset_version()):
            raise UnsupportedError(f"the model uses opset {opset}, and the installed onnx knows {newest}")


def version(domain: str, name: str, opset: int) -> int | None:
    """The opset that brought the operator's schema."""
    signature = _signature(domain, name, opset)
    return None if signature is None else signature.since


def _standard(domain: str, name: str, opset: int) -> tuple[str, str, int]:
    name, since = _FORERUNNERS.get((domain, name), (name, opset))
    return domain, name, max(opset, since)


@cache
def _signature(domain: str, name: str, opset: int) -> Signature | None:
    if domain not in schema_table.newest_opsets():
        return None
    if (signature := schema_table.find(*_standard(domain, name, opset))) is not None:
        return signature
    schema = _full_schema(domain, name, opset)
    return None if schema is None else Signature.of(schema)


@cache
def _full_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    """From the installed onnx, for what the table does not hold."""
    import onnx

    from onnxkiln.frontend import experimental

    domain, name, opset = _standard(domain, name, opset)
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None if domain else experimental.SCHEMAS.get(name)


@dataclass(frozen=True)
class Schema:
    """One node beside its operator's schema."""

    _node: NodeProto
    opsets: Mapping[str, int]
    files: ModelFiles | None
    """Those of the tensors in the node's attributes."""
    _signature: Signature

    @staticmethod
    def of(
        node: NodeProto, domain: str, opsets: Mapping[str, int], files: ModelFiles | None
    ) -> Schema | None:
        signature = _signature(domain, node.op_type, opsets[domain])
        return None if signature is None else Schema(node, opsets, files, signature)

    @property
    def name(self) -> str:
        return self._signature.name

    @property
    def has_body(self) -> bool:
        return self._signature.has_body

    @property
    def is_variadic(self) -> bool:
        """Whether the number of outputs has a meaning, so that unnamed ones count."""
        return self._signature.is_variadic

    @property
    def _schema(self) -> OpSchema:
        domain = self._signature.domain
        schema = _full_schema(domain, self._node.op_type, self.opsets[domain])
        assert schema is not None
        return schema

    def check_node(self, attributes: Sequence[AttributeProto]) -> None:
        node, signature = self._node, self._signature
        if signature.since > REVIEWED_OPSETS.get(signature.domain, 0):
            raise UnsupportedError(
                f"version {signature.since} of {signature.name} is newer than this onnxkiln;"
                " upgrade onnxkiln, or export the model with an older opset"
            )
        declared, given = signature.attributes, {a.name: a.type for a in attributes}
        for name, kind in given.items():
            if name not in declared:
                known = ", ".join(sorted(declared)) or "none"
                raise ModelError(f"it has the unknown attribute '{name}'; {signature.name} has: {known}")
            if (found := AttributeProto.AttributeType.Name(kind)) != declared[name]:
                raise ModelError(f"the attribute '{name}' is {found}; expected {declared[name]}")
        for name in signature.required_attributes:
            if name not in given:
                raise ModelError(f"the attribute '{name}' is missing")
        inputs = node.input[:]
        for side, count, (least, most) in (
            ("inputs", len(inputs), signature.input_counts),
            ("outputs", len(node.output), signature.output_counts),
        ):
            if not least <= count <= most:
                limit = f"at least {least}" if count < least else f"at most {most}"
                raise ModelError(f"it has {count} {side}; expected {limit}")
        for name, formal in zip(inputs, signature.inputs):
            if not name and formal.required:
                raise ModelError(f"the input '{formal.name}' is missing")

    def check_types(self, types: Sequence[Type | None]) -> None:
        """Check the tensors among the inputs. float64 is allowed wherever float32 is."""
        if (key := tuple(types)) in self._signature.accepted:
            return
        formals, bound = self._signature.inputs, dict[str, DType]()
        for position, kind in enumerate(types):
            formal = formals[min(position, len(formals) - 1)]
            if isinstance(kind, SequenceType) and not formal.takes_sequences:
                raise OperandError(f"the input '{self._node.input[position]}' is {kind}; expected a tensor")
            if isinstance(kind, np.dtype) and kind != dtypes.BOXED:
                expected = bound.get(formal.variable or "", kind)
                if kind != expected or not formal.allows(kind):
                    names = [dtypes.NAMES[expected]] if formal.allows(expected) else formal.type_names()
                    raise OperandError(
                        f"the input '{self._node.input[position]}' is {dtypes.describe(kind)};"
                        f" expected {' or '.join(names) or 'no tensor'}"
                    )
                if formal.variable:
                    bound[formal.variable] = kind
        self._signature.accepted.add(key)

    def body(self, types: Sequence[Type | None], ranks: Sequence[int | None]) -> FunctionProto:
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
        function = FunctionProto.FromString(text)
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
        alike = (
            name for name, f in zip(self._node.input, self._signature.inputs) if f.variable == formal.type_str
        )
        return types.get(next(alike, ""))

    def _inferred(self, types: Mapping[str, Type | None]) -> GraphProto:
        import onnx

        opsets = [onnx.helper.make_opsetid(*pair) for pair in self.opsets.items()]
        inputs = [onnx.helper.make_value_info(name, proto_of(kind)) for name, kind in types.items()]
        graph = onnx.helper.make_graph([self._node], "node", inputs, [])
        return onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=opsets)).graph


def fill(nodes: Sequence[NodeProto], values: Mapping[str, AttributeProto]) -> None:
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
