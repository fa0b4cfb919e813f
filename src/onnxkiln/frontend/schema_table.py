"""What checking a node needs to know of its operator's schema, without importing onnx.

`schemas.jsonl` has a line for each version of each operator, after one with each domain's newest opset.
scripts/tables.py writes it.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import DType

if TYPE_CHECKING:
    from onnx.defs import OpSchema

PATH = Path(__file__).with_name("schemas.jsonl")
_TYPE_NAMES = list(zip(dtypes.BY_CODE, dtypes.BY_NAME))


class Formal(NamedTuple):
    """An input, as the schema declares it."""

    name: str
    variable: str | None
    """Inputs with one type variable must have one type."""
    type_bits: int
    """A bit for each element type that is allowed, at the type's code."""
    required: bool
    takes_sequences: bool

    @staticmethod
    def of(formal: OpSchema.FormalParameter) -> Formal:
        allowed = {*formal.types, *(["tensor(double)"] if "tensor(float)" in formal.types else [])}
        return Formal(
            formal.name,
            formal.type_str if formal.is_homogeneous and "(" not in formal.type_str else None,
            sum(1 << code for code, name in _TYPE_NAMES if f"tensor({name})" in allowed),
            formal.option == type(formal.option).Single,
            any("seq(" in kind for kind in formal.types),
        )

    def allows(self, dtype: DType) -> bool:
        return bool(self.type_bits >> dtypes.CODES.get(dtype, 0) & 1)

    def type_names(self) -> list[str]:
        return sorted(name for code, name in _TYPE_NAMES if self.type_bits >> code & 1)


@dataclass(frozen=True)
class Signature:
    domain: str
    name: str
    since: int
    attributes: dict[str, str]
    """The name of each one's type."""
    required_attributes: list[str]
    inputs: Sequence[Formal]
    input_counts: list[int]
    """The least and the most."""
    output_counts: list[int]
    is_variadic: bool
    has_body: bool
    accepted: set[Hashable] = field(default_factory=set, init=False, compare=False)
    """The tuples of input types that have passed the check."""

    @staticmethod
    def of(schema: OpSchema) -> Signature:
        attributes = sorted(schema.attributes.items())
        return Signature(
            schema.domain,
            schema.name,
            schema.since_version,
            {name: attribute.type.name for name, attribute in attributes},  # type: ignore[attr-defined]
            [name for name, attribute in attributes if attribute.required],
            list(map(Formal.of, schema.inputs)),
            [schema.min_input, schema.max_input],
            [schema.min_output, schema.max_output],
            schema.outputs[-1].option == schema.FormalParameterOption.Variadic,
            schema.has_function or schema.has_context_dependent_function,  # type: ignore[attr-defined]
        )


def text_of(schemas: Iterable[OpSchema]) -> str:
    signatures = sorted(map(Signature.of, schemas), key=lambda s: (s.domain, s.name, s.since))
    newest = {s.domain: s.since for s in sorted(signatures, key=lambda s: s.since)}
    rows = [[getattr(s, f.name) for f in fields(s) if f.init] for s in signatures]
    return "".join(f"{json.dumps(row, sort_keys=True)}\n" for row in [newest, *rows])


@cache
def _lines() -> list[str]:
    return PATH.read_text("ascii").splitlines()


@cache
def newest_opsets() -> dict[str, int]:
    return dict(json.loads(_lines()[0]))


def find(domain: str, name: str, opset: int) -> Signature | None:
    """None if the table cannot tell: the installed onnx may have newer opsets."""
    if opset > newest_opsets().get(domain, 0):
        return None
    start = json.dumps([domain, name]).removesuffix("]")
    for row in (json.loads(line) for line in reversed(_lines()) if line.startswith(start)):
        if row[2] <= opset:
            row[5] = [Formal(*formal) for formal in row[5]]
            return Signature(*row)
    return None
