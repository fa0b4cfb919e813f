"""A primitive graph as text, one node to a line."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.dims import Dim, Shape, Symbol
from onnxkiln.ir.constants import ingredients
from onnxkiln.ir.graph import Node, Prim, Region, Value

_MOST_SHOWN = 4
"""The elements of a constant that is shown in place. A larger one gets a name."""


def format_region(root: Region) -> str:
    return "".join(f"{line}\n" for line in Printer().region("graph", root))


def format_type(dtype: dtypes.DType, shape: Shape) -> str:
    return f"{dtypes.NAMES.get(dtype, 'object')}[{', '.join(map(str, shape))}]"


def format_prim(prim: Prim) -> str:
    """The result's type shows the shape, so that is left out. So is a field that has its default."""
    shown = (f for f in fields(prim) if f.repr and f.name not in ("shape", "dtype"))
    settings = [
        f"{f.name}={_format_setting(getattr(prim, f.name))}"
        for f in shown
        if f.default is MISSING or getattr(prim, f.name) != f.default
    ]
    return type(prim).__name__ + (f"<{', '.join(settings)}>" if settings else "")


def _format_setting(item: object) -> str:
    if isinstance(item, tuple):
        more = ["..."] if len(item) > 8 else []
        return f"[{', '.join([*map(_format_setting, item[:8]), *more])}]"
    if isinstance(item, str):
        return item if item.isidentifier() else repr(item)
    if item is None or isinstance(item, int | float | Dim | Symbol):
        return str(item)
    return dtypes.NAMES[item] if isinstance(item, np.dtype) else "..."


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def origin_note(origins: Iterable[str]) -> str:
    """A comment that names the model's nodes, on one line whatever their names hold."""
    text = ", ".join(filter(None, origins))
    return f"  # {text.encode('unicode_escape').decode()}" if text else ""


class Printer:
    """Values are named `%0`, `%1` and so on, and constants `@0`, in the order in which they appear."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._serials = {"%": itertools.count(), "@": itertools.count()}
        self._declared: set[Value] = set()

    def name(self, value: Value) -> str:
        if value.data is not None and value.data.size <= _MOST_SHOWN:
            return " ".join(np.array2string(value.data, separator=", ").split())
        if value not in self._names:
            sigil = "@" if value.is_constant else "%"
            self._names[value] = f"{sigil}{next(self._serials[sigil])}"
        return self._names[value]

    def region(self, title: str, region: Region) -> Iterator[str]:
        batch = "" if region.batch is None else f" independent along {region.batch}"
        yield f"{title}({', '.join(map(self._typed, region.params))}){batch}:"
        for node in region.nodes:
            yield from indented(self._constants(node.inputs))
            yield f"  {self.node(node)}{origin_note([node.origin])}"
            for inner in node.regions:
                yield from indented(indented(self.region("region", inner)))
        yield from indented(self._constants(region.results))
        yield f"  return {', '.join(map(self.name, region.results))}"

    def node(self, node: Node) -> str:
        operands = ", ".join(map(self.name, node.inputs))
        results = ", ".join(map(self._typed, node.outputs))
        return f"{results}{' = ' if results else ''}{format_prim(node.prim)}({operands})"

    def _typed(self, value: Value) -> str:
        return f"{self.name(value)}: {format_type(value.dtype, value.shape)}"

    def _constants(self, values: Iterable[Value]) -> Iterator[str]:
        for value in ingredients((x for x in values if x.is_constant), self._declared):
            if value.recipe is not None:
                operands = ", ".join(map(self.name, value.recipe.inputs))
                yield f"{self._typed(value)} = lazy {format_prim(value.recipe.prim)}({operands})"
            elif self.name(value).startswith("@"):
                yield f"{self._typed(value)} = constant"
