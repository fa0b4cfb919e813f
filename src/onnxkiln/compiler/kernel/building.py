"""Turn the jobs that fusion has decided on into kernels, by composing index functions."""

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import INT64, Array
from onnxkiln.compiler.buffers import Buffer, BufferView
from onnxkiln.compiler.expr import Apply, Const, Element, Expr, Position, Reduction, Store
from onnxkiln.compiler.indices import (
    Index,
    Local,
    broadcast_index,
    is_bijection,
    linear,
    result_index,
    source_index,
    stride,
    unravel,
)
from onnxkiln.compiler.kernel.loops import merged, tidied
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.compiler.plan.fusion import Job, operand_indices
from onnxkiln.compiler.plan.placement import Placement
from onnxkiln.compiler.program import Depth, Gemm, Nest, Pointer
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.control import FromSizes
from onnxkiln.ir.elementwise import Bitcast, Cast, Iota, Map, Reduce
from onnxkiln.ir.graph import Node, Value
from onnxkiln.ir.indexing import Gather, Scatter, View


def nest_of(job: Job, placement: Placement) -> Nest:
    composer = _Composer(placement, job.origin)
    if job.scatter is None:
        body = composer.store(job, job.index)
        return Nest(*tidied(job.loops, body), composer.origins)
    assert isinstance(job.scatter.prim, Scatter)
    x, updates, *lookups = job.scatter.inputs
    outer, inner = job.index[: len(lookups[0].shape)], job.index[len(lookups[0].shape) :]
    found = [composer.value(lookup, broadcast_index(outer, lookup.shape)) for lookup in lookups]
    target = composer.looked_up(x, job.home, (), found, inner)
    body = Store(x.dtype, (target, composer.value(updates, job.index)), job.scatter.prim.combiner)
    return Nest(*merged(job.loops, body), composer.origins, ordered=True)


def is_walkable(product: Node, home: BufferView) -> bool:
    """Whether a product can read its left operand from there, with a steady step for each of its depths."""
    prim, a = product.prim, product.inputs[0]
    assert isinstance(prim, Contract)
    strides = [stride(home.address(prim.index), k) for k in prim.depths]
    if a.dtype != product.outputs[0].dtype:
        return None not in strides and home.is_dense(a.shape)
    return None not in strides and (strides[-1] == 1 or dims.le(prim.depths[-1].extent, 4) == 1)


def gemm_of(job: Job, a: BufferView, b: BufferView, placement: Placement) -> Gemm:
    product = job.product[0]
    prim, (result,), packed = product.prim, product.outputs, product.inputs[1].shape
    assert isinstance(prim, Contract)
    batches = [axis for axis, length in zip(prim.axes, packed) if length != 1]
    rows = [axis for axis in prim.axes if axis not in batches]
    row = Local("row", dims.product(axis.extent for axis in rows))
    column = Local("column", result.shape[-1])
    at: dict[Symbol, Size] = dict(zip(rows, unravel(row.dim, [axis.extent for axis in rows])))

    sums = Element(result.dtype, (), Buffer("local", result.dtype), row.dim + column.dim)
    composer = _Composer(placement, product.origin)
    index = (*(at.get(axis, axis.dim) for axis in prim.axes), 0 if column.extent == 1 else column.dim)
    epilogue = composer.epilogue(job, index, sums)

    a_address = a.address(prim.index)
    b_outer = [axis.dim if axis in batches else 0 for axis in prim.axes]
    b_address = b.address((*b_outer, 0, *(k.dim for k in prim.depths), 0))
    depths: list[Depth] = []
    for k, count in zip(prim.depths, prim.counts):
        a_stride, b_stride = stride(a_address, k), stride(b_address, k)
        assert a_stride is not None and b_stride is not None
        if depths and (depths[-1].a_stride, depths[-1].b_stride) == (a_stride * count, b_stride * count):
            count *= depths.pop().count
        if count != 1:
            depths.append(Depth(count, a_stride, b_stride))
    start: dict[Symbol, Size] = dict.fromkeys(prim.depths, 0)
    return Gemm(
        tuple(batches),
        row,
        column,
        tuple(depths) or (Depth(1, 0, 0),),
        Pointer(a.buffer, dims.recombined(dims.substitute(a_address, at | start))),
        Pointer(b.buffer, dims.substitute(b_address, start)),
        int(packed[-1]) * b.buffer.dtype.itemsize // result.dtype.itemsize,
        dims.product(packed[len(prim.axes) + 1 :]),
        sums,
        epilogue,
        composer.origins,
    )


class _Composer:
    def __init__(self, placement: Placement, origin: str) -> None:
        self._placement = placement
        self._given: dict[Value, Expr] = {}
        self._done: dict[tuple[Value, Index], Expr] = {}
        self._origins = {origin: None}

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(filter(None, self._origins))

    def epilogue(self, job: Job, index: Index, element: Expr) -> Expr:
        """Finish and store an element of the job's product, following its index to the job's value."""
        product, *path = job.product
        self._given, self._done = {product.outputs[0]: element}, {}
        for node in path:
            rank = len(node.outputs[0].shape)
            index = result_index(node, index) if is_bijection(node) else (0,) * (rank - len(index)) + index
        return self.store(job, index)

    def store(self, job: Job, index: Index) -> Expr:
        value = job.value
        result = (
            self.value(value, index) if job.copies or value in self._given else self._computed(value, index)
        )
        return Store(
            value.dtype, (Element(value.dtype, (), job.home.buffer, job.home.address(index)), result)
        )

    def value(self, value: Value, index: Index) -> Expr:
        if value in self._given:
            return self._given[value]
        if (value, index) not in self._done:
            if value.data is not None and (plain := _without_memory(value.data, index)) is not None:
                result = plain
            elif value.node is None or value in self._placement.homes:
                home = self._placement.locate(value)
                result = Element(value.dtype, (), home.buffer, home.address(index))
            else:
                result = self._computed(value, index)
            self._done[value, index] = result
        return self._done[value, index]

    def _computed(self, value: Value, index: Index) -> Expr:
        node, dtype = value.node, value.dtype
        assert node is not None
        if isinstance(node.prim, View):
            return self.value(node.inputs[0], source_index(node, index))
        loops, indices = operand_indices(node, index, self._placement)
        args = tuple(map(self.value, node.inputs[len(node.inputs) - len(indices) :], indices))
        self._origins[node.origin] = None
        match node.prim:
            case Map(op):
                return Apply(dtype, args, op)
            case Cast() | Bitcast():
                return Apply(dtype, args, type(node.prim).__name__.lower())
            case Reduce(op):
                loops, body = merged(loops, args[0])
                return Reduction(dtype, (body,), op, loops)
            case Iota():
                return Position(INT64, (), index[0])
            case FromSizes(_, shape, elements):
                position, chosen = linear(index, shape), elements[-1]
                for i, element in enumerate(elements[:-1]):
                    chosen = dims.select(dims.eq(position, i), element, chosen)
                size = Position(INT64, (), chosen)
                return size if dtype == INT64 else Apply(dtype, (size,), "cast")
            case Gather(_, axis):
                x, after = node.inputs[0], index[axis + len(node.inputs[1].shape) :]
                return self.looked_up(x, self._placement.locate(x), index[:axis], list(args), after)
        raise AssertionError(node.prim)

    def looked_up(
        self, x: Value, home: BufferView, before: Index, found: list[Expr], after: Index
    ) -> Element:
        """The element of `x` whose index has expressions in the middle."""
        middle: list[Size] = []
        bound: dict[Local, Expr] = {}
        for expr, length in zip(found, x.shape[len(before) :]):
            if isinstance(expr, Position):
                middle.append(expr.size)
            else:
                variable = Local(f"at{len(bound)}", length)
                bound[variable] = expr
                middle.append(variable.dim)
        address = home.address((*before, *middle, *after))
        used = {variable: expr for variable, expr in bound.items() if variable in dims.symbols_of(address)}
        return Element(x.dtype, tuple(used.values()), home.buffer, address, tuple(used))


def _without_memory(data: Array, index: Index) -> Expr | None:
    """A constant's element, if the constant is one number repeated or is `iota`."""
    bits = data.view(f"u{data.itemsize}")
    if not data.size or (bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all()):
        return Const.of(data.flat[0] if data.size else 0, data.dtype)
    if data.dtype == INT64 and np.array_equal(data.ravel(), np.arange(data.size)):
        return Position(INT64, (), linear(index, data.shape))
    return None
