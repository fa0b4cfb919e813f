"""The primitive graph: values in single-assignment form, in nested regions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

from onnxkiln.base.dtypes import Array, DType
from onnxkiln.dims import Dim, Shape, Size, Symbol, product, symbols_of

Fact: TypeAlias = tuple[DType, Shape]


@dataclass(frozen=True)
class Prim:
    pure: ClassVar[bool] = True
    """Whether equal operands give equal results, so that the node may be folded or merged."""
    has_effect: ClassVar[bool] = False
    """Whether it must run even if nothing reads its result."""

    def infer(self, *inputs: Value) -> Fact:
        raise NotImplementedError

    def compute(self, *inputs: Array) -> Array:
        """Only called once every size in the primitive is an `int`."""
        raise NotImplementedError

    @property
    def defines(self) -> tuple[Symbol, ...]:
        """The symbols that get their values when the node runs."""
        return ()

    @property
    def binds(self) -> frozenset[Symbol]:
        """The variables of its own loops, which mean nothing outside the node."""
        return frozenset()

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(*(dim for item in vars(self).values() for dim in _dims_in(item)))

    def with_sizes(self, change: Callable[[Dim], Size]) -> Self:
        def changed(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(changed, item))
            return change(item) if isinstance(item, Dim) else item

        return replace(self, **{f.name: changed(getattr(self, f.name)) for f in fields(self)})


def _dims_in(item: object) -> Iterator[Dim]:
    if isinstance(item, Dim):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from _dims_in(part)


@dataclass(eq=False, slots=True)
class Value:
    """A tensor: a constant with `data` or a `recipe`, the result of a `node`, or else a parameter."""

    dtype: DType
    shape: Shape
    data: Array | None = field(default=None, repr=False)
    node: Node | None = field(default=None, repr=False)
    recipe: Node | None = field(default=None, repr=False)
    """How to compute a lazy constant from other constants. The node is in no region."""

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.recipe is not None

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Node:
    prim: Prim
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: str
    """The model's node that this one is part of, for messages and comments."""
    regions: tuple[Region, ...] = ()

    def operands(self) -> Iterator[Value]:
        """Every value that the node or its regions read."""
        yield from self.inputs
        for region in self.regions:
            yield from region.results
            for node in region.nodes:
                yield from node.operands()

    def symbols(self) -> frozenset[Symbol]:
        """Every symbol that the node or its regions mention."""
        shapes = (size for value in (*self.operands(), *self.outputs) for size in value.shape)
        inner = (node.symbols() for region in self.regions for node in region.nodes)
        return self.prim.symbols.union(symbols_of(*shapes), *inner)


@dataclass(eq=False, slots=True)
class Region:
    """Nodes in the order they run. They may read the values and symbols of enclosing regions."""

    params: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    batch: Symbol | None = None
    """For the outermost region: the length of a batch whose items are proved to be computed independently."""

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def all_regions(self) -> list[Region]:
        """This one, and those inside it at any depth."""
        return [self, *(region for node in self.walk() for region in node.regions)]

    def defined(self) -> set[Value]:
        """Its parameters and its nodes' results, and those of the regions inside it."""
        params = (x for region in self.all_regions() for x in region.params)
        return {*params, *(y for node in self.walk() for y in node.outputs)}

    def owners(self) -> dict[Node, Region]:
        return {node: region for region in self.all_regions() for node in region.nodes}


def numbers(sizes: Shape) -> tuple[int, ...]:
    return tuple(map(int, sizes))
